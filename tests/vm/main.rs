//! The suite that runs on real guests, the same for every backend.
//!
//! `make test` runs it on QEMU. `make test-firecracker` runs it on Firecracker.

mod access;
mod admission;
mod agents;
mod archive;
mod bad_input;
mod boundary;
mod changes;
mod checks;
mod coding_agent;
mod commands;
#[path = "../common/mod.rs"]
mod common;
mod confinement;
mod conformance;
mod console_log;
mod crashes;
mod egress;
mod faults;
mod gate;
mod guest_files;
mod gvisor;
mod harness;
mod idle;
mod kvm;
mod machine;
mod manual;
mod metering;
mod mishaps;
mod neighbours;
mod network;
mod observing;
mod orchestrator;
mod ports;
mod qemu_versions;
mod recovery;
mod released;
mod remote;
mod retention;
mod runtime;
mod sdks;
mod service;
mod snapshots;
mod soak;
mod sockets;
mod speed;
mod stand_ins;
mod standby;
#[path = "../console/terminal.rs"]
mod terminal;
mod walk_through;
