//! Everything that is tunnelled through a guest's channel: ports, egress, and the guest's own requests.

mod control;
mod egress;
mod pace;
mod ports;
mod proxy;
mod relay;
mod session;
mod socks;

pub use control::{GuestReply, GuestRequest, GuestVerbs};
pub use egress::{Egress, EgressGrant};
pub use ports::Listener;
