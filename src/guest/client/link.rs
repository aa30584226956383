//! Carries a session over a socket: the handshake, then a task that moves frames both ways.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::net::unix::{ReadHalf, WriteHalf};
use tokio::sync::Notify;
use tokio::time::Instant;

use super::session::{Session, broke_protocol, hung_up};
use crate::guest::wire::{self, Decoder, Hello, Item, Nonce, kind};
use crate::host;
use crate::model::{Error, Result, text};

/// How much stale data is skipped in search of a hello. It is more than a port and every stream's window
/// can hold.
const MAX_STALE_BYTES: usize = 256 << 20;
const READ_SIZE: usize = 64 << 10;
/// At most this many frames are read in each `BURST_TIME`, so that tiny ones cannot keep a core busy.
const BURST_FRAMES: u32 = 1024;
const BURST_TIME: Duration = Duration::from_millis(25);

/// A session, with the means to wait for it to change.
#[derive(Default)]
pub struct Shared {
    session: Mutex<Session>,
    sendable: Notify,
    changed: Notify,
    /// What network connections have carried. The input and output of commands are not counted.
    pub bytes_to_guest: AtomicU64,
    pub bytes_from_guest: AtomicU64,
}

impl Shared {
    /// Acts on the session, then wakes whoever the outcome concerns.
    pub fn with<T>(&self, act: impl FnOnce(&mut Session) -> T) -> T {
        let watched =
            |session: &Session| (session.closed.is_some(), session.outbox.quiet, session.unaccepted.len());
        let mut session = self.session.lock();
        let before = watched(&session);
        let outcome = act(&mut session);
        if !session.outbox.ready.is_empty() {
            self.sendable.notify_one();
        }
        if watched(&session) != before {
            self.changed.notify_waiters();
        }
        outcome
    }

    /// Waits until `look` returns something. It is called again whenever the session closes, falls quiet,
    /// resumes or gains a stream to accept.
    pub async fn until<T>(&self, mut look: impl FnMut(&mut Session) -> Option<T>) -> T {
        loop {
            let changed = self.changed.notified();
            if let Some(found) = self.with(&mut look) {
                return found;
            }
            changed.await;
        }
    }

    pub async fn closed(&self) -> Error {
        self.until(|session| session.closed.clone()).await
    }
}

pub struct Link {
    socket: UnixStream,
    decoder: Decoder,
}

impl Link {
    /// Greets the agent, and skips whatever an earlier connection left in the port.
    pub async fn greet(mut socket: UnixStream, hello: &Hello) -> Result<(Self, Hello)> {
        let mut nonce = Nonce::default();
        nonce.copy_from_slice(text::hex(&host::random::<8>()).as_bytes());
        let mut greeting = Vec::new();
        wire::put_greeting(&mut greeting, &nonce, hello);
        let mut decoder = Decoder::default();
        let (mut reader, mut writer) = socket.split();
        let write = async { writer.write_all(&greeting).await.map_err(|_| hung_up()) };
        let ((), answer) = tokio::try_join!(write, await_hello(&mut reader, &mut decoder, nonce))?;
        if answer.version != wire::VERSION {
            let message =
                format!("the guest's agent speaks protocol {}, not {}", answer.version, wire::VERSION);
            return Err(Error::unavailable(message).hint("a newer torpor"));
        }
        Ok((Self { socket, decoder }, answer))
    }

    /// Moves frames both ways until the socket or the session closes.
    pub async fn run(mut self, shared: Arc<Shared>) {
        let (reader, writer) = self.socket.split();
        tokio::select! {
            () = read_frames(reader, self.decoder, &shared) => {}
            () = write_frames(writer, &shared) => {}
            _ = shared.closed() => {}
        }
        shared.with(Session::unlink);
    }
}

async fn await_hello(reader: &mut ReadHalf<'_>, decoder: &mut Decoder, nonce: Nonce) -> Result<Hello> {
    let mut buffer = vec![0; READ_SIZE];
    let mut seen = 0;
    while seen < MAX_STALE_BYTES {
        let count = reader.read(&mut buffer).await.ok().filter(|count| *count > 0).ok_or_else(hung_up)?;
        seen += count;
        decoder.push(&buffer[..count]);
        loop {
            let marker_seen = decoder.ignores_markers;
            match decoder.pop() {
                None => break,
                Some(Item::Marker(echoed)) if echoed == nonce => decoder.ignores_markers = true,
                Some(Item::Frame(frame)) if marker_seen && frame.kind == kind::HELLO => {
                    return serde_json::from_slice(frame.payload)
                        .map_err(|_| broke_protocol("a malformed hello"));
                }
                Some(_) if marker_seen => return Err(broke_protocol("no hello")),
                Some(_) => {}
            }
        }
    }
    Err(broke_protocol("endless data in place of a hello"))
}

async fn read_frames(mut reader: ReadHalf<'_>, mut decoder: Decoder, shared: &Shared) {
    let mut buffer = vec![0; READ_SIZE];
    let mut burst_frames = 0;
    let mut burst_start = Instant::now();
    loop {
        while let Some(item) = decoder.pop() {
            let is_open = shared.with(|session| {
                if session.closed.is_some() {
                    return false;
                }
                let outcome = match &item {
                    Item::Frame(frame) => session.receive(frame),
                    Item::Marker(_) | Item::Garbage => Err("a malformed frame"),
                };
                if let Err(how) = outcome {
                    session.close(broke_protocol(how));
                }
                session.closed.is_none()
            });
            if !is_open {
                return;
            }
            burst_frames += 1;
            if burst_frames == BURST_FRAMES {
                tokio::time::sleep_until(burst_start + BURST_TIME).await;
                burst_frames = 0;
                burst_start = Instant::now();
            }
        }
        match reader.read(&mut buffer).await {
            Ok(count @ 1..) => decoder.push(&buffer[..count]),
            _ => return,
        }
    }
}

async fn write_frames(mut writer: WriteHalf<'_>, shared: &Shared) {
    loop {
        let bytes = shared.with(|session| {
            if session.outbox.ready.len() >= super::stream::MAX_QUEUED {
                session.wake_writers();
            }
            std::mem::take(&mut session.outbox.ready)
        });
        if bytes.is_empty() {
            shared.sendable.notified().await;
        } else if writer.write_all(&bytes).await.is_err() {
            // The reader sees the end too, after the frames that are still on their way.
            tokio::time::sleep(Duration::from_secs(1)).await;
            return;
        }
    }
}
