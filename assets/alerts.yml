# Alert rules for Prometheus. docs/operations.md says what to do about each.
groups:
  - name: torpor
    rules:
      - alert: TorporDown
        expr: up{job="torpor"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The orchestrator does not answer, so no VM sleeps or wakes.

      - alert: TorporVmFailed
        expr: torpor_vms{state="failed"} > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A VM in {{ $labels.namespace }} has lost its VMM.

      - alert: TorporDataDamaged
        expr: sum without (operation) (increase(torpor_failures_total{kind="damaged"}[1h])) > 0
        labels: {severity: critical}
        annotations:
          summary: Stored data did not match its checksum.

      - alert: TorporDiskLow
        expr: torpor_disk_free_bytes < sum without (namespace) (torpor_memory_bytes) + 2^30
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: There may be too little disk to hibernate every running VM.

      - alert: TorporDeletionNear
        expr: torpor_next_deletion_timestamp_seconds - time() < 24 * 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: An expired VM in {{ $labels.namespace }} will be deleted within a day.

      - alert: TorporExpiryNear
        expr: torpor_next_expiry_timestamp_seconds - time() < 24 * 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A sleeping VM in {{ $labels.namespace }} will expire within a day.

      # Quotas refuse with "exhausted" too, but never a hibernation.
      - alert: TorporOperationsFailing
        expr: >
          sum without (kind) (
            increase(torpor_failures_total{kind=~"failed|unavailable"}[15m])
            or increase(torpor_failures_total{kind="exhausted", operation="hibernate"}[15m])
          ) > 0
        labels: {severity: warning}
        annotations:
          summary: A request to {{ $labels.operation }} a VM has failed.

      - alert: TorporSafeCopyOld
        expr: >
          time() - torpor_vm_last_safe_timestamp_seconds
          > (3 * torpor_vm_checkpoint_interval_seconds or 0 * torpor_vm_last_safe_timestamp_seconds + 24 * 3600)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The last safe copy of {{ $labels.namespace }}/{{ $labels.vm }} is old.

      - alert: TorporApprovalWaiting
        expr: time() - torpor_oldest_pending_approval_timestamp_seconds > 15 * 60
        labels: {severity: warning}
        annotations:
          summary: An action in {{ $labels.namespace }} has waited 15 minutes for approval.

      - alert: TorporVmBlocked
        expr: torpor_vms_blocked > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A VM in {{ $labels.namespace }} failed a wake check and takes no work.

      - alert: TorporWakesSlow
        expr: >
          histogram_quantile(0.9, increase(torpor_restore_duration_seconds_bucket{temperature="warm"}[30m])) > 1
          and increase(torpor_restore_duration_seconds_count[30m]) >= 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: More than a tenth of warm wakes take over a second.

      - alert: TorporMemoryLow
        expr: torpor_host_available_memory_bytes / torpor_host_memory_bytes < 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Less than a tenth of the host's memory is available.

      - alert: TorporWebhooksStuck
        expr: time() - torpor_oldest_webhook_timestamp_seconds > 15 * 60
        labels: {severity: warning}
        annotations:
          summary: A webhook for {{ $labels.receiver }} has gone undelivered for 15 minutes.

      - alert: TorporConfigRefused
        expr: torpor_config_last_reload_successful == 0
        labels: {severity: warning}
        annotations:
          summary: The configuration file was refused, and the next start would fail on it.

      - alert: TorporGuestDiskFull
        expr: torpor_guest_disk_used_bytes / torpor_guest_disk_bytes > 0.9 or torpor_guest_inodes_used / torpor_guest_inodes > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The disk of {{ $labels.namespace }}/{{ $labels.vm }} is over 90% full."

      - alert: TorporGuestMemoryFull
        expr: torpor_guest_memory_used_bytes / torpor_guest_memory_bytes > 0.9 or max without (resource) (torpor_guest_pressure_ratio{resource="memory"}) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.vm }} is short of memory."

      - alert: TorporGuestOomKill
        expr: time() - torpor_guest_last_oom_kill_timestamp_seconds < 900
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.vm }} has killed a process for lack of memory."

      - alert: TorporMainCommandCrashed
        expr: avg_over_time(torpor_guest_main_command_crashed[10m]) > 0.5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The main command of {{ $labels.namespace }}/{{ $labels.vm }} keeps failing."
