//! Loopback servers and clients for the tests of ports and egress.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};

use serde_json::Value;

use crate::common::patience;

/// A server whose connections the test accepts and answers itself.
pub struct Server {
    listener: TcpListener,
    pub port: u16,
    pub address: String,
}

impl Server {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let address = listener.local_addr().unwrap();
        Self { listener, port: address.port(), address: address.to_string() }
    }

    #[track_caller]
    pub fn accept(&self) -> Peer {
        let mut accepted = None;
        crate::common::eventually("a connection from the guest", || {
            accepted = self.listener.accept().ok();
            accepted.is_some()
        });
        Peer::new(accepted.unwrap().0)
    }

    pub fn was_called(&self) -> bool {
        self.listener.accept().is_ok()
    }
}

pub struct Peer(BufReader<TcpStream>);

impl Peer {
    fn new(socket: TcpStream) -> Self {
        socket.set_read_timeout(Some(patience())).unwrap();
        Self(BufReader::new(socket))
    }

    #[track_caller]
    pub fn connect(port: u16) -> Self {
        Self::new(TcpStream::connect(("127.0.0.1", port)).unwrap())
    }

    #[track_caller]
    pub fn send(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        self.0.get_mut().write_all(bytes.as_ref()).unwrap();
        self
    }

    #[track_caller]
    pub fn take(&mut self, count: usize) -> Vec<u8> {
        let mut bytes = vec![0; count];
        self.0.read_exact(&mut bytes).unwrap();
        bytes
    }

    /// One HTTP request or response, with as much body as its `Content-Length` says.
    #[track_caller]
    pub fn message(&mut self) -> String {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            assert!(self.0.read_line(&mut head).unwrap() > 0, "it ended after {head:?}");
        }
        let length = head.lines().find_map(|line| line.strip_prefix("Content-Length: ")?.parse().ok());
        head + &String::from_utf8(self.take(length.unwrap_or(0))).unwrap()
    }

    /// Waits for the other side to close or reset the connection.
    #[track_caller]
    pub fn expect_end(&mut self) {
        let ended = self.0.read_to_end(&mut Vec::new()).map_err(|error| error.kind());
        assert!(matches!(ended, Ok(_) | Err(std::io::ErrorKind::ConnectionReset)), "{ended:?}");
    }
}

/// The body of the page at a published port, if it answers.
pub fn get(port: u16) -> Option<String> {
    let mut peer = Peer::new(TcpStream::connect(("127.0.0.1", port)).ok()?);
    let mut response = String::new();
    peer.0.get_mut().write_all(b"GET / HTTP/1.0\r\n\r\n").ok()?;
    peer.0.read_to_string(&mut response).ok()?;
    Some(response.split_once("\r\n\r\n")?.1.trim().to_owned())
}

pub fn host_port(vm: &Value, index: usize) -> u16 {
    vm["ports"][index]["host_port"].as_u64().unwrap() as u16
}
