//! Plain HTTP on a home's socket, for requests that the `torpor` command would never send.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;

use serde_json::Value;

use crate::common::{Home, patience};

pub struct Answer {
    pub status: u16,
    pub head: String,
    /// Empty for a stream.
    pub body: String,
    stream: BufReader<UnixStream>,
}

impl Answer {
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap_or_else(|_| panic!("{} {}", self.status, self.body))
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
    let mut stream =
        UnixStream::connect(format!("/proc/self/fd/{}/torpor.sock", directory.as_raw_fd())).unwrap();
    stream.set_read_timeout(Some(patience())).unwrap();
    // A refusal may come before all is sent.
    let _ = write!(stream, "{route} HTTP/1.0\r\n{headers}Content-Length: {}\r\n\r\n{body}", body.len());
    let (mut stream, mut head) = (BufReader::new(stream), String::new());
    while stream.read_line(&mut head).unwrap() > 2 {}
    let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; length.unwrap_or(0)];
    stream.read_exact(&mut body).unwrap();
    Answer { status: head[9..12].parse().unwrap(), head, body: String::from_utf8(body).unwrap(), stream }
}
