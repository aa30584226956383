//! Held requests and connections, and a VM's log of connections.

use super::approvals::{asked, migration};
use super::fixtures::{action_id, at};
use super::*;
use crate::model::units::Limit;

fn held(command: &str) -> Action {
    Action { command: command.into(), evidence: None, snapshot: None, ..migration() }
}

fn connection() -> Action {
    let connection = Some(AskedConnection { to: "db.test:5432".into(), allow_for: None });
    Action { connection, ..held("CONNECT db.test:5432") }
}

#[test]
fn a_held_request_shows_its_body_laid_out_and_cannot_be_amended() {
    let request = HttpRequest {
        method: "POST".into(),
        url: "https://pay.test/v1/refunds".into(),
        ..HttpRequest::default()
    };
    let numbers = Vec::from_iter(1..=300);
    let request =
        request.with_body(format!(r#"{{"amount":4000,"orders":{numbers:?},"to":"last"}}"#).as_bytes());
    let mut console = asked(Action { request: Some(request.clone()), ..held(&request.line()) });
    console.press("a a");
    for text in ["Approve this request?", "POST https://pay.test/v1/refunds", "  \"amount\": 4000,"] {
        console.shows(text);
    }
    console.hides("amend");
    assert_eq!(console.press("E"), []);
    console.shows("only a command can be amended");
    console.shows("! a part of the body, which its review has");
    console.press("esc enter / l a s t enter");
    console.shows("\"to\": \"last\"");
}

#[test]
fn a_connection_is_allowed_once_for_a_time_or_always() {
    let allowed = |allow_for| {
        let request = ApproveRequest { revision: Some(1), allow_for, ..ApproveRequest::default() };
        [Request::Action(action_id(1), ActionRequest::Approve(request))]
    };
    let mut console = asked(connection());
    console.press("a a");
    console.shows("y allow once  t for a time, or always");
    assert_eq!(requests(console.press("y")), allowed(None));
    for (typed, limit) in [("90s", Limit::After(Duration::from_secs(90))), ("always", Limit::Never)] {
        let mut console = asked(connection());
        assert_eq!(console.press("a a t"), []);
        assert_eq!(requests(console.enter(typed)), allowed(Some(limit)));
    }
}

#[test]
fn a_vms_page_lists_its_connections_with_the_latest_first() {
    let allowed = LoggedConnection {
        host: "pypi.org".into(),
        port: 443,
        outcome: ConnectionOutcome::Allowed,
        reason: None,
        at: at(-90),
        ended_at: None,
        sent_bytes: 2048,
        received_bytes: 3 << 20,
    };
    let reason = Some("no egress rule allows it".into());
    let refused = LoggedConnection {
        host: "evil.test".into(),
        outcome: ConnectionOutcome::Refused,
        reason,
        at: at(-5),
        ..allowed.clone()
    };
    let mut console = Console { size: (80, 50), ..asked(migration()) };
    console.press("enter");
    console.feed(News::Vm { connections: vec![allowed, refused], health: None });
    let screen = console.screen();
    let places = ["evil.test:443: refused, no egress rule", "pypi.org:443: open, sent 2 KiB, received 3 MiB"]
        .map(|line| screen.find(line));
    assert!(places[0].is_some() && places.is_sorted(), "{screen}");
}
