//! The runtime for guests that run under gVisor, a kernel in user space.
//!
//! A sandbox is one `runsc boot` process, which Torpor starts and then drives through its control socket.
//! Neither is an interface that gVisor promises to keep, so only one release is accepted. `runsc`'s own verbs
//! would not do: they cannot tell a guest its size without root, or give it a default route that a checkpoint
//! survives.

mod channel;
mod checkpoint;
mod control;
mod handshakes;
mod kernel_state;
mod launch;
mod meter;
mod namespaces;
mod probe;
mod runtime;
mod sandbox;
mod versions;

pub use launch::FILES;
pub use probe::probe;
pub use runtime::Gvisor;
pub use versions::{INSTALL_HINT, installed_binary};

use crate::model::{Accelerator, Backend, Error};

/// What a new guest would run on, if `runsc` is installed.
pub fn preferred() -> Option<(Backend, Accelerator)> {
    installed_binary().ok().map(|_| (Backend::Gvisor, Accelerator::Systrap))
}

/// Says which of a guest's sizes are not enforced as a microVM's are, and why.
pub fn soft_limits() -> Error {
    Error::unavailable("a guest's disk size is enforced, but gVisor can limit neither memory nor CPU use without a cgroup for each guest. \
     So the guest's agent kills its largest process when its memory is full, and a guest can use every CPU").hint("a microVM for work that may be hostile, or a limit on the cgroup that Torpor runs in")
}
