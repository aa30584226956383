//! The end of the guest's default route. Whatever is sent there, the agent reads.

use std::os::fd::{AsFd, BorrowedFd};

use super::packet::{Checksum, Ends, Segment};
use super::packet_socket::PacketSocket;
use super::tun::Tun;

/// No IP packet is longer.
pub const LARGEST_PACKET: usize = 64 << 10;

pub enum Device {
    Tun(Tun),
    Interface(PacketSocket),
}

impl Device {
    /// Returns the next packet, if one waits.
    pub fn receive<'a>(&self, buffer: &'a mut [u8]) -> Option<&'a mut [u8]> {
        match self {
            Self::Tun(tun) => tun.receive(buffer),
            Self::Interface(socket) => socket.receive(buffer).map(|length| &mut buffer[..length]),
        }
    }

    /// Hands the kernel a packet whose checksums are complete.
    pub fn send(&self, packet: &[u8]) {
        match self {
            Self::Tun(tun) => tun.send(packet),
            Self::Interface(socket) => socket.send(packet),
        }
    }

    /// Hands a received TCP packet back to the kernel, as if it went between `ends`.
    pub fn reflect(&self, packet: &mut [u8], segment: &Segment, ends: Ends) {
        match self {
            Self::Tun(tun) => tun.reflect(packet, segment, ends),
            Self::Interface(socket) => {
                // A loopback interface neither fills in nor checks a TCP checksum.
                segment.readdress(packet, ends, Checksum::Partial);
                socket.send(packet);
            }
        }
    }
}

impl AsFd for Device {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Tun(tun) => tun.as_fd(),
            Self::Interface(socket) => socket.as_fd(),
        }
    }
}
