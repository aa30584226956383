//! The way into a guest: the wire protocol and its host-side client.
//!
//! The other end, `agent/`, is the root of the `torpor-guest` binary and shares only `wire`.

mod client;
#[cfg(test)]
mod tests;
pub mod wire;

pub use client::*;
pub use wire::{
    FileEntry, FileKind, FileRequest, Find, Observed, SERIAL_PORT_NAME, SQLITE_MAGIC, VSOCK_PORT, Want,
};
