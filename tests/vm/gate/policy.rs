//! The policy file: it takes effect when saved, and no mishap drops its rules.

use serde_json::Value;

use super::{assert_holds, stderr};
use crate::common::*;

const RULE: &str = "[[rule]]\ncommand = 'deploy'\nrisk = 'critical'\n";

/// The tier of `deploy`, and any warning.
fn classify(home: &Home) -> (String, String) {
    let output = home.run(&["classify", "--json", "--", "deploy"]);
    let rating: Value = serde_json::from_slice(&output.stdout).unwrap();
    (text(&rating["risk"]), stderr(&output))
}

/// Checks with an orchestrator, with none, and with a new one.
fn assert_last_good_stays(home: &Home, warning: &[&str]) {
    for verb in ["ls", "stop", "ls"] {
        home.ok(&[verb]);
        let (risk, said) = classify(home);
        assert_eq!(risk, "critical");
        assert_holds(&said, warning);
    }
}

#[test]
fn a_saved_policy_takes_effect_and_is_audited() {
    let home = Home::new();
    home.ok(&["ls"]);
    for risk in ["low", "medium", "high", "critical"] {
        home.set_policy(&format!("\u{feff}[[rule]]\r\ncommand = 'deploy'\r\nrisk = '{risk}'\r\n"));
        assert_eq!(classify(&home), (risk.into(), String::new()));
    }
    assert_eq!(home.audit_entries().iter().filter(|entry| entry["event"] == "policy_changed").count(), 4);
}

#[test]
fn a_broken_policy_leaves_the_last_good_one() {
    let home = Home::new();
    home.set_policy(RULE);
    classify(&home);
    home.set_policy("[[rule]]\ncommand = 'deploy'\nrisk = 'lwo'\n");
    assert_last_good_stays(&home, &["policy.toml", "line 3", "last good"]);
    let broken = home.path.join("policy.toml");
    assert_holds(&home.fails(&["classify", "--policy", broken.to_str().unwrap(), "--", "ls"]), &["line 3"]);
}

#[test]
fn a_policy_that_is_moved_away_stays_until_an_empty_file_takes_its_place() {
    let home = Home::new();
    home.set_policy(RULE);
    classify(&home);
    std::fs::rename(home.path.join("policy.toml"), home.scratch("away")).unwrap();
    assert_last_good_stays(&home, &["policy.toml has gone", "empty file"]);
    home.set_policy("");
    assert_eq!(classify(&home), ("high".into(), String::new()));
}
