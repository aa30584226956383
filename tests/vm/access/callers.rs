//! How callers are known, and the limits on what they send.

use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::process::Command;

use serde_json::json;

use super::http::{bearer, request};
use super::token;
use crate::common::{Home, TORPOR, skip_loudly};

#[test]
fn a_token_replaces_its_users_rights_until_it_is_revoked() {
    let home = Home::new();
    let secret = token(&home, "dana", "viewer", &["a", "b"]);
    let with = |token: &str, args: &[&str]| {
        let output = home.command(args).env("TORPOR_TOKEN", token).output().unwrap();
        (output.status.success(), String::from_utf8(output.stderr).unwrap())
    };
    assert!(home.fails(&["token", "create", "dana", "--role", "agent"]).contains("already exists"));
    assert!(with(&secret, &["token", "ls"]).1.contains("needs the role operator in every namespace"));
    for bad in ["", "torpor_0", "two\nlines", "é", &secret[..secret.len() - 1]] {
        assert!(with(bad, &["ls"]).1.contains("the token is not known here"), "{bad:?}");
    }
    assert_eq!(request(&home, "Authorization: Basic cm9vdDo=\r\n", "GET /v1/vms", "").status, 401);

    home.kill_orchestrator();
    assert!(with(&format!("{secret}\r\n"), &["ls"]).0);
    let listed = home.json(&["token", "ls"]);
    assert_eq!((&listed[0]["role"], &listed[0]["namespaces"]), (&json!("viewer"), &json!(["a", "b"])));
    let holds_secret = |bytes: &[u8]| String::from_utf8_lossy(bytes).contains(&secret[7..]);
    assert!(!holds_secret(listed.to_string().as_bytes()));
    assert!(!home.files("").iter().filter_map(|file| std::fs::read(file).ok()).any(|it| holds_secret(&it)));

    let mut events = request(&home, &bearer(&secret), "GET /v1/events", "");
    assert_eq!(events.next_event().unwrap()["type"], "overview");
    home.ok(&["token", "revoke", "dana"]);
    while events.next_event().is_some() {}
    assert!(!with(&secret, &["ls"]).0);
    home.kill_orchestrator();
    assert!(with(&secret, &["ls"]).1.contains("revoked"));
}

#[test]
fn a_caller_can_narrow_itself_to_an_agent_but_not_widen_itself_to_one() {
    let home = Home::new();
    let viewer = bearer(&token(&home, "dana", "viewer", &[]));
    let narrowed = request(&home, "Torpor-Role: agent\r\n", "GET /v1/caller", "").json();
    assert_eq!(narrowed["grants"], json!([{ "role": "agent", "namespaces": null }]));
    assert_eq!(request(&home, &format!("{viewer}Torpor-Role: agent\r\n"), "POST /v1/vms", "").status, 403);
    assert_eq!(
        request(&home, &format!("{viewer}Torpor-Role: operator\r\n"), "GET /v1/tokens", "").status,
        400
    );
}

#[test]
fn requests_past_the_limits_of_rate_size_and_nesting_are_refused() {
    let home = Home::with_config("[access]\nrequests_per_second = 1\n");
    let [eager, quiet] = ["eager", "quiet"].map(|name| bearer(&token(&home, name, "viewer", &[])));
    let refusal =
        (0..1000).map(|_| request(&home, &eager, "GET /v1/caller", "")).find(|it| it.status != 200).unwrap();
    assert_eq!((refusal.status, &refusal.json()["error"]["kind"]), (429, &json!("throttled")));
    assert!(refusal.head.contains("retry-after: 1"));
    assert_eq!(request(&home, &quiet, "GET /v1/caller", "").status, 200);
    assert!((0..50).all(|_| request(&home, "", "GET /v1/caller", "").status == 200));

    let large = request(&home, "", "POST /v1/vms", &" ".repeat(3 << 20));
    assert!(large.status == 400 && large.body.contains("larger than 2"), "{}", large.body);
    let deep = request(&home, "Torpor-Role: agent\r\n", "POST /v1/vms", &r#"{"a":"#.repeat(100_000));
    assert!(deep.status == 400 && deep.body.contains("recursion limit"), "{}", deep.body);
}

#[test]
fn other_unix_users_get_what_the_configuration_grants_and_no_more() {
    if !rustix::process::geteuid().is_root() {
        return skip_loudly("only root can run a command as another user");
    }
    // Where other users can reach it, which the build directory may not be.
    let public = tempfile::tempdir().unwrap();
    std::fs::set_permissions(public.path(), PermissionsExt::from_mode(0o755)).unwrap();
    let (program, socket) = (public.path().join("torpor"), public.path().join("run/torpor.sock"));
    assert!(Command::new("install").arg(TORPOR).arg(&program).status().unwrap().success());
    let home = Home::with_config(&format!(
        "[access]\nsocket = {socket:?}\nsocket_group = \"61000\"\n\
         [[access.grant]]\nusers = [\"nobody\"]\nrole = \"operator\"\n\
         [[access.grant]]\ngroups = [\"61001\", \"no-such-group\"]\nrole = \"viewer\"\nnamespaces = [\"a\"]\n"
    ));
    let secret = token(&home, "dana", "operator", &[]);
    assert_eq!([&home.path, &socket].map(|it| it.metadata().unwrap().mode() & 0o777), [0o700, 0o660]);
    let run = |uid: &str, groups: &str, token: Option<&str>, args: &[&str]| {
        let mut command = Command::new("setpriv");
        command.args(["--reuid", uid, "--regid", "61999", "--groups", groups]).arg(&program).args(args);
        command
            .current_dir("/")
            .env("HOME", public.path())
            .env("TORPOR_SOCKET", &socket)
            .env_remove("TORPOR_HOME");
        let output = command.envs(token.map(|it| ("TORPOR_TOKEN", it))).output().unwrap();
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
    };
    assert!(run("61100", "61001", None, &["ls"]).contains("this user may not open"));
    assert!(run("61100", "61000", None, &["ls"]).contains("uid 61100 has no role"));
    assert!(run("61100", "61000", Some(&secret), &["token", "ls"]).contains("CREATED BY"));
    assert_eq!(run("61100", "61000,61001", None, &["ls", "--json"]), "[]\n");
    assert!(run("61100", "61000,61001", None, &["stop"]).contains("needs the role operator"));
    run("nobody", "61000", None, &["token", "create", "bot", "--role", "agent"]);
    assert_eq!(home.json(&["token", "ls"])[0]["created_by"], "nobody");

    let rival = Home::with_config(&format!("[access]\nsocket = {socket:?}\n"));
    assert!(rival.fails(&["ls"]).contains("another program listens there"));
    home.ok(&["stop"]);
    std::fs::write(&socket, "precious").unwrap();
    assert!(rival.fails(&["ls"]).contains("something other than a socket"));
    assert_eq!(std::fs::read_to_string(&socket).unwrap(), "precious");
}
