//! The orchestrator's log: a bounded file in the home, and an event for each line.

use std::fs::{File, OpenOptions};
use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::fleet::Bus;
use crate::host;
use crate::model::{Change, LogLevel, LogLine, text};

/// At this size the file becomes `torpor.log.1`, in place of the one before.
const FILE_BYTES: u64 = 4 << 20;

struct Logger {
    path: PathBuf,
    file: Mutex<Option<File>>,
    bus: Arc<Bus>,
    also_to_stderr: bool,
}

pub fn install(path: PathBuf, bus: Arc<Bus>, also_to_stderr: bool) {
    if log::set_boxed_logger(Box::new(Logger { path, file: Mutex::default(), bus, also_to_stderr })).is_ok() {
        log::set_max_level(log::LevelFilter::Debug);
    }
}

impl log::Log for Logger {
    fn enabled(&self, metadata: &log::Metadata) -> bool {
        metadata.target().starts_with("torpor")
    }

    fn log(&self, record: &log::Record) {
        if !self.enabled(record.metadata()) {
            return;
        }
        let level = match record.level() {
            log::Level::Error => LogLevel::Error,
            log::Level::Warn => LogLevel::Warn,
            log::Level::Info => LogLevel::Info,
            log::Level::Debug | log::Level::Trace => LogLevel::Debug,
        };
        let target = record.target().split("::").nth(1).unwrap_or("torpor").to_owned();
        let message = text::escape(&text::shorten(&record.args().to_string(), 2000)).into_owned();
        let line = LogLine { at: host::now(), level, target, message };
        let written = format!("{} {:5} {}: {}\n", line.at, line.level, line.target, line.message);
        self.append(&written);
        if self.also_to_stderr {
            let _ = std::io::stderr().write_all(written.as_bytes());
        }
        self.bus.publish(Change::Log(line));
    }

    fn flush(&self) {}
}

impl Logger {
    fn append(&self, line: &str) {
        let mut file = self.file.lock();
        if file.take_if(|file| file.metadata().is_ok_and(|it| it.len() > FILE_BYTES)).is_some() {
            let _ = std::fs::rename(&self.path, self.path.with_extension("log.1"));
        }
        if file.is_none() {
            *file = OpenOptions::new().create(true).append(true).open(&self.path).ok();
        }
        let _ = file.as_mut().map(|file| file.write_all(line.as_bytes()));
    }
}
