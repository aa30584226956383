//! Turns what the dry runs found into evidence and bindings. It reads nothing more.

use std::collections::{HashMap, HashSet};

use super::bindings::{bind, bind_changed, is_like_a_log};
use super::changes::{Pair, compare, unknown_changes};
use super::dry_run::{Attempt, Tried};
use super::reading::{fingerprint, is_directory};
use super::scripts::{self, Scripts, is_compiled};
use super::survey::compared;
use crate::gate::records::{Binding, Job, Prepared, Record};
use crate::gate::secrets::Redactor;
use crate::gate::subject::Work;
use crate::guest::{Find, Found};
use crate::host;
use crate::model::{Error, Evidence, Result, Script, SnapshotId};

/// What is learnt in the fork that runs the command.
pub struct Trial {
    pub restored_ms: f64,
    /// The files that the command names, and those that its compensation names, before the command.
    pub named: Vec<Option<Found>>,
    pub undo_named: Vec<Option<Found>>,
    /// The files that a former approval was bound to.
    pub formerly_bound: Vec<Option<Found>>,
    pub attempt: Attempt,
    pub network: Tried,
    /// The files that the compensation names, as the command left them.
    pub undo_named_after: Vec<Option<Found>>,
    /// The compensation's own dry run, which follows the command's.
    pub undo_attempt: Option<Attempt>,
}

/// What a second fork adds, in which nothing has run.
#[derive(Default)]
pub struct Baseline {
    pub pairs: Vec<Pair>,
    pub more_touched: u64,
    /// The code that was seen to run, as it was before.
    pub code: HashMap<String, Option<Found>>,
}

pub struct Findings<'a> {
    pub record: &'a Record,
    pub job: &'a Job,
    pub input: Option<&'a [u8]>,
    pub snapshot: SnapshotId,
    pub trial: Trial,
    pub baseline: Baseline,
    /// Why the command's changes could not be read.
    pub unreadable: Option<Error>,
    /// The bound files that changed since a former approval.
    pub drift: Option<Result<Vec<Pair>>>,
}

impl Findings<'_> {
    pub fn into_prepared(self, redactor: &Redactor) -> Prepared {
        let changed: HashMap<&str, &Pair> =
            compared(&self.baseline.pairs).iter().map(|pair| (pair.path.as_str(), pair)).collect();
        let scripts = self.scripts(&changed);
        // A decider reads the command itself, so nothing is hidden from them for being a secret of the command's.
        let exact_evidence = self.evidence(scripts.clone(), &changed, redactor);
        let lasting = self.record.redactor(redactor.clone());
        let scripts = scripts.iter().map(|script| scripts::redacted(script, &lasting)).collect();
        let evidence = if lasting.has_learnt() {
            Evidence { gathered_at: exact_evidence.gathered_at, ..self.evidence(scripts, &changed, &lasting) }
        } else {
            Evidence { scripts, ..exact_evidence.clone() }
        };
        Prepared {
            evidence,
            exact_evidence,
            bindings: self.bindings(),
            observed: self.trial.attempt.observed_code(),
            undo_bindings: self.undo_bindings(&changed),
            undo_observed: self.trial.undo_attempt.as_ref().and_then(Attempt::observed_code),
            earlier: Vec::new(),
        }
    }

    fn before(&self, path: &str) -> Option<&Found> {
        self.baseline.code.get(path)?.as_ref()
    }

    /// Input comes first, then what the commands name, and then what else they ran.
    fn scripts(&self, changed: &HashMap<&str, &Pair>) -> Vec<Script> {
        let mut scripts = Scripts::default();
        if let (Some(bytes), Some(input)) = (self.input, self.job.subject.input) {
            let name =
                if matches!(self.job.subject.work, Work::WriteFile(_)) { "(content)" } else { "(stdin)" };
            scripts.add_input(name, bytes, input.digest.into());
        }
        let undo_names = self.record.undo.iter().flat_map(|undo| &undo.scripts);
        let named = self.job.scripts.iter().zip(&self.trial.named);
        let undo_named = undo_names.clone().zip(&self.trial.undo_named_after);
        let undo_named_before = undo_names.zip(&self.trial.undo_named).filter(|(_, found)| found.is_some());
        for ((path, find), found) in named.chain(undo_named).chain(undo_named_before) {
            // A name on the PATH is most often a compiled program, which the dry run lists if it runs.
            let is_code = match found {
                Some(found) => !is_directory(found) && (*find != Find::Program || !is_compiled(found)),
                None => *find != Find::Program,
            };
            if is_code {
                scripts.add_file(path, found.as_ref(), false);
            }
        }
        let ran = self
            .trial
            .attempt
            .code()
            .into_iter()
            .chain(self.trial.undo_attempt.iter().flat_map(Attempt::code));
        for path in ran {
            // Code that the command makes has no earlier form. A change to other code is among the diffs.
            let after = changed.get(path.as_str()).and_then(|pair| pair.after.as_ref());
            if let Some(found) = self.before(&path).or(after) {
                scripts.add_file(&path, Some(found), true);
            }
        }
        scripts.into_exact()
    }

    fn evidence(
        &self,
        scripts: Vec<Script>,
        changed: &HashMap<&str, &Pair>,
        redactor: &Redactor,
    ) -> Evidence {
        let Trial { attempt, network, .. } = &self.trial;
        let changes = match &self.unreadable {
            Some(error) => unknown_changes(redactor.failure("its changes could not be read", error)),
            None => compare(&self.baseline.pairs, self.baseline.more_touched, redactor),
        };
        let drift = self.drift.as_ref().map(|drift| match drift {
            Ok(pairs) => compare(pairs, 0, redactor),
            Err(error) => unknown_changes(redactor.failure("the former files could not be read", error)),
        });
        let mut unobserved = attempt.unobserved("the dry run", self.job, !network.is_empty());
        match (&self.record.undo, &self.trial.undo_attempt) {
            (Some(undo), Some(undo_attempt)) => {
                unobserved.extend(undo_attempt.unobserved("its compensation's dry run", undo, false));
            }
            (Some(_), None) => unobserved
                .push("its compensation had no dry run, so only the files that it names are bound".into()),
            (None, _) => {}
        }
        if self.baseline.pairs.len() > changed.len() {
            unobserved.push(format!(
                "the dry run touched {} paths, and only {} of them are compared and bound",
                self.baseline.pairs.len(),
                changed.len()
            ));
        }
        let observed = attempt.observed.as_ref().ok();
        let only_read = observed
            .iter()
            .flat_map(|observed| &observed.data)
            .filter(|path| !changed.contains_key(path.as_str()));
        Evidence {
            gathered_at: host::now(),
            snapshot: self.snapshot.clone(),
            restored_ms: self.trial.restored_ms,
            dry_run: attempt.report(self.job, network, changes, redactor),
            scripts,
            files_read: only_read.map(|path| redactor.text(path).into()).collect(),
            more_files_read: observed.map_or(0, |observed| observed.more_data),
            unobserved: unobserved.iter().map(|sentence| redactor.text(sentence).into()).collect(),
            drift,
        }
    }

    fn bindings(&self) -> Vec<Binding> {
        let named = self.job.scripts.iter().zip(&self.trial.named);
        let mut bindings: Vec<Binding> =
            named.map(|((path, find), found)| bind(path, *find, found.as_ref())).collect();
        let code = self.trial.attempt.code();
        bindings.extend(code.iter().map(|path| bind(path, Find::Exact, self.before(path))));

        let code: HashSet<&str> = code.iter().map(String::as_str).collect();
        // Without an observation a log cannot be told from code, so all that was changed is bound.
        let may_be_live = |pair: &Pair| self.trial.attempt.observed.is_ok() && is_like_a_log(pair);
        let data = compared(&self.baseline.pairs)
            .iter()
            .filter(|pair| !code.contains(pair.path.as_str()) && !may_be_live(pair));
        bindings.extend(data.filter_map(bind_changed));
        bindings
    }

    /// A command may write its own undo script. The approver has seen that too, so it may be as it is
    /// now or as the dry run left it, and in no other way.
    fn undo_bindings(&self, changed: &HashMap<&str, &Pair>) -> Vec<Binding> {
        let Some(undo) = &self.record.undo else { return Vec::new() };
        let either = |path: &str, find: Find, before: Option<&Found>, after: Option<&Found>| Binding {
            after_action: fingerprint(after, false),
            ..bind(path, find, before)
        };
        let mut bindings = Vec::new();
        for (((path, find), before), after) in
            undo.scripts.iter().zip(&self.trial.undo_named).zip(&self.trial.undo_named_after)
        {
            bindings.push(either(path, *find, before.as_ref(), after.as_ref()));
        }
        for path in self.trial.undo_attempt.iter().flat_map(Attempt::code) {
            let after = changed.get(path.as_str()).and_then(|pair| pair.after.as_ref());
            bindings.push(either(&path, Find::Exact, self.before(&path), after));
        }
        bindings
    }
}
