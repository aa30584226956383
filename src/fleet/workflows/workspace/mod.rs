//! Workspace snapshots: the files under `/workspace`, read through the guest while it runs on.
//!
//! The guest sets the pace, so only the commit runs on the VM's actor.

mod capture;
mod contents;
mod listing;

pub use capture::WorkspaceCapturer;
pub use contents::{WORKSPACE, Workspace, find_manifest, list_workspace};
pub use listing::is_untouched;
