//! Gathers an action's evidence: a snapshot, a fork that proves that it restores, and a dry run in that fork.

use std::time::{Duration, Instant};

use crate::fleet::Sealed;
use crate::gate::Gate;
use crate::gate::evidence::changes::{self, CONTENTS, MOST_COMPARED, Pair, bind, paths_of};
use crate::gate::evidence::trace::{MOST_OUTPUT, Trace};
use crate::gate::policy::classify;
use crate::gate::records::ledger::earlier_run;
use crate::gate::records::machine::Prepared;
use crate::gate::records::record::{self, Binding, Job, Record, Work};
use crate::gate::secrets::patterns::Redactor;
use crate::guest::{FileKind, FileRequest, Files, Find, Found, SpawnOptions};
use crate::host;
use crate::model::units::{Size, Span};
use crate::model::*;

const SCRIPT_SHOWN: usize = 16 << 10;
const EARLIER_LOOKED_AT: u32 = 200;
const TIMED_OUT: i32 = 124;
/// Every fork has its own, so they would always seem to have changed.
const PER_VM: [&str; 4] = ["/etc/hostname", "/etc/hosts", "/etc/machine-id", "/run/torpor/"];

/// How the command fared in the fork.
struct Attempt {
    status: Result<i32>,
    trace: Trace,
    ran_out_of: Option<Duration>,
}

impl Gate {
    pub(in crate::gate) async fn gather_evidence(&self, record: &Record, job: &Job) -> Result<Prepared> {
        let (action, redactor) = (&record.action, record.redactor());
        let _turn = self.dry_runs.acquire().await;
        let stale = action.evidence.as_ref().map(|evidence| &evidence.snapshot);
        // After drift there is a fresh snapshot already.
        let snapshot = match action.snapshot.clone().filter(|_| stale.is_some()) {
            Some(fresh) => fresh,
            None => self.fleet.snapshot_as_evidence(&action.vm_id).await?,
        };
        let sealed = self.fork(action, &snapshot).await.context("its snapshot failed the test restore")?;
        let mut files = sealed.guest.files(job.cwd.clone()).await?;
        let (mut scripts, mut bindings) = read_scripts(&mut files, job, &redactor).await?;
        let mut undo_bindings = Vec::new();
        if let Some(undo) = &record.undo {
            let more;
            (more, undo_bindings) = read_scripts(&mut files, undo, &redactor).await?;
            scripts.extend(Vec::from_iter(more.into_iter().filter(|it| !scripts.contains(it))));
        }
        let bound = record.bindings();
        let bound_now = files.read(&paths_of(&bound), CONTENTS).await?;

        files.ask(&FileRequest::Mark).await.context("cannot watch the dry run's files")?;
        let attempt = self.attempt(action, job, &sealed).await?;
        let touched = async {
            let (paths, more) = files.touched(MOST_COMPARED).await?;
            let paths = Vec::from_iter(paths.into_iter().map(|path| (path, Find::Exact)));
            Ok::<_, Error>((files.read(&paths, CONTENTS).await?, paths, more))
        };
        let touched = touched.await;
        let refused = self.fleet.vm(&sealed.fork.vm())?.refused;
        let restored_ms = sealed.restore.latency_ms;
        sealed.fork.purge().await;

        let changes = match touched {
            Ok((after, paths, more)) => {
                let before = self.read_in_fork(action, &snapshot, job, &paths).await?;
                let pairs = paths.into_iter().zip(before).zip(after);
                let pairs = pairs.map(|(((path, _), before), after)| Pair {
                    path,
                    before,
                    after,
                    with_entries: false,
                });
                let pairs = Vec::from_iter(pairs);
                bindings.extend(pairs.iter().filter_map(binding));
                let mut changes = tokio::task::block_in_place(|| changes::compare(&pairs, more, &redactor));
                changes.incomplete =
                    (more > 0).then(|| format!("only {MOST_COMPARED} of them were compared"));
                changes
            }
            Err(error) => changes::unknown(format_args!("its changes could not be read: {error}")),
        };
        let drift = match stale {
            Some(stale) => Some(self.drift(record, job, stale, bound, bound_now).await),
            None => None,
        };
        let connections = refused.iter().map(|it| match it.host.contains(':') && !it.host.starts_with('[') {
            true => format!("[{}]:{}", it.host, it.port),
            false => redactor.hide(&format!("{}:{}", it.host, it.port)),
        });
        let dry_run = report(attempt, job, connections.collect(), changes, &redactor);
        let evidence = Evidence {
            gathered_at: host::now(),
            snapshot,
            restored_ms,
            dry_run,
            scripts,
            drift,
            files_read: Vec::new(),
            more_files_read: 0,
            unobserved: Vec::new(),
        };
        Ok(Prepared { evidence, bindings, undo_bindings, earlier: self.earlier_runs(record)? })
    }

    async fn fork(&self, action: &Action, snapshot: &SnapshotId) -> Result<Sealed> {
        self.fleet.fork_sealed(&action.vm_id.clone().into(), Some(snapshot.clone())).await
    }

    /// Files as a snapshot has them.
    async fn read_in_fork(
        &self,
        action: &Action,
        snapshot: &SnapshotId,
        job: &Job,
        paths: &[(String, Find)],
    ) -> Result<Vec<Option<Found>>> {
        if paths.is_empty() {
            return Ok(Vec::new());
        }
        let sealed = self.fork(action, snapshot).await?;
        let found = sealed.guest.files(job.cwd.clone()).await?.read(paths, CONTENTS).await;
        sealed.fork.purge().await;
        found
    }

    async fn drift(
        &self,
        record: &Record,
        job: &Job,
        stale: &SnapshotId,
        bound: Vec<Binding>,
        now: Vec<Option<Found>>,
    ) -> FileChanges {
        let then = match self.read_in_fork(&record.action, stale, job, &paths_of(&bound)).await {
            Ok(then) => then,
            Err(error) => {
                return changes::unknown(format_args!("the former files could not be read: {error}"));
            }
        };
        let pair = |((bound, before), after): ((Binding, _), _)| Pair {
            path: bound.path,
            before,
            after,
            with_entries: bound.with_entries,
        };
        let pairs = bound.into_iter().zip(then).zip(now).map(pair).filter(Pair::differs);
        tokio::task::block_in_place(|| changes::compare(&Vec::from_iter(pairs), 0, &record.redactor()))
    }

    async fn attempt(&self, action: &Action, job: &Job, sealed: &Sealed) -> Result<Attempt> {
        let mut trace = Trace::default();
        let command = match &job.work {
            Work::Command(command) => command,
            Work::RestoreWorkspace(id) => {
                let status =
                    self.fleet.open_workspace(&action.vm_id, id).await?.write_to(&sealed.guest).await;
                return Ok(Attempt { status: status.map(|()| 0), trace, ran_out_of: None });
            }
        };
        let limit =
            self.fleet.settings().config.gate.dry_run_timeout.0.min(job.timeout.unwrap_or(Duration::MAX));
        let spec = CommandSpec {
            argv: job.preview.clone().unwrap_or_else(|| classify::argv(command)),
            cwd: job.cwd.clone(),
            timeout_ms: Some(limit.as_millis() as u64),
            ..CommandSpec::default()
        };
        let start = Instant::now();
        let command =
            sealed.guest.spawn(&spec, SpawnOptions { detached: true, ..SpawnOptions::default() }).await?;
        // The guest keeps the limit, and is not trusted to.
        let patience = limit.saturating_add(self.fleet.settings().config.timeouts.guest.0);
        let status =
            tokio::time::timeout(patience, trace.follow(command, true)).await.unwrap_or(Ok(TIMED_OUT));
        let ran_out_of = Some(limit).filter(|_| status == Ok(TIMED_OUT) && start.elapsed() >= limit / 10 * 9);
        Ok(Attempt { status, trace, ran_out_of })
    }

    fn earlier_runs(&self, record: &Record) -> Result<Vec<EarlierRun>> {
        let alike = self.fleet.store.catalog.actions_like::<Record>(record.likeness, EARLIER_LOOKED_AT)?;
        Ok(alike
            .iter()
            .filter(|it| it.is_related_to(record))
            .filter_map(|it| earlier_run(&it.action))
            .collect())
    }
}

async fn read_scripts(
    files: &mut Files,
    job: &Job,
    redactor: &Redactor,
) -> Result<(Vec<Script>, Vec<Binding>)> {
    let (mut scripts, mut bindings) = (Vec::new(), Vec::new());
    for (named, found) in job.scripts.iter().zip(files.read(&job.scripts, CONTENTS).await?) {
        bindings.push(bind(named.clone(), found.as_ref(), false));
        let text = found.as_ref().filter(|it| it.entry.kind == FileKind::File).and_then(changes::readable);
        if named.1 != Find::Program || text.is_some() {
            scripts.push(Script {
                path: redactor.hide(found.as_ref().map_or(&named.0, |it| &it.entry.path)),
                digest: found.and_then(|it| it.digest),
                text: text.map(|text| text::shorten(&redactor.hide(&text), SCRIPT_SHOWN).into_owned()),
                ..Script::default()
            });
        }
    }
    Ok((scripts, bindings))
}

/// Ties the approval to a file that the dry run changed, as it was before.
fn binding(pair: &Pair) -> Option<Binding> {
    let stays_directory = pair.after.as_ref().is_some_and(|it| it.entry.kind == FileKind::Directory);
    let is_own =
        PER_VM.iter().any(|own| pair.path == *own || (own.ends_with('/') && pair.path.starts_with(own)));
    (pair.differs() && !is_own)
        .then(|| bind((pair.path.clone(), Find::Exact), pair.before.as_ref(), !stays_directory))
}

fn report(
    attempt: Attempt,
    job: &Job,
    connections: Vec<String>,
    changes: FileChanges,
    redactor: &Redactor,
) -> DryRun {
    use DryRunOutcome::{Failed, NotTestable, Passed};
    let (outcome, summary) = match (&attempt.status, attempt.ran_out_of) {
        _ if !connections.is_empty() => (NotTestable, "not testable: it needs the network".into()),
        (_, Some(limit)) => {
            let frozen = "it may wait for another of the VM's processes, which are frozen";
            (NotTestable, format!("not testable: it did not end in {}; {frozen}", Span(limit)))
        }
        _ if attempt.trace.was_stopped => {
            (Failed, format!("failed: it printed more than {}", Size(MOST_OUTPUT)))
        }
        (Ok(0), _) if job.preview.is_some() => {
            (Passed, "its preview passed; the command itself was not tried".into())
        }
        (Ok(0), _) => (Passed, "passed".into()),
        (Ok(status), _) if !job.allowance.credentials.is_empty() => {
            (NotTestable, format!("not testable: it ended with status {status} without its credentials"))
        }
        (Ok(status), _) => (Failed, format!("failed with status {status}")),
        (Err(error), _) => (Failed, redactor.hide(&format!("failed: {error}"))),
    };
    let (stdout, stderr, dropped_bytes) = tokio::task::block_in_place(|| attempt.trace.finish(redactor));
    let preview = job.preview.as_ref().map(|preview| redactor.hide(&record::line(preview)));
    let exit_code = attempt.status.ok();
    DryRun {
        outcome,
        summary,
        preview,
        exit_code,
        stdout,
        stderr,
        dropped_bytes,
        changes,
        connections,
        hidden_bytes: 0,
    }
}
