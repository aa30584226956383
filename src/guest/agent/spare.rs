//! A process that is made before a sleep, to become the first command after it.
//!
//! Its fork, its pipes and its cgroup are a third of what a guest runs between a wake and that
//! command's output. It holds nothing of any workload, so it is never frozen.

use std::io;
use std::os::fd::OwnedFd;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::Pid;

use crate::launch::{self, Launched};
use crate::user::Image;

/// Any pipe takes this much in one write.
const LARGEST_ORDER: usize = 4096;
const PATIENCE: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };

/// Its process ends when this is dropped.
pub struct Spare {
    pub id: u32,
    launched: Launched,
    orders: OwnedFd,
}

impl Spare {
    pub fn start(
        id: u32,
        image: &Image,
        cgroup: &str,
        prepare: impl FnMut(&OwnedFd) -> io::Result<()>,
    ) -> io::Result<Self> {
        let (theirs, orders) = pipe_with(PipeFlags::CLOEXEC)?;
        let launched = launch::fork(None, (image, cgroup), Some(&theirs), prepare, || {
            let _ = rustix::thread::set_name(c"torpor-spare");
            let mut order = vec![0; LARGEST_ORDER];
            rustix::io::write(rustix::stdio::stdout(), b".")?;
            let length = rustix::io::retry_on_intr(|| rustix::io::read(&theirs, &mut order))?;
            order.truncate(length);
            Ok(order)
        })?;
        // The dot says that it is ready. It must not be taken for the command's output.
        for output in launched.outputs.iter().flatten().take(1) {
            poll(&mut [PollFd::new(output, PollFlags::IN)], Some(&PATIENCE))?;
            if rustix::io::read(output, &mut [0])? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        Ok(Self { id, launched, orders })
    }

    pub fn pid(&self) -> Pid {
        self.launched.pid
    }

    /// Nothing if it does not suit the command, or has been killed.
    pub fn run(self, order: &[u8], needs_pty: bool) -> Option<Launched> {
        let suits = !needs_pty && order.len() <= LARGEST_ORDER;
        (suits && rustix::io::write(&self.orders, order).is_ok()).then_some(self.launched)
    }
}
