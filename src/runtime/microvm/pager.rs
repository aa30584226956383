//! The pager: a process that lets a Firecracker guest run before its memory is unpacked.
//!
//! It installs the guest's working set, serves each other page that the guest touches from the cold tier,
//! then fills in the rest, and ends. It needs no orchestrator. If it cannot read a chunk it ends the VMM,
//! which must never see zeros.

use std::io::IoSliceMut;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use rustix::process::{PidfdFlags, Signal};

use super::paged_memory::{PagedMemory, Region};
use super::working_set::{MOST_PAGES, WorkingSet};
use crate::host::digest::Digest;
use crate::host::files;
use crate::host::userfault::Userfault;
use crate::model::{Error, Result};
use crate::runtime::directory::{PAGER_FILE, WORKING_SET_FILE};
use crate::store::{CHUNK_BYTES, Chunks, PAGES_PER_CHUNK, Part, PrefetchFile, Reader};

/// The most chunks that share one look-up.
const LARGEST_BATCH: usize = 16;
const ARGUMENT: &str = "--serve-pages";

const HANDSHAKE_PATIENCE: Duration = Duration::from_secs(300);
/// The rest is filled in once the guest has touched nothing new for this long, or has had its head start.
/// A second connection to the pager's socket, which says that a capture waits, ends that time too.
const QUIET: Duration = Duration::from_secs(1);
const HEAD_START: Duration = Duration::from_secs(10);

/// The VMM connects to `listener`, which the process must inherit. The prefetch file need not exist.
pub(super) fn command(store: &Path, manifest: &Digest, prefetch: &Path, listener: &UnixListener) -> Command {
    // This very program, also if an upgrade has replaced its file.
    let mut command = Command::new("/proc/self/exe");
    std::os::unix::process::CommandExt::arg0(&mut command, "torpor");
    command.arg(ARGUMENT).arg(store).arg(manifest.to_string());
    command.arg(prefetch).arg(listener.as_raw_fd().to_string());
    command
}

/// If this process was started as a pager, does that job and says whether it succeeded.
pub fn run_if_asked() -> Option<bool> {
    let mut arguments = std::env::args_os().skip(1);
    arguments.next().filter(|first| first == ARGUMENT)?;
    let store = arguments.next()?;
    let manifest = arguments.next()?;
    let prefetch = arguments.next()?;
    let listener = arguments.next()?;
    let manifest: Digest = manifest.to_str()?.parse().ok()?;
    let listener: RawFd = listener.to_str()?.parse().ok().filter(|number| *number > 2)?;
    // SAFETY: this process has opened nothing yet, so the descriptor is the inherited one, or fails each call.
    let listener = unsafe { UnixListener::from_raw_fd(listener) };
    Some(run(Path::new(&store), &manifest, Path::new(&prefetch), listener).is_ok())
}

fn run(store: &Path, manifest: &Digest, prefetch: &Path, listener: UnixListener) -> Result<()> {
    let complain = |error: &Error| eprintln!("its pager failed: {}", error.message);
    let prefetch = PrefetchFile::open(prefetch, manifest);
    let opened = Chunks::open_to_read(store).and_then(|chunks| Ok((chunks.manifest(manifest)?, chunks)));
    let (vmm, faults, regions) = meet_vmm(&listener).inspect_err(complain)?;
    let served = opened.and_then(|(manifest, chunks)| {
        let tree = manifest.part(Part::Memory)?;
        let pager = Pager {
            reader: chunks.reader(tree),
            memory: PagedMemory::new(faults, regions, tree.length),
            prefetch,
            touched: Vec::new(),
            is_recording: true,
        };
        pager.serve(&vmm, &listener, tree.length.div_ceil(CHUNK_BYTES))
    });
    served.inspect_err(|error| {
        complain(error);
        let _ = rustix::process::pidfd_send_signal(&vmm, Signal::KILL);
    })
}

/// Which of `descriptors` can be read, after waiting up to `limit` for one.
fn readable<const N: usize>(descriptors: [&dyn AsFd; N], limit: Duration) -> Result<[bool; N]> {
    let mut polled = descriptors.map(|fd| PollFd::from_borrowed_fd(fd.as_fd(), PollFlags::IN));
    rustix::io::retry_on_intr(|| poll(&mut polled, limit.try_into().ok().as_ref()))?;
    Ok(polled.map(|fd| !fd.revents().is_empty()))
}

fn meet_vmm(listener: &UnixListener) -> Result<(OwnedFd, Userfault, Vec<Region>)> {
    if readable([listener], HANDSHAKE_PATIENCE)? != [true] {
        return Err(Error::unavailable("no VMM came"));
    }
    let (stream, _) = listener.accept()?;
    let peer = rustix::net::sockopt::socket_peercred(&stream)?.pid;
    let vmm = rustix::process::pidfd_open(peer, PidfdFlags::empty())?;
    let mut text = [0; 4096];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let received = rustix::net::recvmsg(
        &stream,
        &mut [IoSliceMut::new(&mut text)],
        &mut control,
        RecvFlags::CMSG_CLOEXEC,
    )?;
    let descriptor = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    let descriptor = descriptor.ok_or_else(|| Error::failed("the VMM sent no descriptor"))?;
    Ok((vmm, Userfault::new(descriptor)?, serde_json::from_slice(&text[..received.bytes])?))
}

struct Pager<'a> {
    reader: Reader<'a>,
    memory: PagedMemory,
    prefetch: Option<PrefetchFile>,
    /// The pages that the guest had to wait for, in order.
    touched: Vec<u32>,
    /// Until the guest has settled, it gets only the page that it asks for, so that each one is seen.
    is_recording: bool,
}

impl Pager<'_> {
    fn serve(mut self, vmm: &OwnedFd, listener: &UnixListener, chunk_count: u64) -> Result<()> {
        let start = Instant::now();
        let working_set = WorkingSet::read(Path::new(WORKING_SET_FILE));
        self.install_ahead(&working_set.pages_to_install())?;
        while start.elapsed() < HEAD_START {
            match readable([&self.memory, vmm, listener], QUIET)? {
                [_, true, _] => return Ok(()),
                [true, _, false] => self.answer_faults().map(drop)?,
                _ => break,
            }
        }
        self.is_recording = false;
        // Without the list, the next cold wake is only slower.
        let _ = working_set.after_wake(&self.touched).write(Path::new(WORKING_SET_FILE));

        // Chunks of zeros are left missing, and the kernel supplies them once the memory is released.
        self.install_between_faults(&Vec::from_iter(0..chunk_count), |_| true)?;
        self.memory.release()?;
        files::remove(Path::new(PAGER_FILE))
    }

    /// `pages` are in rising order.
    fn install_ahead(&mut self, pages: &[u32]) -> Result<()> {
        if let Some(prefetch) = &self.prefetch {
            for run in pages.chunk_by(|page, next| next - page == 1) {
                if let Some(content) = prefetch.run(run[0], run.len()) {
                    self.memory.install(run[0], content, |_| true)?;
                }
            }
        }
        let missing = pages.iter().filter(|page| self.memory.is_missing(**page));
        let mut chunks = Vec::from_iter(missing.map(|page| u64::from(page / PAGES_PER_CHUNK)));
        chunks.dedup();
        self.install_between_faults(&chunks, |page| pages.binary_search(&page).is_ok())
    }

    /// A fault waits for the batch that is under way, so batches stay small while the guest is asking.
    fn install_between_faults(&mut self, mut chunks: &[u64], is_wanted: impl Fn(u32) -> bool) -> Result<()> {
        let mut size = 1;
        while !chunks.is_empty() {
            size = if self.answer_faults()? { 1 } else { LARGEST_BATCH.min(2 * size) };
            let (batch, rest) = chunks.split_at(size.min(chunks.len()));
            self.install_from_store(batch, &is_wanted)?;
            chunks = rest;
        }
        Ok(())
    }

    /// Says whether there were any.
    fn answer_faults(&mut self) -> Result<bool> {
        let mut has_answered = false;
        while let Some(page) = self.memory.next_fault()? {
            has_answered = true;
            if self.memory.is_missing(page) {
                self.answer_fault(page)?;
            }
        }
        Ok(has_answered)
    }

    fn answer_fault(&mut self, page: u32) -> Result<()> {
        let is_recorded = self.is_recording && self.touched.len() < MOST_PAGES;
        if is_recorded {
            self.touched.push(page);
        }
        if let Some(content) = self.prefetch.as_ref().and_then(|prefetch| prefetch.run(page, 1)) {
            return self.memory.install(page, content, |_| true);
        }
        let chunk = page / PAGES_PER_CHUNK;
        let is_wanted = |other| other == page || !is_recorded;
        self.install_from_store(&[chunk.into()], is_wanted)?;
        if self.memory.is_missing(page) {
            // The store leaves out only chunks of zeros.
            self.memory.install(chunk * PAGES_PER_CHUNK, &[0; CHUNK_BYTES as usize], is_wanted)?;
        }
        Ok(())
    }

    /// Installs the wanted pages of those of the chunks that hold something.
    fn install_from_store(&mut self, chunks: &[u64], is_wanted: impl Fn(u32) -> bool) -> Result<()> {
        let Self { reader, memory, .. } = self;
        let mut attempt = || {
            reader.read(chunks, |chunk, content| {
                memory.install(chunk as u32 * PAGES_PER_CHUNK, content, &is_wanted)
            })
        };
        // The second try finds a chunk that a compaction moved during the first.
        attempt().or_else(|_| attempt())
    }
}
