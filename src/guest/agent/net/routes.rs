//! Brings the TUN device up, gives it the guest's addresses and makes it the default route, over netlink.

use std::net::IpAddr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::{fs, io};

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

use super::addresses::GUEST;
use super::packet::octets;
use super::shortcut::Shortcut;
use super::tun::MTU;
use crate::wire::INTERFACE_NAME as NAME;
use crate::{Doing, say};

/// A default route that a workload adds, such as a VPN's, usually has a lower metric and so comes first.
const METRIC: u32 = 2048;
const MESSAGE_HEADER_BYTES: usize = 16;
const ATTRIBUTE_HEADER_BYTES: usize = 4;
const CREATE: libc::c_int = libc::NLM_F_CREATE | libc::NLM_F_EXCL;

/// Returns the shortcuts that the kernel has accepted.
pub fn set_up() -> io::Result<Vec<Shortcut>> {
    // Without a link-local address the kernel never looks for routers, which would wake an idle guest.
    let _ = fs::write(format!("/proc/sys/net/ipv6/conf/{NAME}/addr_gen_mode"), "1");
    let _ = fs::write(format!("/proc/sys/net/ipv6/conf/{NAME}/accept_ra"), "0");
    let link = Link::find().doing(format_args!("cannot find {NAME}"))?;
    link.bring_up().doing(format_args!("cannot bring up {NAME}"))?;
    let mut shortcuts = Vec::from_iter(link.route_from(GUEST.v4.into()).doing("cannot route IPv4")?);
    match link.route_from(GUEST.v6.into()).doing("cannot route IPv6") {
        Ok(shortcut) => shortcuts.extend(shortcut),
        // A kernel may be built without IPv6.
        Err(error) => say(error),
    }
    Ok(shortcuts)
}

struct Link {
    netlink: OwnedFd,
    index: [u8; 4],
}

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let length = (ATTRIBUTE_HEADER_BYTES + value.len()) as u16;
    let mut encoded = [&length.to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    encoded.resize(encoded.len().next_multiple_of(4), 0);
    encoded
}

/// The attributes with which a route runs a BPF program on each packet that it sends.
fn program_attributes(program: &OwnedFd) -> Vec<u8> {
    const RTA_ENCAP_TYPE: u16 = 21;
    const RTA_ENCAP: u16 = 22;
    const LWTUNNEL_ENCAP_BPF: u16 = 6;
    const LWT_BPF_XMIT: u16 = 3;
    const LWT_BPF_PROG_FD: u16 = 1;
    const LWT_BPF_PROG_NAME: u16 = 2;
    let descriptor = attribute(LWT_BPF_PROG_FD, &program.as_raw_fd().to_ne_bytes());
    let name = attribute(LWT_BPF_PROG_NAME, c"torpor".to_bytes_with_nul());
    let on_transmit = attribute(LWT_BPF_XMIT, &[descriptor, name].concat());
    [attribute(RTA_ENCAP_TYPE, &LWTUNNEL_ENCAP_BPF.to_ne_bytes()), attribute(RTA_ENCAP, &on_transmit)]
        .concat()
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

    /// Adds `address`, and a default route for its family. The route has a shortcut if the kernel allows it.
    fn route_from(&self, address: IpAddr) -> io::Result<Option<Shortcut>> {
        let family = if address.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 } as u8;
        let local = octets(address);
        let prefix_bits = local.len() as u8 * 8;
        // This is a `struct ifaddrmsg`.
        let header = [[family, prefix_bits, libc::IFA_F_NODAD as u8, libc::RT_SCOPE_UNIVERSE], self.index];
        self.request(libc::RTM_NEWADDR, CREATE, &[header.concat(), attribute(libc::IFA_LOCAL, &local)])?;

        // This is a `struct rtmsg`, whose destination has a prefix of no bits.
        let kind = [libc::RT_TABLE_MAIN, libc::RTPROT_BOOT, libc::RT_SCOPE_LINK, libc::RTN_UNICAST];
        let route = [
            [[family, 0, 0, 0], kind, [0; 4]].concat(),
            attribute(libc::RTA_OIF, &self.index),
            attribute(libc::RTA_PRIORITY, &METRIC.to_ne_bytes()),
        ]
        .concat();
        if let Ok((shortcut, program)) = Shortcut::new(address, u32::from_ne_bytes(self.index))
            && self
                .request(libc::RTM_NEWROUTE, CREATE, &[route.clone(), program_attributes(&program)])
                .is_ok()
        {
            return Ok(Some(shortcut));
        }
        self.request(libc::RTM_NEWROUTE, CREATE, &[route])?;
        Ok(None)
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
