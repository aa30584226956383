//! Everything that is tunnelled through a guest's channel: ports, egress, and the guest's own calls.
//!
//! A guest's connection arrives by capture, by the `proxy` or by a forward. The `dialer` decides whether it may be
//! made, which gives a `route`. The `boundary` then either relays its bytes or reads its requests.

mod boundary;
mod control;
mod dialer;
mod egress;
mod log;
mod ports;
mod proxy;
mod relay;
pub mod review;
mod route;
mod socks;
mod tunnels;
mod upstream;

pub use control::{GuestReply, GuestRequest};
pub use egress::{EgressGrant, Granted};
pub use ports::Ports;
pub use tunnels::Tunnels;
