//! Metrics and alert rules, as Debian's Prometheus and promtool read them.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Stdio;

use serde_json::{Value, json};

use super::{Daemon, project_file, said};
use crate::access::webhooks::{Receiver, SECRET};
use crate::common::*;

const RULES: &str = include_str!("../../../assets/alerts.yml");
const RULE_TESTS: &str = include_str!("../../data/alerts.yml");
const MANUAL: &str = include_str!("../../../docs/operations.md");

fn get(address: &str, path: &str) -> String {
    let (mut stream, mut answer) = (TcpStream::connect(address).unwrap(), String::new());
    stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).unwrap();
    stream.read_to_string(&mut answer).unwrap();
    answer.split_once("\r\n\r\n").unwrap().1.to_owned()
}

/// The address on the line of a log that has `mark`.
fn address_in(log: &str, mark: &str) -> Option<String> {
    let port = log.lines().find(|line| line.contains(mark))?.split_once("127.0.0.1:")?.1;
    Some(format!("127.0.0.1:{}", port.split(|c: char| !c.is_ascii_digit()).next()?))
}

fn metric_names(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_lowercase() && c != '_').filter(|word| word.starts_with("torpor_"))
}

#[test]
fn every_alert_fires_when_it_should_and_has_its_place_in_the_manual() {
    for alert in RULES.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")) {
        assert!(RULE_TESTS.contains(alert) && MANUAL.contains(&format!("| `{alert}` |")), "{alert}");
    }
    let Some(mut promtool) = tool("promtool") else { return };
    said(promtool.args(["test", "rules"]).arg(project_file("tests/data/alerts.yml")));
}

#[test]
fn prometheus_scrapes_what_the_fleet_does_and_raises_an_alert() {
    let (Some(mut prometheus), Some(mut promtool)) = (tool("prometheus"), tool("promtool")) else { return };
    let deaf = Receiver::start("503 Service Unavailable");
    let home = Home::with_config(&format!(
        "[metrics]\nlisten = 0\n[webhooks.pager]\nurl = {:?}\nsecret = {SECRET:?}\n",
        deaf.url
    ));
    home.ok(&["create", "team/a", "--memory", "128MiB", "--checkpoint-every", "1h", "--idle", "never"]);
    let torpor = address_in(&home.log(), "metrics are at").unwrap();
    // A scrape that takes longer than its interval is thrown away.
    let interval = format!("{}s", slowness() * slowness());
    let config = json!({
        "global": { "scrape_interval": interval, "scrape_timeout": interval, "evaluation_interval": interval },
        "rule_files": [project_file("assets/alerts.yml")],
        "scrape_configs": [{ "job_name": "torpor", "static_configs": [{ "targets": [torpor] }] }],
    });
    std::fs::write(home.scratch("prometheus.yml"), config.to_string()).unwrap();
    prometheus.args([
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        "--web.listen-address=127.0.0.1:0",
    ]);
    prometheus.current_dir(home.scratch("")).stdout(Stdio::null());
    let _server = Daemon(
        prometheus.stderr(std::fs::File::create(home.scratch("prometheus.log")).unwrap()).spawn().unwrap(),
    );
    let log = || std::fs::read_to_string(home.scratch("prometheus.log")).unwrap();

    home.ok(&["hibernate", "team/a", "--cold"]);
    let latency = home.list(&["restore", "team/a"])[0]["latency_ms"].as_f64().unwrap() / 1000.0;
    let page = get(&torpor, "/metrics");
    let sum = page
        .lines()
        .find_map(|it| it.strip_prefix("torpor_restore_duration_seconds_sum{temperature=\"cold\"} "));
    assert!((sum.unwrap().parse::<f64>().unwrap() - latency).abs() < 1e-9, "{page}");
    home.ok(&["fork", "team/a", "--hibernated", "--count", "2"]);
    home.ok(&["retain", "team/a-1", "2d"]);
    home.ok(&["retain", "team/a-2", "1s"]);
    home.ok(&["create", "with-a-command", "--run", "sleep 3600"]);
    home.arm("capture.paused", "fail");
    home.fails(&["hibernate", "team/a"]);
    let action = text(&home.json(&["act", "team/a", "--risk", "high", "--no-wait", "--", "true"])["id"]);
    eventually("it is pending", || home.json(&["action", &action])["state"] == "pending");
    eventually("a fork expires", || home.state("team/a-2") == "expired");
    std::fs::write(home.path.join("config.toml"), "oops").unwrap();
    home.fails(&["reload"]);

    eventually("Prometheus is ready", || log().contains("ready to receive web requests"));
    let server = address_in(&log(), "Listening on").unwrap();
    for claim in [
        r#"ALERTS{alertname="TorporConfigRefused",alertstate="firing"}"#,
        r#"torpor_vms{namespace="team",state="running"} == 1"#,
        r#"torpor_vms{namespace="team",state="hibernated"} == 1"#,
        r#"torpor_vms{namespace="team",state="failed"} == 0"#,
        r#"torpor_restore_duration_seconds_count{temperature="cold"} >= 1"#,
        r#"torpor_failures_total{operation="hibernate"} == 1 and on () sum(torpor_failures_total) == 1"#,
        r#"torpor_memory_bytes{namespace="team"} > 10e6 < 1e9"#,
        "torpor_store_bytes > 1e6 < torpor_store_logical_bytes",
        r#"torpor_guest_last_oom_kill_timestamp_seconds{vm="a"} == 0"#,
        r#"torpor_guest_main_command_crashed{vm="with-a-command"} == 0"#,
        "torpor_next_expiry_timestamp_seconds - time() > 47 * 3600 <= 48 * 3600",
        "time() - torpor_oldest_pending_approval_timestamp_seconds >= 0 < 3600",
        r#"time() - torpor_oldest_webhook_timestamp_seconds{receiver="pager"} >= 0 < 3600"#,
        r#"time() - torpor_vm_last_safe_timestamp_seconds{vm="a"} >= 0 < torpor_vm_checkpoint_interval_seconds"#,
    ] {
        let query: String = claim.bytes().map(|byte| format!("%{byte:02x}")).collect();
        eventually(claim, || {
            let answer = get(&server, &format!("/api/v1/query?query={query}"));
            let answer: Value = serde_json::from_str(&answer).unwrap();
            !answer["data"]["result"].as_array().unwrap_or_else(|| panic!("{answer}")).is_empty()
        });
    }

    let page = get(&torpor, "/metrics");
    for name in metric_names(RULES) {
        assert!(metric_names(&page).any(|it| it == name), "an alert uses {name}, which is not exported");
    }
    for name in page.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next()) {
        assert!(metric_names(MANUAL).any(|it| it == name), "the manual lacks {name}");
    }
    std::fs::write(home.scratch("page"), page).unwrap();
    assert_eq!(
        said(promtool.args(["check", "metrics"]).stdin(std::fs::File::open(home.scratch("page")).unwrap())),
        ""
    );
    assert_eq!(get(&torpor, "/v1/vms"), "only GET /metrics is served here\n");
}
