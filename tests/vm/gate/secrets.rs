//! Who sees exact text, and that nobody else does.

use serde_json::json;

use super::{assert_holds, gated_home, stderr};
use crate::access::http::{bearer, request};
use crate::common::*;

#[test]
fn the_requester_gets_exact_output_until_a_restart_and_then_the_stored_form_marked_so() {
    let home = gated_home("", "");
    let source = "def login(password: str):\n    api_key = 'hunter2xyz'";
    home.install("auth.py", source);
    let action = home.json(&["act", "a", "--", "cat auth.py"]);
    assert_holds(&text(&action["stdout"]), &[source]);
    assert_eq!(action["output_redacted"], false);
    let id = text(&action["id"]);
    let for_others = home.json_as(&home.token("eve", "approver"), &["action", &id]);
    assert_holds(&text(&for_others["stdout"]), &["password: str", "api_key = '[redacted]'"]);

    home.kill_orchestrator();
    let stored = home.json(&["action", &id]);
    assert_eq!((&stored["stdout"], &stored["output_redacted"]), (&for_others["stdout"], &json!(true)));
    assert_holds(&stderr(&home.run(&["action", &id, "--follow"])), &["stored form"]);
}

#[test]
fn an_agent_that_works_under_an_operators_name_does_not_get_that_operators_exact_output() {
    let home = gated_home("", "");
    let id = text(&home.json(&["act", "a", "--", "printf 'password=%s' hunter2"])["id"]);
    let stdout =
        |headers| request(&home, headers, &format!("GET /v1/actions/{id}"), "").json()["stdout"].clone();
    assert_eq!(stdout(""), "password=hunter2");
    assert_eq!(stdout("torpor-role: agent\r\n"), "password=[redacted]");
}

#[test]
fn a_credential_is_removed_by_its_value_even_after_its_source_has_gone_and_a_restart() {
    let home = Home::with_config("[credentials.key]\ncommand = 'cat key'\n");
    std::fs::write(home.path.join("key"), "plainwords").unwrap();
    home.ok(&["create", "a", "--credential", "key"]);
    std::fs::remove_file(home.path.join("key")).unwrap();
    home.kill_orchestrator();
    assert_eq!(home.ok(&["act", "a", "--", "tee copy < /run/torpor/credentials/key"]), "plainwords");
    home.ok(&["exec", "a", "--", "echo", "plainwords"]);
    assert_eq!(home.list(&["actions"])[0]["stdout"], "[redacted]");
    assert!(!home.all_that_is_kept().contains("plainwords"));
}

#[test]
fn a_requester_cannot_choose_what_is_hidden() {
    let home = gated_home("", "");
    home.ok(&["act", "a", "--", "echo cookie: ; touch x"]);
    assert_holds(&home.ok(&["audit"]), &["touch x"]);
    home.install("m.sh", "echo DELETE FROM customers | tee out");
    let (id, _) = home.pending("a", &[], "TOKEN=customers ./m.sh");
    let evidence = home.json_as(&home.token("eve", "viewer"), &["action", &id])["evidence"].to_string();
    assert!(evidence.contains("DELETE FROM customers") && !evidence.contains("[redacted]"), "{evidence}");
}

#[test]
fn events_show_each_caller_what_the_action_itself_would() {
    let home = gated_home("", "");
    let tokens = [home.token("eve", "viewer"), home.token("ada", "approver")];
    let streams =
        tokens.each_ref().map(|token| request(&home, &bearer(token), "GET /v1/events?overview=false", ""));
    let (id, _) = home.pending("a", &["--risk", "high"], "PASSWORD=hunter2xyz true");
    for ((token, mut events), sees_it) in tokens.iter().zip(streams).zip([false, true]) {
        let event = std::iter::from_fn(|| events.next_event())
            .find(|event| event["data"]["state"] == "pending")
            .unwrap();
        let overview = request(&home, &bearer(token), "GET /v1/events", "").next_event().unwrap();
        let shown = home.json_as(token, &["action", &id]);
        assert_eq!([&event["data"], &overview["data"]["actions"][0]], [&shown; 2]);
        assert_eq!(shown.to_string().contains("hunter2xyz"), sees_it);
    }
}
