//! The suite that runs on real guests, the same for every backend.
//!
//! `make test` runs it on QEMU. `make test-firecracker` runs it on Firecracker.

#[path = "../common/mod.rs"]
mod common;
