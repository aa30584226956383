//! The pager: a process that lets a Firecracker guest run before its memory is unpacked.
//!
//! It serves each page that the guest touches from the cold tier, then fills in the rest, and ends.
//! It needs no orchestrator. If it cannot read a chunk it ends the VMM, which must never see zeros.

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
use serde::Deserialize;

use crate::host::digest::Digest;
use crate::host::files;
use crate::host::userfault::Userfault;
use crate::model::{Context, Error, Result};
use crate::runtime::directory::PAGER_FILE;
use crate::store::{CHUNK_BYTES, Chunks, Part, Reader};

/// The chunks that the last such wake touched first, as little-endian `u32`s.
const WORKING_SET_FILE: &str = "working-set";
const LARGEST_WORKING_SET: usize = 4096;
/// Chunks that share one look-up. A fault waits for the batch that is under way.
const BATCH: usize = 16;
const ARGUMENT: &str = "--serve-pages";
const UNFILLED: &str = "cannot fill the guest's memory";

const HANDSHAKE_PATIENCE: Duration = Duration::from_secs(300);
/// The rest is filled in once the guest has touched nothing new for this long, or has had its head start.
const QUIET: Duration = Duration::from_secs(1);
const HEAD_START: Duration = Duration::from_secs(10);

/// The VMM connects to `listener`, which the process must inherit.
pub(super) fn command(store: &Path, manifest: &Digest, listener: &UnixListener) -> Command {
    // This very program, also if an upgrade has replaced its file.
    let mut command = Command::new("/proc/self/exe");
    std::os::unix::process::CommandExt::arg0(&mut command, "torpor");
    command.arg(ARGUMENT).arg(store).args([manifest.to_string(), listener.as_raw_fd().to_string()]);
    command
}

/// If this process was started as a pager, does that job and says whether it succeeded.
pub fn run_if_asked() -> Option<bool> {
    let mut arguments = std::env::args_os().skip(1);
    arguments.next().filter(|first| first == ARGUMENT)?;
    let store = arguments.next()?;
    let manifest = arguments.next()?;
    let listener = arguments.next()?;
    let manifest: Digest = manifest.to_str()?.parse().ok()?;
    let listener: RawFd = listener.to_str()?.parse().ok().filter(|number| *number > 2)?;
    // SAFETY: this process has opened nothing yet, so the descriptor is the inherited one, or fails each call.
    let listener = unsafe { UnixListener::from_raw_fd(listener) };
    Some(run(Path::new(&store), &manifest, listener).is_ok())
}

fn run(store: &Path, manifest: &Digest, listener: UnixListener) -> Result<()> {
    let complain = |error: &Error| eprintln!("its pager failed: {}", error.message);
    let opened = Chunks::open_to_read(store).and_then(|chunks| Ok((chunks.manifest(manifest)?, chunks)));
    let (vmm, faults, regions) = meet_vmm(&listener).inspect_err(complain)?;
    let served = opened.and_then(|(manifest, chunks)| {
        let tree = manifest.part(Part::Memory)?;
        let is_filled = vec![false; tree.length.div_ceil(CHUNK_BYTES) as usize];
        Pager { reader: chunks.reader(tree), faults, regions, is_filled, touched: Vec::new() }.serve(&vmm)
    });
    served.inspect_err(|error| {
        complain(error);
        let _ = rustix::process::pidfd_send_signal(&vmm, Signal::KILL);
    })
}

/// A stretch of the memory file, and where the VMM has it.
#[derive(Deserialize)]
struct Region {
    #[serde(rename = "base_host_virt_addr")]
    address: u64,
    size: u64,
    offset: u64,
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
    faults: Userfault,
    regions: Vec<Region>,
    is_filled: Vec<bool>,
    /// The chunks that the guest asked for, in order.
    touched: Vec<u32>,
}

impl Pager<'_> {
    fn serve(mut self, vmm: &OwnedFd) -> Result<()> {
        let start = Instant::now();
        let recorded = files::read_limited(Path::new(WORKING_SET_FILE), 4 * LARGEST_WORKING_SET as u64);
        let recorded = recorded.unwrap_or_default();
        let mut working_set: Vec<u32> =
            recorded.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect();
        self.fetch_ahead(&working_set)?;
        while start.elapsed() < HEAD_START {
            match readable([&self.faults, vmm], QUIET)? {
                [_, true] => return Ok(()),
                [true, _] => self.answer_faults()?,
                _ => break,
            }
        }
        // What was fetched ahead caused no fault, so it stays on the list until the list is full.
        if working_set.len() + self.touched.len() > LARGEST_WORKING_SET {
            working_set.clear();
        }
        working_set.extend(self.touched.iter().take(LARGEST_WORKING_SET));
        let _ = std::fs::write(
            WORKING_SET_FILE,
            Vec::from_iter(working_set.iter().flat_map(|chunk| chunk.to_le_bytes())),
        );

        self.fetch_ahead(&Vec::from_iter(0..self.is_filled.len() as u32))?;
        self.regions.iter().try_for_each(|region| self.faults.release(region.address, region.size))?;
        files::remove(Path::new(PAGER_FILE))
    }

    /// Zeros are left missing until the guest waits for them.
    fn fetch_ahead(&mut self, chunks: &[u32]) -> Result<()> {
        chunks.chunks(BATCH).try_for_each(|batch| self.answer_faults().and_then(|()| self.fill(batch)))
    }

    fn answer_faults(&mut self) -> Result<()> {
        while let Some(address) = self.faults.next_fault()? {
            let region = self
                .regions
                .iter()
                .find(|region| (region.address..region.address + region.size).contains(&address));
            let region = region.ok_or_else(|| Error::failed("a fault lies outside the guest's memory"))?;
            let chunk = (address - region.address + region.offset) / CHUNK_BYTES;
            self.touched.push(chunk as u32);
            self.fill(&[chunk as u32])?;
            if let Some(is_filled @ false) = self.is_filled.get_mut(chunk as usize) {
                *is_filled = true;
                self.faults
                    .fill_with_zeros(address_of(&self.regions, chunk)?, CHUNK_BYTES)
                    .context(UNFILLED)?;
            }
        }
        Ok(())
    }

    /// Fills those of the chunks that are missing and hold something.
    fn fill(&mut self, chunks: &[u32]) -> Result<()> {
        let Self { reader, faults, regions, is_filled, .. } = self;
        let mut attempt = || {
            let missing = chunks.iter().filter(|&&chunk| is_filled.get(chunk as usize) == Some(&false));
            reader.read(&Vec::from_iter(missing.copied().map(u64::from)), |chunk, content| {
                // A recorded list may name a chunk twice.
                if !is_filled[chunk as usize] {
                    faults.fill(address_of(regions, chunk)?, content).context(UNFILLED)?;
                    is_filled[chunk as usize] = true;
                }
                Ok(())
            })
        };
        // The second try finds a chunk that a compaction moved during the first.
        attempt().or_else(|_| attempt())
    }
}

fn address_of(regions: &[Region], chunk: u64) -> Result<u64> {
    let offset = chunk * CHUNK_BYTES;
    let region = regions.iter().find(|region| (region.offset..region.offset + region.size).contains(&offset));
    region
        .map(|region| region.address + offset - region.offset)
        .ok_or_else(|| Error::failed("the VMM lacks some of the guest's memory"))
}
