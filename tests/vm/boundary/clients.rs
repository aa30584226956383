//! Real clients in a Debian guest trust the host's authority with no set-up, also on another host.

use super::*;
use crate::network::{WITHOUT_PROXY, clients_image};

const NODE_CLIENTS: &str = r#"
const [url, WebSocket, http2] = [process.argv[1], require("ws"), require("http2")];
fetch(url + "/echo").then(reply => reply.text()).then(text => {
    console.log(text);
    const socket = new WebSocket(url.replace("https", "wss") + "/socket");
    socket.on("open", () => socket.send("hello"));
    socket.on("message", message => {
        console.log(message.toString());
        http2.connect(url).request({ ":path": "/echo" }).on("data", data => process.stdout.write(data)).on("end", () => process.exit());
    });
});
"#;

/// Reads its roots once, and then makes a request for each line in a pipe.
const LONG_LIVED_CLIENT: &str = r#"
import ssl, sys, urllib.request
context = ssl.create_default_context()
context.verify_flags |= ssl.VERIFY_X509_STRICT
while True:
    open("/tmp/ask").read()
    try:
        answer = urllib.request.urlopen(sys.argv[1], context=context).read().decode()
    except OSError as error:
        answer = str(error)
    open("/tmp/answer", "w").write(answer)
"#;

#[test]
#[ignore = "slow: make test-debian"]
fn curl_git_python_pip_and_node_use_an_injected_key_before_and_after_an_adoption() {
    let mut lab = Lab::without_vm("", "");
    let archive = lab.home.scratch("archive");
    std::fs::create_dir(&archive).unwrap();
    let config = format!("{MODEL_KEY}[archive]\nurl = {archive:?}\n");
    lab.prepare(&lab.home, &config, "");
    let image = clients_image(&lab.home);
    let flags = ["--image", image, "--memory", "512MiB", "--allow", "model.test:*", "--credential", "model"];
    lab.create(&flags);
    let Lab { home, server, .. } = &lab;
    let url = lab.https("model.test", "");
    let mask = "*".repeat(KEY.len());
    let scrubbed = format!("got Bearer {mask}.");

    let python = "python3 -c 'import requests, sys; print(requests.get(sys.argv[1]).text)'";
    for (client, expected) in [
        (format!("curl -sSf {url}/echo"), scrubbed.clone()),
        (
            format!("{WITHOUT_PROXY}; sudo env -i curl -sSf --http2 -w ' %{{http_version}}' {url}/echo"),
            format!("{scrubbed} 2"),
        ),
        (format!("git ls-remote {url}/repo.git main"), "refs/heads/main".into()),
        (format!("{WITHOUT_PROXY}; {python} {url}/echo"), scrubbed.clone()),
        (
            format!("pip --disable-pip-version-check index versions demo --index-url {url}/simple/"),
            "demo (7.1)".into(),
        ),
        (
            format!("NODE_PATH=/usr/share/nodejs node -e '{NODE_CLIENTS}' {url}"),
            format!("{scrubbed}\nhello Bearer {mask}\n{scrubbed}"),
        ),
    ] {
        assert_holds(&home.sh("a", &client), &[&expected]);
    }
    assert!(
        server.received().iter().all(|request| request.header("authorization") == format!("Bearer {KEY}"))
    );

    let ask = "echo > /tmp/ask; cat /tmp/answer";
    home.sh(
        "a",
        &format!(
            "mkfifo /tmp/ask /tmp/answer; python3 -c '{LONG_LIVED_CLIENT}' {url}/echo > /dev/null 2>&1 &"
        ),
    );
    assert_eq!(home.sh("a", ask), scrubbed);
    home.ok(&["set", "a", "--unpublish", &lab.proxy.to_string()]);

    // A host that was given the same authority serves the process that is already running.
    home.ok(&["hibernate", "a", "--archive"]);
    let second = Home::new();
    let authority = home.path.join("authority.pem");
    lab.prepare(&second, &format!("authority = {authority:?}\n{config}"), "");
    second.ok(&["adopt", "a"]);
    assert_eq!(second.sh("a", ask), scrubbed);

    // With another, new processes trust that one from the next wake.
    lab.prepare(&second, &config, "");
    second.ok(&["stop"]);
    assert_eq!(second.sh("a", &format!("curl -sSf {url}/echo")), scrubbed);
    assert_holds(&second.sh("a", ask), &["CERTIFICATE_VERIFY_FAILED"]);
}
