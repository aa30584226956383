//! The terminal while the console has it, and giving it back: on exit, on a panic, and to a shell.

use std::io::{self, Write};
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, OwnedFd};

use base64::prelude::{BASE64_STANDARD, Engine};
use crossterm::cursor::{Hide, Show};
use crossterm::event::{DisableBracketedPaste, DisableMouseCapture, EnableBracketedPaste};
use crossterm::style::ResetColor;
use crossterm::terminal::{self, Clear, ClearType, EnterAlternateScreen, LeaveAlternateScreen};
use crossterm::{execute, queue};
use ratatui::backend::CrosstermBackend;
use ratatui::layout::Rect;
use ratatui::{Terminal, TerminalOptions, Viewport};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::host::terminal as streams;
use crate::model::Timestamp;
use crate::tui::state::State;
use crate::tui::view;

/// No terminal is larger, and a frame's memory grows with what one claims.
const LARGEST_SIDE: u16 = 1000;

/// Undoes a scrolling region, a character set and an insert mode that a guest may have left on.
const PLAIN_MODES: &[u8] = b"\x1b[r\x1b(B\x0f\x1b[4l";

/// Asks for presses and the wheel, in the SGR form. crossterm's command would also ask for every movement.
const REPORT_MOUSE: &[u8] = b"\x1b[?1000h\x1b[?1006h";

/// Sends a frame in one write.
#[derive(Default)]
struct Output(Vec<u8>);

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        streams::write_all(io::stdout().as_fd(), &std::mem::take(&mut self.0))
    }
}

pub struct Screen {
    /// Never dropped: ratatui would then print to a terminal that may have gone, and panic.
    terminal: ManuallyDrop<Terminal<CrosstermBackend<Output>>>,
    input: AsyncFd<OwnedFd>,
    takes_mouse: bool,
}

impl Screen {
    pub fn open(takes_mouse: bool) -> io::Result<Self> {
        // A copy, so that a shell can watch stdin itself.
        let input = io::stdin().as_fd().try_clone_to_owned()?;
        // SAFETY: the descriptor is owned by what watches it, so nothing can close it meanwhile.
        let input = unsafe { AsyncFd::register_with_interest(input, Interest::READABLE) }?;
        let options = TerminalOptions { viewport: Viewport::Fixed(size()) };
        let terminal = Terminal::with_options(CrosstermBackend::new(Output::default()), options)?;
        let mut screen = Self { terminal: ManuallyDrop::new(terminal), input, takes_mouse };
        terminal::enable_raw_mode()?;
        screen.enter()?;
        Ok(screen)
    }

    pub fn enter(&mut self) -> io::Result<()> {
        let output = self.terminal.backend_mut();
        queue!(output, EnterAlternateScreen, EnableBracketedPaste, DisableMouseCapture, Hide)?;
        output.write_all(PLAIN_MODES)?;
        if self.takes_mouse {
            output.write_all(REPORT_MOUSE)?;
        }
        self.invalidate()
    }

    /// Shows the ordinary screen. Raw mode stays on, so that no key is echoed or rewritten meanwhile.
    pub fn lend(&mut self, greeting: &str) -> io::Result<()> {
        leave()?;
        streams::write_all(io::stdout().as_fd(), format!("{greeting}\r\n").as_bytes())
    }

    /// Makes the next frame a whole one, at the terminal's present size.
    pub fn invalidate(&mut self) -> io::Result<()> {
        for _ in 0..2 {
            self.terminal.swap_buffers();
        }
        self.terminal.resize(size())?;
        queue!(self.terminal.backend_mut(), Clear(ClearType::All))
    }

    pub fn draw(&mut self, state: &State) -> io::Result<Option<Timestamp>> {
        let mut next_change = None;
        self.terminal.draw(|frame| next_change = view::draw(state, frame.buffer_mut()))?;
        Ok(next_change)
    }

    pub fn take_mouse(&mut self, takes_mouse: bool) -> io::Result<()> {
        self.takes_mouse = takes_mouse;
        self.enter()
    }

    /// OSC 52 reaches the clipboard of the user's own machine, also through SSH.
    pub fn copy(&mut self, text: &str) -> io::Result<()> {
        let sequence = format!("\x1b]52;c;{}\x1b\\", BASE64_STANDARD.encode(text));
        streams::write_all(io::stdout().as_fd(), sequence.as_bytes())
    }

    pub fn ring(&mut self) -> io::Result<()> {
        streams::write_all(io::stdout().as_fd(), b"\x07")
    }

    /// Fails when the terminal has gone. Cancel-safe.
    pub async fn read(&self) -> io::Result<Vec<u8>> {
        // Stdin stays blocking, since its flags are shared with the shell that started us.
        loop {
            let mut ready = self.input.readable().await?;
            if poll(&mut [PollFd::new(&self.input, PollFlags::IN)], Some(&Timespec::default())) == Ok(0) {
                ready.clear_ready();
                continue;
            }
            let mut bytes = [0; 4096];
            match rustix::io::read(&self.input, &mut bytes) {
                Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Err(rustix::io::Errno::INTR | rustix::io::Errno::AGAIN) => {}
                length => return Ok(bytes[..length?].to_vec()),
            }
        }
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        restore();
    }
}

fn size() -> Rect {
    match rustix::termios::tcgetwinsize(io::stdout()) {
        Ok(size) if size.ws_col > 0 && size.ws_row > 0 => {
            Rect::new(0, 0, size.ws_col.min(LARGEST_SIDE), size.ws_row.min(LARGEST_SIDE))
        }
        _ => Rect::new(0, 0, 80, 24),
    }
}

fn leave() -> io::Result<()> {
    let mut output = Output::default();
    execute!(output, ResetColor, DisableBracketedPaste, DisableMouseCapture, LeaveAlternateScreen, Show)
}

/// Does nothing the second time.
fn restore() {
    if terminal::is_raw_mode_enabled().unwrap_or(false) {
        let _ = leave();
        let _ = terminal::disable_raw_mode();
    }
}

/// A panic on this thread gives the terminal back before it is printed. One on any other thread, such
/// as in an embedded orchestrator's task, ends only that task, so it goes to `report` instead.
pub fn catch_panics(report: impl Fn(String) + Send + Sync + 'static) {
    let (console, print) = (std::thread::current().id(), std::panic::take_hook());
    std::panic::set_hook(Box::new(move |panic| {
        if std::thread::current().id() == console {
            restore();
            print(panic);
        } else if terminal::is_raw_mode_enabled().unwrap_or(false) {
            report(panic.to_string().replace('\n', " "));
        } else {
            print(panic);
        }
    }));
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use portable_pty::{CommandBuilder, PtySize, native_pty_system};

    use super::*;

    const IS_CHILD: &str = "TORPOR_TEST_PANIC";

    /// Runs itself again on a pseudo-terminal, and panics there.
    #[tokio::test]
    async fn a_panic_gives_the_terminal_back_unless_it_is_another_threads() {
        if std::env::var_os(IS_CHILD).is_some() {
            catch_panics(|panic| print!("reported {}", panic.len()));
            let _screen =
                Screen::open(true).map(|mut screen| screen.terminal.backend_mut().flush().map(|()| screen));
            let _ = std::thread::spawn(|| panic!("in a task")).join();
            panic!("in the console");
        }
        let mut command = CommandBuilder::new(std::env::current_exe().unwrap());
        command.args(["a_panic_gives_the_terminal_back", "--nocapture"]);
        command.env(IS_CHILD, "1");
        let pair = native_pty_system().openpty(PtySize::default()).unwrap();
        let mut child = pair.slave.spawn_command(command).unwrap();
        drop(pair.slave);
        let mut written = String::new();
        pair.master.try_clone_reader().unwrap().read_to_string(&mut written).unwrap();
        child.wait().unwrap();

        let after_leaving = written.split_once("\x1b[?1049l").unwrap().1;
        assert!(after_leaving.contains("in the console\r\n"), "{written:?}");
        assert!(written.contains("reported") && !written.contains("in a task"), "{written:?}");
    }
}
