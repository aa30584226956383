//! What E2B's protocol costs: a command beside one through Torpor's own API, and a large file's memory.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::time::Instant;

use serde_json::{Value, json};

use crate::api::Connection;
use crate::common::*;
use crate::{Target, figure, mebibytes, median, proc_file, report};

const ROUNDS: usize = 201;
const FILE_MEBIBYTES: usize = 1024;

struct Sandbox {
    home: Home,
    address: String,
    id: String,
    /// Those that let a request into it.
    headers: String,
}

/// Reads the head of an answer that must be a success, and returns the length of its body if it gives one.
fn read_head(stream: &mut BufReader<TcpStream>) -> usize {
    let mut head = String::new();
    while stream.read_line(&mut head).unwrap() > 2 {}
    assert!(head.starts_with("HTTP/1.1 2"), "{head}");
    head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok()).unwrap_or(0)
}

/// Hands each chunk of a body to `take`.
fn read_chunks(stream: &mut BufReader<TcpStream>, mut take: impl FnMut(&[u8])) {
    loop {
        let mut line = String::new();
        stream.read_line(&mut line).unwrap();
        let length = usize::from_str_radix(line.trim(), 16).unwrap();
        let mut chunk = vec![0; length + 2];
        stream.read_exact(&mut chunk).unwrap();
        if length == 0 {
            return;
        }
        take(&chunk[..length]);
    }
}

fn head(route: &str, headers: &str, length: usize) -> Vec<u8> {
    format!("{route} HTTP/1.1\r\nHost: localhost\r\n{headers}Content-Length: {length}\r\n\r\n").into_bytes()
}

impl Sandbox {
    fn create() -> Self {
        let home = Home::with_config("[access]\nrequests_per_second = 100000\n[e2b]\nlisten = 0\n");
        let key = home.ok(&["token", "create", "bot", "--role", "runner"]);
        let address = text(&home.json(&["status"])["addresses"]["e2b"]["address"]);
        let mut stream = BufReader::new(TcpStream::connect(&address).unwrap());
        let body = json!({ "templateID": "default", "timeout": 9000 }).to_string();
        let request = head("POST /sandboxes", &format!("X-API-Key: {key}\r\n"), body.len());
        stream.get_mut().write_all(&[request, body.into_bytes()].concat()).unwrap();
        let mut answer = vec![0; read_head(&mut stream)];
        stream.read_exact(&mut answer).unwrap();
        let created: Value = serde_json::from_slice(&answer).unwrap();
        let id = text(&created["sandboxID"]);
        let headers =
            format!("E2b-Sandbox-Id: {id}\r\nX-Access-Token: {}\r\n", text(&created["envdAccessToken"]));
        Self { home, address, id, headers }
    }

    /// The orchestrator has answered on it once by the time this returns.
    fn connect(&self) -> BufReader<TcpStream> {
        let mut stream = BufReader::new(TcpStream::connect(&self.address).unwrap());
        stream.get_mut().write_all(&head("GET /health", &self.headers, 0)).unwrap();
        read_head(&mut stream);
        stream
    }

    fn echo(&self, stream: &mut BufReader<TcpStream>) {
        let message =
            json!({ "process": { "cmd": "/bin/echo", "args": ["awake"] }, "stdin": false }).to_string();
        let envelope = [&[0][..], &(message.len() as u32).to_be_bytes(), message.as_bytes()].concat();
        let request = head("POST /process.Process/Start", &self.headers, envelope.len());
        stream.get_mut().write_all(&[request, envelope].concat()).unwrap();
        read_head(stream);
        let mut events = Vec::new();
        read_chunks(stream, |chunk| events.extend_from_slice(chunk));
        assert!(String::from_utf8_lossy(&events).contains(r#""exitCode":0"#));
    }

    /// Sends a file as the SDKs do by default, which is as a form.
    fn upload(&self, mebibytes: usize, mut between: impl FnMut()) {
        let start = b"--edge\r\nContent-Disposition: form-data; name=\"file\"; filename=\"big\"\r\n\r\n";
        let end = b"\r\n--edge--\r\n";
        let piece = Vec::from_iter((0..MIB).map(|number| (number % 251) as u8));
        let headers = format!("{}Content-Type: multipart/form-data; boundary=edge\r\n", self.headers);
        let mut stream = self.connect();
        let length = start.len() + mebibytes * piece.len() + end.len();
        stream.get_mut().write_all(&[&head("POST /files", &headers, length), &start[..]].concat()).unwrap();
        for _ in 0..mebibytes {
            stream.get_mut().write_all(&piece).unwrap();
            between();
        }
        stream.get_mut().write_all(end).unwrap();
        read_head(&mut stream);
    }

    fn download(&self, mut between: impl FnMut()) -> usize {
        let mut stream = self.connect();
        stream.get_mut().write_all(&head("GET /files?path=big", &self.headers, 0)).unwrap();
        read_head(&mut stream);
        let mut length = 0;
        read_chunks(&mut stream, |chunk| {
            length += chunk.len();
            between();
        });
        length
    }

    /// The orchestrator's most private memory while a file goes in and out, in MiB.
    fn peak_for(&self, size: usize) -> f64 {
        let pid = self.home.json(&["status"])["pid"].clone();
        let mut peak = 0;
        let mut measure = || peak = peak.max(figure(&proc_file(&pid, "status"), "RssAnon:") << 10);
        self.upload(size, &mut measure);
        assert_eq!(self.download(&mut measure), size << 20);
        mebibytes(peak)
    }
}

#[test]
#[ignore = "a benchmark"]
fn a_command_through_the_sdks_protocol() {
    let sandbox = Sandbox::create();
    let (mut through_torpor, mut through_e2b) = (Vec::new(), Vec::new());
    let milliseconds = |start: Instant| start.elapsed().as_secs_f64() * 1000.0;
    for _ in 0..ROUNDS {
        let connection = Connection::open(&sandbox.home);
        let start = Instant::now();
        drop(connection.first_output(&sandbox.id));
        through_torpor.push(milliseconds(start));

        let mut stream = sandbox.connect();
        let start = Instant::now();
        sandbox.echo(&mut stream);
        through_e2b.push(milliseconds(start));
    }
    let (through_torpor, through_e2b) = (median(through_torpor), median(through_e2b));
    report("a command to its exit, through Torpor's API", through_torpor, "ms", Target::None);
    report("a command to its exit, through E2B's", through_e2b, "ms", Target::None);
    report("the one over the other", through_e2b / through_torpor, "x", Target::AtMost(1.2));
}

#[test]
#[ignore = "a benchmark"]
fn a_large_file_through_the_sdks_routes() {
    let sandbox = Sandbox::create();
    let small = sandbox.peak_for(FILE_MEBIBYTES / 16);
    let large = sandbox.peak_for(FILE_MEBIBYTES);
    report("the orchestrator's memory while 64 MiB go in and out", small, "MiB", Target::None);
    report("the same for 1 GiB", large, "MiB", Target::None);
    report("the one over the other", large / small, "x", Target::AtMost(1.2));
}
