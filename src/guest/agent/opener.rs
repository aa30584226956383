//! Finds the running gated command that opened a connection, so that the host can apply its grants.
//!
//! Giving each such command a port of its own would not identify it, because any process could connect to
//! that port.

use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;

use rustix::net;
use rustix::process::Pid;

use crate::cgroups::Cgroups;

/// The state SYN-SENT, as the kernel's tables print it.
const CONNECTING: &str = "02";

/// The command that holds the other end of an accepted Unix socket.
pub fn of_unix_socket(socket: &OwnedFd, cgroups: &Cgroups) -> Option<u64> {
    let peer = net::sockopt::socket_peercred(socket).ok()?.pid;
    command_with(cgroups, |process| process == peer)
}

/// The command that holds the other end of an accepted TCP socket.
pub fn of_tcp_socket(socket: &OwnedFd, cgroups: &Cgroups) -> Option<u64> {
    let client = net::getpeername(socket).ok()??.try_into().ok()?;
    let server = net::getsockname(socket).ok()?.try_into().ok()?;
    of_connection(client, server, cgroups)
}

/// The command that holds the TCP socket from `client` to `server`, which may still be connecting.
pub fn of_connection(client: SocketAddr, server: SocketAddr, cgroups: &Cgroups) -> Option<u64> {
    if cgroups.running_gated().is_empty() {
        return None;
    }
    let name = format!("socket:[{}]", socket_inode(client, server)?);
    command_with(cgroups, |process| {
        let descriptors = fs::read_dir(format!("/proc/{}/fd", process.as_raw_nonzero()));
        let mut descriptors = descriptors.into_iter().flatten().flatten();
        descriptors.any(|entry| fs::read_link(entry.path()).is_ok_and(|target| target.as_os_str() == &*name))
    })
}

fn command_with(cgroups: &Cgroups, is_opener: impl Fn(Pid) -> bool) -> Option<u64> {
    let mut commands = cgroups.running_gated().into_iter();
    commands.find(|command| cgroups.processes(*command).into_iter().any(&is_opener)).map(u64::from)
}

/// Looks a socket up in the kernel's tables. An IPv6 socket may be connected to a mapped IPv4 address.
fn socket_inode(local: SocketAddr, remote: SocketAddr) -> Option<String> {
    let find_in = |table: &str, octets: fn(IpAddr) -> Vec<u8>| {
        let [local, remote] = [local, remote].map(|end| as_in_table(&octets(end.ip()), end.port()));
        fs::read_to_string(table).ok()?.lines().find_map(|line| {
            let mut fields = line.split_ascii_whitespace().skip(1);
            if fields.next()? != local {
                return None;
            }
            let (listed_remote, state) = (fields.next()?, fields.next()?);
            // Not every kernel lists the other end of a socket that is still connecting.
            if listed_remote != remote && !(state == CONNECTING && listed_remote.ends_with(":0000")) {
                return None;
            }
            fields.nth(5).filter(|inode| *inode != "0").map(String::from)
        })
    };
    find_in("/proc/net/tcp", crate::net::octets).or_else(|| find_in("/proc/net/tcp6", mapped_octets))
}

fn mapped_octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped().octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

/// The tables print an address as 32-bit words in the machine's byte order.
fn as_in_table(address: &[u8], port: u16) -> String {
    let words = address.as_chunks().0.iter().map(|word| format!("{:08X}", u32::from_ne_bytes(*word)));
    format!("{}:{port:04X}", words.collect::<String>())
}
