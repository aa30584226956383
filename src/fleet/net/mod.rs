//! Everything that is tunnelled through a guest's channel: ports, egress, and the guest's own calls.

mod authority;
mod control;
mod dialer;
mod egress;
mod log;
mod pace;
mod ports;
mod proxy;
mod relay;
mod socks;
mod tunnels;

pub use control::{GuestReply, GuestRequest};
pub use egress::EgressGrant;
pub use ports::Ports;
pub use tunnels::Tunnels;
