use std::sync::LazyLock;

use proptest::prelude::*;

use super::*;
use crate::gate::InForce;
use crate::gate::policy::classify::Policy;
use crate::gate::records::webhooks::news;
use crate::gate::workflow::intake::{Asked, draft};
use crate::model::config::Config;
use crate::model::units::DAY;

const SECRET: &str = "hunter2hunter2";
const DELAY: Duration = Duration::from_secs(300);
const PEOPLE: [&str; 3] = ["asker", "ada", "bo"];

fn at(elapsed: Duration) -> Now {
    Now { date: Timestamp::default() + elapsed, moment: Moment::default() + elapsed }
}

fn requested(risk: Risk) -> Record {
    static RECORDS: LazyLock<Vec<Record>> = LazyLock::new(|| {
        let policy = Policy::extended(b"approvers = { critical = 2 }\nself_approval = false").unwrap();
        let rules = InForce { policy, digest: Digest::of(b""), fault: None };
        let record = |&risk| {
            let request = ActRequest {
                command: vec![format!("echo password={SECRET}")],
                compensate: Some(format!("echo token={SECRET}")),
                risk: Some(risk),
                ..ActRequest::default()
            };
            let name = FullName { namespace: Name::default(), name: "billing".parse().unwrap() };
            let asked = Asked {
                request,
                by: PEOPLE[0].into(),
                vm_id: VmId::from_random([1; 8]),
                name,
                lineage: vec![],
            };
            draft(asked, &rules, &Config::default(), at(Duration::ZERO)).unwrap()
        };
        Risk::ALL.iter().map(record).collect()
    });
    RECORDS[risk as usize].clone()
}

fn prepared() -> Input {
    let (summary, preview, exit_code, stdout, stderr, dropped_bytes, changes, connections) =
        Default::default();
    let outcome = DryRunOutcome::Passed;
    let dry_run = DryRun {
        hidden_bytes: 0,
        outcome,
        summary,
        preview,
        exit_code,
        stdout,
        stderr,
        dropped_bytes,
        changes,
        connections,
    };
    let (gathered_at, restored_ms, scripts, drift) = Default::default();
    let evidence = Evidence {
        gathered_at,
        snapshot: SnapshotId::from_random([2; 8]),
        restored_ms,
        dry_run,
        scripts,
        drift,
        files_read: Vec::new(),
        more_files_read: 0,
        unobserved: Vec::new(),
    };
    Input::Prepared(Box::new(Prepared { evidence, bindings: vec![], undo_bindings: vec![], earlier: vec![] }))
}

fn approval(by: &str, revision: u32, confirm: &str) -> Input {
    let request = ApproveRequest { revision: Some(revision), confirm: Some(confirm.into()), note: None };
    Input::Approve { by: by.into(), request }
}

fn launch() -> Input {
    Input::Launch { epoch: 0, snapshot: None }
}

fn finished(end: End) -> Input {
    Input::Finished(Box::new(Outcome { end, ..Outcome::default() }))
}

/// Weighted so that many runs get far.
fn any_input() -> impl Strategy<Value = Input> {
    let person = || prop::sample::select(&PEOPLE[..]);
    let ends = vec![End::Exited(0), End::Exited(1), End::NotStarted, End::Unknown];
    let words = prop::sample::select(&["billing", "billing", "billing", "y"][..]);
    let snapshot = SnapshotId::from_random([3; 8]);
    prop_oneof![
        12 => Just(prepared()),
        60 => (person(), 1..3u32, words).prop_map(|(by, revision, word)| approval(by, revision, word)),
        20 => Just(Input::Tick),
        14 => Just(launch()),
        12 => prop::sample::select(ends).prop_map(finished),
        8 => Just(Input::Compensate { by: "ada".into(), epoch: 0 }),
        5 => Just(Input::Restarted),
        3 => Just(Input::Drifted { snapshot, detail: String::new() }),
        3 => Just(Input::Postponed(String::new())),
        1 => prop_oneof![
            Just(Input::Abandoned(String::new())),
            Just(Input::Deny { by: "ada".into(), reason: None }),
            Just(Input::Cancel { by: None, reason: None }),
        ],
        1 => person().prop_map(|by| Input::Merge { by: by.into(), key: None }),
        1 => Just(Input::Renew { by: "ada".into(), keep: DAY }),
    ]
}

fn any_pause() -> impl Strategy<Value = Duration> {
    prop_oneof![200 => 0..3u64, 40 => 100..200u64, 1 => Just(4000), 1 => Just(400 * 86_400)]
        .prop_map(Duration::from_secs)
}

#[test]
fn in_any_order_of_inputs_a_command_starts_at_most_once_and_only_as_it_was_approved() {
    let reached = std::cell::RefCell::new(std::collections::BTreeSet::new());
    let runs = (prop::sample::select(Risk::ALL), prop::collection::vec((any_input(), any_pause()), 20..120));
    proptest!(seeded(400), |((risk, inputs) in runs)| {
        let (mut record, mut elapsed) = (requested(risk), Duration::ZERO);
        // Kept apart from the record, so that it is not the machine that vouches for itself.
        let (mut agreed, mut agreed_at, mut starts, mut undo_may_have_worked) = (Vec::new(), elapsed, 0, false);
        for (input, pause) in inputs {
            elapsed += pause;
            let before = record.clone();
            if record.step(input.clone(), at(elapsed)).is_err() {
                prop_assert_eq!(&record, &before);
                continue;
            }
            let (was, is) = (before.action.state, record.action.state);
            match input {
                Input::Approve { by, request } => {
                    prop_assert!(by != "asker" && !agreed.contains(&by));
                    prop_assert_eq!(request.revision, Some(before.action.revision));
                    prop_assert!(risk < Risk::Critical || request.confirm.unwrap() == "billing");
                    prop_assert!(Some(at(elapsed).date) < before.action.expires_at);
                    agreed.push(by);
                    agreed_at = elapsed;
                }
                Input::Drifted { .. } | Input::Postponed(_) => agreed.clear(),
                Input::Launch { .. } => {
                    starts += 1;
                    prop_assert!(starts == 1 && !was.has_ended());
                    prop_assert!(agreed.len() >= [0, 0, 1, 2][risk as usize]);
                    prop_assert!(risk < Risk::Critical || elapsed >= agreed_at + DELAY);
                    prop_assert!(risk < Risk::High || record.action.evidence.is_some());
                }
                Input::Compensate { .. } => {
                    prop_assert!(starts == 1 && was.has_ended() && !undo_may_have_worked && record.undo.is_some());
                    undo_may_have_worked = true;
                }
                Input::Finished(outcome) if was.has_ended() => {
                    undo_may_have_worked = matches!(outcome.end, End::Exited(0) | End::Unknown);
                }
                _ => {}
            }
            prop_assert!(!was.has_ended() || is == was || is == Compensated);
            let can_still_run = record.action.is_open() || record.action.can_be_compensated();
            prop_assert_eq!(serde_json::to_string(&record).unwrap().contains(SECRET), can_still_run);
            let told = news(&before, &record);
            prop_assert!(told.iter().all(|it| !it.data.to_string().contains(SECRET)));
            prop_assert_eq!(told.is_some_and(|it| it.topic == Topic::ApprovalNeeded), is == Pending && was != Pending);
            reached.borrow_mut().extend((risk == Risk::Critical).then_some(is));
        }
    });
    assert_eq!(Vec::from_iter(reached.take()), ActionState::ALL);
}

fn approved_critical() -> Record {
    let mut record = requested(Risk::Critical);
    for input in [prepared(), approval("ada", 1, "billing"), approval("bo", 1, "billing")] {
        record.step(input, at(Duration::ZERO)).unwrap();
    }
    record
}

#[test]
fn after_an_outage_a_delay_can_still_be_cancelled_and_a_stale_approval_runs_nothing() {
    let (mut record, back) = (approved_critical(), DELAY * 2);
    for (input, elapsed, state) in [
        (Input::Restarted, back, Delayed),
        (Input::Tick, back + DELAY_AFTER_RESTART / 2, Delayed),
        (Input::Tick, back + DELAY_AFTER_RESTART, Running),
    ] {
        record.step(input, at(elapsed)).unwrap();
        assert_eq!(record.action.state, state);
    }
    for mut record in [approved_critical(), record] {
        record.step(Input::Restarted, at(DAY)).unwrap();
        assert_eq!(record.action.state, Expired);
    }
}

#[test]
fn evidence_lasts_the_retention_maximum_from_its_renewal_and_the_approval_record_longer() {
    let (mut record, maximum) = (approved_critical(), Config::default().retention.maximum.0);
    for input in [Input::Tick, launch(), finished(End::Exited(0))] {
        record.step(input, at(DELAY)).unwrap();
    }
    let renewal = || Input::Renew { by: "ada".into(), keep: maximum };
    for (input, elapsed, is_kept) in [
        (Input::Tick, maximum, true),
        (renewal(), maximum, true),
        (Input::Tick, maximum * 2 - DAY, true),
        (Input::Tick, maximum * 2, false),
    ] {
        record.step(input, at(elapsed)).unwrap();
        assert_eq!(
            (record.action.evidence.is_some(), record.action.can_be_compensated()),
            (is_kept, is_kept)
        );
    }
    assert!(record.step(renewal(), at(maximum * 2)).is_err());
    assert!(record.action.approvals.len() == 2 && record.forget_at > Some(at(maximum * 3).moment));
}
