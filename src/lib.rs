//! Torpor hibernates, wakes and forks the microVMs that AI agents live in.
//!
//! The supported interfaces are the `torpor` command and its HTTP API. This library exists to
//! build that command, and exposes nothing else.

// What only a cluster calls is checked by the build that has one.
#![cfg_attr(not(feature = "kubernetes"), allow(dead_code, unused_imports))]

mod api;
mod cli;
#[cfg(feature = "kubernetes")]
mod cluster;
mod daemon;
mod fleet;
mod gate;
mod guest;
mod host;
mod image;
mod model;
mod present;
mod runtime;
mod store;
mod tui;

pub use cli::main;
