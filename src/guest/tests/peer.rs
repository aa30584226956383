//! Plays the agent, one frame at a time.

use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use crate::guest::wire::*;
use crate::guest::{Guest, SpawnOptions};
use crate::model::{Command, CommandSpec};

pub struct Peer {
    pub socket: UnixStream,
    decoder: Decoder,
}

pub async fn connect() -> (Guest, Peer) {
    connect_after(&[], Duration::from_secs(600)).await
}

/// `stale` is what an earlier connection left in the port.
pub async fn connect_after(stale: &[u8], patience: Duration) -> (Guest, Peer) {
    let (socket, mut peer) = Peer::pair();
    let greet = async {
        peer.socket.write_all(stale).await.unwrap();
        peer.greet(false).await
    };
    let (guest, _) = tokio::join!(Guest::connect(socket, patience), greet);
    (guest.unwrap(), peer)
}

impl Peer {
    pub fn pair() -> (UnixStream, Self) {
        let (theirs, socket) = UnixStream::pair().unwrap();
        (theirs, Self { socket, decoder: Decoder::default() })
    }

    async fn fill(&mut self) {
        let mut buffer = vec![0; 64 << 10];
        let count = self.socket.read(&mut buffer).await.unwrap();
        assert!(count > 0, "the host hung up");
        self.decoder.push(&buffer[..count]);
    }

    pub async fn greet(&mut self, resumed: bool) -> Hello {
        let nonce = loop {
            match self.decoder.pop() {
                Some(Item::Marker(nonce)) => break nonce,
                _ => self.fill().await,
            }
        };
        let hello = serde_json::from_slice(&self.frame().await.2).unwrap();
        let mut answer = Vec::new();
        put_greeting(&mut answer, &nonce, &Hello { version: VERSION, resumed, ..Hello::default() });
        self.socket.write_all(&answer).await.unwrap();
        hello
    }

    pub async fn frame(&mut self) -> (u8, u32, Vec<u8>) {
        loop {
            match self.decoder.pop() {
                Some(Item::Frame(frame)) => return (frame.kind, frame.id, frame.payload.to_vec()),
                Some(other) => panic!("the host sent {other:?}"),
                None => self.fill().await,
            }
        }
    }

    /// Skips other frames.
    pub async fn request(&mut self) -> (u32, Request) {
        loop {
            if let (kind::REQUEST, id, payload) = self.frame().await {
                return (id, serde_json::from_slice(&payload).unwrap());
            }
        }
    }

    /// A host that has hung up on a liar is no failure of the script.
    pub async fn send(&mut self, kind: u8, id: u32, payload: &[u8]) {
        let mut bytes = Vec::new();
        put_frame(&mut bytes, kind, id, payload);
        let _ = self.socket.write_all(&bytes).await;
    }

    pub async fn answer(&mut self, reply: Reply) -> (u32, Request) {
        let (id, request) = self.request().await;
        self.send(kind::REPLY, id, &json(&reply)).await;
        (id, request)
    }

    /// Starts command 7, and returns it with its stream's number.
    pub async fn spawn(&mut self, guest: &Guest) -> (Command, u32) {
        let spec = CommandSpec { argv: vec!["true".into()], ..CommandSpec::default() };
        let (command, (stream, _)) =
            tokio::join!(guest.spawn(&spec, SpawnOptions::default()), self.answer(Reply::Started(7)));
        (command.unwrap(), stream)
    }
}
