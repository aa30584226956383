//! The suite that runs on real guests, the same for every backend.
//!
//! `make test` runs it on QEMU. `make test-firecracker` runs it on Firecracker.

mod bad_input;
mod coding_agent;
mod commands;
#[path = "../common/mod.rs"]
mod common;
mod conformance;
mod crashes;
mod egress;
mod faults;
mod idle;
mod orchestrator;
mod ports;
mod retention;
mod snapshots;
mod sockets;
mod walk_through;
