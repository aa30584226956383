//! A process that is made before a sleep, to become the first command after it.
//!
//! Its fork, its pipes and its cgroup are a third of what a guest runs between a wake and that
//! command's output. It holds nothing of any workload, so it is never frozen.

use std::io;
use std::os::fd::OwnedFd;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::Pid;

use crate::launch::{self, ChildSetup, Launched};
use crate::user::Image;

/// The most that any pipe takes in one write.
const MAX_PLAN_BYTES: usize = 4096;
const READY_TIMEOUT: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };

/// A forked child that waits for its plan. Dropping this closes the plan's pipe, which ends the child.
pub struct Spare {
    pub id: u32,
    launched: Launched,
    plan_pipe: OwnedFd,
}

impl Spare {
    pub fn start(
        id: u32,
        image: &Image,
        cgroup_procs: &str,
        watch: impl FnMut(&OwnedFd) -> io::Result<()>,
    ) -> io::Result<Self> {
        let (child_end, plan_pipe) = pipe_with(PipeFlags::CLOEXEC)?;
        let setup = ChildSetup { pty_size: None, image, cgroup_procs, inherited: Some(&child_end) };
        let launched = launch::fork(&setup, watch, || {
            let _ = rustix::thread::set_name(c"torpor-spare");
            let mut plan = vec![0; MAX_PLAN_BYTES];
            rustix::io::write(rustix::stdio::stdout(), b".")?;
            let length = rustix::io::retry_on_intr(|| rustix::io::read(&child_end, &mut plan))?;
            plan.truncate(length);
            Ok(plan)
        })?;
        // The child writes a dot when it is ready. It is read here, so that it is not taken for the
        // command's output.
        if let Some(output) = &launched.outputs[0] {
            poll(&mut [PollFd::new(output, PollFlags::IN)], Some(&READY_TIMEOUT))?;
            if rustix::io::read(output, &mut [0])? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        Ok(Self { id, launched, plan_pipe })
    }

    pub fn pid(&self) -> Pid {
        self.launched.pid
    }

    /// Makes the spare run `plan`. Returns `None` if it cannot run such a command, or has been killed.
    pub fn run(self, plan: &[u8], needs_pty: bool) -> Option<Launched> {
        if needs_pty || plan.len() > MAX_PLAN_BYTES {
            return None;
        }
        rustix::io::write(&self.plan_pipe, plan).ok()?;
        Some(self.launched)
    }
}
