//! The HTTP API: its server, the client that the console and the verbs share, and the other protocols beside it.

pub mod access;
mod client;
pub mod e2b;
pub mod mcp;
pub mod metrics;
pub mod network;
pub mod server;
mod stream;
pub mod webhooks;

pub use client::{Client, Events, accepting_only, examine_certificate};

/// Stands before the routes of both TCP ports. In a cluster, it passes requests on to other nodes.
pub trait Front: Send + Sync {
    fn before_api(&self, routes: axum::Router) -> axum::Router;

    fn before_e2b(&self, routes: axum::Router, lookup: e2b::Lookup) -> axum::Router;
}

/// The size limit of a request's body. Files travel in the streams of a command, which have no limit.
pub const LARGEST_BODY: usize = 2 << 20;
/// The size limit of a request for an action, whose input may be 64 MiB before it is encoded.
const LARGEST_ACTION_BODY: usize = 96 << 20;
/// Carries what every caller should be told: that the catalog awaits repair, or that a node did not answer.
pub const WARNING_HEADER: &str = "torpor-warning";
pub const TOKEN_VARIABLE: &str = "TORPOR_TOKEN";
/// The `Upgrade` header of a request for an SSH session.
const SSH_PROTOCOL: &str = "torpor-ssh/1";
