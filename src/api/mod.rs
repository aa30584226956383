//! The HTTP API on a Unix socket: its server, and the client that the console and the verbs share.

mod client;
mod launch;
mod logger;
mod orchestrator;
mod server;
mod stream;

pub use client::{Client, Events};
pub use launch::{Embedded, connect, connect_existing, connect_or_embed, serve};
