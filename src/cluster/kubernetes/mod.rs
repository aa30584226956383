//! The objects that Torpor keeps in the API server, and how it reads and writes them.

mod client;
pub mod members;
pub mod microvm;
mod mirror;
pub mod placeholders;
mod queue;
mod resources;
mod scheduler;

pub use client::{SYSTEM_NAMESPACE, call, connect, is_ready, unless_gone};
pub use mirror::Mirror;
pub use queue::{Next, WorkQueue};
pub use resources::Resources;
pub use scheduler::{Placement, Scheduler, Wish};
