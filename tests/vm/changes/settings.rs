//! `set`, `rename`, and a fork with an exact name.

use std::net::TcpListener;

use serde_json::json;

use super::*;

const CREDENTIALS: &str = r#"
[credentials.first]
command = "echo one-$TORPOR_VM"
[credentials.second]
command = "echo two-$TORPOR_VM"
[credentials.broken]
command = "false"
"#;

#[test]
fn variables_and_credentials_change_in_a_running_or_sleeping_vm_all_together_or_not_at_all() {
    let home = Home::with_config(CREDENTIALS);
    home.ok(&["create", "a", "--env", "OLD=1", "--credential", "first"]);
    let keeper = home.start_keeper("a");
    let seen = || home.sh("a", "echo ${OLD-none} ${NEW-none} $(awk 1 /run/torpor/credentials/* 2>/dev/null)");

    let shown =
        home.json(&["set", "a", "--unenv", "OLD", "--env", "NEW=hush-hush", "--credential", "second"]);
    assert_eq!((&shown["variables"], &shown["credentials"]), (&json!(["NEW"]), &json!(["first", "second"])));
    assert_eq!(seen(), "none hush-hush one-a two-a");

    for (flag, value, cause) in [
        ("--credential", "broken", "its command failed"),
        ("--credential", "unknown", "there is no credential unknown"),
        ("--uncredential", "broken", "it has no credential broken"),
        ("--unenv", "OLD", "it has no variable"),
        ("--run", " ", "is empty"),
    ] {
        assert_says(&home.fails(&["set", "a", "--env", "NEW=other", flag, value]), cause);
    }
    let forwards = ["set", "a", "--forward", "443:127.0.0.1:1", "--forward", "443:127.0.0.1:2"];
    assert_says(&home.fails(&forwards), "port 443 cannot lead to both");
    assert_eq!(seen(), "none hush-hush one-a two-a");

    home.ok(&["set", "a", "--uncredential", "first"]);
    assert_eq!(seen(), "none hush-hush two-a");
    home.ok(&["hibernate", "a"]);
    let flags = ["set", "a", "--uncredential", "second", "--env", "OLD=2", "--run", "echo started with $OLD"];
    assert_eq!(home.json(&flags)["state"], "hibernated");
    assert_eq!(seen(), "2 hush-hush");
    eventually("the main command runs", || home.ok(&["logs", "a"]).contains("started with 2"));
    assert_eq!(home.ask_keeper("a"), keeper);

    let entries = json!(audited(&home, "set")).to_string();
    assert_says(&entries, "withdrawn=first");
    assert!(!entries.contains("hush-hush") && !home.show("a").to_string().contains("hush-hush"));
}

#[test]
fn a_renamed_vm_keeps_everything_but_its_name_and_a_fork_takes_the_name_that_it_is_given() {
    let home = Home::new();
    let id = home.json(&["create", "team/a"])["id"].clone();
    let keeper = home.start_keeper("team/a");
    let machine_id = home.sh("team/a", "cat /etc/machine-id");
    let identity = |vm: &str| home.sh(vm, "echo $(hostname) $(cat /etc/hostname /etc/machine-id)");

    assert_eq!(home.list(&["fork", "team/a", "--as", "child", "--hibernated"])[0]["name"], "child");
    assert_says(&home.fails(&["fork", "team/a", "--as", "child"]), "team/child already exists");
    assert_says(&home.fails(&["fork", "team/a", "--as", "twins", "--count", "2"]), "is for one child");
    assert_says(&home.fails(&["rename", "team/a", "child"]), "team/child already exists");
    assert_says(&home.fails(&["rename", "team/a", "other/b"]), "stays in its namespace");
    assert_eq!(home.list(&["ls"]).len(), 2);

    assert_eq!(home.json(&["rename", "team/a", "b"])["id"], id);
    assert_eq!(identity("team/b"), format!("b b {machine_id}"));
    assert_says(&home.fails(&["show", "team/a"]), "there is no VM");
    assert_eq!(home.show("team/child")["parent"], "b");

    // The old name is free again, and a sleeping VM learns its new one when it wakes.
    assert_eq!(home.json(&["rename", "team/child", "team/a"])["state"], "hibernated");
    home.kill_orchestrator();
    assert_eq!(home.sh("team/a", "hostname"), "a");
    assert_eq!(home.ask_keeper("team/b"), keeper);
    assert_eq!(audited(&home, "rename").len(), 3);

    home.ok(&["act", "team/b", "--risk", "high", "--no-wait", "--", "true"]);
    eventually("the action pins it", || home.show("team/b")["pinned"].is_string());
    assert_says(&home.fails(&["rename", "team/b", "c"]), "it is pinned");
}

#[test]
fn an_import_from_the_name_of_a_vm_asks_no_registry() {
    let mut home = Home::new();
    home.ok(&["create", "net"]);
    // Whatever the import tried to reach, it would come here.
    let proxy = TcpListener::bind("127.0.0.1:0").unwrap();
    proxy.set_nonblocking(true).unwrap();
    for name in ["https_proxy", "HTTPS_PROXY"] {
        home.env.push((name.into(), format!("http://{}", proxy.local_addr().unwrap())));
    }
    for name in ["no_proxy", "NO_PROXY"] {
        home.env.push((name.into(), String::new()));
    }
    let error = home.fails(&["image", "import", "x", "net"]);
    assert_says(&error, "torpor image commit x net");
    assert_says(&error, "docker://net");
    assert!(proxy.accept().is_err());
}
