//! The orchestrator's log: a bounded file in the home, and an event on the bus for each line.
//!
//! It is a `tracing` layer that takes Torpor's own events, and none from the libraries that Torpor uses.

use std::fmt::{self, Write as _};
use std::fs::{File, OpenOptions};
use std::io::Write as _;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use tracing::field::{Field, Visit};
use tracing::{Event, Level, Metadata, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use crate::fleet::Bus;
use crate::host::{self, files};
use crate::model::{Change, LogLevel, LogLine, text};

/// At this size the file becomes `torpor.log.1`, in place of the one before.
const FILE_BYTES: u64 = 4 << 20;
const LONGEST_MESSAGE: usize = 2000;
/// How much of the earlier orchestrators' log is read back for the console.
const RECALLED_BYTES: u64 = 64 << 10;

struct Logger {
    file: Option<Mutex<LogFile>>,
    bus: Arc<Bus>,
    also_to_stderr: bool,
}

/// Only the first call in a process has an effect.
pub fn install(path: PathBuf, bus: Arc<Bus>, also_to_stderr: bool) {
    bus.recall_log(files::tail(&path, RECALLED_BYTES).lines().filter_map(parse_line).collect());
    let logger = Logger::new(path, bus, also_to_stderr);
    let _ = tracing::subscriber::set_global_default(tracing_subscriber::registry().with(logger));
}

/// For a process that has no home.
pub fn log_to_stderr() {
    let logger = Logger { file: None, bus: Arc::default(), also_to_stderr: true };
    let _ = tracing::subscriber::set_global_default(tracing_subscriber::registry().with(logger));
}

/// Reads back a line that `Logger::write` wrote.
fn parse_line(line: &str) -> Option<LogLine> {
    let (at, rest) = line.split_once(' ')?;
    let (level, rest) = rest.split_once(' ')?;
    let (target, message) = rest.trim_start().split_once(": ")?;
    let at = humantime::parse_rfc3339(at).ok()?.into();
    Some(LogLine { at, level: level.parse().ok()?, target: target.into(), message: message.into() })
}

impl Logger {
    fn new(path: PathBuf, bus: Arc<Bus>, also_to_stderr: bool) -> Self {
        Self { file: Some(Mutex::new(LogFile { path, file: None })), bus, also_to_stderr }
    }

    /// A line's target is the top-level module that it came from, such as `fleet`.
    fn write(&self, level: LogLevel, module_path: &str, message: &str) {
        let target = module_path.split("::").nth(1).unwrap_or("torpor").to_owned();
        let message = text::escape(&text::shorten(message, LONGEST_MESSAGE)).into_owned();
        let line = LogLine { at: host::now(), level, target, message };
        let written = format!("{} {:5} {}: {}\n", line.at, line.level, line.target, line.message);
        if let Some(file) = &self.file {
            file.lock().append(&written);
        }
        if self.also_to_stderr {
            let _ = std::io::stderr().write_all(written.as_bytes());
        }
        self.bus.publish(Change::Log(line));
    }
}

impl<S: Subscriber> Layer<S> for Logger {
    fn enabled(&self, metadata: &Metadata, _: Context<S>) -> bool {
        metadata.target().starts_with("torpor") && *metadata.level() <= Level::DEBUG
    }

    fn on_event(&self, event: &Event, _: Context<S>) {
        let level = match *event.metadata().level() {
            Level::ERROR => LogLevel::Error,
            Level::WARN => LogLevel::Warn,
            Level::INFO => LogLevel::Info,
            _ => LogLevel::Debug,
        };
        let mut text = EventText::default();
        event.record(&mut text);
        self.write(level, event.metadata().target(), (text.message + &text.fields).trim_start());
    }
}

/// An event's message, and its other fields as ` name=value`.
#[derive(Default)]
struct EventText {
    message: String,
    fields: String,
}

impl Visit for EventText {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        let _ = match field.name() {
            "message" => write!(self.message, "{value:?}"),
            name => write!(self.fields, " {name}={value:?}"),
        };
    }
}

struct LogFile {
    path: PathBuf,
    file: Option<File>,
}

impl LogFile {
    /// A line that cannot be written is lost, since there is nowhere left to report that.
    fn append(&mut self, line: &str) {
        let metadata = self.file.as_ref().and_then(|file| file.metadata().ok());
        if metadata.is_some_and(|metadata| metadata.len() > FILE_BYTES) {
            self.file = None;
            let _ = std::fs::rename(&self.path, self.path.with_extension("log.1"));
        }
        if self.file.is_none() {
            self.file = OpenOptions::new().create(true).append(true).open(&self.path).ok();
        }
        if let Some(file) = &mut self.file {
            let _ = file.write_all(line.as_bytes());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_of_torpors_events_is_one_line_with_its_level_its_module_and_its_fields() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("torpor.log");
        let logger = Logger::new(path.clone(), Arc::default(), false);
        tracing::subscriber::with_default(tracing_subscriber::registry().with(logger), || {
            tracing::warn!(target: "torpor::fleet::vm", attempts = 3, "cannot wake {}", "a");
            tracing::debug!("first\nsecond");
            tracing::trace!("too fine");
            tracing::error!(target: "hyper::client", "a library's");
        });
        let log = std::fs::read_to_string(path).unwrap();
        let lines: Vec<&str> = log.lines().map(|line| line.split_once(' ').unwrap().1).collect();
        assert_eq!(lines, ["warn  fleet: cannot wake a attempts=3", r"debug daemon: first\nsecond"]);
    }
}
