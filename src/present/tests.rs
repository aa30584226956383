use proptest::prelude::*;
use proptest::sample::select;

use super::fixtures::*;
use super::*;
use crate::model::*;

fn lines(items: Vec<Item>) -> Vec<String> {
    items.iter().map(|item| format!("{}: {}", item.label, item.text)).collect()
}

fn sum(path: &str, change: FileChangeKind, count: u64) -> DirectoryChanges {
    DirectoryChanges { path: path.into(), change, count, permissions: 0, unpredicted: false }
}

#[test]
fn the_summary_puts_the_worst_kind_of_change_first() {
    assert_eq!(
        lines(summary(&evidence_of(&mut alarming()).dry_run.changes)),
        [
            "deleted: 202 files, 1 directory: data/customers.db, all of vault/, 200 in logs/",
            "data lost: app.db loses the table users, with 90 rows",
            "permissions: 1 file: .env (mode 600 to 644)",
            "outside: 1 file: /etc/hosts (modified)",
            "edits: 40 modified in app/",
        ]
    );
}

#[test]
fn a_deleted_directory_is_named_before_many_scattered_files_and_databases() {
    let mut deleted = vec![file("deleted", "/workspace/vault/")];
    for number in 0..50 {
        deleted.push(file("deleted", &format!("/workspace/a{number}/notes.txt")));
        deleted.push(file("deleted", &format!("/workspace/a{number}/x.db")));
        deleted.push(file("deleted", &format!("/workspace/a{number}/__pycache__/")));
    }
    assert_eq!(
        summary(&changes(deleted))[0].text,
        "100 files, 51 directories: a0/x.db, a1/x.db, a10/x.db, all of vault/, a0/notes.txt, a1/notes.txt, \
         and 145 more"
    );
}

#[test]
fn changes_that_are_summed_by_directory_count_as_listed_ones_do() {
    let directories = vec![
        sum("/workspace/logs/", FileChangeKind::Deleted, 200),
        sum("/workspace/vault/", FileChangeKind::Deleted, 7),
        DirectoryChanges { permissions: 4, ..sum("/workspace/src/", FileChangeKind::Modified, 10) },
    ];
    assert_eq!(
        lines(summary(&FileChanges { directories, unlisted: 220, ..FileChanges::default() })),
        [
            "deleted: 207 files: 7 in vault/, 200 in logs/",
            "permissions: 4 files in src/",
            "edits: 6 modified in src/",
            "unlisted: 3 more files, which may include deletions",
        ]
    );
}

#[test]
fn no_change_is_told_apart_from_changes_that_were_not_looked_for() {
    let partial = FileChanges { within: Some("/workspace".into()), ..FileChanges::default() };
    assert_eq!(lines(summary(&partial)), ["changes: no file", "compared: only files under /workspace"]);
    let unknown = FileChanges { incomplete: Some("the guest went away".into()), ..FileChanges::default() };
    assert_eq!(lines(summary(&unknown)), ["changes: unknown"]);
}

#[test]
fn a_directory_that_only_starts_like_the_workspace_is_outside_it() {
    assert_eq!(summary(&changes(vec![file("added", "/workspace2/x")]))[0].label, "outside");
}

#[test]
fn a_released_record_still_shows_its_permission_changes() {
    let detail = "33 B, with other content, mode 644 to 777".into();
    let changes = changes(vec![FileChange { detail, ..file("modified", "/workspace/key") }]);
    assert_eq!(lines(summary(&changes)), ["permissions: 1 file: key (mode 644 to 777)"]);
}

#[test]
fn a_script_that_a_released_record_left_out_is_an_alarm() {
    let mut action = pending("./big.sh", FileChanges::default());
    evidence_of(&mut action).scripts = vec![script("/workspace/big.sh", ScriptKind::Script, None)];
    assert_eq!(lines(alarms(&action)), ["not shown: text of 1 script (big.sh)"]);
}

#[test]
fn system_programs_and_libraries_raise_no_alarm() {
    assert_eq!(alarms(&tidy()), []);
}

#[test]
fn each_kind_of_alarm_takes_one_line_with_the_worst_first() {
    assert_eq!(
        lines(alarms(&alarming())),
        [
            "asked again: /workspace/lib.sh changed after the evidence was gathered; drift in 1 file: lib.sh",
            "ran before: 1 time, last on billing-bot-2 (succeeded)",
            "redacted: 12 bytes of the command",
            "not shown: text of 1 script (lib.sh); the first 4 KiB of the dry run's output",
            "compiled: 1 program outside the system directories: bin/pay",
            "unobserved: the dry run stopped at the network, so what would run after that is unknown",
            "warning: 1 of 2: policy.toml was refused, so its last good copy applies",
        ]
    );
}

#[test]
fn a_warning_that_the_alarm_only_counts_is_in_the_brief() {
    assert!(lines(brief(&alarming()).context).contains(&"warning: it is late".to_owned()));
}

#[test]
fn whatever_is_hidden_or_cut_raises_an_alarm() {
    let faults: [fn(&mut Action); 11] = [
        |action| action.hidden_bytes = 1,
        |action| action.output_hidden_bytes = 1,
        |action| action.dropped_bytes = 1,
        |action| action.changes = Some(FileChanges { hidden_bytes: 1, ..FileChanges::default() }),
        |action| evidence_of(action).scripts[2].hidden_bytes = 1,
        |action| evidence_of(action).scripts[2].missing = Some("cut".into()),
        |action| evidence_of(action).dry_run.hidden_bytes = 1,
        |action| evidence_of(action).dry_run.changes.hidden_bytes = 1,
        |action| evidence_of(action).dry_run.changes.unlisted = 1,
        |action| evidence_of(action).dry_run.changes.incomplete = Some("cut".into()),
        |action| evidence_of(action).dry_run.changes.files[0].missing = Some("cut".into()),
    ];
    for (number, fault) in faults.into_iter().enumerate() {
        let mut action = tidy();
        fault(&mut action);
        assert_eq!(alarms(&action).len(), 1, "fault {number}");
    }
}

#[test]
fn after_the_run_the_alarms_say_where_it_differed_from_the_dry_run() {
    assert_eq!(
        lines(alarms(&surprising())),
        [
            "unpredicted: 1 file: data/orders.db (deleted)",
            "redacted: 20 bytes of the output",
            "not changed: only the dry run changed 1 file: data/customers.db",
        ]
    );
}

#[test]
fn after_the_run_the_summary_is_of_the_real_changes() {
    assert_eq!(
        lines(brief(&surprising()).effects),
        ["real run: succeeded", "deleted: 1 file: data/orders.db"]
    );
}

#[test]
fn scripts_come_first_and_deletions_lead_the_diffs() {
    let action = tidy();
    let groups = documents(&action);
    assert_eq!(groups[0].documents[0].name, "/workspace/tidy.sh");
    assert_eq!(groups[1].documents[0].heading(), "deleted /workspace/data/customers.db (48 MiB)");
}

#[test]
fn every_label_fits_its_column() {
    for action in [alarming(), surprising()] {
        let Brief { alarms, effects, terms, context, .. } = brief(&action);
        let history = history(&action).into_iter().flat_map(|section| section.items);
        for item in [alarms, effects, terms, context].into_iter().flatten().chain(history) {
            assert!(item.label.len() <= LONGEST_LABEL, "{}", item.label);
        }
    }
}

#[test]
fn a_rollback_names_the_riskiest_later_actions_and_counts_the_rest() {
    let ran = |risk| Action { risk, ..surprising() };
    let before = Action { ended_at: Some(Timestamp::default()), ..ran(Risk::Critical) };
    let mut actions = vec![ran(Risk::Medium); 11];
    actions.extend([ran(Risk::Low), ran(Risk::High), before, tidy()]);
    let lines = not_undone(&actions, tidy().created_at);
    assert_eq!(
        lines[0],
        "act-000000000001 (high, succeeded) ran since then, and is not run again: ./tidy.sh"
    );
    assert_eq!(lines[10..], ["2 more ran: torpor actions"]);
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn whatever_the_paths_a_deletion_leads_a_summary_of_bounded_length(
        listed in prop::collection::vec(
            ("(/workspace)?(/|/?[aé日]{1,30}|/logs){0,6}(\\.db|/)?", select(FileChangeKind::ALL)),
            0..60,
        ),
        count in any::<u64>(),
    ) {
        let files = listed.iter().map(|(path, change)| file(change.as_str(), path)).collect();
        let directories = vec![sum("/", FileChangeKind::Deleted, count), sum("", FileChangeKind::Deleted, count)];
        let items = summary(&FileChanges { directories, ..changes(files) });
        prop_assert_eq!(items[0].label, "deleted");
        prop_assert!(items.iter().all(|item| item.text.chars().count() < 700));
    }
}
