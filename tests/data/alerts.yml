# For `promtool test rules`. Each alert fires on the sick host, and stays quiet on one just inside its bound.
rule_files: [../../assets/alerts.yml]
tests:
  - name: sick
    interval: 1m
    input_series:
      - {series: 'up{job="torpor"}', values: 0x60}
      - {series: 'torpor_vms{state="failed"}', values: 1x60}
      - {series: 'torpor_vms_blocked', values: 1x60}
      - {series: 'torpor_failures_total{operation="restore",kind="damaged"}', values: 0x20 1x40}
      - {series: 'torpor_failures_total{operation="fork",kind="failed"}', values: 0x50 1x10}
      - {series: 'torpor_failures_total{operation="hibernate",kind="failed"}', values: 0x60}
      - {series: 'torpor_failures_total{operation="hibernate",kind="exhausted"}', values: 0x50 1x10}
      - {series: 'torpor_disk_free_bytes', values: 3e9x60}
      - {series: 'torpor_memory_bytes{namespace="a"}', values: 1e9x60}
      - {series: 'torpor_memory_bytes{namespace="b"}', values: 1e9x60}
      - {series: 'torpor_next_expiry_timestamp_seconds', values: 86400x60}
      - {series: 'torpor_next_deletion_timestamp_seconds', values: 86400x60}
      - {series: 'torpor_vm_last_safe_timestamp_seconds{vm="timed"}', values: 0x60}
      - {series: 'torpor_vm_checkpoint_interval_seconds{vm="timed"}', values: 600x60}
      - {series: 'torpor_vm_last_safe_timestamp_seconds{vm="untimed"}', values: -86400x60}
      - {series: 'torpor_oldest_pending_approval_timestamp_seconds', values: 2600x60}
      - {series: 'torpor_oldest_webhook_timestamp_seconds', values: 2600x60}
      - {series: 'torpor_restore_duration_seconds_bucket{temperature="warm",le="1.0"}', values: 0+8x60}
      - {series: 'torpor_restore_duration_seconds_bucket{temperature="warm",le="2.5"}', values: 0+10x60}
      - {series: 'torpor_restore_duration_seconds_bucket{temperature="warm",le="+Inf"}', values: 0+10x60}
      - {series: 'torpor_restore_duration_seconds_count{temperature="warm"}', values: 0+10x60}
      - {series: 'torpor_host_memory_bytes', values: 100x60}
      - {series: 'torpor_host_available_memory_bytes', values: 9x60}
      - {series: 'torpor_config_last_reload_successful', values: 0x60}
      - {series: 'torpor_guest_disk_used_bytes', values: 91x60}
      - {series: 'torpor_guest_disk_bytes', values: 100x60}
      - {series: 'torpor_guest_memory_used_bytes', values: 91x60}
      - {series: 'torpor_guest_memory_bytes', values: 100x60}
      - {series: 'torpor_guest_pressure_ratio{resource="memory"}', values: 0x60}
      - {series: 'torpor_guest_last_oom_kill_timestamp_seconds', values: 2800x60}
      - {series: 'torpor_guest_main_command_crashed', values: 1x60}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 1h
        exp_samples:
          - {labels: '{alertname="TorporDown"}', value: 1}
          - {labels: '{alertname="TorporVmFailed"}', value: 1}
          - {labels: '{alertname="TorporDataDamaged"}', value: 1}
          - {labels: '{alertname="TorporDiskLow"}', value: 1}
          - {labels: '{alertname="TorporDeletionNear"}', value: 1}
          - {labels: '{alertname="TorporExpiryNear"}', value: 1}
          - {labels: '{alertname="TorporOperationsFailing"}', value: 2}
          - {labels: '{alertname="TorporSafeCopyOld"}', value: 2}
          - {labels: '{alertname="TorporApprovalWaiting"}', value: 1}
          - {labels: '{alertname="TorporGuestDiskFull"}', value: 1}
          - {labels: '{alertname="TorporGuestMemoryFull"}', value: 1}
          - {labels: '{alertname="TorporGuestOomKill"}', value: 1}
          - {labels: '{alertname="TorporMainCommandCrashed"}', value: 1}
          - {labels: '{alertname="TorporVmBlocked"}', value: 1}
          - {labels: '{alertname="TorporWakesSlow"}', value: 1}
          - {labels: '{alertname="TorporMemoryLow"}', value: 1}
          - {labels: '{alertname="TorporWebhooksStuck"}', value: 1}
          - {labels: '{alertname="TorporConfigRefused"}', value: 1}

  - name: well
    interval: 1m
    input_series:
      - {series: 'up{job="torpor"}', values: 1x58 0 0}
      - {series: 'torpor_vms{state="failed"}', values: 0x60}
      - {series: 'torpor_vms{state="running"}', values: 5x60}
      - {series: 'torpor_vms_blocked', values: 0x60}
      - {series: 'torpor_failures_total{operation="restore",kind="damaged"}', values: 3x60}
      - {series: 'torpor_failures_total{operation="fork",kind="failed"}', values: 0x20 1x40}
      - {series: 'torpor_failures_total{operation="fork",kind="exhausted"}', values: 0+1x60}
      - {series: 'torpor_disk_free_bytes', values: 3.1e9x60}
      - {series: 'torpor_memory_bytes{namespace="a"}', values: 2e9x60}
      - {series: 'torpor_next_expiry_timestamp_seconds', values: 90100x60}
      - {series: 'torpor_next_deletion_timestamp_seconds', values: 90100x60}
      - {series: 'torpor_vm_last_safe_timestamp_seconds{vm="timed"}', values: 1900x60}
      - {series: 'torpor_vm_checkpoint_interval_seconds{vm="timed"}', values: 600x60}
      - {series: 'torpor_vm_last_safe_timestamp_seconds{vm="untimed"}', values: -80000x60}
      - {series: 'torpor_oldest_pending_approval_timestamp_seconds', values: 2800x60}
      - {series: 'torpor_oldest_webhook_timestamp_seconds', values: 2800x60}
      - {series: 'torpor_restore_duration_seconds_bucket{temperature="warm",le="1.0"}', values: 0+19x60}
      - {series: 'torpor_restore_duration_seconds_bucket{temperature="warm",le="+Inf"}', values: 0+20x60}
      - {series: 'torpor_restore_duration_seconds_count{temperature="warm"}', values: 0+20x60}
      - {series: 'torpor_restore_duration_seconds_bucket{temperature="cold",le="2.5"}', values: 0+1x60}
      - {series: 'torpor_restore_duration_seconds_bucket{temperature="cold",le="+Inf"}', values: 0+20x60}
      - {series: 'torpor_restore_duration_seconds_count{temperature="cold"}', values: 0+20x60}
      - {series: 'torpor_host_memory_bytes', values: 100x60}
      - {series: 'torpor_host_available_memory_bytes', values: 11x60}
      - {series: 'torpor_config_last_reload_successful', values: 1x60}
      - {series: 'torpor_guest_disk_used_bytes', values: 89x60}
      - {series: 'torpor_guest_disk_bytes', values: 100x60}
      - {series: 'torpor_guest_memory_used_bytes', values: 89x60}
      - {series: 'torpor_guest_memory_bytes', values: 100x60}
      - {series: 'torpor_guest_pressure_ratio{resource="memory"}', values: 0.2x60}
      - {series: 'torpor_guest_last_oom_kill_timestamp_seconds', values: 2600x60}
      - {series: 'torpor_guest_main_command_crashed', values: 0x60}
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 1h
        exp_samples: []
