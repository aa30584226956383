//! Webhooks, as receivers on loopback get them.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use serde_json::{Map, Value, json};

use super::python;
use crate::common::{Home, eventually, text};

pub const SECRET: &str = "whsec_dGhpcyBrZXkgc2lnbnMgb25seSB0ZXN0IG1lc3NhZ2Vz";

#[derive(Clone)]
pub struct Receiver {
    pub url: String,
    /// The status and headers that it answers with.
    answer: Arc<Mutex<String>>,
    /// Each request's headers and body, and the answer that it got.
    requests: Arc<Mutex<Vec<Value>>>,
}

impl Receiver {
    pub fn start(answer: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}/hook", listener.local_addr().unwrap());
        let receiver = Self { url, answer: Arc::new(Mutex::new(answer.into())), requests: Arc::default() };
        let serving = receiver.clone();
        std::thread::spawn(move || listener.incoming().flatten().for_each(|it| _ = serving.take(it)));
        receiver
    }

    fn take(&self, stream: TcpStream) -> Option<()> {
        let mut reader = BufReader::new(&stream);
        let lines = reader.by_ref().lines().skip(1).map_while(Result::ok);
        let headers: Map<String, Value> = lines
            .map_while(|line| line.split_once(": ").map(|(name, value)| (name.into(), value.into())))
            .collect();
        let mut body = vec![0; text(headers.get("content-length")?).parse().ok()?];
        reader.read_exact(&mut body).ok()?;
        let answer = self.answer.lock().clone();
        let at = std::time::UNIX_EPOCH.elapsed().ok()?.as_secs();
        self.requests.lock().push(
            json!({ "at": at, "headers": headers, "body": String::from_utf8(body).ok()?, "answer": answer }),
        );
        write!(&stream, "HTTP/1.1 {answer}\r\nconnection: close\r\ncontent-length: 0\r\n\r\n").ok()
    }

    fn messages(&self) -> Vec<Value> {
        self.requests.lock().iter().map(|it| serde_json::from_str(&text(&it["body"])).unwrap()).collect()
    }

    /// The data of the first message of a topic that has `value` in `field`.
    #[track_caller]
    pub fn await_message(&self, topic: &str, field: &str, value: &Value) -> Value {
        let find =
            || self.messages().into_iter().find(|it| it["type"] == topic && it["data"][field] == *value);
        eventually(topic, || find().is_some());
        find().unwrap()["data"].take()
    }
}

#[test]
fn webhooks_are_signed_redacted_and_retried_across_a_crash_whatever_other_receivers_do() {
    let [all, foreign, elsewhere] = ["204 No Content"; 3].map(Receiver::start);
    let flaky = Receiver::start("503 Service Unavailable");
    let moved = Receiver::start(&format!("307 Temporary Redirect\r\nlocation: {}", elsewhere.url));
    let hanging = TcpListener::bind("127.0.0.1:0").unwrap();
    let config = [
        ("all", &all.url, ""),
        ("flaky", &flaky.url, "events = [\"snapshot.created\"]"),
        ("foreign", &foreign.url, "namespaces = [\"other\"]"),
        ("moved", &moved.url, ""),
        ("a-hanging", &format!("http://{}/", hanging.local_addr().unwrap()), ""),
    ];
    let config = config.map(|(name, url, filter)| {
        format!("[webhooks.{name}]\nurl = {url:?}\nsecret = {SECRET:?}\n{filter}\n")
    });
    let home = Home::with_config(&config.concat());
    home.ok(&["create", "a", "--memory", "128MiB"]);

    // The orchestrator dies between the snapshot's commit and anything else.
    home.arm("checkpoint.committed", "crash");
    home.fails(&["snapshot", "a"]);
    let snapshot = home.list(&["snapshots", "a"])[0]["id"].clone();
    assert_eq!(all.await_message("snapshot.created", "snapshot", &snapshot)["cause"], "manual");
    eventually("a retry", || flaky.requests.lock().len() >= 2);
    home.kill_orchestrator();
    *flaky.answer.lock() = "200 OK".into();
    home.ok(&["ls"]);
    eventually("a delivery", || flaky.requests.lock().iter().any(|it| it["answer"] == "200 OK"));
    let attempts = flaky.requests.lock().clone();
    let identity = |it: &Value| (it["headers"]["webhook-id"].clone(), it["body"].clone());
    assert!(attempts.iter().all(|it| identity(it) == identity(&attempts[0])));

    let action =
        home.json(&["act", "a", "--risk", "high", "--no-wait", "--", "env", "PGPASSWORD=hunter2", "true"]);
    let (id, name) = (&action["id"], text(&action["id"]));
    let needed = all.await_message("approval.needed", "action", id);
    assert_eq!(needed["deadline"], home.json(&["action", &name])["expires_at"]);
    assert_eq!(needed["review"], format!("torpor action {name}"));
    assert_eq!(needed["command"], "env 'PGPASSWORD=[redacted]' true");
    home.ok(&["deny", &name, "--reason", "not with 4242 4242 4242 4242"]);
    assert_eq!(all.await_message("approval.decided", "action", id)["decision"], "denied");

    home.ok(&["restore", "a", "--snapshot", &text(&snapshot)]);
    all.await_message("snapshot.restored", "snapshot", &snapshot);
    home.ok(&["hibernate", "a"]);
    home.ok(&["retain", "a", "2s"]);
    assert!(all.await_message("expiry.near", "vm", &json!("a"))["deadline"].is_string());

    let sent = json!(all.messages()).to_string();
    assert!(!sent.contains("hunter2") && !sent.contains("4242 4242"), "{sent}");
    assert!(flaky.messages().iter().all(|it| it["type"] == "snapshot.created"));
    eventually("a redirect", || moved.requests.lock().len() >= 2);
    assert_eq!((foreign.messages(), elsewhere.messages()), (vec![], vec![]));
    assert!(home.log().contains("webhook receiver flaky") && !home.log().contains("/hook"));

    let requests = home.scratch("requests.json");
    std::fs::write(&requests, json!([&all.requests.lock()[..], &attempts].concat()).to_string()).unwrap();
    python::run(&home, "verify_webhooks.py", &[SECRET, requests.to_str().unwrap()]);
}

/// A home with a VM `a`, whose snapshots are announced to each of these receivers.
fn home_announcing_to(receivers: &[(&str, &Receiver)]) -> Home {
    let sections = receivers.iter().map(|(name, Receiver { url, .. })| {
        format!("[webhooks.{name}]\nurl = {url:?}\nsecret = {SECRET:?}\nevents = [\"snapshot.created\"]\n")
    });
    let home = Home::with_config(&sections.collect::<String>());
    home.ok(&["create", "a", "--memory", "128MiB"]);
    home
}

#[test]
fn a_receiver_that_is_gone_gets_nothing_until_a_reload_and_then_all_that_it_missed() {
    let gone = Receiver::start("410 Gone");
    let failing = Receiver::start("503 Service Unavailable");
    let home = home_announcing_to(&[("gone", &gone), ("failing", &failing)]);
    let first = home.json(&["snapshot", "a"])["id"].clone();
    eventually("the warning", || home.log().contains("receiver gone answered 410 Gone"));
    let second = home.json(&["snapshot", "a"])["id"].clone();
    failing.await_message("snapshot.created", "snapshot", &second);
    eventually("an ordinary failure is retried", || failing.requests.lock().len() >= 3);
    assert_eq!(gone.requests.lock().len(), 1);

    *gone.answer.lock() = "200 OK".into();
    home.ok(&["reload"]);
    gone.await_message("snapshot.created", "snapshot", &second);
    let sent: Vec<Value> =
        gone.messages().iter().map(|message| message["data"]["snapshot"].clone()).collect();
    assert_eq!(sent, [first.clone(), first, second]);
}

#[test]
fn a_receiver_is_left_alone_for_as_long_as_its_retry_after_asks() {
    let tomorrow = httpdate::fmt_http_date(SystemTime::now() + Duration::from_secs(86_400));
    let by_date = Receiver::start(&format!("503 Service Unavailable\r\nretry-after: {tomorrow}"));
    let by_seconds = Receiver::start("429 Too Many Requests\r\nretry-after: 4");
    let home = home_announcing_to(&[("by-date", &by_date), ("by-seconds", &by_seconds)]);
    home.ok(&["snapshot", "a"]);
    home.ok(&["snapshot", "a"]);

    eventually("both are tried", || by_seconds.requests.lock().len() >= 2 && !by_date.messages().is_empty());
    // Only a lower bound is checked, which a slow host cannot break.
    let arrival = |index: usize| by_seconds.requests.lock()[index]["at"].as_u64().unwrap();
    assert!(arrival(1) >= arrival(0) + 4);
    assert_eq!(by_date.requests.lock().len(), 1);
}

#[test]
fn a_receiver_that_could_never_be_reached_is_refused_without_showing_its_secret() {
    for (keys, fault) in [
        (format!("url = \"ftp://localhost\"\nsecret = {SECRET:?}"), "not an http or https address"),
        ("url = \"http://localhost\"".into(), "needs one of secret and secret_file"),
        ("url = \"http://localhost\"\nsecret = \"hunter2\"".into(), "its secret is not whsec_"),
        ("url = \"http://localhost\"\nsecret_file = \"absent\"".into(), "absent"),
        ("url = \"http://localhost\"\nevents = [\"snapshot.create\"]".into(), "try: `snapshot.created`"),
    ] {
        let error = Home::with_config(&format!("[webhooks.pager]\n{keys}\n")).fails(&["ls"]);
        assert!(error.contains(fault) && !error.contains("hunter2") && !error.contains(SECRET), "{error}");
    }
}
