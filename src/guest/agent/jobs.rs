//! Finds and lists jobs, which are the commands that a client knows by their pid.

use std::io;

use rustix::process::Pid;

use crate::process::Process;
use crate::wire::{self, JobHandle, JobSelector, ListedJob, Spawn};

/// Past this, jobs are listed by their pid and their program alone, so that the list fits one frame.
const DETAIL_BYTES: usize = wire::MAX_PAYLOAD / 2;
const MOST_LISTED: usize = 1024;

pub fn describe(spawn: &Spawn, pid: Pid) -> Option<ListedJob> {
    let tag = spawn.job.as_ref()?.tag.clone();
    let pid = pid.as_raw_pid() as u32;
    Some(ListedJob { pid, tag, argv: spawn.argv.clone(), env: spawn.env.clone(), cwd: spawn.cwd.clone() })
}

pub fn find<'a>(
    processes: impl Iterator<Item = &'a Process>,
    selector: &JobSelector,
) -> io::Result<JobHandle> {
    let is_selected = |job: &ListedJob| match selector {
        JobSelector::Pid(pid) => job.pid == *pid,
        JobSelector::Tag(tag) => job.tag.as_ref() == Some(tag),
    };
    let selected = processes.filter(|process| process.job.as_ref().is_some_and(is_selected));
    let best = selected.map(|process| process.as_job(0)).max_by_key(|job| (job.is_running, job.command));
    best.ok_or_else(|| io::Error::new(io::ErrorKind::NotFound, "the sandbox has no such process"))
}

pub fn list<'a>(processes: impl Iterator<Item = &'a Process>) -> Vec<ListedJob> {
    let running = processes.filter(|process| process.info.status.is_none());
    let mut room = DETAIL_BYTES;
    let mut listed = Vec::new();
    for job in running.filter_map(|process| process.job.as_ref()).take(MOST_LISTED) {
        if let Some(left) = room.checked_sub(wire::json(job).len()) {
            room = left;
            listed.push(job.clone());
        } else {
            let program = job.argv.iter().take(1).map(|program| program.chars().take(64).collect());
            listed.push(ListedJob { pid: job.pid, argv: program.collect(), ..ListedJob::default() });
        }
    }
    listed
}
