//! The suite that runs on real guests, the same for every backend.
//!
//! `make test` runs it on QEMU. `make test-firecracker` runs it on Firecracker.

mod bad_input;
mod commands;
#[path = "../common/mod.rs"]
mod common;
mod conformance;
mod crashes;
mod faults;
mod orchestrator;
mod retention;
mod snapshots;
mod walk_through;
