//! Plain HTTP on a home's socket or on one of its ports, for requests that the `torpor` command would never send.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;

use serde_json::Value;

use crate::common::{Home, patience};

pub struct Answer {
    pub status: u16,
    pub head: String,
    /// Empty for a stream.
    pub body: String,
    stream: BufReader<Box<dyn Read + Send>>,
}

impl Answer {
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap_or_else(|_| panic!("{} {}", self.status, self.body))
    }

    /// All that is still to come, up to the end of the connection.
    pub fn rest(mut self) -> String {
        let mut rest = Vec::new();
        let _ = self.stream.read_to_end(&mut rest);
        self.body + &String::from_utf8_lossy(&rest)
    }

    /// `None` once the stream has ended.
    pub fn next_event(&mut self) -> Option<Value> {
        let mut line = String::new();
        (self.stream.read_line(&mut line).unwrap() > 0).then(|| serde_json::from_str(&line).unwrap())
    }
}

pub fn bearer(token: &str) -> String {
    format!("Authorization: Bearer {token}\r\n")
}

/// `route` is a method and a path. Each of `headers` ends its own line.
pub fn request(home: &Home, headers: &str, route: &str, body: &str) -> Answer {
    let directory = std::fs::File::open(&home.path).unwrap();
    let stream = UnixStream::connect(format!("/proc/self/fd/{}/torpor.sock", directory.as_raw_fd())).unwrap();
    stream.set_read_timeout(Some(patience())).unwrap();
    exchange(stream, headers, route, body.as_bytes())
}

/// The port of the listener `api` or `e2b`, which is on loopback. It starts the orchestrator.
pub fn port_of(home: &Home, listener: &str) -> u16 {
    home.ok(&["ls"]);
    let address = crate::common::text(&home.json(&["status"])["addresses"][listener]["address"]);
    address.rsplit(':').next().unwrap().parse().unwrap()
}

pub fn request_on(port: u16, headers: &str, route: &str, body: impl AsRef<[u8]>) -> Answer {
    let stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
    stream.set_read_timeout(Some(patience())).unwrap();
    exchange(stream, headers, route, body.as_ref())
}

fn exchange(
    mut stream: impl Read + Write + Send + 'static,
    headers: &str,
    route: &str,
    body: &[u8],
) -> Answer {
    let head = format!("{route} HTTP/1.0\r\n{headers}Content-Length: {}\r\n\r\n", body.len());
    // A refusal may come before all is sent.
    let _ = stream.write_all(&[head.as_bytes(), body].concat());
    let (mut stream, mut head) = (BufReader::new(Box::new(stream) as Box<dyn Read + Send>), String::new());
    while stream.read_line(&mut head).unwrap() > 2 {}
    let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; length.unwrap_or(0)];
    stream.read_exact(&mut body).unwrap();
    Answer {
        status: head[9..12].parse().unwrap(),
        head,
        body: String::from_utf8_lossy(&body).into_owned(),
        stream,
    }
}
