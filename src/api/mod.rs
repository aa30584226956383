//! The HTTP API on a Unix socket: its server, and the client that the console and the verbs share.

mod access;
mod client;
mod embedded;
mod launch;
mod logger;
pub mod mcp;
mod metrics;
mod orchestrator;
mod reload;
mod server;
mod sockets;
mod stream;
mod system;
mod throwaway;
mod webhooks;

pub use client::{Client, Events};
pub use embedded::connect_or_embed;
pub use launch::{connect, connect_existing, serve};
pub use throwaway::Throwaway;

/// Of a request. Files travel in the streams of a command, which have no limit.
const LARGEST_BODY: usize = 2 << 20;
const TOKEN_VARIABLE: &str = "TORPOR_TOKEN";
