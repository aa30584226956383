//! A company's proxy between the host and every server, played by tinyproxy.

use std::net::{TcpListener, TcpStream};

use super::*;

struct Tinyproxy(Child);

impl Drop for Tinyproxy {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[test]
fn connections_go_through_an_upstream_proxy_that_wants_a_login_and_tunnels_to_one_port() {
    let Some(mut tinyproxy) = tool("tinyproxy") else { return };
    let mut lab = Lab::without_vm("", "");
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let (config, log) = (lab.home.scratch("tinyproxy.conf"), lab.home.scratch("tinyproxy.log"));
    let tls_port = lab.server.tls_port;
    std::fs::write(
        &config,
        format!("Listen 127.0.0.1\nPort {port}\nBasicAuth torpor hush\nConnectPort {tls_port}\n"),
    )
    .unwrap();
    tinyproxy.arg("-d").arg("-c").arg(&config).stdout(std::fs::File::create(&log).unwrap());
    let _tinyproxy = Tinyproxy(tinyproxy.spawn().unwrap());
    eventually("tinyproxy listens", || TcpStream::connect(("127.0.0.1", port)).is_ok());

    let network = |password: &str| {
        format!(
            "upstream_proxy = 'http://torpor:{password}@127.0.0.1:{port}'\ndirect = ['pay.test:*']\n{MODEL_KEY}"
        )
    };
    lab.prepare(&lab.home, &network("hush"), "");
    lab.create(&["--allow", "*.test:*,127.0.0.1:*", "--credential", "model"]);
    let Lab { home, server, .. } = &lab;
    let tunnels =
        || std::fs::read_to_string(&log).unwrap().matches(&format!("CONNECT 127.0.0.1:{tls_port}")).count();

    assert_eq!((lab.curl(&[&lab.https("other.test", "/")]).as_str(), tunnels()), ("done 200", 1));
    assert_eq!((lab.curl(&[&lab.https("model.test", "/")]).as_str(), tunnels()), ("done 200", 2));
    assert!(server.last().header("authorization").ends_with(KEY));
    assert_eq!((lab.curl(&[&lab.https("pay.test", "/")]).as_str(), tunnels()), ("done 200", 2));

    // Plain HTTP needs no tunnel, which this proxy would refuse.
    assert_eq!(home.sh("a", &format!("wget -qO- {}", lab.http("127.0.0.1", "/"))), "done");
    assert!(
        server.last().header("via").contains("tinyproxy")
            && server.last().header("proxy-authorization").is_empty()
    );
    lab.curl(&[&format!("https://other.test:{}/", server.old_tls_port)]);
    assert_holds(&home.ok(&["show", "a"]), &["failed, the upstream proxy answered 403"]);

    lab.prepare(home, &network("wrong"), "");
    home.ok(&["reload"]);
    assert!(lab.curl(&[&lab.https("other.test", "/")]).contains("502"));
    assert!(!home.all_that_is_kept().contains("hush"));
}
