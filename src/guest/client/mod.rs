//! The host's handle on a running guest: its session, and the requests that it carries.

mod check;
mod command;
mod files;
mod health;
mod jobs;
mod link;
mod main_command;
mod paths;
mod session;
mod stream;
mod wake;

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::net::UnixStream;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

pub use self::check::{CheckKind, CheckResult, blocking_failure};
pub use self::command::SpawnOptions;
pub use self::files::{Change, Files, Found, Piece};
pub use self::health::Traffic;
pub use self::jobs::{JobOutput, Jobs};
use self::link::{Link, Shared};
pub use self::paths::{PathError, PathTool};
use self::session::{StreamState, broke_protocol, hung_up};
pub use self::stream::Stream;
pub use self::wake::*;
use super::wire::{self, Hello, Reply, Request};
pub use super::wire::{Activity, CommandInfo, Service};
use crate::host;
use crate::model::{Error, Result, text};

const MOST_CAPABILITIES: usize = 64;
const LONGEST_CAPABILITY: usize = 64;

/// A session with a guest's agent. Dropping the last clone closes it.
#[derive(Clone)]
pub struct Guest(Arc<Inner>);

struct Inner {
    shared: Arc<Shared>,
    session_id: u64,
    /// What the agent said that it can do.
    capabilities: Vec<String>,
    /// How long the agent may take to answer a request.
    request_timeout: Duration,
    /// The task that moves frames over the current socket.
    link_task: Mutex<Option<JoinHandle<()>>>,
    /// The guest's monotonic clock in milliseconds, and when that reading arrived.
    uptime: Mutex<(u64, Instant)>,
    /// When the channel last stopped being quiet.
    resumed_at: Mutex<Instant>,
}

/// A connection that something in the guest opened. The guest supplies its labels, and the host cannot
/// verify them.
#[derive(Debug)]
pub struct Incoming {
    pub service: Service,
    /// The running gated command whose processes opened it.
    pub gated_command: Option<u64>,
    pub stream: Stream,
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.shared.with(|session| session.close(hung_up()));
    }
}

impl std::fmt::Debug for Guest {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "Guest({:x})", self.0.session_id)
    }
}

fn host_hello(session: u64) -> Hello {
    Hello {
        version: wire::VERSION,
        capabilities: vec![wire::HOST_CONNECTS.into()],
        session,
        ..Hello::default()
    }
}

impl Guest {
    /// Starts a new session, however long the agent takes to appear. `request_timeout` bounds later requests.
    pub async fn connect(socket: UnixStream, request_timeout: Duration) -> Result<Self> {
        let session_id = u64::from_le_bytes(host::random()) | 1;
        let hello = host_hello(session_id);
        let (link, answer) = Link::greet(socket, &hello).await?;
        let guest = Self::new(session_id, request_timeout, answer);
        guest.start_link(link);
        Ok(guest)
    }

    /// A closed session, for a guest that has not been reached yet.
    pub fn absent() -> Self {
        let guest = Self::new(0, Duration::ZERO, Hello::default());
        guest.close(hung_up());
        guest
    }

    fn new(session_id: u64, request_timeout: Duration, mut hello: Hello) -> Self {
        hello.capabilities.retain(|name| name.len() <= LONGEST_CAPABILITY);
        hello.capabilities.truncate(MOST_CAPABILITIES);
        hello.capabilities.shrink_to_fit();
        Self(Arc::new(Inner {
            shared: Arc::default(),
            session_id,
            capabilities: hello.capabilities,
            request_timeout,
            link_task: Mutex::default(),
            uptime: Mutex::new((hello.uptime_ms, Instant::now())),
            resumed_at: Mutex::new(Instant::now()),
        }))
    }

    pub fn has_capability(&self, name: &str) -> bool {
        self.0.capabilities.iter().any(|capability| capability == name)
    }

    /// Refuses work that an agent without this capability would misread.
    fn require_capability(&self, name: &str) -> Result<()> {
        if self.has_capability(name) { Ok(()) } else { Err(agent_too_old()) }
    }

    pub fn jobs(&self) -> Jobs<'_> {
        Jobs { guest: self }
    }

    fn start_link(&self, link: Link) {
        self.0.shared.with(|session| session.linked = true);
        *self.0.link_task.lock() = Some(tokio::spawn(link.run(self.0.shared.clone())));
    }

    /// Ends the session. Commands run on in the guest; those attached are told `reason`.
    pub fn close(&self, reason: Error) {
        self.0.shared.with(|session| session.close(reason));
    }

    pub async fn closed(&self) -> Error {
        self.0.shared.closed().await
    }

    /// Whether both are handles on one session.
    pub fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub fn is_closed(&self) -> bool {
        self.0.shared.with(|session| session.closed.is_some())
    }

    /// Freezes every workload and empties the channel, ready for a snapshot. Whatever the outcome,
    /// other calls wait until `resume` or `close`.
    pub async fn freeze(&self) -> Result<()> {
        self.0.shared.with(|session| session.outbox.quiet = true);
        // The agent gives up before the host does, so that its reason arrives.
        let patience_ms = (self.0.request_timeout.as_millis() / 4 * 3) as u64;
        expect_done(self.ask_urgently(&Request::Freeze { patience_ms }).await?)
    }

    /// Undoes `freeze`, on a new socket if one is given, and corrects the clock. Streams carry on,
    /// unless a failed freeze left frames in a socket that is replaced. A failure closes the session.
    pub async fn resume(&self, socket: Option<UnixStream>) -> Result<()> {
        let outcome = self.try_resume(socket).await;
        if let Err(error) = &outcome {
            self.close(error.clone());
        }
        outcome
    }

    async fn try_resume(&self, socket: Option<UnixStream>) -> Result<()> {
        self.0.shared.with(|session| session.outbox.quiet = true);
        match socket {
            Some(socket) => self.relink(socket).await?,
            None => match self.ask_urgently(&Request::Uptime).await? {
                Reply::Uptime(uptime_ms) => self.note_uptime(uptime_ms),
                _ => return Err(unexpected()),
            },
        }
        expect_done(self.ask_with_clock(true, Request::Resume).await?)?;
        *self.0.resumed_at.lock() = Instant::now();
        self.0.shared.with(|session| {
            session.outbox.release();
            session.wake_writers();
        });
        Ok(())
    }

    async fn relink(&self, socket: UnixStream) -> Result<()> {
        // QEMU takes the next connection only when the last has closed.
        let link_task = self.0.link_task.lock().take();
        if let Some(link_task) = link_task {
            link_task.abort();
            let _ = link_task.await;
        }
        let (sent, received) = self.0.shared.with(|session| {
            session.unlink();
            (session.outbox.sent, session.received)
        });
        let hello = Hello { sent, received, ..host_hello(self.0.session_id) };
        let (link, answer) = tokio::select! {
            biased;
            reason = self.closed() => return Err(reason),
            greeted = Link::greet(socket, &hello) => greeted?,
            () = tokio::time::sleep(self.0.request_timeout) => return Err(self.timed_out()),
        };
        if !answer.resumed {
            let reason = Error::unavailable("the guest's channel was reset by a failed snapshot");
            self.0.shared.with(|session| session.reset(&reason));
        }
        self.note_uptime(answer.uptime_ms);
        self.start_link(link);
        Ok(())
    }

    /// Connects to a port on the guest's loopback address.
    pub async fn dial(&self, port: u16) -> Result<Stream> {
        let (stream, reply) = self.open(&Request::Dial { port }).await?;
        expect_done(reply).map(|()| stream)
    }

    /// The next connection from inside the guest. It waits there until it is accepted.
    pub async fn accept(&self) -> Result<Incoming> {
        let next = self.0.shared.until(|session| match &session.closed {
            Some(reason) => Some(Err(reason.clone())),
            None => session.unaccepted.pop_front().map(Ok),
        });
        let (id, open) = next.await?;
        let stream = Stream { shared: self.0.shared.clone(), id };
        Ok(Incoming { service: open.service, gated_command: open.gated_command, stream })
    }

    pub async fn clear_free_memory(&self, untouched_bytes: u64) -> Result<()> {
        expect_done(self.ask(&Request::ClearFreeMemory { untouched_bytes }).await?)
    }

    pub async fn activity(&self) -> Result<Activity> {
        match self.ask(&Request::Activity).await? {
            Reply::Activity(activity) => Ok(activity),
            _ => Err(unexpected()),
        }
    }

    async fn ask(&self, request: &Request) -> Result<Reply> {
        let payload = wire::json(request);
        let (_, answer) = self.0.shared.with(|session| session.request(&payload, false))?;
        self.await_reply(answer).await
    }

    /// Like `ask`, but the request goes out even while the channel is quiet for a snapshot.
    async fn ask_urgently(&self, request: &Request) -> Result<Reply> {
        let payload = wire::json(request);
        let (_, answer) = self.0.shared.with(|session| session.request(&payload, true))?;
        reply_or_error(
            tokio::time::timeout(self.0.request_timeout, answer).await.map_err(|_| self.timed_out())?,
        )
    }

    /// Sends a request that opens a stream.
    async fn open(&self, request: &Request) -> Result<(Stream, Reply)> {
        let payload = wire::json(request);
        let (id, answer) = self.0.shared.with(|session| {
            let (id, answer) = session.request(&payload, false)?;
            session.streams.insert(id, StreamState::default());
            Ok::<_, Error>((id, answer))
        })?;
        let stream = Stream { shared: self.0.shared.clone(), id };
        Ok((stream, self.await_reply(answer).await?))
    }

    async fn await_reply(&self, answer: oneshot::Receiver<Result<Reply>>) -> Result<Reply> {
        reply_or_error(self.with_timeout(self.0.request_timeout, answer).await?)
    }

    /// Runs `work` with a time limit. A snapshot starts the count again, because the guest is frozen for it.
    async fn with_timeout<T>(&self, limit: Duration, work: impl Future<Output = T>) -> Result<T> {
        let mut work = std::pin::pin!(work);
        loop {
            let start = Instant::now();
            if let Ok(outcome) = tokio::time::timeout(limit, &mut work).await {
                return Ok(outcome);
            }
            if !self.0.shared.with(|session| session.outbox.quiet) && *self.0.resumed_at.lock() <= start {
                return Err(self.timed_out());
            }
        }
    }

    fn note_uptime(&self, uptime_ms: u64) {
        *self.0.uptime.lock() = (uptime_ms, Instant::now());
    }

    fn timed_out(&self) -> Error {
        let request_timeout = humantime::format_duration(self.0.request_timeout);
        Error::unavailable(format!("the guest did not answer within {request_timeout}"))
    }
}

fn reply_or_error(answer: Result<Result<Reply>, oneshot::error::RecvError>) -> Result<Reply> {
    match answer.map_err(|_| hung_up())?? {
        Reply::Failed(why) => Err(Error::failed(tame(&why))),
        Reply::NotFound(why) => Err(Error::not_found(tame(&why))),
        Reply::Unsupported => Err(agent_too_old()),
        reply => Ok(reply),
    }
}

fn agent_too_old() -> Error {
    Error::conflict("this guest's agent is too old for that")
        .hint("torpor reboot, which starts its files under the current agent")
}

/// Bounds and escapes text from the guest, so that it is safe to show.
fn tame(words: &str) -> String {
    text::escape(&text::shorten(words, 500)).into_owned()
}

fn expect_done(reply: Reply) -> Result<()> {
    match reply {
        Reply::Done => Ok(()),
        _ => Err(unexpected()),
    }
}

fn unexpected() -> Error {
    broke_protocol("a reply of the wrong kind")
}
