//! What sets a system service apart: a socket for its group, and word to the service manager.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use crate::host::files;
use crate::host::settings::{SYSTEM_SOCKET, Settings};
use crate::model::{Context, GrantConfig, Result, Role};

/// This file in the home says that the configuration has granted a role at some time.
const GRANTED_MARK: &str = "access.granted";

/// Until the configuration first grants a role of its own, whoever may connect is an operator. That never
/// comes back, or deleting the last grant would make operators of the whole group.
pub fn add_defaults(settings: &mut Settings) -> Result<()> {
    let mark = settings.home.join(GRANTED_MARK);
    let has_granted = mark.try_exists().with_context(|| format!("cannot look for {}", mark.display()))?;
    let access = &mut settings.config.access;
    access.socket.get_or_insert_with(|| SYSTEM_SOCKET.into());
    if has_granted {
        return Ok(());
    }
    if !access.grant.is_empty() {
        return files::write_atomically(&mark, b"");
    }
    let own_group = || rustix::process::getegid().as_raw().to_string();
    let groups = vec![access.socket_group.clone().unwrap_or_else(own_group)];
    access.grant.push(GrantConfig { users: Vec::new(), groups, role: Role::Operator, namespaces: None });
    Ok(())
}

/// Sends a line of systemd's notification protocol, if a manager has asked for them.
pub fn notify(state: &str) {
    let Some(name) = std::env::var_os("NOTIFY_SOCKET") else { return };
    let address = match name.as_bytes().strip_prefix(b"@") {
        Some(name) => SocketAddr::from_abstract_name(name),
        None => SocketAddr::from_pathname(&name),
    };
    if let Err(error) = address.and_then(|it| UnixDatagram::unbound()?.send_to_addr(state.as_bytes(), &it)) {
        tracing::warn!("cannot tell the service manager {state}: {error}");
    }
}
