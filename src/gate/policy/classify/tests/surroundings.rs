//! How a verdict depends on where a command runs, and on what a checkpoint can undo there.

use super::*;
use Risk::{Critical, High, Low, Medium};

fn coding() -> Policy {
    policy("profile = 'coding'")
}

fn started_in(directory: &str) -> Surroundings<'_> {
    Surroundings { directory, ..in_workspace() }
}

fn given(stdin: Stdin<'_>) -> Surroundings<'_> {
    Surroundings { stdin, ..in_workspace() }
}

/// Fails with a list of the lines whose verdict is not as expected.
#[track_caller]
fn assert_each(
    policy: &Policy,
    surroundings: &Surroundings,
    lines: &[&str],
    is_expected: impl Fn(&Verdict) -> bool,
) {
    let mut faults = Vec::new();
    for line in lines {
        let verdict = policy.classify(surroundings, &[line.to_string()]).unwrap();
        if !is_expected(&verdict) {
            faults.push(format!("{line}: {verdict:?}"));
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

fn rated(risk: Risk) -> impl Fn(&Verdict) -> bool {
    move |verdict| verdict.risk == risk
}

fn is_medium_with_checkpoint(verdict: &Verdict) -> bool {
    verdict.risk == Medium && !verdict.needs_full_snapshot
}

fn is_medium_with_snapshot(verdict: &Verdict) -> bool {
    verdict.risk == Medium && verdict.needs_full_snapshot
}

#[test]
fn resolving_a_path_is_lexical() {
    for (path, resolved) in
        [("c/./d/", "/a/b/c/d"), ("../../..", "/"), ("/x//../y", "/y"), ("~/c", "/a/b/~/c"), ("", "/a/b")]
    {
        assert_eq!(resolve("/a/b", path), resolved);
    }
}

#[test]
fn a_change_in_a_system_directory_is_high() {
    let lines = [
        "echo x >> hosts",
        "rm hosts",
        "tar xf /tmp/a.tar",
        "make",
        "git clean -f",
        "/tmp/a.sh",
        "frob",
        "python -c 1",
    ];
    for directory in ["/etc", "/var", "/.torpor", "/usr/lib/a"] {
        let names_no_path = &lines[2..];
        let lines = if directory == "/var" { names_no_path } else { &lines[..] };
        assert_each(&Policy::builtin(), &started_in(directory), lines, rated(High));
        assert_each(&coding(), &started_in(directory), lines, rated(High));
    }
}

#[test]
fn a_system_directory_does_not_raise_what_leaves_it_alone() {
    let etc = started_in("/etc");
    assert_each(
        &coding(),
        &etc,
        &["cat hosts", "awk '$1 > 3 {print \"a\"}' hosts", "ls 2>/dev/null"],
        rated(Low),
    );
    let lines =
        ["cp hosts /workspace", "cat hosts > /tmp/a", "cd /workspace && make", "tar xf a.tar -C /tmp"];
    assert_each(&coding(), &etc, &lines, rated(Medium));
}

#[test]
fn a_reason_says_where_a_relative_path_leads() {
    let verdict = Policy::builtin().classify(&started_in("/etc"), &["echo x >> hosts".into()]).unwrap();
    assert_eq!(verdict.reason, "`/etc/hosts` is part of the system");
}

#[test]
fn work_outside_the_workspace_needs_a_full_snapshot_in_both_profiles() {
    for policy in [Policy::builtin(), coding()] {
        assert_each(&policy, &started_in("/usr/src/app"), &["make", "echo a > b"], is_medium_with_snapshot);
        let lines = [
            "touch /opt/a",
            "echo a > ~/b",
            "echo a > $F",
            "cd /srv && make",
            "make -C /srv",
            "dd if=a of=/opt/b",
        ];
        assert_each(&policy, &in_workspace(), &lines, is_medium_with_snapshot);
        let lines =
            ["make", "touch /tmp/a", "cd /tmp && make", "cp /opt/a . 2>/dev/null", "ls /opt | tee >(wc) a"];
        assert_each(&policy, &in_workspace(), &lines, is_medium_with_checkpoint);
    }
}

#[test]
fn a_read_needs_no_snapshot() {
    assert_each(
        &coding(),
        &started_in("/opt"),
        &["ls", "sqlite3 a.db 'select 1'", "curl localhost"],
        |verdict| !verdict.needs_full_snapshot,
    );
}

#[test]
fn coding_runs_changes_in_the_workspace_behind_a_checkpoint() {
    let lines = [
        "rm -rf build",
        "chmod +x run.sh && ./run.sh",
        "python -c 'print(1)'",
        "git reset --hard",
        "find . -name '*.pyc' -delete",
        "echo a > .git/hooks/pre-commit",
        "sqlite3 dev.db 'delete from t'",
        "sqlite3 dev.db < up.sql",
        "sqlite3 dev.db '.read migrations/drop_payments.sql'",
    ];
    assert_each(&coding(), &in_workspace(), &lines, is_medium_with_checkpoint);
}

#[test]
fn coding_runs_changes_elsewhere_in_the_guest_behind_a_full_snapshot() {
    let lines = [
        "rm -rf /opt/a",
        "rm -rf ~/.cache",
        "rm -rf /tmp/a",
        "cd /tmp && ./run.sh",
        "git -C /srv/a reset --hard",
        "kill 7",
        "apt-get remove jq",
        "docker exec web rm -rf data",
        "sqlite3 /srv/a.db 'drop table t'",
        "sqlite3 dev.db \"attach '/srv/a.db' as a; delete from a.t\"",
        "python -c \"import sqlite3; sqlite3.connect('a.db').execute('delete from t')\"",
        "python -c \"import shutil; shutil.rmtree('/srv/a')\"",
        "curl -X DELETE localhost:5000/items/1",
        "psql -h localhost -c 'drop table t'",
        "mysql -h 127.0.0.1 -e 'drop table t'",
        "mongosh mongodb://localhost/a --eval 'db.t.drop()'",
        "redis-cli flushall",
    ];
    assert_each(&coding(), &in_workspace(), &lines, is_medium_with_snapshot);
}

#[test]
fn a_tilde_is_the_users_home() {
    let lines = ["rm -rf ~/a", "rm -rf $HOME/a"];
    assert_each(
        &coding(),
        &Surroundings { home: "/workspace", ..in_workspace() },
        &lines,
        is_medium_with_checkpoint,
    );
    assert_each(&coding(), &Surroundings { home: "/var/lib/app", ..in_workspace() }, &lines, rated(High));
}

#[test]
fn a_forwarded_port_is_not_local() {
    let forwarding = Surroundings { forwarded_ports: &[80, 3306, 5000, 5432, 6379, 27017], ..in_workspace() };
    let lines = [
        "curl -X DELETE localhost:5000/items/1",
        "curl -X DELETE http://localhost/items/1",
        "psql -h localhost -c 'drop table t'",
        "psql postgres://localhost/a -c 'drop table t'",
        "psql 'postgres://localhost:1/a?port=5432' -c 'drop table t'",
        "mysql -h localhost -P 5000 -e 'drop table t'",
        "mongosh --host localhost --eval 'db.t.drop()'",
        "redis-cli flushall",
    ];
    assert_each(&coding(), &forwarding, &lines, rated(Critical));
    assert_each(&coding(), &forwarding, &["python a.py http://localhost:5000"], rated(High));
    let lines = ["curl -X DELETE localhost:5001/a", "psql -h localhost -p 5433 -c 'drop table t'"];
    assert_each(&coding(), &forwarding, &lines, rated(Medium));
}

#[test]
fn money_and_messages_are_lowered_only_where_nothing_can_leave() {
    let lines = [
        "curl -d a=1 localhost:8000/refunds",
        "curl -d action=send localhost:8000/a",
        "redis-cli publish a b",
        "psql -h localhost -c 'select refund_order(1)'",
    ];
    let closed = Surroundings { has_egress: false, ..in_workspace() };
    assert_each(&coding(), &in_workspace(), &lines, rated(Critical));
    assert_each(&coding(), &closed, &lines, is_medium_with_snapshot);
    assert_each(&coding(), &closed, &["curl -d a=1 example.com/refunds"], rated(Critical));
    assert_each(&coding(), &Surroundings { forwarded_ports: &[25], ..closed }, &lines, rated(Critical));
}

#[test]
fn a_local_client_does_not_make_the_commands_in_it_local() {
    let lines = [
        "sqlite3 dev.db '.shell psql -c \"drop table t\"'",
        "psql -h localhost -c '\\! mysql -e \"drop table t\"'",
        "psql -h localhost -c \"select dblink_exec('host=db', 'drop table t')\"",
        "psql -h localhost -c '\\c shop app db' -c 'drop table t'",
        "sqlite3 dev.db 'delete from t'; psql -c 'drop table t'",
        "mongosh --host localhost --eval 'connect(\"db/a\").t.drop()'",
        "python -c \"import sqlite3, os; sqlite3.connect('a'); os.system('dropdb a')\"",
        "python -c \"import sqlite3, m; sqlite3.connect('a'); m.connect().execute('drop table t')\"",
    ];
    assert_each(&coding(), &in_workspace(), &lines, rated(Critical));
}

#[test]
fn a_users_own_entries_are_lowered_only_if_they_opt_in() {
    let policy = policy(
        r#"
        profile = "coding"
        rule = [
          { command = "redis-cli", risk = "high" },
          { command = "tidy", risk = "high", local = true },
          { command = "sweep", risk = "high", local = "directory" },
        ]
        pattern = [
          { in = "sql", find = "ledger", risk = "high", reason = "touches the ledger" },
          { in = "sql", find = "drafts", risk = "critical", effect = "data", reason = "touches drafts" },
          { in = "path", find = "^/srv/keep", risk = "high", reason = "must be kept" },
        ]
        words.reaches_out = "ledger"
        "#,
    );
    let lines = [
        "redis-cli del a",
        "sqlite3 a.db 'delete from ledger'",
        "sqlite3 a.db < ledger.sql",
        "rm -r /srv/keep",
    ];
    assert_each(&policy, &in_workspace(), &lines, rated(High));
    assert_each(
        &policy,
        &in_workspace(),
        &["sweep", "sqlite3 a.db 'delete from drafts'"],
        is_medium_with_checkpoint,
    );
    assert_each(&policy, &in_workspace(), &["tidy"], is_medium_with_snapshot);
}

#[test]
fn reading_another_process_is_high_from_its_own_directory() {
    for policy in [Policy::builtin(), coding()] {
        assert_each(
            &policy,
            &started_in("/proc/7"),
            &["cat environ", "wc < mem", "grep -r KEY", "cat *"],
            rated(High),
        );
        assert_each(
            &policy,
            &started_in("/proc/7"),
            &["cat cmdline", "ls -l", "grep mem status"],
            rated(Low),
        );
    }
}

#[test]
fn input_is_rated_as_the_code_that_it_becomes() {
    let policy = Policy::builtin();
    assert_each(&policy, &given(Stdin::Text("drop table t;")), &["psql", "sqlite3 a.db"], rated(Critical));
    assert_each(&policy, &given(Stdin::Text("select 1;")), &["psql", "sqlite3 a.db"], rated(Low));
    assert_each(&policy, &given(Stdin::Text("dropdb a")), &["sh", "cat > a.sh; sh a.sh"], rated(Critical));
    assert_each(&policy, &given(Stdin::Unknown), &["sh", "psql", "sqlite3 a.db"], rated(High));
}

#[test]
fn input_that_is_only_data_leaves_the_tier_alone() {
    let long = "drop table t;\n".repeat(4600);
    let many_commands = "wc; ".repeat(100);
    for stdin in [Stdin::Text("dropdb a\0"), Stdin::Text(&long), Stdin::Unknown] {
        assert_each(&Policy::builtin(), &given(stdin), &["wc", &many_commands], rated(Low));
        assert_each(
            &Policy::builtin(),
            &given(stdin),
            &["cat > f", "tee f", "patch -p1", "git apply"],
            rated(Medium),
        );
    }
}

#[test]
fn a_file_write_is_rated_by_its_path() {
    let write = |directory, path| coding().classify_write(&started_in(directory), path).unwrap();
    assert!(is_medium_with_checkpoint(&write("/etc", "/workspace/a")));
    assert!(is_medium_with_checkpoint(&write("/workspace", "-")));
    assert!(is_medium_with_snapshot(&write("/workspace", "../opt/a")));
    let hosts = write("/etc", "hosts");
    assert_eq!((hosts.risk, hosts.approvers), (High, 1));
}

#[test]
fn programs_are_those_looked_up_on_the_guests_path() {
    for (line, programs) in [
        ("cd /workspace && pay 1; echo a | pay 2", &["pay"][..]),
        ("sudo env A=1 sh -c 'make $(nproc)'", &["sudo", "env", "sh", "nproc", "make"]),
        ("ssh host uptime; docker exec web id; /bin/ls; ./a; $X", &["ssh", "docker"]),
        ("python3 -m pytest; find . -delete -exec wc {} +", &["python3", "find", "wc"]),
        ("f() { ls; }; f | xargs echo", &["ls", "xargs", "echo"]),
    ] {
        assert_eq!(verdict(&Policy::builtin(), line).programs, programs, "{line}");
    }
}

#[test]
fn scripts_start_at_the_directory() {
    let verdict =
        Policy::builtin().classify(&started_in("/srv/a"), &["./b; sh ../c ; sh ~/d".into()]).unwrap();
    assert_eq!(verdict.scripts, ["/srv/a/b", "/srv/c", "/root/d"]);
}

#[test]
fn a_part_is_hidden_before_it_is_shortened_or_escaped() {
    let secret = format!("\u{202e}{}", "s".repeat(80));
    let hide = |part: &str| part.replace(&secret, "[hidden]");
    let surroundings = Surroundings { hide: &hide, ..in_workspace() };
    let verdict = Policy::builtin().classify(&surroundings, &[format!("echo a > {secret}")]).unwrap();
    assert_eq!(verdict.reason, "`> [hidden]` writes a file");
}
