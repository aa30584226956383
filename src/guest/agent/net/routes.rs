//! Brings the TUN device up, gives it the guest's addresses and makes it the default route, over netlink.

use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::{fs, io};

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

use super::addresses::GUEST;
use super::device::{MTU, NAME};
use super::packet::octets;
use crate::{Doing, say};

/// A default route that a workload adds, such as a VPN's, usually has a lower metric and so comes first.
const METRIC: u32 = 2048;
const MESSAGE_HEADER_BYTES: usize = 16;
const ATTRIBUTE_HEADER_BYTES: usize = 4;
const CREATE: libc::c_int = libc::NLM_F_CREATE | libc::NLM_F_EXCL;

pub fn set_up() -> io::Result<()> {
    // Without a link-local address the kernel never looks for routers, which would wake an idle guest.
    let _ = fs::write(format!("/proc/sys/net/ipv6/conf/{NAME}/addr_gen_mode"), "1");
    let _ = fs::write(format!("/proc/sys/net/ipv6/conf/{NAME}/accept_ra"), "0");
    let link = Link::find().doing(format_args!("cannot find {NAME}"))?;
    link.bring_up().doing(format_args!("cannot bring up {NAME}"))?;
    link.route_from(GUEST.v4.into()).doing("cannot route IPv4")?;
    // A kernel may be built without IPv6.
    if let Err(error) = link.route_from(GUEST.v6.into()).doing("cannot route IPv6") {
        say(error);
    }
    Ok(())
}

struct Link {
    netlink: OwnedFd,
    index: [u8; 4],
}

/// Encodes a value whose length is a multiple of four, so that it needs no padding.
fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let length = (ATTRIBUTE_HEADER_BYTES + value.len()) as u16;
    [&length.to_ne_bytes(), &kind.to_ne_bytes(), value].concat()
}

impl Link {
    fn find() -> io::Result<Self> {
        let socket = net::socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
        let index = net::netdevice::name_to_index(&socket, NAME)?.to_ne_bytes();
        let netlink = net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
        Ok(Self { netlink, index })
    }

    fn bring_up(&self) -> io::Result<()> {
        let up = (libc::IFF_UP as u32).to_ne_bytes();
        // A `struct ifinfomsg` ends with the new flags, and then the flags that are to change.
        let link = [[0; 4], self.index, up, up].concat();
        self.request(libc::RTM_SETLINK, 0, &[link, attribute(libc::IFLA_MTU, &(MTU as u32).to_ne_bytes())])
    }

    /// Adds `address`, and a default route for its family.
    fn route_from(&self, address: IpAddr) -> io::Result<()> {
        let family = if address.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 } as u8;
        let address = octets(address);
        let prefix_bits = address.len() as u8 * 8;
        // This is a `struct ifaddrmsg`.
        let header = [[family, prefix_bits, libc::IFA_F_NODAD as u8, libc::RT_SCOPE_UNIVERSE], self.index];
        self.request(libc::RTM_NEWADDR, CREATE, &[header.concat(), attribute(libc::IFA_LOCAL, &address)])?;

        // This is a `struct rtmsg`, whose destination has a prefix of no bits.
        let kind = [libc::RT_TABLE_MAIN, libc::RTPROT_BOOT, libc::RT_SCOPE_LINK, libc::RTN_UNICAST];
        let route = [
            [[family, 0, 0, 0], kind, [0; 4]].concat(),
            attribute(libc::RTA_OIF, &self.index),
            attribute(libc::RTA_PRIORITY, &METRIC.to_ne_bytes()),
        ];
        self.request(libc::RTM_NEWROUTE, CREATE, &route)
    }

    fn request(&self, kind: u16, flags: libc::c_int, parts: &[Vec<u8>]) -> io::Result<()> {
        let body = parts.concat();
        let length = (MESSAGE_HEADER_BYTES + body.len()) as u32;
        let flags = (flags | libc::NLM_F_REQUEST | libc::NLM_F_ACK) as u16;
        let message = [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], &body];
        net::send(&self.netlink, &message.concat(), SendFlags::empty())?;
        // The acknowledgement starts with zero or a negative error number. The rest of it is discarded.
        let mut answer = [0; MESSAGE_HEADER_BYTES + 4];
        net::recv(&self.netlink, &mut answer, RecvFlags::empty())?;
        match answer.last_chunk().map_or(0, |code| i32::from_ne_bytes(*code)) {
            0 => Ok(()),
            code => Err(io::Error::from_raw_os_error(-code)),
        }
    }
}
