//! A root filesystem while it is being put together, and the squashfs that it becomes.
//!
//! Names are kept in memory, and contents in one unnamed temporary file. No path from an archive is
//! ever opened on the host, and owners and devices need no privilege.

/// Appends numbers to a buffer, each little-endian and as wide as its type.
macro_rules! put {
    ($buffer:expr, $($number:expr),+) => {{ $($buffer.extend_from_slice(&($number).to_le_bytes());)+ }};
}

pub mod erofs;
mod spool;
pub mod squashfs;
mod tree;

pub use spool::{Extent, Spool};
pub use tree::{Kind, Metadata, Tree};
