//! Jobs in the guest: commands that are known by their pid, and that outlive whoever follows or feeds them.

use super::command::{check_spec, spawn_of};
use super::stream::Stream;
use super::{Guest, expect_done, unexpected};
use crate::guest::wire::{self, JobHandle, JobSelector, ListedJob, Reply, Request};
use crate::model::{CommandSpec, Output, Result};

/// A job's output. Dropping it leaves the job running, with its stdin as it was.
pub struct JobOutput {
    /// Its `offset` is that of the next byte, so another session can go on from there.
    pub job: JobHandle,
    stream: Stream,
}

impl JobOutput {
    /// Cancel-safe. Nothing follows an exit or a loss.
    pub async fn next(&mut self) -> Output {
        let output = self.stream.next_output().await;
        if let Output::Stdout(bytes) | Output::Stderr(bytes) = &output {
            self.job.offset = self.job.offset.saturating_add(bytes.len() as u64);
        }
        output
    }
}

/// The jobs of one guest.
pub struct Jobs<'a> {
    pub(super) guest: &'a Guest,
}

impl Jobs<'_> {
    pub async fn start(&self, spec: CommandSpec, tag: Option<String>, has_stdin: bool) -> Result<JobOutput> {
        // An older agent would start a job as an ordinary command.
        self.guest.require_capability(wire::RUNS_JOBS)?;
        check_spec(&spec)?;
        if spec.user.as_deref() != Some("root") {
            self.guest.check_user(&spec).await?;
        }
        self.open(&Request::Spawn(wire::Spawn {
            detached: true,
            takes_input: has_stdin,
            job: Some(wire::Job { tag }),
            ..spawn_of(spec)
        }))
        .await
    }

    /// Without `from`, the output begins where the job's last reader stopped.
    pub async fn follow(&self, command: u64, from: Option<u64>) -> Result<JobOutput> {
        self.open(&Request::Follow { command, from }).await
    }

    async fn open(&self, request: &Request) -> Result<JobOutput> {
        let (stream, Reply::Job(job)) = self.guest.open(request).await? else { return Err(unexpected()) };
        Ok(JobOutput { job, stream })
    }

    /// A stream to a job's stdin. Shutting it down closes that stdin, and dropping it does not.
    pub async fn feed(&self, command: u64) -> Result<Stream> {
        let (stream, reply) = self.guest.open(&Request::Feed { command }).await?;
        expect_done(reply).map(|()| stream)
    }

    /// The job may have ended.
    pub async fn find(&self, selector: JobSelector) -> Result<JobHandle> {
        let Reply::Job(job) = self.guest.ask(&Request::FindJob(selector)).await? else {
            return Err(unexpected());
        };
        Ok(job)
    }

    pub async fn list(&self) -> Result<Vec<ListedJob>> {
        let Reply::Jobs(jobs) = self.guest.ask(&Request::Jobs).await? else { return Err(unexpected()) };
        Ok(jobs)
    }
}
