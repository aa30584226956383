//! A root filesystem while it is being put together, and the squashfs that it becomes.
//!
//! Names are kept in memory, and contents in one unnamed temporary file. No path from an archive is
//! ever opened on the host, and owners and devices need no privilege.

mod spool;
pub mod squashfs;
mod tree;

pub use spool::{Extent, Spool};
pub use tree::{Kind, Metadata, Tree};
