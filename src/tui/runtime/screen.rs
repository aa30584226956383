//! The terminal while the console has it, and giving it back: on exit, on a panic, and to a shell.

use std::io::{self, Write};
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, OwnedFd};

use crossterm::cursor::{Hide, Show};
use crossterm::event::{DisableBracketedPaste, EnableBracketedPaste};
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
}

impl Screen {
    pub fn open() -> io::Result<Self> {
        // A copy, so that a shell can watch stdin itself.
        let input = io::stdin().as_fd().try_clone_to_owned()?;
        // SAFETY: the descriptor is owned by what watches it, so nothing can close it meanwhile.
        let input = unsafe { AsyncFd::register_with_interest(input, Interest::READABLE) }?;
        let options = TerminalOptions { viewport: Viewport::Fixed(size()) };
        let terminal = Terminal::with_options(CrosstermBackend::new(Output::default()), options)?;
        let mut screen = Self { terminal: ManuallyDrop::new(terminal), input };
        terminal::enable_raw_mode()?;
        screen.enter()?;
        Ok(screen)
    }

    pub fn enter(&mut self) -> io::Result<()> {
        queue!(self.terminal.backend_mut(), EnterAlternateScreen, EnableBracketedPaste, Hide)?;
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
    execute!(Output::default(), ResetColor, DisableBracketedPaste, LeaveAlternateScreen, Show)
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
