//! Runs guests: boots them, captures them into named parts, restores them and finds them again.
//!
//! The fleet sees only the [`Runtime`] and [`Machine`] traits, and names no backend. Firecracker and
//! QEMU share one implementation of them, in `microvm`, which owns the pool, the templates and the pager.
//! gVisor has the other.

mod cleanup;
mod confine;
mod directory;
#[cfg(test)]
pub mod fake;
mod finding;
mod firecracker;
mod gvisor;
mod interface;
mod log_trimmer;
mod microvm;
mod needs;
mod prepare;
mod process;
mod procfile;
mod qemu;
pub mod readiness;
mod runtimes;
mod version;
mod vmm;

pub use cleanup::clear_directory;
pub use directory::{CONSOLE_BYTES, CONSOLE_LOG, DISK_FILE, bound_logs, last_words};
pub use interface::*;
pub use log_trimmer::{LogTrimmer, run_if_asked as run_log_trimmer_if_asked};
pub use microvm::run_pager_if_asked;
pub use process::{Process, guarded, strays};
pub use runtimes::Runtimes;
