//! Verbs that run something in a guest and pass on its status: `exec` and `shell`.

use std::io;
use std::os::fd::AsFd;
use std::process::ExitCode;
use std::task::Poll;
use std::time::{Duration, Instant};

use bytes::Bytes;
use clap::Args;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::mpsc;

use super::progress::Progress;
use super::{Invocation, OWN_FAILURE, Verb, output};
use crate::api::Client;
use crate::host::terminal::{self, Stream};
use crate::model::units::Span;
use crate::model::{
    Command, CommandSpec, Context, Control, Error, ErrorKind, Output, Result, VmRef, VmState, text,
};

/// Run a command in a VM, waking it if it sleeps
///
/// Stdin, stdout and stderr stream, and signals are passed on; a second Ctrl-C stops waiting. The
/// exit status is the command's, or 124 after --timeout, or 125 if torpor itself failed.
#[derive(Args)]
#[command(after_help = "Examples:
  torpor exec coder -- uname -a
  torpor exec coder -w /tmp -e CI=1 --timeout 5m -- sh -c 'make && make test'
  torpor exec coder --user root -- apt-get update
  tar c src | torpor exec coder -- tar x
  torpor exec coder -t -- top")]
pub struct Exec {
    /// The VM to run it in
    #[arg(value_name = "NAME")]
    vm: VmRef,
    /// The directory to run it in
    #[arg(long, short = 'w', value_name = "DIRECTORY")]
    cwd: Option<String>,
    /// Set an environment variable; may be repeated
    #[arg(long, short, value_name = "KEY=VALUE", value_parser = text::key_value)]
    env: Vec<(String, String)>,
    /// Run it as this user, by name or number, and not as the image's
    #[arg(long, short, value_name = "USER[:GROUP]")]
    user: Option<String>,
    /// Kill it after this much time awake
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true)]
    timeout: Option<Span>,
    /// Run it on a terminal
    #[arg(long, short)]
    tty: bool,
    /// Leave it running and print its id, for torpor attach
    #[arg(long, short)]
    detach: bool,
    /// Run it even if the VM failed a wake check
    #[arg(long)]
    force: bool,
    /// The program and its arguments
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    command: Vec<String>,
}

impl Verb for Exec {
    const PASSES_GUEST_STATUS: bool = true;

    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        let mut spec = if self.tty {
            terminal::command_spec(self.command)
        } else {
            CommandSpec { argv: self.command, ..CommandSpec::default() }
        };
        spec.env.extend(self.env);
        spec.cwd = self.cwd;
        spec.user = self.user;
        spec.timeout_ms = self.timeout.map(|Span(timeout)| timeout.as_millis() as u64);
        spec.force = self.force;
        if self.detach {
            let detached = call.connect().await?.exec_detached(&self.vm, &spec).await?;
            return call.report(&detached, |command| command.id.to_string());
        }
        run(call, &self.vm, &spec).await
    }
}

/// Open a shell in a VM, waking it if it sleeps
///
/// If the guest stops answering, type Enter ~ . to leave.
#[derive(Args)]
#[command(after_help = "Examples:
  torpor shell coder
  torpor shell coder --user root")]
pub struct Shell {
    /// The VM to enter
    #[arg(value_name = "NAME")]
    vm: VmRef,
    /// Enter as this user, by name or number, and not as the image's
    #[arg(long, short, value_name = "USER[:GROUP]")]
    user: Option<String>,
}

impl Verb for Shell {
    const PASSES_GUEST_STATUS: bool = true;

    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        run(call, &self.vm, &CommandSpec { user: self.user, ..terminal::shell_spec() }).await
    }
}

async fn run(call: &Invocation, vm: &VmRef, spec: &CommandSpec) -> Result<ExitCode> {
    let client = call.connect().await?;
    // Unless a person is watching, stderr is the command's alone.
    let command = if io::IsTerminal::is_terminal(&io::stderr()) {
        Progress::silent().following(call, std::slice::from_ref(vm), client.exec(vm, spec)).await?
    } else {
        client.exec(vm, spec).await?
    };
    follow(&client, vm, command, spec.pty.is_some(), true).await
}

/// Joins this process's streams to a command until it ends.
pub async fn follow(
    client: &Client,
    vm: &VmRef,
    command: Command,
    has_pty: bool,
    passes_signals: bool,
) -> Result<ExitCode> {
    // Until there is a command to pass them to, signals end this process as they would any other.
    let mut signals = if passes_signals || has_pty { Signals::catch()? } else { Signals(Vec::new()) };
    let way_back = format!("torpor attach {vm} {}", command.id);
    let status = if has_pty {
        tokio::select! {
            status = terminal::attach(command) => status,
            number = signals.next() => Ok(128 + number),
        }
    } else {
        pipe(command, signals).await
    };
    match status {
        Ok(status) => Ok(ExitCode::from(u8::try_from(status).unwrap_or(OWN_FAILURE))),
        Err(error) if error.kind == ErrorKind::Unavailable && may_have_commands(client, vm).await => {
            Err(Error { hint: Some(way_back), ..error })
        }
        Err(error) => Err(error),
    }
}

/// Whether a command that was cut off may still be there to attach to. If the orchestrator does not
/// answer, it may be, because VMs outlive their orchestrator.
async fn may_have_commands(client: &Client, vm: &VmRef) -> bool {
    match tokio::time::timeout(Duration::from_secs(2), client.vm(vm)).await {
        Ok(Ok(vm)) => !matches!(vm.state, VmState::Failed | VmState::Removed),
        Ok(Err(error)) => error.kind != ErrorKind::NotFound,
        Err(_elapsed) => true,
    }
}

async fn pipe(command: Command, mut signals: Signals) -> Result<i32> {
    let Command { stdin, control, output, .. } = command;
    // SAFETY: ignoring a signal installs no handler. A job in the background that reads its terminal
    // then gets an error, and so closes the command's stdin, where it would otherwise be stopped.
    unsafe { libc::signal(libc::SIGTTIN, libc::SIG_IGN) };
    // Nothing waits for this thread, so an open stdin cannot hold up the exit.
    std::thread::Builder::new().spawn(move || send_stdin(&stdin)).context("cannot read stdin")?;
    let forward_signals = async {
        let mut was_interrupted = false;
        loop {
            let number = signals.next().await;
            if number == libc::SIGINT && std::mem::replace(&mut was_interrupted, true) {
                output::warn("stopped waiting; the command may still be running");
                return 128 + number;
            }
            let _ = control.try_send(Control::Signal(number));
        }
    };
    tokio::select! {
        status = relay_output(output, &control) => status,
        status = forward_signals => Ok(status),
    }
}

fn send_stdin(to: &mpsc::Sender<Bytes>) {
    let mut buffer = vec![0; 64 << 10];
    while let Ok(length @ 1..) = terminal::read(io::stdin().as_fd(), &mut buffer) {
        if to.blocking_send(Bytes::copy_from_slice(&buffer[..length])).is_err() {
            return;
        }
    }
}

async fn relay_output(mut output: mpsc::Receiver<Output>, control: &mpsc::Sender<Control>) -> Result<i32> {
    let mut broken_pipe = BrokenPipe::default();
    loop {
        match output.recv().await {
            Some(Output::Stdout(bytes)) => match Stream::Stdout.write(bytes).await {
                Ok(()) => {}
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                    if let Some(number) = broken_pipe.signal_due(Instant::now()) {
                        let _ = control.try_send(Control::Signal(number));
                    }
                }
                Err(error) => return Err(error).context("cannot write the command's output"),
            },
            Some(Output::Stderr(bytes)) => drop(Stream::Stderr.write(bytes).await),
            Some(Output::Exit(status)) => return Ok(status),
            Some(Output::Lost(error)) => return Err(error),
            None => return Err(Error::unavailable("the connection to the command closed")),
        }
    }
}

/// Ends a command that writes to a reader who has gone.
///
/// Some programs ignore SIGPIPE and count on a failed write, which never comes inside the guest.
#[derive(Default)]
struct BrokenPipe {
    signals_sent: usize,
    last_sent: Option<Instant>,
}

impl BrokenPipe {
    const SIGNALS: [i32; 3] = [libc::SIGPIPE, libc::SIGTERM, libc::SIGKILL];
    const GRACE: Duration = Duration::from_secs(2);

    fn signal_due(&mut self, now: Instant) -> Option<i32> {
        if self.last_sent.is_some_and(|last| now < last + Self::GRACE) {
            return None;
        }
        let due = *Self::SIGNALS.get(self.signals_sent)?;
        self.signals_sent += 1;
        self.last_sent = Some(now);
        Some(due)
    }
}

/// The signals that ask this process to end.
pub struct Signals(Vec<(i32, Signal)>);

impl Signals {
    pub fn catch() -> Result<Self> {
        let mut numbers = vec![libc::SIGINT, libc::SIGTERM, libc::SIGQUIT];
        // SAFETY: ignoring a signal installs no handler.
        let is_under_nohup = unsafe { libc::signal(libc::SIGHUP, libc::SIG_IGN) } == libc::SIG_IGN;
        if !is_under_nohup {
            numbers.push(libc::SIGHUP);
        }
        let caught = numbers.into_iter().map(|number| Ok((number, signal(SignalKind::from_raw(number))?)));
        caught.collect::<io::Result<_>>().map(Self).context("cannot catch signals")
    }

    pub async fn next(&mut self) -> i32 {
        std::future::poll_fn(|context| {
            for (number, signal) in &mut self.0 {
                if signal.poll_recv(context).is_ready() {
                    return Poll::Ready(*number);
                }
            }
            Poll::Pending
        })
        .await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_that_ignores_sigpipe_and_writes_on_is_still_ended() {
        let mut pipe = BrokenPipe::default();
        let start = Instant::now();
        let sent = [0, 1, 2, 3, 4, 9].map(|second| pipe.signal_due(start + Duration::from_secs(second)));
        assert_eq!(sent, [Some(libc::SIGPIPE), None, Some(libc::SIGTERM), None, Some(libc::SIGKILL), None]);
    }
}
