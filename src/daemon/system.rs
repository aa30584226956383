//! What sets a system service apart: a socket for its group, and word to the service manager.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use crate::host::settings::SYSTEM_SOCKET;
use crate::model::config::Config;
use crate::model::{GrantConfig, Role};

/// Until the configuration grants a role of its own, whoever may connect is an operator.
pub fn add_defaults(config: &mut Config) {
    let access = &mut config.access;
    access.socket.get_or_insert_with(|| SYSTEM_SOCKET.into());
    if access.grant.is_empty() {
        let own_group = || rustix::process::getegid().as_raw().to_string();
        let groups = vec![access.socket_group.clone().unwrap_or_else(own_group)];
        access.grant.push(GrantConfig { users: Vec::new(), groups, role: Role::Operator, namespaces: None });
    }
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
