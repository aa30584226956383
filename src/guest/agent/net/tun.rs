//! The TUN device, which is the guest's default route. Whatever is sent there, the agent reads.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use super::packet::{Checksum, Ends, Segment, TCP_CHECKSUM};
use crate::wire::INTERFACE_NAME as NAME;
use crate::{Doing, checked};

/// Packets are nearly as large as IP allows, because each one costs the agent two system calls.
pub const MTU: usize = 65520;
const PATH: &str = "/dev/net/tun";
/// The size of `struct virtio_net_hdr`, which comes before each packet if checksums are offloaded.
const OFFLOAD_HEADER_BYTES: usize = 10;
const NEEDS_CHECKSUM: u8 = 1;

pub struct Tun {
    file: File,
    /// What the TCP packets that pass through the device carry.
    checksum: Checksum,
}

impl Tun {
    pub fn create() -> io::Result<Self> {
        // Offloading saves the kernel two passes over all data, but not every kernel offers it.
        Self::create_with(Checksum::Partial).or_else(|_| Self::create_with(Checksum::Complete))
    }

    fn create_with(checksum: Checksum) -> io::Result<Self> {
        let file =
            File::options().read(true).write(true).open(PATH).doing(format_args!("cannot open {PATH}"))?;
        let offloads = checksum == Checksum::Partial;
        // SAFETY: `ifreq` is plain data, for which zeros are valid.
        let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
        for (place, byte) in request.ifr_name.iter_mut().zip(NAME.bytes()) {
            *place = byte as _;
        }
        let header_flag = if offloads { libc::IFF_VNET_HDR } else { 0 };
        request.ifr_ifru.ifru_flags = (libc::IFF_TUN | libc::IFF_NO_PI | header_flag) as _;
        // SAFETY: this ioctl reads and writes one `ifreq`, which outlives the call.
        checked(unsafe { libc::ioctl(file.as_raw_fd(), libc::TUNSETIFF as _, &raw mut request) })
            .doing(format_args!("cannot create {NAME}"))?;
        if offloads {
            let features = libc::c_ulong::from(libc::TUN_F_CSUM);
            // SAFETY: this ioctl takes only a number.
            checked(unsafe { libc::ioctl(file.as_raw_fd(), libc::TUNSETOFFLOAD as _, features) })?;
        }
        Ok(Self { file, checksum })
    }

    fn header_bytes(&self) -> usize {
        if self.checksum == Checksum::Partial { OFFLOAD_HEADER_BYTES } else { 0 }
    }

    /// Returns the next packet, if one waits.
    pub fn receive<'a>(&self, buffer: &'a mut [u8]) -> Option<&'a mut [u8]> {
        let mut header = [0; OFFLOAD_HEADER_BYTES];
        let mut parts = [IoSliceMut::new(&mut header[..self.header_bytes()]), IoSliceMut::new(buffer)];
        let count = rustix::io::readv(&self.file, &mut parts).ok()?;
        let length = count.saturating_sub(self.header_bytes()).min(buffer.len());
        Some(&mut buffer[..length])
    }

    /// Hands the kernel a packet whose checksums are complete.
    pub fn send(&self, packet: &[u8]) {
        self.write([0; OFFLOAD_HEADER_BYTES], packet);
    }

    /// Hands a received TCP packet back to the kernel, as if it went between `ends`.
    pub fn reflect(&self, packet: &mut [u8], segment: &Segment, ends: Ends) {
        segment.readdress(packet, ends, self.checksum);
        let mut header = [0; OFFLOAD_HEADER_BYTES];
        header[0] = NEEDS_CHECKSUM;
        // Told where the data starts, the kernel keeps it in single pages and needs no large free block.
        header[2..4].copy_from_slice(&(segment.data_offset as u16).to_ne_bytes());
        header[6..8].copy_from_slice(&(segment.tcp_offset as u16).to_ne_bytes());
        header[8..10].copy_from_slice(&(TCP_CHECKSUM as u16).to_ne_bytes());
        self.write(header, packet);
    }

    /// A packet that the kernel does not take is lost, as on any network, and its sender tries again.
    fn write(&self, header: [u8; OFFLOAD_HEADER_BYTES], packet: &[u8]) {
        let parts = [IoSlice::new(&header[..self.header_bytes()]), IoSlice::new(packet)];
        let _ = rustix::io::writev(&self.file, &parts);
    }
}

impl AsFd for Tun {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}
