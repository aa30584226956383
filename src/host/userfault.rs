//! The parts of the kernel's userfaultfd that are needed to fill another process's memory on demand.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use rustix::io::Errno;

const UNREGISTER: u32 = 0x8010_aa01;
const COPY: u32 = 0xc028_aa03;
const PAGE_FAULT: u8 = 0x12;

/// Whether a VMM that this user starts may create a userfaultfd that also catches KVM's faults.
pub fn is_permitted() -> bool {
    match std::fs::File::options().read(true).write(true).open("/dev/userfaultfd") {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {}
        opened => return opened.is_ok(),
    }
    // SAFETY: the call takes only flags, and the descriptor that it returns is new and closed at once.
    unsafe {
        let made = libc::syscall(libc::SYS_userfaultfd, libc::O_CLOEXEC);
        (made >= 0).then(|| OwnedFd::from_raw_fd(made as i32)).is_some()
    }
}

pub struct Userfault(OwnedFd);

impl AsFd for Userfault {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Userfault {
    pub fn new(descriptor: OwnedFd) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&descriptor, true)?;
        Ok(Self(descriptor))
    }

    /// The address of the next waiting page fault, if there is one.
    pub fn next_fault(&self) -> io::Result<Option<u64>> {
        let mut message = [0; 32];
        loop {
            match rustix::io::read(&self.0, &mut message) {
                Ok(_) if message[0] == PAGE_FAULT => {
                    return Ok(Some(u64::from_ne_bytes(message.as_chunks().0[2])));
                }
                Ok(_) | Err(Errno::INTR) => {}
                Err(Errno::AGAIN) => return Ok(None),
                Err(errno) => return Err(errno.into()),
            }
        }
    }

    /// Fills pages that are missing, and wakes whoever waits for them.
    pub fn fill(&self, address: u64, content: &[u8]) -> io::Result<()> {
        self.request(COPY, &mut [address, content.as_ptr() as u64, content.len() as u64, 0, 0])
    }

    /// Stops handling faults in this range, so that the kernel fills its missing pages with zeros.
    pub fn release(&self, address: u64, length: u64) -> io::Result<()> {
        self.request(UNREGISTER, &mut [address, length, 0, 0, 0])
    }

    fn request(&self, code: u32, fields: &mut [u64; 5]) -> io::Result<()> {
        // SAFETY: each request reads and writes at most these five fields. The one address in this
        // process that they hold is that of a slice, with its length, which the caller has borrowed.
        match unsafe { libc::ioctl(self.0.as_raw_fd(), code as _, fields.as_mut_ptr()) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}
