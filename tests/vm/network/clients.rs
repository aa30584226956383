//! Real clients in a Debian guest, against real servers, with no proxy in their environment.

use std::process::Child;

use base64::Engine;
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};

use super::servers::Servers;
use super::{WITHOUT_PROXY, clients_image, echo_server, home_with_names};
use crate::common::*;
use crate::sockets::Server;

const NAMES: [&str; 5] = ["web.test", "db.test", "cache.test", "git.test", "echo.test"];

struct Guest(Home);

impl Guest {
    fn allow(&self, name: &str, port: u16) {
        self.0.ok(&["set", "a", "--allow", &format!("{name}:{port}")]);
    }

    fn start(&self, script: &str) -> Child {
        self.0.spawn(&["exec", "a", "--", "sh", "-ec", &format!("{WITHOUT_PROXY}\n{script}")])
    }

    #[track_caller]
    fn run(&self, script: &str) -> String {
        printed_by(self.start(script))
    }
}

#[track_caller]
fn printed_by(client: Child) -> String {
    let output = client.wait_with_output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).trim().into()
}

#[test]
#[ignore = "slow: make test-debian"]
fn every_kind_of_client_reaches_its_allowed_server_without_a_proxy() {
    let guest = Guest(home_with_names(&NAMES));
    let image = clients_image(&guest.0);
    guest.0.ok(&["create", "a", "--image", image, "--memory", "512MiB", "--idle", "never"]);
    let mut servers = Servers::new();

    let port = servers.start_postgresql();
    guest.allow("db.test", port);
    assert_eq!(guest.run(&format!("psql -h db.test -p {port} -U agent -Atc 'select 6 * 7' postgres")), "42");

    let port = servers.start_redis();
    let redis = format!("redis-cli -h cache.test -p {port}");
    assert!(guest.run(&format!("! {redis} ping 2>&1")).contains("Connection refused"));
    assert_eq!(guest.0.show("a")["refused"][0]["host"], "cache.test");
    guest.allow("cache.test", port);
    assert_eq!(guest.run(&format!("{redis} set answer 41; {redis} incr answer")), "OK\n42");

    git_clones_and_pushes_over_ssh(&guest, &mut servers);
    let web = Server::start();
    guest.allow("web.test", web.port);
    curl_works_under_sudo_in_both_families(&guest, &web);
    node_fetches_and_opens_a_websocket(&guest, &web);
    python_gets_every_connection_of_a_crowd_and_no_udp(&guest);

    let trusted = "openssl verify -no-CApath -CAfile";
    let verdicts = guest.run(&format!(
        "{trusted} $SSL_CERT_FILE $NODE_EXTRA_CA_CERTS; {trusted} $SSL_CERT_FILE /etc/ssl/certs/ISRG_Root_X1.pem"
    ));
    assert_eq!(verdicts.matches(": OK").count(), 2, "the bundle has the authority and the public roots");
}

fn git_clones_and_pushes_over_ssh(guest: &Guest, servers: &mut Servers) {
    let remote = servers.start_git_over_ssh();
    guest.allow("git.test", remote.port);
    guest.0.ok(&["cp", remote.private_key.to_str().unwrap(), "a:/tmp/key"]);
    let url = format!("ssh://agent@git.test:{}{}", remote.port, remote.path.display());
    let greeting = guest.run(&format!(
        "export GIT_SSH_COMMAND='ssh -i /tmp/key -o StrictHostKeyChecking=accept-new'
         git clone -q {url} clone; git -C clone push -q origin main:pushed; cat clone/greeting"
    ));
    assert_eq!(greeting, "hello");
    assert!(remote.path.join("refs/heads/pushed").exists());
}

fn answer_one_request(web: &Server) {
    let mut outside = web.accept();
    let request = outside.message().to_lowercase();
    assert!(
        request.starts_with("get /ping http/1.1\r\n") && request.contains("host: web.test:"),
        "{request}"
    );
    outside.send("HTTP/1.1 200 OK\r\nContent-Length: 4\r\nConnection: close\r\n\r\npong");
}

fn curl_works_under_sudo_in_both_families(guest: &Guest, web: &Server) {
    for family in ["--ipv4", "--ipv6"] {
        // The agent gives sudo the proxy's variables again.
        let curl = guest.start(&format!("sudo env -i curl -sS {family} http://web.test:{}/ping", web.port));
        answer_one_request(web);
        assert_eq!(printed_by(curl), "pong");
    }
}

fn node_fetches_and_opens_a_websocket(guest: &Guest, web: &Server) {
    // Node tries the other family if the first is slow, and this server answers only the first connection.
    let program = format!(
        "require('net').setDefaultAutoSelectFamily(false);
         fetch('http://web.test:{0}/ping').then(reply => reply.text()).then(text => {{
             const socket = new (require('ws'))('ws://web.test:{0}/');
             socket.on('open', () => socket.send(text));
             socket.on('message', message => {{ console.log(String(message)); process.exit(); }});
         }})",
        web.port
    );
    let node = guest.start(&format!("node -e \"{program}\""));
    answer_one_request(web);

    let mut outside = web.accept();
    let upgrade = outside.message();
    let key = upgrade.lines().find_map(|line| line.strip_prefix("Sec-WebSocket-Key: ")).unwrap();
    let proof =
        digest(&SHA1_FOR_LEGACY_USE_ONLY, format!("{key}258EAFA5-E914-47DA-95CA-C5AB0DC85B11").as_bytes());
    outside.send(format!(
        "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\
         Sec-WebSocket-Accept: {}\r\n\r\n",
        base64::engine::general_purpose::STANDARD.encode(proof)
    ));
    // A whole text frame of four masked bytes goes back unmasked.
    assert_eq!(outside.take(2), [0x81, 0x84]);
    let mask = outside.take(4);
    let message = Vec::from_iter(outside.take(4).iter().zip(mask).map(|(byte, mask)| byte ^ mask));
    outside.send([0x81, 4]).send(message);
    assert_eq!(printed_by(node), "pong");
}

/// The crowd is larger than the number of streams that a guest may have, so some must wait for others to end.
fn python_gets_every_connection_of_a_crowd_and_no_udp(guest: &Guest) {
    let port = echo_server("127.0.0.1");
    guest.allow("echo.test", port);
    let program = format!(
        "
from socket import *
crowd = [socket() for _ in range(200)]
address = gethostbyname('echo.test')
for client in crowd:
    client.setblocking(False)
    client.connect_ex((address, {port}))
for number, client in enumerate(crowd):
    client.setblocking(True)
    client.send(bytes([number]))
    assert client.recv(1) == bytes([number])
    client.close()
for family in AF_INET, AF_INET6:
    udp = socket(family, SOCK_DGRAM)
    udp.settimeout({patience})
    udp.connect(('echo.test', {port}))
    udp.send(b'lost')
    try:
        udp.recv(1)
    except ConnectionRefusedError:
        print('refused')
",
        patience = patience().as_secs()
    );
    assert_eq!(guest.run(&format!("python3 -c \"{program}\"")), "refused\nrefused");
}
