//! Accepts connections, and takes the kernel's word for who made them.

use std::collections::HashMap;
use std::ffi::CString;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use axum::extract::connect_info::Connected;
use axum::serve::IncomingStream;
use tokio::net::{UnixListener, UnixStream};

use crate::model::{Error, ErrorKind, Result, text};

/// The limit for each user but the owner and root, so that nobody can use up the orchestrator's descriptors.
const MOST_CONNECTIONS: usize = 256;

#[derive(Debug, Clone)]
pub struct Peer {
    pub uid: u32,
    pub pid: Option<i32>,
    pub groups: Arc<[u32]>,
    /// One for each open connection of this user.
    _share: Arc<Share>,
}

impl Peer {
    /// Where a request came from, for the audit log.
    pub fn describe(&self) -> String {
        let pid = self.pid.map(|pid| format!(", pid {pid}")).unwrap_or_default();
        format!("uid {}{pid}", self.uid)
    }
}

/// A connection is counted once, however often its `Peer` is cloned.
#[derive(Debug)]
struct Share(#[expect(dead_code, reason = "only its count is read")] Arc<()>);

pub struct Listener {
    socket: UnixListener,
    shares: HashMap<u32, Arc<()>>,
}

impl From<UnixListener> for Listener {
    fn from(socket: UnixListener) -> Self {
        Self { socket, shares: HashMap::new() }
    }
}

impl axum::serve::Listener for Listener {
    type Io = UnixStream;
    type Addr = Peer;

    async fn accept(&mut self) -> (UnixStream, Peer) {
        loop {
            let (stream, _) = axum::serve::Listener::accept(&mut self.socket).await;
            let Ok(credentials) = stream.peer_cred() else { continue };
            let uid = credentials.uid();
            let share = self.shares.entry(uid).or_default();
            let is_privileged = uid == 0 || uid == rustix::process::geteuid().as_raw();
            if is_privileged || Arc::strong_count(share) <= MOST_CONNECTIONS {
                let groups = supplementary_groups(&stream).into_iter().chain([credentials.gid()]).collect();
                return (
                    stream,
                    Peer { uid, pid: credentials.pid(), groups, _share: Arc::new(Share(share.clone())) },
                );
            }
            turn_away(stream);
        }
    }

    fn local_addr(&self) -> std::io::Result<Peer> {
        Err(std::io::ErrorKind::Unsupported.into())
    }
}

impl Connected<IncomingStream<'_, Listener>> for Peer {
    fn connect_info(stream: IncomingStream<'_, Listener>) -> Self {
        stream.remote_addr().clone()
    }
}

fn turn_away(stream: UnixStream) {
    let error =
        Error::new(ErrorKind::Throttled, format!("a user has at most {MOST_CONNECTIONS} connections open"));
    let body = serde_json::json!({ "error": error }).to_string();
    let head = "HTTP/1.1 429 Too Many Requests\r\nconnection: close\r\ncontent-type: application/json";
    let answer = format!("{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len());
    let _ = stream.into_std().and_then(|mut stream| stream.write_all(answer.as_bytes()));
}

/// Returns the groups that the peer had when it connected.
fn supplementary_groups(stream: &UnixStream) -> Vec<u32> {
    let mut groups = vec![0u32; 64];
    for _ in 0..2 {
        let mut length = size_of_val(&*groups) as libc::socklen_t;
        // SAFETY: the kernel writes at most `length` bytes, which is the size of `groups`.
        let status = unsafe {
            let socket = stream.as_raw_fd();
            let buffer = groups.as_mut_ptr().cast();
            libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERGROUPS, buffer, &mut length)
        };
        // When the groups do not fit, the kernel sets `length` to the size that they need.
        groups.resize(length as usize / size_of::<u32>(), 0);
        if status == 0 {
            return groups;
        }
    }
    Vec::new()
}

/// Returns the id of a group, given its name or its id as text.
pub fn group_id(group: &str) -> Result<u32> {
    let by_name = CString::new(group).ok().and_then(|name| {
        // An entry lists every member.
        let mut buffer = vec![0; 1 << 20];
        let mut entry = std::mem::MaybeUninit::<libc::group>::uninit();
        let mut found = std::ptr::null_mut();
        // SAFETY: every pointer is to a live local of the stated size, and `found` is null or points at `entry`.
        unsafe {
            libc::getgrnam_r(
                name.as_ptr(),
                entry.as_mut_ptr(),
                buffer.as_mut_ptr(),
                buffer.len(),
                &mut found,
            );
            found.as_ref().map(|entry| entry.gr_gid)
        }
    });
    let id = by_name.or(group.parse().ok());
    id.ok_or_else(|| Error::not_found(format!("this host has no group {}", text::quote(group))))
}
