//! The fleet's side of the archive tier.
//!
//! An entry says "at rest" only while the catalog has its VM away, and such a VM comes back only by
//! beginning a new term. So of a wake here and an adoption elsewhere, exactly one succeeds.

mod actions;
mod archivist;
mod import;
mod link;

pub use actions::{ActionRecords, ArrivingActions};
pub use archivist::Archivist;
pub use import::import;
pub use link::{ArchiveLink, no_entry};
