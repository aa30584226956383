use std::sync::LazyLock;

use proptest::prelude::*;

use super::*;
use crate::gate::records::{Audience, message_for};
use crate::gate::secrets::Redactor;
use crate::gate::subject::ExactRequest;
use crate::gate::tests::{at, drafted, drafted_at_boundary, prepared_with};
use crate::model::config::Config;
use crate::model::units::DAY;

const SECRET: &str = "hunter2hunter2";
const DELAY: Duration = Duration::from_secs(300);
const PEOPLE: [&str; 3] = ["asker", "ada", "bo"];

fn requested(risk: Risk) -> Record {
    static RECORDS: LazyLock<Vec<Record>> = LazyLock::new(|| {
        let record = |&risk| {
            let request = ActRequest {
                command: vec![format!("echo password={SECRET}")],
                compensate: Some(format!("echo token={SECRET}")),
                risk: Some(risk),
                ..ActRequest::default()
            };
            drafted(request, Redactor::default()).unwrap()
        };
        Risk::ALL.iter().map(record).collect()
    });
    RECORDS[risk as usize].clone()
}

fn prepared() -> Step {
    prepared_with(Vec::new(), Vec::new())
}

fn approval(by: &str, revision: u32, confirm: &str) -> Step {
    Step::Approve {
        by: by.into(),
        revision,
        confirm: Some(confirm.into()),
        note: None,
        scope: Scope::default(),
    }
}

fn launch() -> Step {
    Step::Launch { epoch: 0, snapshot: None }
}

fn finished(end: End) -> Step {
    Step::Finished(Box::new(Outcome { end, ..Outcome::default() }))
}

/// The steps are weighted so that many runs get far.
fn any_step() -> impl Strategy<Value = Step> {
    let person = || prop::sample::select(&PEOPLE[..]);
    let ends = vec![End::Exited(0), End::Exited(1), End::NotStarted, End::Unknown];
    let words = prop::sample::select(&["billing", "billing", "billing", "y"][..]);
    let snapshot = SnapshotId::from_random([3; 8]);
    prop_oneof![
        12 => Just(prepared()),
        60 => (person(), 1..3u32, words).prop_map(|(by, revision, word)| approval(by, revision, word)),
        20 => Just(Step::Tick),
        14 => Just(launch()),
        12 => prop::sample::select(ends).prop_map(finished),
        8 => Just(Step::Compensate { by: "ada".into(), epoch: 0 }),
        5 => Just(Step::Restarted),
        3 => Just(Step::Drifted(Drift { snapshot, detail: Redacted::default(), new_code: Vec::new() })),
        3 => Just(Step::Postponed(Redacted::default())),
        2 => prop_oneof![
            Just(Step::Abandoned(Redacted::default())),
            Just(Step::Deny { by: "ada".into(), reason: None }),
            Just(Step::Cancel { by: None, reason: None }),
            Just(Step::Amend { by: "ada".into(), replacement: ActionId::from_random([4; 8]), note: None }),
        ],
        1 => person().prop_map(|by| Step::Merge { by: by.into(), key: None }),
        1 => Just(Step::Renew { by: "ada".into(), keep: DAY }),
    ]
}

fn any_pause() -> impl Strategy<Value = Duration> {
    prop_oneof![200 => 0..3u64, 40 => 100..200u64, 1 => Just(4000), 1 => Just(400 * 86_400)]
        .prop_map(Duration::from_secs)
}

/// Runs begin with some of these, since few random ones would get a critical action started.
fn way_to_a_launch() -> [(Step, Duration); 5] {
    [
        (prepared(), Duration::ZERO),
        (approval("ada", 1, "billing"), Duration::ZERO),
        (approval("bo", 1, "billing"), Duration::ZERO),
        (Step::Tick, DELAY),
        (launch(), Duration::ZERO),
    ]
}

#[test]
fn in_any_order_of_steps_a_command_starts_at_most_once_and_only_as_it_was_approved() {
    let reached = std::cell::RefCell::new(std::collections::BTreeSet::new());
    let steps = prop::collection::vec((any_step(), any_pause()), 20..120);
    let runs = (prop::sample::select(Risk::ALL), 0..=way_to_a_launch().len(), steps);
    proptest!(seeded(400), |((risk, head_start, steps) in runs)| {
        let steps = way_to_a_launch().into_iter().take(head_start).chain(steps);
        let mut record = requested(risk);
        let mut elapsed = Duration::ZERO;
        // These are tracked apart from the record, so that the machine does not vouch for itself.
        let mut agreed = Vec::new();
        let mut agreed_at = elapsed;
        let mut starts = 0;
        let mut undo_may_have_worked = false;
        for (step, pause) in steps {
            elapsed += pause;
            let before = record.clone();
            if take_step(&mut record, step.clone(), at(elapsed)).is_err() {
                prop_assert_eq!(&record, &before);
                continue;
            }
            let was = before.action.state;
            let is = record.action.state;
            match step {
                Step::Approve { by, revision, confirm, .. } => {
                    prop_assert!(by != "asker" && !agreed.contains(&by));
                    prop_assert_eq!(revision, before.action.revision);
                    prop_assert!(risk < Risk::Critical || confirm.unwrap() == "billing");
                    prop_assert!(Some(at(elapsed).date) < before.action.expires_at);
                    agreed.push(by);
                    agreed_at = elapsed;
                }
                Step::Drifted(_) | Step::Postponed(_) => agreed.clear(),
                Step::Launch { .. } => {
                    starts += 1;
                    prop_assert!(starts == 1 && !was.has_ended());
                    prop_assert!(agreed.len() >= [0, 0, 1, 2][risk as usize]);
                    prop_assert!(risk < Risk::Critical || elapsed >= agreed_at + DELAY);
                    prop_assert!(risk < Risk::High || record.action.evidence.is_some());
                }
                Step::Compensate { .. } => {
                    prop_assert!(starts == 1 && was.has_ended() && !undo_may_have_worked && record.undo.is_some());
                    undo_may_have_worked = true;
                }
                Step::Finished(outcome) if was.has_ended() => {
                    undo_may_have_worked = matches!(outcome.end, End::Exited(0) | End::Unknown);
                }
                _ => {}
            }
            prop_assert!(!was.has_ended() || is == was || is == Compensated);
            let can_still_run = record.action.is_open() || record.action.can_be_compensated();
            prop_assert_eq!(serde_json::to_string(&record).unwrap().contains(SECRET), can_still_run);
            prop_assert!(!serde_json::to_string(&record.view(Audience::Anyone)).unwrap().contains(SECRET));
            let told = message_for(&before, &record);
            prop_assert!(told.iter().all(|message| !message.data.to_string().contains(SECRET)));
            prop_assert_eq!(told.is_some_and(|message| message.topic == Topic::ApprovalNeeded), is == Pending && was != Pending);
            if risk == Risk::Critical {
                reached.borrow_mut().insert(is);
            }
        }
    });
    assert_eq!(Vec::from_iter(reached.take()), ActionState::ALL);
}

fn approved_critical() -> Record {
    let mut record = requested(Risk::Critical);
    for step in [prepared(), approval("ada", 1, "billing"), approval("bo", 1, "billing")] {
        take_step(&mut record, step, at(Duration::ZERO)).unwrap();
    }
    record
}

#[test]
fn no_approval_outlasts_a_move_and_no_open_action_a_failover() {
    let after_a_move = [Preparing, Pending, Pending, Pending, Pending, Unknown];
    for (steps_taken, expected) in after_a_move.into_iter().enumerate() {
        for is_exact in [true, false] {
            let mut record = requested(Risk::Critical);
            let mut elapsed = Duration::ZERO;
            for (step, pause) in way_to_a_launch().into_iter().take(steps_taken) {
                elapsed += pause;
                take_step(&mut record, step, at(elapsed)).unwrap();
            }
            take_step(&mut record, Step::Moved { is_exact }, at(elapsed)).unwrap();
            assert_eq!(record.action.state, if is_exact { expected } else { Unknown }, "{steps_taken}");
            assert!(record.action.state == Unknown || record.action.approvals.is_empty());
            assert!(take_step(&mut record, launch(), at(elapsed)).is_err());
            // What may have been undone behind a failover is not undone again.
            assert_eq!(record.undo.is_some(), is_exact);
        }
    }
}

#[test]
fn after_an_outage_a_delay_can_still_be_cancelled_and_a_stale_approval_runs_nothing() {
    let mut record = approved_critical();
    let back = DELAY * 2;
    for (step, elapsed, state) in [
        (Step::Restarted, back, Delayed),
        (Step::Tick, back + DELAY_AFTER_RESTART / 2, Delayed),
        (Step::Tick, back + DELAY_AFTER_RESTART, Running),
    ] {
        take_step(&mut record, step, at(elapsed)).unwrap();
        assert_eq!(record.action.state, state);
    }
    for mut record in [approved_critical(), record] {
        take_step(&mut record, Step::Restarted, at(DAY)).unwrap();
        assert_eq!(record.action.state, Expired);
    }
}

#[test]
fn evidence_lasts_the_retention_maximum_from_its_renewal_and_the_approval_record_longer() {
    let mut record = approved_critical();
    let maximum = Config::default().retention.maximum.0;
    for step in [Step::Tick, launch(), finished(End::Exited(0))] {
        take_step(&mut record, step, at(DELAY)).unwrap();
    }
    let renewal = || Step::Renew { by: "ada".into(), keep: maximum };
    for (step, elapsed, is_kept) in [
        (Step::Tick, maximum, true),
        (renewal(), maximum, true),
        (Step::Tick, maximum * 2 - DAY, true),
        (Step::Tick, maximum * 2, false),
    ] {
        take_step(&mut record, step, at(elapsed)).unwrap();
        assert_eq!(
            (record.action.evidence.is_some(), record.action.can_be_compensated()),
            (is_kept, is_kept)
        );
    }
    assert!(take_step(&mut record, renewal(), at(maximum * 2)).is_err());
    assert!(record.action.approvals.len() == 2 && record.forget_at > Some(at(maximum * 3).moment));
}

#[test]
fn a_command_that_is_stopped_is_cancelled_unless_it_succeeded_first() {
    for (end, state) in [(End::Exited(143), Cancelled), (End::Exited(0), Succeeded), (End::Unknown, Unknown)]
    {
        let mut record = requested(Risk::Medium);
        for step in [launch(), Step::Cancel { by: Some("ada".into()), reason: None }, finished(end)] {
            take_step(&mut record, step, at(Duration::ZERO)).unwrap();
        }
        assert_eq!((record.action.state, record.action.can_be_compensated()), (state, true));
    }
}

#[test]
fn whoever_amends_an_action_cannot_approve_it_where_policy_wants_someone_else() {
    let mut record = requested(Risk::High);
    record.action.amends = Some(Amendment { action: ActionId::from_random([4; 8]), by: "ada".into() });
    take_step(&mut record, prepared(), at(Duration::ZERO)).unwrap();
    assert_eq!(
        take_step(&mut record, approval("ada", 1, ""), at(Duration::ZERO)).unwrap_err().kind,
        ErrorKind::Forbidden
    );
    assert!(take_step(&mut record, approval("bo", 1, ""), at(Duration::ZERO)).is_ok());
}

fn held_request() -> Record {
    let url = format!("https://pay.test/v1/refunds?key={SECRET}");
    let request = HttpRequest { method: "POST".into(), url, ..HttpRequest::default() };
    drafted_at_boundary(Work::Request(ExactRequest::new(
        request.with_body(format!(r#"{{"token":"{SECRET}"}}"#).as_bytes()),
    )))
}

#[test]
fn in_any_order_of_steps_a_held_request_is_sent_at_most_once_and_only_while_its_approval_is_valid() {
    const WINDOW: Duration = Duration::from_secs(150);
    let steps = prop_oneof![
        3 => Just(Step::Ask { earlier: Vec::new() }),
        3 => Just(Step::AwaitRetry(WINDOW)),
        1 => Just(Step::Allow(None)),
        1 => Just(finished(End::Answered(200))),
        8 => any_step().prop_filter("of a command", |step| !matches!(step, Step::Prepared(_) | Step::Drifted(_) | Step::Postponed(_))),
    ];
    let held = held_request();
    let sent_after_a_wait = std::cell::Cell::new(0);
    proptest!(seeded(600), |(steps in prop::collection::vec((steps, any_pause()), 10..60))| {
        let mut record = held.clone();
        let mut elapsed = Duration::ZERO;
        let mut is_approved = false;
        let mut valid_until = None;
        let mut sends = 0;
        for (step, pause) in steps {
            elapsed += pause;
            if take_step(&mut record, step.clone(), at(elapsed)).is_err() {
                continue;
            }
            match step {
                Step::Approve { .. } => is_approved = true,
                Step::AwaitRetry(window) => prop_assert!(valid_until.replace(elapsed + window).is_none()),
                Step::Launch { .. } if record.launch.is_some() => {
                    sends += 1;
                    prop_assert!(sends == 1 && is_approved && valid_until.is_none_or(|end| elapsed < end));
                    sent_after_a_wait.set(sent_after_a_wait.get() + u32::from(valid_until.is_some()));
                }
                _ => {}
            }
            let is_kept = serde_json::to_string(&record).unwrap().contains(SECRET);
            prop_assert_eq!(is_kept, !record.action.state.has_ended());
            prop_assert!(!serde_json::to_string(&record.view(Audience::Anyone)).unwrap().contains(SECRET));
        }
    });
    assert!(sent_after_a_wait.get() > 10);
}

#[test]
fn of_two_approvals_of_a_connection_the_shorter_stands_and_it_ends_on_time() {
    let mut record = drafted_at_boundary(Work::Connect("db.test:5432".into()));
    record.action.approvals_needed = 2;
    let mut take =
        |step, elapsed| take_step(&mut record, step, at(elapsed)).map(|_| record.action.clone()).unwrap();
    let allow = |by: &str, limit| Step::Approve {
        by: by.into(),
        revision: 1,
        confirm: None,
        note: None,
        scope: Scope { epoch: 0, allow_for: Some(limit) },
    };
    take(Step::Ask { earlier: Vec::new() }, Duration::ZERO);
    take(allow("ada", units::Limit::After(DELAY)), Duration::ZERO);
    let approved = take(allow("bo", units::Limit::Never), Duration::ZERO);
    assert_eq!(approved.connection.unwrap().scope(), "allowed for 5m");
    take(Step::Allow(Some(DELAY)), Duration::ZERO);
    assert_eq!(take(Step::Restarted, DELAY / 2).state, Running);
    assert_eq!(take(Step::Tick, DELAY).state, Succeeded);
}
