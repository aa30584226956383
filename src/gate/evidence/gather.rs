//! Gathers an action's evidence: a snapshot, a fork that proves that it restores, and a dry run in that fork.
//! Just before the real run, it repeats the dry run to see that the same code would run.

use std::collections::HashSet;

use bytes::Bytes;
use tokio::sync::Semaphore;
use tokio::task::block_in_place;

use super::bindings::paths_of;
use super::changes::Pair;
use super::dry_run::{Attempt, Tried};
use super::findings::{Baseline, Findings, Trial};
use super::guest_input::upload_input;
use super::reading::{CONTENTS, DIGESTS, ENTRIES, exactly, read_files};
use super::scripts::{LARGEST_FETCHED_SCRIPT, is_compiled, is_library};
use super::survey::{Survey, Touched};
use crate::fleet::{Fleet, Sealed};
use crate::gate::records::{Inputs, Job, Prepared, Record};
use crate::gate::secrets::Redactor;
use crate::guest::{Find, Found, Guest, Want};
use crate::model::*;

/// Dry runs are limited because each takes a VM's worth of memory.
const DRY_RUNS_AT_ONCE: usize = 4;

/// Limits how many sealed forks are awake at once.
pub struct DryRuns(Semaphore);

impl Default for DryRuns {
    fn default() -> Self {
        Self(Semaphore::new(DRY_RUNS_AT_ONCE))
    }
}

/// The dry runs of one action.
pub struct Rehearsal<'a> {
    pub fleet: &'a Fleet,
    pub turns: &'a DryRuns,
    pub record: &'a Record,
    pub job: &'a Job,
    pub inputs: &'a Inputs,
}

/// How a repeated dry run differs from the one that was approved.
#[derive(Default)]
pub struct OtherCode {
    pub now_run: Vec<String>,
    pub no_longer_run: Vec<String>,
}

impl Rehearsal<'_> {
    /// `redactor` is called at the end, because the VM may be handed new credentials until its snapshot.
    pub async fn gather(&self, redactor: impl FnOnce() -> Redactor) -> Result<Prepared> {
        let action = &self.record.action;
        let _turn = self.turns.0.acquire().await;
        let former = action.evidence.as_ref().map(|evidence| &evidence.snapshot);
        let snapshot = match &action.snapshot {
            // After drift there is a fresh snapshot already.
            Some(fresh) if former.is_some() => fresh.clone(),
            _ => self.fleet.snapshot_as_evidence(&action.vm_id).await?,
        };
        let sealed = self.fork(&snapshot).await.context("its snapshot failed the test restore")?;
        let trial = self.try_out(&sealed).await;
        sealed.fork.purge().await;
        let (trial, touched) = trial?;

        let unreadable = touched.as_ref().err().cloned();
        let baseline = self.read_baseline(&snapshot, &trial, touched.ok()).await?;
        let drift = match former {
            Some(former) => Some(self.drift(former, &trial.formerly_bound).await),
            None => None,
        };
        let Self { record, job, .. } = self;
        let input = self.input()?;
        let findings =
            Findings { record, job, input: input.as_deref(), snapshot, trial, baseline, unreadable, drift };
        Ok(block_in_place(|| findings.into_prepared(&redactor())))
    }

    async fn fork(&self, snapshot: &SnapshotId) -> Result<Sealed> {
        self.fleet.fork_sealed(&self.record.action.vm_id.clone().into(), Some(snapshot.clone())).await
    }

    /// An input may be large, so it is read only during a turn.
    fn input(&self) -> Result<Option<Bytes>> {
        self.inputs.read(&self.record.action.id, self.job.subject.input)
    }

    async fn hand_over_input(&self, guest: &Guest) -> Result<()> {
        match &self.input()? {
            Some(input) => upload_input(guest, &self.record.action.id, input).await,
            None => Ok(()),
        }
    }

    async fn try_out(&self, sealed: &Sealed) -> Result<(Trial, Result<Touched>)> {
        let Self { fleet, record, job, .. } = self;
        let undo_names = record.undo.as_ref().map_or(&[][..], |undo| &undo.scripts);
        self.hand_over_input(&sealed.guest).await?;
        let mut survey = Survey::start(&sealed.guest, job.subject.cwd()).await?;
        let named = read_files(&mut survey.files, &job.scripts, CONTENTS).await?;
        let undo_named = read_files(&mut survey.files, undo_names, CONTENTS).await?;
        let formerly_bound = read_files(&mut survey.files, &paths_of(&record.bindings()), CONTENTS).await?;

        let attempt = Attempt::make(fleet, &record.action, job, &sealed.guest, &mut survey.files).await?;
        let fork = fleet.vm(&sealed.fork.vm())?;
        let network = Tried { requests: fleet.tunnels().rehearsed_requests(&fork.id), refused: fork.refused };
        let touched = survey.touched().await;

        // The command may have wrecked the fork, which is no reason not to show what it did.
        let undo_named_after =
            read_files(&mut survey.files, undo_names, CONTENTS).await.unwrap_or(undo_named.clone());
        let mut undo_attempt = None;
        if let Some(undo) = &record.undo
            && attempt.observed.is_ok()
        {
            undo_attempt =
                Attempt::make(fleet, &record.action, undo, &sealed.guest, &mut survey.files).await.ok();
        }
        let restored_ms = sealed.restore.latency_ms;
        let trial = Trial {
            restored_ms,
            named,
            undo_named,
            formerly_bound,
            attempt,
            network,
            undo_named_after,
            undo_attempt,
        };
        Ok((trial, touched))
    }

    async fn read_baseline(
        &self,
        snapshot: &SnapshotId,
        trial: &Trial,
        touched: Option<Touched>,
    ) -> Result<Baseline> {
        let mut code = trial.attempt.code();
        code.extend(trial.undo_attempt.iter().flat_map(Attempt::code));
        code.sort();
        code.dedup();
        let (libraries, own): (Vec<String>, Vec<String>) =
            code.into_iter().partition(|path| is_library(path));
        let sealed = self.fork(snapshot).await?;
        let read = async {
            let mut files = sealed.guest.files(Some("/".into())).await?;
            let mut baseline = Baseline::default();
            for (paths, want) in [(own, CONTENTS), (libraries, DIGESTS)] {
                let found = read_files(&mut files, &exactly(&paths), want).await?;
                baseline.code.extend(paths.into_iter().zip(found));
            }
            if let Some(touched) = touched {
                baseline.more_touched = touched.more;
                baseline.pairs = touched.pairs(&mut files).await?;
            }
            Ok(baseline)
        };
        let baseline = read.await;
        sealed.fork.purge().await;
        baseline
    }

    /// Reads files as a snapshot has them.
    async fn read_in_fork(
        &self,
        snapshot: &SnapshotId,
        paths: &[(String, Find)],
        want: Want,
    ) -> Result<Vec<Option<Found>>> {
        let sealed = self.fork(snapshot).await?;
        let read =
            async { read_files(&mut sealed.guest.files(self.job.subject.cwd()).await?, paths, want).await };
        let found = read.await;
        sealed.fork.purge().await;
        found
    }

    /// The bound files that differ between the former snapshot and `now`.
    async fn drift(&self, former: &SnapshotId, now: &[Option<Found>]) -> Result<Vec<Pair>> {
        let bound = self.record.bindings();
        let then = self.read_in_fork(former, &paths_of(&bound), CONTENTS).await?;
        let sides = bound.into_iter().zip(then).zip(now.iter().cloned());
        let pairs = sides.map(|((binding, before), after)| Pair {
            path: binding.path,
            before,
            after,
            with_entries: binding.with_entries,
        });
        Ok(pairs.filter(Pair::differs).collect())
    }

    /// Repeats the dry run in a fresh snapshot. `live` is the VM itself.
    pub async fn find_other_code(&self, snapshot: &SnapshotId, live: &Guest) -> Result<OtherCode> {
        let Some(approved) = &self.job.observed else { return Ok(OtherCode::default()) };
        let _turn = self.turns.0.acquire().await;
        let sealed = self.fork(snapshot).await?;
        let repeated = async {
            self.hand_over_input(&sealed.guest).await?;
            let mut survey = Survey::start(&sealed.guest, Some("/".into())).await?;
            Attempt::make(self.fleet, &self.record.action, self.job, &sealed.guest, &mut survey.files).await
        };
        let attempt = repeated.await;
        sealed.fork.purge().await;
        let attempt = attempt?;
        attempt
            .observed
            .as_ref()
            .map_err(|error| error.clone().context("cannot observe its dry run again"))?;

        let known: HashSet<&String> = approved.all.iter().collect();
        let mut now_run = attempt.code();
        now_run.retain(|path| !known.contains(path));
        let mut no_longer_run = Vec::new();
        if let Some(programs) = attempt.programs_to_its_end() {
            no_longer_run.extend(approved.programs.iter().filter(|path| !programs.contains(path)).cloned());
        }
        // Code that the command makes for itself often has a new name each time, and is not in the VM.
        Ok(OtherCode {
            now_run: existing(live, now_run).await?,
            no_longer_run: existing(live, no_longer_run).await?,
        })
    }

    /// The exact text of one file that the evidence lists as code.
    pub async fn fetch_script(&self, path: &str) -> Result<Script> {
        let evidence = self.record.exact_evidence.as_ref().or(self.record.action.evidence.as_ref());
        let listed = evidence.and_then(|evidence| {
            Some((evidence, evidence.scripts.iter().find(|script| script.path == path)?))
        });
        let Some((evidence, script)) = listed else {
            return Err(Error::not_found(format!("its evidence lists no code at {}", text::quote(path))));
        };
        if script.text.is_some() && script.missing.is_none() {
            return Ok(script.clone());
        }
        let _turn = self.turns.0.acquire().await;
        let content = match self.input()? {
            Some(input) if script.kind == ScriptKind::Input => input.into(),
            _ => {
                let want = Want { content: LARGEST_FETCHED_SCRIPT, total: LARGEST_FETCHED_SCRIPT, ..DIGESTS };
                let found = self
                    .read_in_fork(&evidence.snapshot, &exactly(&[path.into()]), want)
                    .await?
                    .pop()
                    .flatten();
                match found {
                    Some(found) if is_compiled(&found) => {
                        return Err(Error::conflict("it is compiled, and has no text"));
                    }
                    Some(Found { content: Some(content), digest, .. }) if digest == script.digest => content,
                    _ => {
                        return Err(Error::conflict(
                            "it is larger than 16 MiB, or is made by the command itself",
                        ));
                    }
                }
            }
        };
        Ok(Script {
            text: Some(String::from_utf8_lossy(&content).into_owned()),
            missing: None,
            ..script.clone()
        })
    }
}

async fn existing(guest: &Guest, paths: Vec<String>) -> Result<Vec<String>> {
    if paths.is_empty() {
        return Ok(paths);
    }
    let found = read_files(&mut guest.files(Some("/".into())).await?, &exactly(&paths), ENTRIES).await?;
    Ok(paths.into_iter().zip(found).filter(|(_, found)| found.is_some()).map(|(path, _)| path).collect())
}
