//! The suite that runs on real guests, the same for every backend.
//!
//! `make test` runs it on QEMU. `make test-firecracker` runs it on Firecracker.

mod admission;
mod agents;
mod access;
mod bad_input;
mod checks;
mod coding_agent;
mod commands;
#[path = "../common/mod.rs"]
mod common;
mod conformance;
mod crashes;
mod egress;
mod faults;
mod idle;
mod metering;
mod neighbours;
mod gate;
mod orchestrator;
mod ports;
mod retention;
mod service;
mod snapshots;
mod soak;
mod sockets;
mod speed;
mod walk_through;
