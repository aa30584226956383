//! Many hosts, with Kubernetes as the engine.
//!
//! Kubernetes stores what is wanted, chooses nodes and knows which of them live. The archive's conditional write
//! decides who owns a VM, and a resource's status only follows it. So every step here can be repeated, and any
//! process can die between two of them.
//!
//! The modules import each other in this order and never the other way:
//!
//! 1. `node` and `controller`: the two programs.
//! 2. `service`: lets any node answer a client for the whole cluster.
//! 3. `kubernetes`: the objects that Torpor keeps in the API server, and how it reads and writes them.

mod controller;
mod kubernetes;
mod node;
mod service;

pub use controller::run as run_controller;
pub use node::{NodeOptions, run as run_node};
