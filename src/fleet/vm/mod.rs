//! The actor that owns a VM. Nothing else changes the VM's record or touches its guest's machine.
//!
//! An actor runs one operation at a time, and reads its inbox meanwhile. A sleeping VM with no work has none,
//! unless it is on standby.

mod actor;
mod driver;
mod inline;
mod ops;
mod queue;
mod recorder;
mod session;
mod standby;

pub use actor::{start_actors, take_over};
pub use ops::{check_labels, check_sizes, shell};
