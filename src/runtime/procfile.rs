//! Reads a process's files in `/proc`, and tells a process that has gone from one that cannot be examined.

use std::io;

use procfs::FromRead;
use rustix::io::Errno;

use crate::model::{Error, Result};

/// Parses `/proc/PID/NAME`. Returns `None` only if there is no such process.
pub fn read<T: FromRead>(pid: u32, name: &str) -> Result<Option<T>> {
    let path = format!("/proc/{pid}/{name}");
    let bytes = match std::fs::read(&path) {
        Ok(bytes) => bytes,
        Err(error) if means_gone(&error) => return Ok(None),
        Err(error) => return Err(Error::from(error).context(format!("cannot read {path}"))),
    };
    // The parsers insist on UTF-8, and the paths in these files need not be.
    match T::from_read(String::from_utf8_lossy(&bytes).as_bytes()) {
        Ok(parsed) => Ok(Some(parsed)),
        Err(error) => Err(Error::failed(format!("cannot parse {path}: {error}"))),
    }
}

pub fn means_gone(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::NOENT | Errno::SRCH))
}
