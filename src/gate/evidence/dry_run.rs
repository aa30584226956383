//! Runs one job in a sealed fork, watches which files it uses, and says how it went.

use std::time::{Duration, Instant};

use super::bindings::is_torpors_own;
use super::output::{Captured, MOST_OUTPUT};
use crate::fleet::Fleet;
use crate::gate::records::{Job, ObservedCode};
use crate::gate::secrets::Redactor;
use crate::gate::subject::{ExactRequest, Subject, Work};
use crate::guest::wire::{self, TIMED_OUT};
use crate::guest::{Files, Guest, Observed, SpawnOptions};
use crate::model::units::{Size, Span};
use crate::model::*;

/// The outcome of one job's dry run.
pub struct Attempt {
    status: Result<i32>,
    output: Captured,
    /// The time limit, if it ran into it.
    ran_out_of: Option<Duration>,
    /// The files that it used, or why they are not known.
    pub observed: Result<Observed>,
}

/// What a dry run tried on the network, where nothing got through.
pub struct Tried {
    pub refused: Vec<RefusedEgress>,
    /// Its requests to hosts with a request rule.
    pub requests: Vec<HttpRequest>,
}

impl Tried {
    pub fn is_empty(&self) -> bool {
        self.refused.is_empty() && self.requests.is_empty()
    }
}

impl Attempt {
    /// `files` is a conversation with the same guest.
    pub async fn make(
        fleet: &Fleet,
        action: &Action,
        job: &Job,
        guest: &Guest,
        files: &mut Files,
    ) -> Result<Self> {
        let mut output = Captured::default();
        if let Work::RestoreWorkspace(id) = &job.subject.work {
            let status = fleet.open_workspace(&action.vm_id, id).await?.write_to(guest).await.map(|()| 0);
            return Ok(Self { status, output, ran_out_of: None, observed: Ok(Observed::default()) });
        }
        let watching = if guest.can_observe() {
            files.observe().await
        } else if guest.has_capability(wire::LACKS_FANOTIFY) {
            Err(Error::conflict("this guest's backend cannot watch what a command reads and runs"))
        } else {
            Err(Error::conflict("this guest has the older agent, until it is rebooted"))
        };
        let config = &fleet.settings().config;
        let limit = config.gate.dry_run_timeout.0.min(job.timeout.unwrap_or(Duration::MAX));
        let work = job.preview.clone().map_or_else(|| job.subject.work.clone(), Work::Command);
        let spec = CommandSpec {
            argv: Subject { work, ..job.subject.clone() }.argv(&action.id),
            cwd: job.subject.cwd(),
            timeout_ms: Some(limit.as_millis() as u64),
            ..CommandSpec::default()
        };
        let start = Instant::now();
        let command = guest.spawn(&spec, SpawnOptions { detached: true, ..SpawnOptions::default() }).await?;
        // The guest enforces the limit too, but is not trusted to.
        let patience = limit.saturating_add(config.timeouts.guest.0);
        let status =
            tokio::time::timeout(patience, follow(command, &mut output)).await.unwrap_or(Ok(TIMED_OUT));
        let ran_out = status == Ok(TIMED_OUT) && start.elapsed() >= limit / 10 * 9;
        let observed = match watching {
            Ok(()) => files.observed().await.map(without_torpors_own),
            Err(error) => Err(error),
        };
        Ok(Self { status, output, ran_out_of: ran_out.then_some(limit), observed })
    }

    /// Every file that it executed or loaded.
    pub fn code(&self) -> Vec<String> {
        self.observed
            .iter()
            .flat_map(|observed| observed.programs.iter().chain(&observed.code))
            .cloned()
            .collect()
    }

    pub fn observed_code(&self) -> Option<ObservedCode> {
        self.observed.as_ref().ok()?;
        Some(ObservedCode {
            all: self.code(),
            programs: self.programs_to_its_end().unwrap_or_default().to_vec(),
            has_succeeded: self.status == Ok(0),
        })
    }

    /// The programs that it executed, unless it was cut off at a point that another run may not reach.
    pub fn programs_to_its_end(&self) -> Option<&[String]> {
        let ended_by_itself = self.status.is_ok() && self.ran_out_of.is_none() && !self.flooded();
        let observed = self.observed.as_ref().ok()?;
        if ended_by_itself { Some(observed.programs.as_slice()) } else { None }
    }

    fn flooded(&self) -> bool {
        self.output.total() > MOST_OUTPUT
    }

    /// What it cannot tell of the real run, in sentences. `name` is what they call it.
    pub fn unobserved(&self, name: &str, job: &Job, tried_the_network: bool) -> Vec<String> {
        let mut sentences = Vec::new();
        match &self.observed {
            Err(error) => sentences.push(format!(
                "{name} could not be observed ({error}), so only the files that it names or changes are bound"
            )),
            Ok(observed) if observed.is_incomplete => {
                sentences.push(format!("{name} used too many files for all of them to be seen and bound"));
            }
            Ok(_) => {}
        }
        if job.preview.is_some() {
            sentences.push(format!(
                "{name} ran a preview, so what the command itself runs and changes was not seen"
            ));
        } else if self.status != Ok(0) {
            sentences.push(format!(
                "{name} stopped early, so what would run or change after that was not seen or bound"
            ));
        } else if tried_the_network {
            sentences.push(format!(
                "{name} had no network, so what it would do with an answer was not seen or bound"
            ));
        }
        sentences
    }

    pub fn report(
        &self,
        job: &Job,
        Tried { refused, requests }: &Tried,
        changes: FileChanges,
        redactor: &Redactor,
    ) -> DryRun {
        use DryRunOutcome::{Failed, NotTestable, Passed};
        let requests = Vec::from_iter(
            requests.iter().map(|request| ExactRequest::new(request.clone()).redacted(redactor)),
        );
        let (outcome, summary) = match (&self.status, self.ran_out_of) {
            _ if !requests.is_empty() => (NotTestable, would_send(&requests)),
            _ if !refused.is_empty() => (NotTestable, "not testable: it needs the network".into()),
            (_, Some(limit)) => {
                let frozen = "it may wait for another of the VM's processes, which are frozen";
                (NotTestable, format!("not testable: it did not end in {}; {frozen}", Span(limit)))
            }
            _ if self.flooded() => (Failed, format!("failed: it printed more than {}", Size(MOST_OUTPUT))),
            (Ok(0), _) if job.preview.is_some() => {
                (Passed, "its preview passed; the command itself was not tried".into())
            }
            (Ok(0), _) => (Passed, "passed".into()),
            (Ok(status), _) if !job.allowance.credentials.is_empty() => {
                (NotTestable, format!("not testable: it ended with status {status} without its credentials"))
            }
            (Ok(status), _) => (Failed, format!("failed with status {status}")),
            (Err(error), _) => (Failed, redactor.text(&format!("failed: {error}")).into()),
        };
        let stdout = self.output.stdout.redacted(redactor);
        let stderr = self.output.stderr.redacted(redactor);
        DryRun {
            outcome,
            summary,
            preview: job.preview.as_ref().map(|preview| preview.redacted(redactor).into()),
            exit_code: self.status.clone().ok(),
            hidden_bytes: stdout.hidden_bytes() + stderr.hidden_bytes(),
            stdout: stdout.into(),
            stderr: stderr.into(),
            dropped_bytes: self.output.dropped_bytes(),
            changes,
            connections: refused.iter().map(|refusal| redactor.text(&address_of(refusal)).into()).collect(),
            requests,
        }
    }
}

/// Such as "would send POST https://pay.test/v1/refunds, amount = 4000".
fn would_send(requests: &[HttpRequest]) -> String {
    const LONGEST: usize = 160;
    let mut parts = Vec::new();
    if let Some(first) = requests.first() {
        parts.push(first.line());
        parts.extend(first.body.lines().map(|line| line.trim().trim_end_matches(',').to_owned()));
    }
    parts.retain(|part| !matches!(part.as_str(), "" | "{" | "}"));
    let more = if requests.len() > 1 { format!(", and {} more", requests.len() - 1) } else { String::new() };
    format!("would send {}{more}", text::shorten(&parts.join(", "), LONGEST))
}

fn address_of(RefusedEgress { host, port, .. }: &RefusedEgress) -> String {
    if host.contains(':') && !host.starts_with('[') {
        format!("[{host}]:{port}")
    } else {
        format!("{host}:{port}")
    }
}

fn without_torpors_own(mut observed: Observed) -> Observed {
    for paths in [&mut observed.programs, &mut observed.code, &mut observed.data] {
        paths.retain(|path| !is_torpors_own(path));
    }
    observed
}

/// Returns the exit status, or why the way to the command closed.
async fn follow(mut command: Command, output: &mut Captured) -> Result<i32> {
    loop {
        match command.output.recv().await {
            Some(Output::Stdout(bytes)) => output.push(OutputStream::Stdout, &bytes),
            Some(Output::Stderr(bytes)) => output.push(OutputStream::Stderr, &bytes),
            Some(Output::Exit(status)) => return Ok(status),
            Some(Output::Lost(error)) => return Err(error),
            None => return Err(Error::unavailable("its guest went away")),
        }
        if output.total() > MOST_OUTPUT {
            // A full queue already holds this signal.
            let _ = command.control.try_send(Control::Signal(libc::SIGKILL));
        }
    }
}
