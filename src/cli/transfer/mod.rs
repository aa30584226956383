//! The host's side of `cp`: tar streams with one top-level entry, named after what is copied.

mod pack;
#[cfg(test)]
mod tests;
mod unpack;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

pub use pack::pack;
pub use unpack::Staged;

/// The name that a copy of `path` takes. `dir/.`, `..` and `/` have none: their contents are copied.
fn last_component(path: &OsStr) -> Option<&OsStr> {
    let last = path.as_bytes().rsplit(|&byte| byte == b'/').find(|part| !part.is_empty())?;
    if matches!(last, b"." | b"..") { None } else { Some(OsStr::from_bytes(last)) }
}
