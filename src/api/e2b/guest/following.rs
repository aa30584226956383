//! Turns a job's output into the events of a stream, and carries it over any sleep of its VM.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::{Stream, StreamExt, stream};
use serde_json::{Value, json};

use super::Visit;
use crate::api::e2b::failure::{Answer, Failure};
use crate::guest::JobOutput;
use crate::guest::wire::JobHandle;
use crate::model::{Error, Output};

/// The wait before a VM that was put to sleep under a waiting client is woken again.
const PAUSE_BEFORE_WAKING: Duration = Duration::from_millis(500);

pub fn events(visit: Visit, output: JobOutput) -> impl Stream<Item = Answer<Value>> {
    let start = json!({ "start": { "pid": output.job.pid } });
    let rest = stream::try_unfold(Some(Follower { visit, output }), async |follower| {
        let Some(mut follower) = follower else { return Ok(None) };
        let (event, is_last) = follower.next().await?;
        Ok(Some((event, (!is_last).then_some(follower))))
    });
    stream::iter([Ok(start)]).chain(rest).map(|event| event.map(|event| json!({ "event": event })))
}

struct Follower {
    visit: Visit,
    output: JobOutput,
}

impl Follower {
    /// The next event, and whether it is the last.
    async fn next(&mut self) -> Answer<(Value, bool)> {
        loop {
            let (channel, bytes) = match self.output.next().await {
                Output::Stdout(bytes) if self.output.job.has_pty => ("pty", bytes),
                Output::Stdout(bytes) => ("stdout", bytes),
                Output::Stderr(bytes) => ("stderr", bytes),
                Output::Exit(code) => return Ok((ending(code), true)),
                Output::Lost(_) => {
                    self.output = self.follow_again(self.output.job).await?;
                    continue;
                }
            };
            return Ok((json!({ "data": { channel: BASE64_STANDARD.encode(bytes) } }), false));
        }
    }

    async fn follow_again(&self, job: JobHandle) -> Answer<JobOutput> {
        let Visit { server, vm, .. } = &self.visit;
        server.sandboxes.running(&vm.id)?;
        tokio::time::sleep(PAUSE_BEFORE_WAKING).await;
        server.sandboxes.running(&vm.id)?;
        match self.visit.connect().await?.guest.jobs().follow(job.command, Some(job.offset)).await {
            Ok(output) if output.job.pid == job.pid && output.job.offset == job.offset => Ok(output),
            _ => Err(Failure::from(Error::unavailable(
                "the process, or a part of its output, was lost to a reboot or a rollback",
            ))),
        }
    }
}

fn ending(code: i32) -> Value {
    let status = format!("exit status {code}");
    let mut end = json!({ "exitCode": code, "exited": true, "status": status });
    if code != 0 {
        end["error"] = status.into();
    }
    json!({ "end": end })
}
