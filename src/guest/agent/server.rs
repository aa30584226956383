//! The agent's loop: sessions, and the requests that they carry.

use std::fs::File;
use std::io;
use std::os::fd::{FromRawFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use crate::boot::{Booted, KernelFeatures};
use crate::cgroups::{Cgroups, Origin};
use crate::commands::Commands;
use crate::files::journal;
use crate::flow::Io;
use crate::health::HealthReader;
use crate::jobs;
use crate::launch::Defaults;
use crate::listeners::Listeners;
use crate::memory_guard::MemoryGuard;
use crate::net::{Network, Trust, Uplink};
use crate::poller::{Poller, Token};
use crate::process_table::{self, ProcessTable};
use crate::supervisor::{Launcher, Supervisor, Workloads};
use crate::transport::{Read, Transport};
use crate::tunnels::Tunnels;

use crate::wake::{self, Identity, check, uptime_ms};
use crate::wire::{self, Activity, Decoder, Frame, Hello, Item, Moment, Nonce, Outbox, Reply, Request, kind};
use crate::{Doing, checked, say};

const CAPABILITIES: [&str; 14] = [
    "commands",
    "attach",
    "freeze",
    "tunnels",
    "activity",
    "credentials",
    "hooks",
    wire::EXPORTS,
    wire::HAS_JOURNAL,
    wire::PUTS_SPARSE,
    wire::REPORTS_HEALTH,
    wire::RUNS_AS_USER,
    wire::RUNS_JOBS,
    wire::SUPERVISES,
];
/// A virtio-serial port yields only one page for each read, so the channel gets a longer turn than a pipe.
const CHANNEL_READS_PER_TURN: usize = 64;

pub struct Server {
    transport: Transport,
    decoder: Decoder,
    /// The nonce of a greeting whose hello frame has not arrived yet.
    nonce: Option<Nonce>,
    /// Becomes readable when a child has ended.
    children: OwnedFd,
    /// Held open for `torpor-guest files`, which lists everything each time if these are absent.
    _journal: Option<[OwnedFd; 2]>,
    agent: Agent,
}

struct Agent {
    io: Io,
    /// The latest session, which may have ended.
    session: u64,
    in_session: bool,
    /// How many frames have arrived in this session.
    received: u64,
    origin: Origin,
    identity: Identity,
    random: File,
    had_credentials: bool,
    defaults: Defaults,
    cgroups: Cgroups,
    kernel: KernelFeatures,
    memory_guard: Option<MemoryGuard>,
    commands: Commands,
    supervisor: Supervisor,
    tunnels: Tunnels,
    listeners: Listeners,
    /// Absent if the kernel has no TUN device. Only the proxy and forwards lead out of such a guest.
    network: Option<Network>,
    trust: Trust,
    health: HealthReader,
    processes: ProcessTable,
}

fn child_signals() -> io::Result<OwnedFd> {
    // SAFETY: zeros are the empty signal set, which outlives the calls, and the descriptor is new.
    unsafe {
        let mut signals = std::mem::zeroed();
        libc::sigaddset(&mut signals, libc::SIGCHLD);
        checked(libc::sigprocmask(libc::SIG_BLOCK, &signals, std::ptr::null_mut()))?;
        Ok(OwnedFd::from_raw_fd(checked(libc::signalfd(-1, &signals, libc::SFD_CLOEXEC))?))
    }
}

impl Server {
    pub fn new(Booted { transport, image, cgroups, network, kernel }: Booted) -> io::Result<Self> {
        let poller = Poller::new()?;
        let children = child_signals().doing("cannot watch for ended processes")?;
        poller.watch(&children, Token::Children)?;
        transport.watch(&poller).doing("cannot watch the channel")?;
        let network = network.and_then(|attachment| Network::start(attachment, &poller));
        let agent = Agent {
            session: 0,
            in_session: false,
            received: 0,
            origin: Origin::default(),
            identity: Identity::default(),
            random: File::open("/dev/urandom").doing("cannot open /dev/urandom")?,
            had_credentials: false,
            defaults: Defaults::new(image),
            cgroups,
            kernel,
            memory_guard: if kernel.has_oom_killer { None } else { Some(MemoryGuard::new()) },
            commands: Commands::default(),
            supervisor: Supervisor::default(),
            tunnels: Tunnels::default(),
            listeners: Listeners::new(&poller)?,
            network: network.doing("only the proxy and forwards will work").map_err(say).ok(),
            trust: Trust::default(),
            health: HealthReader::default(),
            processes: ProcessTable::default(),
            io: Io { poller, outbox: Outbox::default(), scratch: vec![0; wire::MAX_DATA] },
        };
        Ok(Self {
            transport,
            decoder: Decoder::default(),
            nonce: None,
            children,
            _journal: journal::create().ok(),
            agent,
        })
    }

    /// Never returns, because the kernel panics if process 1 exits. No signal and no OOM killer can end it.
    pub fn run(mut self) -> ! {
        loop {
            if catch_unwind(AssertUnwindSafe(|| self.round())).is_err() {
                // Events of that round may have been missed.
                std::thread::sleep(Duration::from_millis(100));
                self.agent.io.poller.again(Token::Channel);
                self.agent.io.poller.again(Token::Children);
            }
        }
    }

    fn round(&mut self) {
        let deadlines = [
            self.agent.commands.enforce_timeouts(&self.agent.cgroups),
            self.agent.commands.feed_console(),
            self.agent.supervisor.deadline(),
            self.transport.deadline(),
            self.agent.guard_memory(),
            self.agent.tunnels.redial(&mut self.agent.io),
            self.agent.with_network(Network::probe_clients).flatten(),
        ];
        let tokens = self.agent.io.poller.wait(deadlines.into_iter().flatten().min());
        if self.transport.take_due() {
            self.read_channel();
        }
        for token in tokens {
            let Agent { io, commands, tunnels, cgroups, listeners, in_session, .. } = &mut self.agent;
            match token {
                Token::Channel => self.read_channel(),
                Token::Children => {
                    while let Ok(1..) = rustix::io::read(&self.children, &mut io.scratch[..]) {}
                    commands.reap(cgroups, io);
                }
                Token::Listeners if *in_session => listeners.accept_all(tunnels, cgroups, io),
                Token::Listeners => listeners.refuse_all(),
                Token::Command(id) => commands.pump(id, io),
                Token::Tunnel(id) => tunnels.pump(id, io),
                Token::Packets => self.agent.with_network(Network::read_packets).unwrap_or_default(),
                Token::Openings => self.agent.with_network(Network::advance_openings).unwrap_or_default(),
                Token::DnsStreams => self.agent.with_network(Network::serve_dns_streams).unwrap_or_default(),
            }
        }
        self.agent.with_supervisor(Supervisor::advance);
        self.transport.flush(&mut self.agent.io.outbox.ready);
    }

    fn read_channel(&mut self) {
        if self.transport.accept(&self.agent.io.poller) {
            self.decoder = Decoder::default();
            self.nonce = None;
        }
        for _ in 0..CHANNEL_READS_PER_TURN {
            match self.transport.read(&mut self.agent.io.scratch) {
                Read::Bytes(count) => self.decoder.push(&self.agent.io.scratch[..count]),
                Read::Nothing => return,
                // A snapshot may cut the connection; the session goes on over the next.
                Read::HostGone if self.agent.io.outbox.quiet => return,
                Read::HostGone => {
                    self.transport.discard_unsent();
                    return self.agent.end_session();
                }
            }
            while let Some(item) = self.decoder.pop() {
                match (item, self.nonce.take()) {
                    (Item::Marker(nonce), _) => self.nonce = Some(nonce),
                    (Item::Frame(frame), Some(nonce)) if frame.kind == kind::HELLO => {
                        self.transport.discard_unsent();
                        self.agent.answer_greeting(
                            &nonce,
                            &serde_json::from_slice(frame.payload).unwrap_or_default(),
                        );
                    }
                    (Item::Frame(frame), None) if self.agent.in_session => self.agent.receive(&frame),
                    _ => {}
                }
            }
        }
        self.agent.io.poller.again(Token::Channel);
    }
}

impl Agent {
    fn with_network<T>(&mut self, act: fn(&mut Network, &mut Uplink) -> T) -> Option<T> {
        let Self { network, tunnels, cgroups, io, .. } = self;
        Some(act(network.as_mut()?, &mut Uplink { tunnels, cgroups, io }))
    }

    fn with_supervisor(&mut self, act: impl FnOnce(&mut Supervisor, &mut Launcher)) {
        let Self { supervisor, commands, cgroups, defaults, io, .. } = self;
        act(supervisor, &mut Launcher { commands, cgroups, defaults, io });
    }

    /// Returns when to call it again.
    fn guard_memory(&mut self) -> Option<Instant> {
        let guard = self.memory_guard.as_mut()?;
        if !self.cgroups.has_running() {
            return None;
        }
        if let Some(program) = guard.enforce() {
            self.health.note_oom_kills(1, Some(program));
        }
        Some(guard.deadline())
    }

    fn correct_clock(&self, clock: wire::Clock) -> io::Result<String> {
        if self.kernel.has_own_clock_and_entropy { wake::set_clock(clock) } else { wake::check_clock(clock) }
    }

    fn renew_entropy(&self, entropy: &str) -> io::Result<String> {
        if self.kernel.has_own_clock_and_entropy {
            wake::reseed(&self.random, entropy)
        } else {
            Ok("comes from the host".into())
        }
    }

    fn thaw(&mut self) -> io::Result<()> {
        self.cgroups.thaw_all()?;
        self.supervisor.workloads = Workloads::Thawed;
        Ok(())
    }

    fn answer_greeting(&mut self, nonce: &Nonce, hello: &Hello) {
        let is_same_session = hello.session == self.session;
        let resumed = is_same_session
            && self.in_session
            && (hello.sent, hello.received) == (self.received, self.io.outbox.sent);
        if !resumed {
            self.end_session();
        }
        if !is_same_session {
            self.cgroups.hold_paused();
            self.supervisor.workloads.change(Workloads::Paused, Workloads::Held);
        }
        self.session = hello.session;
        self.in_session = true;
        if let Some(network) = &mut self.network {
            network.begin_session(hello.capabilities.iter().any(|name| name == wire::HOST_CONNECTS));
        }
        // A host that returns to its session is about to send `Resume`, which releases the held frames.
        self.io.outbox.quiet = is_same_session;
        let observes = if self.kernel.has_fanotify { wire::CAN_OBSERVE } else { wire::LACKS_FANOTIFY };
        let answer = Hello {
            version: wire::VERSION,
            capabilities: CAPABILITIES.into_iter().chain([observes]).map(String::from).collect(),
            session: self.session,
            sent: self.io.outbox.sent,
            received: self.received,
            resumed,
            uptime_ms: uptime_ms(),
        };
        wire::put_greeting(&mut self.io.outbox.ready, nonce, &answer);
    }

    fn end_session(&mut self) {
        self.in_session = false;
        self.received = 0;
        self.io.outbox = Outbox::default();
        self.commands.detach_all(&mut self.io);
        self.supervisor.end_session();
        self.tunnels.reset_all();
        self.listeners.refuse_all();
        if let Some(network) = &mut self.network {
            network.end_session();
        }
    }

    fn receive(&mut self, frame: &Frame) {
        self.received += 1;
        if frame.kind != kind::REQUEST {
            if !self.commands.receive(frame, &mut self.io) {
                self.tunnels.receive(frame, &mut self.io);
            }
            return;
        }
        let Ok(request) = serde_json::from_slice(frame.payload) else {
            return self.io.reply(frame.id, &Reply::Unsupported);
        };
        let is_urgent = matches!(request, Request::Freeze { .. } | Request::Uptime | Request::Resume(_));
        let reply = match self.answer(frame.id, request) {
            Ok(None) => return,
            Ok(Some(reply)) => reply,
            Err(error) if error.kind() == io::ErrorKind::NotFound => Reply::NotFound(error.to_string()),
            Err(error) => Reply::Failed(error.to_string()),
        };
        if is_urgent {
            self.io.outbox.send_now(kind::REPLY, frame.id, &wire::json(&reply));
        } else {
            self.io.reply(frame.id, &reply);
        }
    }

    /// Carries out a request. `None` means that the reply is sent later.
    fn answer(&mut self, id: u32, request: Request) -> io::Result<Option<Reply>> {
        let done = |()| Reply::Done;
        Ok(Some(match request {
            Request::Wake(wire::Wake { clock, .. }) | Request::Resume(clock)
                if uptime_ms() > clock.expires_uptime_ms =>
            {
                Reply::Uptime(uptime_ms())
            }
            Request::Uptime => Reply::Uptime(uptime_ms()),
            Request::Wake(wake) => self.wake(wake),
            Request::Thaw => self.thaw().map(done)?,
            Request::Freeze { patience_ms } => {
                self.io.outbox.quiet = true;
                self.supervisor.workloads.change(Workloads::Thawed, Workloads::Paused);
                self.commands.ensure_spare(&self.defaults, &mut self.cgroups, &self.io);
                let frozen = self.cgroups.freeze(Duration::from_millis(patience_ms));
                frozen.doing("cannot freeze the guest's workloads").map(done)?
            }
            Request::Resume(clock) => {
                self.correct_clock(clock)?;
                self.cgroups.thaw_paused()?;
                self.supervisor.workloads.change(Workloads::Paused, Workloads::Thawed);
                self.io.outbox.release();
                Reply::Done
            }
            Request::Configure(settings) => self.configure(settings).map(done)?,
            Request::Spawn(spawn) => {
                let Self { commands, defaults, origin, cgroups, io, .. } = self;
                let command = commands.spawn(Some(id), &spawn, defaults, origin, cgroups, io)?;
                match spawn.job {
                    Some(_) => Reply::Job(commands.find(command)?.as_job(0)),
                    None => Reply::Started(command),
                }
            }
            Request::FindJob(selector) => Reply::Job(jobs::find(self.commands.all(), &selector)?),
            Request::Jobs => Reply::Jobs(jobs::list(self.commands.all())),
            Request::Follow { command, from } => {
                Reply::Job(
                    self.commands.open(id, command, &mut self.io, |process| Ok(process.follow(id, from)))?,
                )
            }
            Request::Feed { command } => {
                self.commands.open(id, command, &mut self.io, |process| process.feed(id)).map(done)?
            }
            Request::Attach { command } => Reply::Started(self.commands.attach(id, command, &mut self.io)?),
            Request::Dial { port } => {
                self.tunnels.dial(id, port, &mut self.io);
                return Ok(None);
            }
            Request::Signal { command, signal } => {
                self.commands.signal(command, signal, &self.cgroups).map(done)?
            }
            Request::Resize { command, rows, columns } => {
                self.commands.resize(command, rows, columns).map(done)?
            }
            Request::Supervise(wanted) => {
                self.with_supervisor(|supervisor, launcher| supervisor.supervise(wanted, launcher));
                Reply::Done
            }
            Request::WatchMain { seen } => {
                self.supervisor.watch(id, seen);
                return Ok(None);
            }
            Request::Commands => Reply::Commands(self.commands.list()),
            Request::Activity => Reply::Activity(Activity {
                cpu_micros: self.cgroups.cpu_micros(),
                attached_commands: self.commands.attached_count() as u32,
                open_streams: self.tunnels.open_streams() as u32,
            }),
            Request::Health => Reply::Health(self.health.read(self.cgroups.cpu_micros())?),
            Request::Processes => Reply::Processes(self.processes.list()?),
            Request::Kill { pid, signal, started } => process_table::kill(pid, signal, started).map(done)?,
            Request::Hooks(moment) => Reply::Hooks(self.identity.hooks(moment)),
            Request::ClearFreeMemory { untouched_bytes } => {
                crate::memory::clear_free(untouched_bytes).map(done)?
            }
            Request::HooksPassed => {
                self.identity.forked = false;
                Reply::Done
            }
        }))
    }

    fn configure(&mut self, mut settings: wire::Settings) -> io::Result<()> {
        // Only connections whose TLS the host ends need the authority, so nothing else fails with it.
        if let Some(certificate) = settings.authority
            && let Err(error) = self.trust.install(certificate, &self.defaults.image)
        {
            say(error);
        }
        self.trust.add_variables(&mut settings.env);
        self.defaults.set_env(settings.env);
        self.listeners.set_forwards(&settings.forwards, &self.io.poller)
    }

    fn wake(&mut self, wake: wire::Wake) -> Reply {
        let mut checks = vec![
            check("clock", || self.correct_clock(wake.clock)),
            check("entropy", || self.renew_entropy(&wake.entropy)),
            check("identity", || self.identity.update(&wake.vm_id, &wake.hostname)),
        ];
        if let Some(credentials) = &wake.credentials {
            let install =
                || wake::install_credentials(credentials, &self.defaults.image, &mut self.had_credentials);
            checks.push(check("credentials", install));
        }
        // This is not a wake check, or a workload that took a forward's port would block its VM at every
        // wake.
        if let Err(error) = self.configure(wake.settings) {
            say(error);
        }
        self.origin = Origin { vm_id: wake.vm_id, epoch: wake.epoch };
        if let Err(error) = self.cgroups.kill_gated_except(&self.origin) {
            checks.push(check("gate", || Err(error)));
        }
        if wake.thaw
            && checks.iter().all(|check| check.ok)
            && let Err(error) = self.thaw()
        {
            checks.push(check("thaw", || Err(error)));
        }
        let hooks = if wake.list_hooks { self.identity.hooks(Moment::Wake) } else { Default::default() };
        Reply::Woke { checks, hooks }
    }
}
