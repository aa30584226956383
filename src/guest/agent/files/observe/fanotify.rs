//! The kernel's permission events. Each one holds up the thread that caused it until it is answered.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd};

use crate::checked;

const EVENT_BYTES: usize = size_of::<libc::fanotify_event_metadata>();
const EVENTS_AT_ONCE: usize = 64;

/// Dropping this lets every waiting thread go on.
pub struct Fanotify(File);

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    Execute,
    Open,
    Read,
}

pub struct Event {
    pub access: Access,
    /// Reading through this descriptor causes no event.
    pub file: File,
    pub thread: i32,
}

impl Fanotify {
    pub fn new() -> io::Result<Self> {
        let flags = libc::FAN_CLASS_CONTENT
            | libc::FAN_CLOEXEC
            | libc::FAN_NONBLOCK
            | libc::FAN_REPORT_TID
            | libc::FAN_UNLIMITED_QUEUE
            | libc::FAN_UNLIMITED_MARKS;
        let file_flags = libc::O_RDONLY | libc::O_CLOEXEC | libc::O_NONBLOCK;
        // SAFETY: it takes only numbers, and the descriptor is new.
        Ok(Self(unsafe { File::from_raw_fd(checked(libc::fanotify_init(flags, file_flags as u32))?) }))
    }

    /// Reports each file that is opened or executed on the filesystem that holds `directory`.
    pub fn watch_filesystem(&self, directory: &File) -> io::Result<()> {
        let events = libc::FAN_OPEN_PERM | libc::FAN_OPEN_EXEC_PERM;
        // The disk is also under the root's overlay. If all of it were watched, the kernel could wait for
        // this process while it opens a file of the overlay for this process.
        let is_disk = rustix::fs::fstatfs(directory)?.f_type == libc::EXT4_SUPER_MAGIC;
        let extent = if is_disk { libc::FAN_MARK_MOUNT } else { libc::FAN_MARK_FILESYSTEM };
        self.mark(libc::FAN_MARK_ADD | extent, events, directory)
    }

    pub fn watch_reads(&self, file: &File) -> io::Result<()> {
        self.mark(libc::FAN_MARK_ADD, libc::FAN_ACCESS_PERM, file)
    }

    pub fn stop_watching_reads(&self, file: &File) {
        // This fails only if the mark is gone already, as when two threads read at once.
        let _ = self.mark(libc::FAN_MARK_REMOVE, libc::FAN_ACCESS_PERM, file);
    }

    fn mark(&self, flags: u32, events: u64, file: &File) -> io::Result<()> {
        // SAFETY: both descriptors are open, and a null path stands for the second of them.
        let result = unsafe {
            libc::fanotify_mark(self.0.as_raw_fd(), flags, events, file.as_raw_fd(), std::ptr::null())
        };
        checked(result).map(drop)
    }

    /// Returns some of the waiting events. An error means that the kernel dropped one.
    pub fn events(&self) -> io::Result<Vec<Event>> {
        let mut bytes = [0; EVENT_BYTES * EVENTS_AT_ONCE];
        let length = match (&self.0).read(&mut bytes) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => 0,
            length => length?,
        };
        let mut events = Vec::new();
        // No extra records were asked for, so all events have the same length.
        for record in bytes[..length].as_chunks::<EVENT_BYTES>().0 {
            // SAFETY: the record is as long as the struct, which is plain data.
            let raw: libc::fanotify_event_metadata =
                unsafe { std::ptr::read_unaligned(record.as_ptr().cast()) };
            if raw.fd < 0 {
                continue;
            }
            let access = if raw.mask & libc::FAN_OPEN_EXEC_PERM != 0 {
                Access::Execute
            } else if raw.mask & libc::FAN_OPEN_PERM != 0 {
                Access::Open
            } else {
                Access::Read
            };
            // SAFETY: the kernel opened this descriptor for the reader of the event.
            let file = unsafe { File::from_raw_fd(raw.fd) };
            events.push(Event { access, file, thread: raw.pid });
        }
        Ok(events)
    }

    pub fn allow(&self, event: Event) {
        let response = [event.file.as_raw_fd().to_ne_bytes(), libc::FAN_ALLOW.to_ne_bytes()];
        // This fails only if the thread was killed while it waited.
        let _ = (&self.0).write(response.as_flattened());
    }
}

impl AsFd for Fanotify {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
