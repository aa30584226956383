//! An open connection to the API, as a program that drives a fleet keeps one.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;

use serde_json::{Value, json};

use crate::common::Home;

const STDOUT: u8 = 1;
const EXIT: u8 = 3;

pub struct Connection(BufReader<UnixStream>);

/// A command that has printed its output. It is waited for when this is dropped.
pub struct Answered(Connection);

impl Connection {
    /// The orchestrator has answered on it once by the time this returns.
    pub fn open(home: &Home) -> Self {
        // The home's own path is too long for a socket's address.
        let directory = std::fs::File::open(&home.path).unwrap();
        let socket = UnixStream::connect(format!("/proc/self/fd/{}/torpor.sock", directory.as_raw_fd()));
        let mut connection = Self(BufReader::new(socket.unwrap()));
        connection.request("GET /v1/health", "", "");
        connection
    }

    pub fn post(&mut self, path: &str, body: Value) -> Value {
        serde_json::from_slice(&self.request(&format!("POST {path}"), "", &body.to_string())).unwrap()
    }

    /// Runs `/bin/echo` in a VM, and returns at its output. The command takes the connection over.
    pub fn first_output(mut self, vm: &str) -> Answered {
        let upgrade = "Connection: upgrade\r\nUpgrade: torpor-command/1\r\n";
        let body = json!({ "argv": ["/bin/echo", "awake"] }).to_string();
        self.request(&format!("POST /v1/vms/{vm}/commands"), upgrade, &body);
        assert_eq!(self.frame(), [&[STDOUT][..], b"awake\n"].concat());
        Answered(self)
    }

    /// Returns the body of an answer that must be a success.
    fn request(&mut self, route: &str, headers: &str, body: &str) -> Vec<u8> {
        let length = body.len();
        let request =
            format!("{route} HTTP/1.1\r\nHost: torpor\r\n{headers}Content-Length: {length}\r\n\r\n{body}");
        self.0.get_mut().write_all(request.as_bytes()).unwrap();
        let mut head = String::new();
        while self.0.read_line(&mut head).unwrap() > 2 {}
        let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
        let mut body = vec![0; length.unwrap_or(0)];
        self.0.read_exact(&mut body).unwrap();
        let is_success = head.starts_with("HTTP/1.1 2") || head.starts_with("HTTP/1.1 101");
        assert!(is_success, "{route}: {head}{}", String::from_utf8_lossy(&body));
        body
    }

    fn frame(&mut self) -> Vec<u8> {
        let mut length = [0; 4];
        self.0.read_exact(&mut length).unwrap();
        let mut frame = vec![0; u32::from_be_bytes(length) as usize];
        self.0.read_exact(&mut frame).unwrap();
        frame
    }
}

impl Drop for Answered {
    fn drop(&mut self) {
        assert_eq!(self.0.frame(), [EXIT, 0, 0, 0, 0]);
    }
}
