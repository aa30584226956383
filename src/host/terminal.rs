//! This process's standard streams, and attaching them to a command on a guest's pseudo-terminal.

use std::io::{self, IsTerminal};
use std::os::fd::{AsFd, BorrowedFd};

use bytes::Bytes;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::termios::{self, OptionalActions, Termios};
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, Interest};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

use crate::model::{Command, CommandSpec, Context, Control, Error, Output, Result, WindowSize};

/// Escape sequences that restore plain text and a visible cursor, and turn off mouse and paste reports.
const RESET_MODES: &[u8] = b"\x1b[0m\x1b[?25h\x1b[?1000l\x1b[?1002l\x1b[?1003l\x1b[?1006l\x1b[?2004l\r\n";

/// Runs the best interactive shell that a guest has, on a terminal like this one, even if a wake check
/// failed.
pub fn shell_spec() -> CommandSpec {
    let script = "command -v bash >/dev/null && exec bash; exec sh";
    CommandSpec { force: true, ..command_spec(["sh", "-c", script].map(String::from).into()) }
}

/// A command on a terminal like this one.
pub fn command_spec(argv: Vec<String>) -> CommandSpec {
    let term = std::env::var("TERM").ok().filter(|term| !term.is_empty()).unwrap_or_else(|| "xterm".into());
    CommandSpec { argv, env: [("TERM".into(), term)].into(), pty: Some(size()), ..CommandSpec::default() }
}

pub fn size() -> WindowSize {
    match termios::tcgetwinsize(io::stdin()).or_else(|_| termios::tcgetwinsize(io::stdout())) {
        Ok(size) if size.ws_row > 0 && size.ws_col > 0 => {
            WindowSize { rows: size.ws_row, columns: size.ws_col }
        }
        _ => WindowSize { rows: 24, columns: 80 },
    }
}

/// Gives this terminal to a command until it exits, and returns its status. `Enter ~ .` hangs up.
///
/// Nothing else may read stdin meanwhile. When this returns or is dropped, the terminal's modes are
/// as they were and nothing is left reading it. Signals that end a process are the caller's to catch.
pub async fn attach(command: Command) -> Result<i32> {
    let Command { stdin, control, mut output, .. } = command;
    let mut resized = signal(SignalKind::window_change()).context("cannot watch the terminal's size")?;
    let _raw = RawMode::enter()?;
    let show = async {
        loop {
            match output.recv().await {
                Some(Output::Stdout(bytes) | Output::Stderr(bytes)) => {
                    match Stream::Stdout.write(bytes).await {
                        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                            return Ok(128 + libc::SIGPIPE);
                        }
                        written => written.context("cannot write to the terminal")?,
                    }
                }
                Some(Output::Exit(status)) => return Ok(status),
                Some(Output::Lost(error)) => return Err(error),
                None => return Err(Error::unavailable("the connection to the command closed")),
            }
        }
    };
    let resize = async {
        // The size is sent once at the start too, in case it changed while the VM woke.
        while control.send(Control::Resize(size())).await.is_ok() && resized.recv().await.is_some() {}
        std::future::pending().await
    };
    let outcome = tokio::select! {
        // Keys typed after the exit belong to whoever reads next.
        biased;
        outcome = show => outcome,
        error = send_keys(stdin) => Err(error),
        outcome = resize => outcome,
    };
    if outcome.is_err() && io::stdout().is_terminal() {
        let _ = Stream::Stdout.write(Bytes::from_static(RESET_MODES)).await;
    }
    outcome
}

/// Forwards stdin to the command. It returns only with a reason to end the session.
async fn send_keys(to: mpsc::Sender<Bytes>) -> Error {
    let stdin = io::stdin();
    let mut escape = Escape::default();
    let mut buffer = [0; 4096];
    let is_terminal = stdin.is_terminal();
    // A file cannot be watched, and need not be: it is always ready.
    // SAFETY: nothing in this process closes or replaces its stdin.
    let watched = unsafe { AsyncFd::register_with_interest(stdin.as_fd(), Interest::READABLE) }.ok();
    // Room in the channel is reserved first, so that no key is read and then dropped.
    while let Ok(room) = to.reserve().await {
        // Stdin stays blocking, since its flags are shared with the shell that started us.
        while let Some(watched) = &watched
            && !is_readable(stdin.as_fd())
        {
            match watched.readable().await {
                Ok(mut ready) => ready.clear_ready(),
                Err(error) => return Error::from(error).context("cannot read the terminal"),
            }
        }
        match read(stdin.as_fd(), &mut buffer) {
            Ok(length @ 1..) if is_terminal && escape.is_completed_by(&buffer[..length]) => {
                return Error::failed("hung up with ~.");
            }
            Ok(length @ 1..) => room.send(Bytes::copy_from_slice(&buffer[..length])),
            _ if is_terminal => return Error::failed("the terminal has gone"),
            _ => break,
        }
    }
    drop(to);
    std::future::pending().await
}

/// Watches for `~.` at the start of a line, the way out of a guest that does not answer.
#[derive(Default)]
struct Escape {
    previous: [u8; 2],
}

impl Escape {
    fn is_completed_by(&mut self, keys: &[u8]) -> bool {
        for &key in keys {
            let previous = self.previous;
            self.previous = [previous[1], key];
            if previous == *b"\r~" && key == b'.' {
                return true;
            }
        }
        false
    }
}

struct RawMode(Termios);

impl RawMode {
    fn enter() -> Result<Option<Self>> {
        let Ok(before) = termios::tcgetattr(io::stdin()) else { return Ok(None) };
        let mut raw = before.clone();
        raw.make_raw();
        // `Now` keeps what was typed ahead.
        termios::tcsetattr(io::stdin(), OptionalActions::Now, &raw).context("cannot set up the terminal")?;
        Ok(Some(Self(before)))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        let _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, &self.0);
    }
}

#[derive(Debug, Clone, Copy)]
pub enum Stream {
    Stdout,
    Stderr,
}

impl Stream {
    /// Writes unbuffered and off the runtime, so that a stalled reader does not hold up signals.
    pub async fn write(self, bytes: Bytes) -> io::Result<()> {
        let written = tokio::task::spawn_blocking(move || match self {
            Self::Stdout => write_all(io::stdout().as_fd(), &bytes),
            Self::Stderr => write_all(io::stderr().as_fd(), &bytes),
        });
        written.await?
    }
}

/// Joins stdin and stdout to a connection until its far side ends. Either side may hang up at any time, and
/// the program that started this one reports that.
pub async fn join_to(connection: impl AsyncRead + AsyncWrite + Send + 'static) {
    let (mut reader, mut writer) = tokio::io::split(connection);
    tokio::spawn(async move {
        let _ = tokio::io::copy(&mut tokio::io::stdin(), &mut writer).await;
        let _ = writer.shutdown().await;
    });
    let _ = tokio::io::copy(&mut reader, &mut tokio::io::stdout()).await;
}

/// Blocks until all is written, even where another program left the stream non-blocking.
pub fn write_all(to: BorrowedFd, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        bytes = &bytes[retry_when_ready(to, PollFlags::OUT, || rustix::io::write(to, bytes))?..];
    }
    Ok(())
}

/// Blocks until there is input or its end, even where another program left the stream non-blocking.
pub fn read(from: BorrowedFd, buffer: &mut [u8]) -> io::Result<usize> {
    retry_when_ready(from, PollFlags::IN, || rustix::io::read(from, &mut *buffer))
}

fn retry_when_ready(
    stream: BorrowedFd,
    ready: PollFlags,
    mut transfer: impl FnMut() -> rustix::io::Result<usize>,
) -> io::Result<usize> {
    loop {
        match transfer() {
            Err(Errno::INTR) => {}
            Err(Errno::AGAIN) => _ = poll(&mut [PollFd::new(&stream, ready)], None),
            done => return Ok(done?),
        }
    }
}

fn is_readable(stream: BorrowedFd) -> bool {
    let ready = || poll(&mut [PollFd::new(&stream, PollFlags::IN)], Some(&Timespec::default()));
    rustix::io::retry_on_intr(ready) != Ok(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_tilde_dot_at_the_start_of_a_line_hangs_up() {
        let mut escape = Escape::default();
        assert!(!escape.is_completed_by(b"ls a~.txt\r~/bin/x.sh\r"));
        assert!(!escape.is_completed_by(b"~"));
        assert!(escape.is_completed_by(b"."));
    }
}
