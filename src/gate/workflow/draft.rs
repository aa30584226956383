//! Rates a request and makes its record. Nothing here has an effect.

use std::time::Duration;

use crate::gate::policy::{Place, Rules, Verdict};
use crate::gate::records::{Job, Now, Record, Terms};
use crate::gate::secrets::Redactor;
use crate::gate::subject::{CommandLine, Subject, Work};
use crate::guest::Find;
use crate::host::{self, digest::Digest};
use crate::model::config::Config;
use crate::model::*;

const MOST_SCRIPTS: usize = 64;
const MOST_PROGRAMS: usize = 256;
/// The fault itself quotes the file, which is not for every namespace to read.
const POLICY_NOT_USED: &str =
    "the policy file is broken or gone, so the policy before it rated this; torpor classify says why";

/// Who asks for what, and where.
pub struct Draft {
    pub subject: Subject,
    pub input: Option<bytes::Bytes>,
    /// All else that the caller said. Its work and its input have been taken out.
    pub request: ActRequest,
    /// Set for what the host holds at the boundary, which has been rated already.
    pub verdict: Option<Verdict>,
    pub by: String,
    pub by_operator: bool,
    pub amends: Option<Amendment>,
    pub vm_id: VmId,
    pub vm: Name,
    pub place: Place,
    pub lineage: Vec<VmId>,
}

/// A subject with its rating.
struct Rated {
    subject: Subject,
    verdict: Verdict,
}

impl Draft {
    /// `redactor` knows the credentials. It blocks.
    pub fn into_record(self, rules: &Rules, config: &Config, redactor: Redactor, now: Now) -> Result<Record> {
        let mut lasting = redactor.clone();
        lasting.learn_from(&self.subject.work.as_command().words());
        lasting.learn_from(self.request.compensate.as_slice());

        let verdict = match &self.verdict {
            Some(verdict) => verdict.clone(),
            None => rules.verdict(&self.place, &self.subject, self.input.as_deref(), &lasting)?,
        };
        let rated = Rated { subject: self.subject.clone(), verdict };
        let undo = self.rate_compensation(rules, &lasting)?;
        let (risk, risk_reason) = self.settle_risk(&rated, undo.as_ref())?;
        // An amendment waits whatever its tier: the requester did not ask for it, and nobody has seen its dry run.
        let tier_of_terms = if self.amends.is_some() { risk.max(Risk::High) } else { risk };
        let terms = rules.policy.terms(&self.place.namespace, tier_of_terms);
        let by_rules = undo.iter().chain([&rated]).map(|rated| rated.verdict.approvers);
        let approvals_needed = by_rules.fold(terms.approvers, u8::max);
        // Nothing at the boundary has a dry run to bind its compensation's code, so that is granted nothing.
        let is_bound = approvals_needed > 0 && self.verdict.is_none();
        let job = self.job(rated, is_bound)?;
        let undo = undo.map(|undo| self.job(undo, is_bound)).transpose()?;

        let Self { request, place, .. } = self;
        let hide = |text: &String| String::from(lasting.text(text));
        let cwd = job.subject.cwd().filter(|cwd| request.cwd.is_some() || cwd != WORKSPACE);
        let action = Action {
            id: ActionId::from_random(host::random()),
            vm: self.vm,
            vm_id: self.vm_id,
            namespace: place.namespace,
            risk,
            risk_reason: hide(&risk_reason),
            state: ActionState::Preparing,
            command: String::new(),
            request: None,
            http_status: None,
            connection: match &job.subject.work {
                Work::Connect(to) => Some(AskedConnection { to: hide(to), allow_for: None }),
                _ => None,
            },
            valid_until: None,
            hidden_bytes: 0,
            cwd: if request.restore_workspace.is_some() { None } else { cwd },
            user: job.subject.user.clone(),
            input_bytes: job.subject.input.map(|input| input.size),
            exit_code: None,
            reason: request.reason.as_ref().map(hide),
            prompt: request.prompt.as_ref().map(hide),
            sources: request.sources.iter().map(hide).collect(),
            key: request.key.as_ref().map(hide),
            requested_by: self.by,
            also_requested_by: Vec::new(),
            created_at: now.date,
            expires_at: None,
            revision: 0,
            approvals_needed,
            approvals: Vec::new(),
            amends: self.amends,
            amended_to: None,
            decided_by: None,
            delay_seconds: terms.delay.as_secs(),
            runs_at: None,
            started_at: None,
            ended_at: None,
            detail: None,
            snapshot: None,
            evidence: None,
            earlier: Vec::new(),
            allowance: job.allowance.clone(),
            compensation: undo.as_ref().map(ready_compensation),
            stdout: String::new(),
            stderr: String::new(),
            dropped_bytes: 0,
            output_redacted: false,
            output_hidden_bytes: 0,
            changes: None,
            evidence_kept_until: None,
            kept_until: None,
            warnings: if rules.fault.is_some() { vec![POLICY_NOT_USED.into()] } else { Vec::new() },
        };
        let (keep_evidence, keep_record) = retention(tier_of_terms, config);
        let mut record = Record {
            action,
            command_digest: match job.subject.work {
                // Requests to one URL differ by their bodies.
                Work::Request(_) => job.subject.digest(),
                _ => job.subject.work.command_digest(),
            },
            subject_digest: Some(job.subject.digest()),
            job: Some(job),
            undo,
            exact_evidence: None,
            terms: Terms {
                self_approval: terms.self_approval,
                delay: terms.delay,
                approval_timeout: terms.approval_timeout,
                keep_evidence,
                keep_record,
            },
            raised_to: request.risk,
            asked_by_operator: self.by_operator,
            deadline: Some(now.moment + terms.approval_timeout),
            forget_at: None,
            launch: None,
            launches: 0,
            approved_in_epoch: None,
            snapshots: Vec::new(),
            key: request.key.map(|key| Digest::of(key.as_bytes())),
            lineage: self.lineage,
        };
        record.redact_commands(redactor);
        Ok(record)
    }

    fn rate_compensation(&self, rules: &Rules, redactor: &Redactor) -> Result<Option<Rated>> {
        let Some(line) = &self.request.compensate else { return Ok(None) };
        let subject =
            Subject { work: Work::Command(vec![line.clone()].into()), input: None, ..self.subject.clone() };
        let verdict = rules
            .verdict(&self.place, &subject, None, redactor)
            .context("the compensating command is refused")?;
        Ok(Some(Rated { subject, verdict }))
    }

    fn settle_risk(&self, rated: &Rated, undo: Option<&Rated>) -> Result<(Risk, String)> {
        let mut risk = rated.verdict.risk;
        let mut reason = rated.verdict.reason.clone();
        // Otherwise a harmless command could carry any other past the gate, as its compensation.
        if let Some(Rated { verdict, .. }) = undo
            && verdict.risk.min(Risk::High) > risk
        {
            risk = verdict.risk.min(Risk::High);
            reason = format!("in its compensation, {}", verdict.reason);
        }
        if let Some(raised) = self.request.risk
            && raised > risk
        {
            reason = format!("its caller raised it from {risk}: {reason}");
            risk = raised;
        }
        if risk == Risk::Critical && undo.is_none() {
            let why = format!("it is critical, and so needs a compensating command: {reason}");
            return Err(Error::conflict(why).hint("--compensate CMD, with the command that undoes it"));
        }
        Ok((risk, reason))
    }

    fn job(&self, Rated { subject, verdict }: Rated, is_bound: bool) -> Result<Job> {
        let mut job = Job {
            timeout: self.request.timeout.map(|span| span.0),
            preview: None,
            scripts: Vec::new(),
            allowance: Allowance::default(),
            bindings: Vec::new(),
            observed: None,
            needs_full_snapshot: verdict.needs_full_snapshot,
            holds_secret: false,
            subject,
        };
        if is_bound {
            job.scripts = self.names_to_bind(&job.subject, &verdict)?;
            job.preview = verdict.preview.map(as_command_line);
            job.allowance = Allowance { egress: verdict.egress, credentials: verdict.credentials };
        }
        Ok(job)
    }

    /// What an approval is bound to even if the dry run never gets that far.
    fn names_to_bind(&self, subject: &Subject, verdict: &Verdict) -> Result<Vec<(String, Find)>> {
        for (what, count, limit) in [
            ("scripts", verdict.scripts.len(), MOST_SCRIPTS),
            ("programs", verdict.programs.len(), MOST_PROGRAMS),
        ] {
            if count > limit {
                return Err(Error::invalid(format!("it names {count} {what}, and the limit is {limit}")));
            }
        }
        let scripts = verdict.scripts.iter().map(|path| (path.clone(), Find::Followed));
        let programs = verdict.programs.iter().map(|name| (name.clone(), Find::Program));
        let mut names: Vec<(String, Find)> = scripts.chain(programs).collect();
        // The directory may be a link, which could be pointed elsewhere.
        names.extend(subject.cwd().map(|cwd| (cwd, Find::Followed)));
        if matches!(subject.work, Work::Command(CommandLine::Shell(_))) {
            names.extend(["sh", "bash"].map(|shell| (shell.into(), Find::Program)));
        }
        Ok(names)
    }
}

/// The classifier spells a shell line as `sh -c LINE`.
fn as_command_line(argv: Vec<String>) -> CommandLine {
    match argv.as_slice() {
        [shell, flag, line] if shell == "sh" && flag == "-c" => vec![line.clone()].into(),
        _ => argv.into(),
    }
}

/// How long the evidence and the record are kept.
fn retention(risk: Risk, config: &Config) -> (Duration, Duration) {
    let maximum = config.retention.maximum.0;
    match risk {
        Risk::Low | Risk::Medium => (config.gate.journal.0, config.gate.journal.0),
        Risk::High => (maximum, maximum),
        Risk::Critical => (maximum, config.gate.critical_records.0.max(maximum.saturating_mul(2))),
    }
}

fn ready_compensation(undo: &Job) -> Compensation {
    Compensation {
        command: String::new(),
        state: UndoState::Ready,
        allowance: undo.allowance.clone(),
        requested_by: None,
        exit_code: None,
        ended_at: None,
        detail: None,
        stdout: String::new(),
        stderr: String::new(),
    }
}
