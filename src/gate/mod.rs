//! The risk gate: what a command may do, and who must agree before it runs.

pub mod classify;
pub mod redact;
mod workflow;

pub use workflow::Gate;
