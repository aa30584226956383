//! A runtime for tests, with no kernel, image or flat memory. A test can hold up, fail and count its steps.
//!
//! Each machine is a real process that does nothing, and its agent is a task in this one.

mod agent;
mod runtime;
mod steps;

pub use runtime::FakeRuntime;
pub use steps::Step;
