//! Takes TCP handshakes out of a checkpoint, because gVisor cannot restore one.
//!
//! It restores sockets one after another, and at a socket in a handshake it waits for those that it has not come
//! to yet. So the restore never ends. Nothing in a guest can rule this out, since a listener's half-open
//! connections are invisible there.

use std::fs::File;
use std::io::{self, BufReader};
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::kernel_state;

const SOCKET_TYPE: &str = "pkg/tcpip/transport/tcp.Endpoint";

// These are gVisor's numbers for the states of a socket.
const SYN_SENT: u64 = 2;
const SYN_RECEIVED: u64 = 3;
const CLOSED: u8 = 7;
const CONNECTING: u8 = 14;

/// After a restore, a socket that was connecting starts again, and one that was being accepted is closed.
/// The file at `path` holds only the kernel's state.
pub fn remove(path: &Path) -> io::Result<()> {
    let state = File::options().read(true).write(true).open(path)?;
    for socket in kernel_state::find_field(BufReader::new(&state), SOCKET_TYPE, "state")? {
        match socket.value {
            SYN_SENT => state.write_all_at(&[CONNECTING], socket.offset)?,
            SYN_RECEIVED => state.write_all_at(&[CLOSED], socket.offset)?,
            _ => {}
        }
    }
    Ok(())
}
