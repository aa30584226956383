//! Workspace snapshots: the files under `/workspace`, read through the guest while it runs on.
//!
//! The guest sets the pace, so only the commit runs on the VM's actor.

mod capture;
mod changes;
mod contents;
mod index;
mod listing;
mod recent;
mod staging;

pub use capture::WorkspaceCapturer;
pub use changes::{ChangedPath, WorkspaceChanges};
pub use contents::{Workspace, find_manifest};
