//! The orchestrator as a process: starting it, embedding it in a console, finding it and reloading it.
//!
//! This layer puts the fleet, the gate and the API together. Only the command line and the console import it.

mod embedded;
mod launch;
mod logger;
mod orchestrator;
mod reload;
mod sockets;
mod system;
mod throwaway;

pub use embedded::connect_or_embed;
pub use launch::{connect, connect_existing, serve};
pub use logger::log_to_stderr;
pub use orchestrator::Membership;
pub use throwaway::Throwaway;
