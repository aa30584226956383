//! What host and agent say to each other; `docs/guest-protocol.md` describes it.
//!
//! Agents live on in snapshots, so nothing here may change its meaning: add, and never rename.

mod files;
mod frame;
mod jobs;
mod message;
mod paths;

pub use files::*;
pub use frame::*;
pub use jobs::*;
pub use message::*;
pub use paths::*;

use std::net::{Ipv4Addr, Ipv6Addr};

pub const VERSION: u32 = 1;
pub const VSOCK_PORT: u32 = 52;
pub const SERIAL_PORT_NAME: &str = "torpor";
/// The argument of an agent that is started as the first process of a sandbox, and not of a machine.
pub const IN_SANDBOX: &str = "sandbox";

/// The interface that is a guest's default route, and its addresses. A sandbox gets it from the host.
pub const INTERFACE_NAME: &str = "torpor0";
pub const GUEST_V4: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
pub const GUEST_V6: Ipv6Addr = Ipv6Addr::new(0xfd74, 0x6f72, 0x706f, 0, 0, 0, 0, 1);

/// Bytes that may be sent on a stream before the receiver grants more.
pub const WINDOW: usize = 256 << 10;
/// A receiver grants credit once it has passed on this much.
pub const CREDIT_STEP: usize = WINDOW / 4;
/// Streams that the guest may have open towards the host.
pub const MAX_GUEST_STREAMS: usize = 128;
pub const MAX_HOOKS: usize = 64;
/// The status of a command that ran out of time.
pub const TIMED_OUT: i32 = 124;
/// The status of a command that the agent could not start.
pub const CANNOT_RUN: i32 = 126;

/// The capability of an agent that has the command `torpor-guest export`.
pub const EXPORTS: &str = "export";
/// The capability of an agent that answers `Supervise` and `WatchMain`.
pub const SUPERVISES: &str = "supervise";
/// The capability of an agent that reads `Spawn::user`.
pub const RUNS_AS_USER: &str = "user";

/// Stands in the place of `CAN_OBSERVE` where the agent could observe, but its kernel cannot.
pub const LACKS_FANOTIFY: &str = "no-fanotify";
/// The capability of an agent that answers `Health`, `Processes` and `Kill`.
pub const REPORTS_HEALTH: &str = "health";
/// The most processes in one answer.
pub const MAX_PROCESSES: usize = 256;
/// The capability of a host that takes `Service::Connect`.
pub const HOST_CONNECTS: &str = "connect";
/// The host's answers to `Service::Connect`.
pub const CONNECTED: u8 = 0;
pub const REFUSED: u8 = 1;
pub const UNREACHABLE: u8 = 2;

/// The host numbers its requests and streams with odd numbers, the guest with even ones.
pub fn opened_by_guest(id: u32) -> bool {
    id.is_multiple_of(2)
}

/// Whether a hook or credential of this name stays inside its directory and is not hidden there.
pub fn is_file_name(name: &str) -> bool {
    (1..=200).contains(&name.len()) && !name.starts_with('.') && !name.contains(['/', '\0'])
}
