//! Made-up actions, for the tests of this module and of what lays it out.

use serde_json::{Value, json};

use crate::model::*;

/// Built from the fields that version 0.1.0 had, as a record of that version is.
pub fn file(change: &str, path: &str) -> FileChange {
    serde_json::from_value(json!({"path": path, "change": change, "detail": ""})).unwrap()
}

pub fn files(change: &str, directory: &str, ending: &str, amount: usize) -> Vec<FileChange> {
    (0..amount).map(|number| file(change, &format!("{directory}part{number:03}{ending}"))).collect()
}

pub fn changes(mut files: Vec<FileChange>) -> FileChanges {
    files.sort_by(|first, second| first.path.cmp(&second.path));
    FileChanges { files, ..FileChanges::default() }
}

pub fn script(path: &str, kind: ScriptKind, text: Option<&str>) -> Script {
    let digest = Some("5f1c".into());
    Script { path: path.into(), kind, ran: true, digest, text: text.map(Into::into), ..Script::default() }
}

/// A pending action whose dry run passed with these changes.
pub fn pending(command: &str, changes: FileChanges) -> Action {
    let at = |seconds: u64| Timestamp::from_millis(1_800_000_000_000 - 480_000 + seconds * 1000);
    let evidence: Value = json!({
        "gathered_at": at(5), "snapshot": "snap-000000000001", "restored_ms": 91.0, "scripts": [],
        "dry_run": {
            "outcome": "passed", "summary": "passed", "exit_code": 0, "stdout": "", "stderr": "",
            "dropped_bytes": 0, "connections": [], "changes": changes,
        },
    });
    let action = json!({
        "id": "act-000000000001", "vm": "billing-bot", "vm_id": "vm-000000000001", "namespace": "default",
        "risk": "high", "risk_reason": "it runs a script", "state": "pending", "command": command,
        "requested_by": "agent", "created_at": at(0), "expires_at": at(3600), "snapshot": "snap-000000000001",
        "stdout": "", "stderr": "", "revision": 1, "approvals_needed": 1, "evidence": evidence,
    });
    serde_json::from_value(action).unwrap()
}

pub fn evidence_of(action: &mut Action) -> &mut Evidence {
    action.evidence.as_mut().unwrap()
}

/// A script that edits 40 files and deletes a database.
pub fn tidy() -> Action {
    let mut edits = files("modified", "/workspace/app/", ".py", 40);
    for (number, edit) in edits.iter_mut().enumerate() {
        edit.diff = Some(format!("@@ -1,2 +1,2 @@\n import os\n-limit = {number}\n+LIMIT = {number}\n"));
    }
    edits.push(FileChange { detail: "48 MiB".into(), ..file("deleted", "/workspace/data/customers.db") });
    let mut action = pending("./tidy.sh", changes(edits));
    action.cwd = Some("/workspace".into());
    action.user = Some("root".into());
    action.reason = Some("constants should be in capitals".into());
    let evidence = evidence_of(&mut action);
    evidence.scripts = vec![
        script("/bin/sed", ScriptKind::Binary, None),
        script("/usr/lib/python3/shutil.py", ScriptKind::Library, None),
        script("/workspace/tidy.sh", ScriptKind::Script, Some("#!/bin/sh\n. ./lib.sh\nrename_all\nclean\n")),
        script("/workspace/lib.sh", ScriptKind::Script, Some("clean() {\n\trm -f data/*.db\n}\n")),
    ];
    evidence.files_read = vec!["/workspace/settings.toml".into()];
    evidence.dry_run.stdout = "renamed 40 constants\n".into();
    action
}

/// A pending action with every alarm that one can have, and every kind of change.
pub fn alarming() -> Action {
    let mut action = tidy();
    action.command = format!("./tidy.sh {}; echo finished", "--and-so-on ".repeat(60));
    action.revision = 2;
    action.hidden_bytes = 12;
    action.detail = Some("/workspace/lib.sh changed after the evidence was gathered".into());
    action.warnings =
        vec!["policy.toml was refused, so its last good copy applies".into(), "it is late".into()];
    action.earlier = vec![EarlierRun {
        action: ActionId::parse("act-000000000007").unwrap(),
        vm: "billing-bot-2".parse().unwrap(),
        state: ActionState::Succeeded,
        started_at: Timestamp::from_millis(1_800_000_000_000 - 7_200_000),
    }];
    let evidence = evidence_of(&mut action);
    evidence.drift = Some(changes(vec![file("modified", "/workspace/lib.sh")]));
    evidence.unobserved =
        vec!["the dry run stopped at the network, so what would run after that is unknown".into()];
    evidence.scripts[3].missing = Some("only the first 1 MiB of 3 MiB is shown".into());
    evidence.scripts.push(script("/workspace/bin/pay", ScriptKind::Binary, None));
    evidence.dry_run.dropped_bytes = 4096;
    let files_changed = &mut evidence.dry_run.changes.files;
    files_changed.extend(files("deleted", "/workspace/logs/", ".log", 200));
    files_changed.extend([
        file("deleted", "/workspace/vault/"),
        file("deleted", "/workspace/vault/key"),
        file("modified", "/etc/hosts"),
        FileChange {
            losses: vec!["the table users, with 90 rows".into()],
            ..file("modified", "/workspace/app.db")
        },
        FileChange { permissions: Some("mode 600 to 644".into()), ..file("modified", "/workspace/.env") },
    ]);
    action
}

/// `tidy` after a real run that differed from its dry run.
pub fn surprising() -> Action {
    let mut action = tidy();
    let lost = FileChange { unpredicted: true, ..file("deleted", "/workspace/data/orders.db") };
    let only_predicted = vec!["/workspace/data/customers.db".into()];
    action.changes = Some(FileChanges { only_predicted, ..changes(vec![lost]) });
    action.state = ActionState::Succeeded;
    action.exit_code = Some(0);
    action.started_at = Some(action.created_at);
    action.ended_at = Some(action.created_at);
    action.approvals =
        vec![Approval { by: "ada".into(), at: action.created_at, note: Some("we have a backup".into()) }];
    action.stdout = "token=[redacted]\n".into();
    action.output_redacted = true;
    action.output_hidden_bytes = 20;
    action
}
