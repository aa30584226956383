//! A packet socket on an interface that the host made, for a kernel that cannot save a TUN device.
//!
//! The interface loops every packet back. The kernel drops those that are not for the guest's own address,
//! but only after this socket has seen them, and takes in those that are written here as if they had arrived.

use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

use super::addresses::GUEST;
use crate::{Doing, checked, wire};

/// A packet that finds no room is lost, which makes its sender wait before it tries again.
const BUFFER_BYTES: usize = 8 << 20;
const ADDRESS_BYTES: libc::socklen_t = size_of::<libc::sockaddr_ll>() as _;

pub struct PacketSocket {
    socket: OwnedFd,
    interface: libc::c_int,
}

impl PacketSocket {
    pub fn open() -> io::Result<Self> {
        let name = CString::new(wire::INTERFACE_NAME)?;
        // SAFETY: the name ends in a zero, and outlives the call.
        let interface = unsafe { libc::if_nametoindex(name.as_ptr()) } as libc::c_int;
        if interface == 0 {
            return Err(io::Error::last_os_error())
                .doing(format_args!("cannot find {}", wire::INTERFACE_NAME));
        }
        let socket = net::socket_with(AddressFamily::PACKET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
        net::sockopt::set_socket_recv_buffer_size(&socket, BUFFER_BYTES)?;
        let opened = Self { socket, interface };
        let address = opened.address(libc::ETH_P_ALL);
        // SAFETY: the pointer is to an address of the stated size, which outlives the call.
        checked(unsafe {
            libc::bind(opened.socket.as_raw_fd(), (&raw const address).cast(), ADDRESS_BYTES)
        })?;
        Ok(opened)
    }

    fn address(&self, protocol: libc::c_int) -> libc::sockaddr_ll {
        libc::sockaddr_ll {
            sll_family: libc::AF_PACKET as _,
            sll_protocol: (protocol as u16).to_be(),
            sll_ifindex: self.interface,
            sll_hatype: 0,
            sll_pkttype: 0,
            sll_halen: libc::ETH_ALEN as _,
            sll_addr: [0; 8],
        }
    }

    /// Reads the next packet that would leave the guest, and returns its length.
    pub fn receive(&self, buffer: &mut [u8]) -> Option<usize> {
        loop {
            let mut from = self.address(0);
            let mut size = ADDRESS_BYTES;
            // SAFETY: the kernel writes at most the stated lengths to `buffer` and `from`.
            let length = unsafe {
                libc::recvfrom(
                    self.socket.as_raw_fd(),
                    buffer.as_mut_ptr().cast(),
                    buffer.len(),
                    0,
                    (&raw mut from).cast(),
                    &mut size,
                )
            };
            let length = usize::try_from(length).ok()?;
            // Each packet is seen twice, on its way out and on its way back in.
            if from.sll_pkttype == libc::PACKET_OUTGOING && !is_for_the_guest(&buffer[..length]) {
                return Some(length);
            }
        }
    }

    /// A packet that the kernel does not take is lost, as on any network.
    pub fn send(&self, packet: &[u8]) {
        let address = self.address(if is_v4(packet) { libc::ETH_P_IP } else { libc::ETH_P_IPV6 });
        // SAFETY: the kernel reads only the stated lengths of `packet` and `address`.
        unsafe {
            libc::sendto(
                self.socket.as_raw_fd(),
                packet.as_ptr().cast(),
                packet.len(),
                0,
                (&raw const address).cast(),
                ADDRESS_BYTES,
            )
        };
    }
}

fn is_v4(packet: &[u8]) -> bool {
    packet.first().is_some_and(|first| first >> 4 == 4)
}

fn is_for_the_guest(packet: &[u8]) -> bool {
    if is_v4(packet) {
        packet.get(16..20) == Some(&GUEST.v4.octets())
    } else {
        packet.get(24..40) == Some(&GUEST.v6.octets())
    }
}

impl AsFd for PacketSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
