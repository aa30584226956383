//! The policy in force, applied to a subject in the place where it would run.

use std::path::Path;

use super::classify::{Policy, Stdin, Surroundings, Verdict, resolve};
use crate::gate::secrets::{Exact, Redactor};
use crate::gate::subject::{CommandLine, Subject, Work};
use crate::host::digest::Digest;
use crate::host::files;
use crate::model::WORKSPACE;
use crate::model::units::MIB;
use crate::model::{Allowance, ClassifyRequest, Context, Error, ImageConfig, Name, Rating, Result, Risk};

/// Longer input is rated as unknown text.
const LONGEST_RATED_INPUT: usize = 64 << 10;
const LONGEST_PATH: usize = 4 << 10;

#[derive(Debug, Clone)]
pub struct Rules {
    pub policy: Policy,
    /// The digest of the file that they came from.
    pub digest: Digest,
    /// Why the present file is not used.
    pub fault: Option<String>,
}

/// What a rating needs to know of a VM.
#[derive(Debug, Clone)]
pub struct Place {
    pub namespace: Name,
    /// Where commands start unless they say otherwise.
    pub directory: String,
    pub user: String,
    /// The ports of the guest's loopback that lead out of it.
    pub forwarded_ports: Vec<u16>,
    pub has_egress: bool,
}

impl Place {
    /// Any VM of this image. It is taken to have egress, which never lowers a tier.
    pub fn new(namespace: Name, image: ImageConfig) -> Self {
        Self {
            namespace,
            directory: image.workdir.map_or(WORKSPACE.into(), |directory| resolve("/", &directory)),
            user: image.user.unwrap_or("root".into()),
            forwarded_ports: Vec::new(),
            has_egress: true,
        }
    }

    pub fn is_root(&self) -> bool {
        matches!(self.user.split(':').next(), Some("root" | "0"))
    }

    /// Settles where and as whom some work runs. A relative `cwd` starts in the image's directory.
    pub fn subject(&self, cwd: Option<&str>, work: Work) -> Result<Subject> {
        if cwd.is_some_and(|cwd| cwd.is_empty() || cwd.len() > LONGEST_PATH || cwd.contains('\0')) {
            return Err(Error::invalid(
                "the directory is empty, longer than 4 KiB, or holds a NUL character",
            ));
        }
        let cwd = resolve(&self.directory, cwd.unwrap_or("."));
        Ok(Subject { cwd: Some(Exact::new(cwd)), user: Some(self.user.clone()), work, input: None })
    }
}

impl Rules {
    pub(super) fn built_in() -> Self {
        Self { policy: Policy::builtin(), digest: Digest::of(b""), fault: None }
    }

    pub fn parse(path: &Path, bytes: &[u8]) -> Result<Self> {
        let policy = Policy::extended(bytes).with_context(|| format!("cannot use {}", path.display()))?;
        Ok(Self { policy, digest: Digest::of(bytes), fault: None })
    }

    /// Loads the rules of a policy file that is only being tried out.
    pub fn of_file(path: &Path) -> Result<Self> {
        Self::parse(path, &files::read_limited(path, MIB)?)
    }

    /// `input` is the subject's stdin. It blocks.
    pub fn verdict(
        &self,
        place: &Place,
        subject: &Subject,
        input: Option<&[u8]>,
        redactor: &Redactor,
    ) -> Result<Verdict> {
        let home = if place.is_root() { "/root".into() } else { format!("/home/{}", place.user) };
        let directory = match subject.work {
            // A restore starts at the root, and changes only the workspace.
            Work::RestoreWorkspace(_) => WORKSPACE,
            _ => subject.cwd.as_ref().map_or(place.directory.as_str(), Exact::expose),
        };
        let surroundings = Surroundings {
            namespace: &place.namespace,
            directory,
            home: &home,
            forwarded_ports: &place.forwarded_ports,
            has_egress: place.has_egress,
            stdin: input.map_or(Stdin::Empty, as_stdin),
            hide: &|part| redactor.shell_line(part).into(),
        };
        let mut verdict = match &subject.work {
            Work::WriteFile(write) => self.policy.classify_write(&surroundings, write.path.expose())?,
            work => {
                let words = work.as_command().words();
                if words.iter().any(|word| word.contains('\0')) {
                    return Err(Error::invalid("a command cannot hold a NUL character"));
                }
                self.policy.classify(&surroundings, &words)?
            }
        };
        if let Work::RestoreWorkspace(_) = subject.work {
            verdict.needs_full_snapshot = false;
            if verdict.risk < Risk::Medium {
                verdict.risk = Risk::Medium;
                verdict.reason = "a workspace restore changes files".into();
            }
        }
        if verdict.approvers > 0 && verdict.risk < Risk::High {
            verdict.risk = Risk::High;
            verdict.reason += "; policy wants it approved";
            verdict.approvers =
                verdict.approvers.max(self.policy.terms(&place.namespace, Risk::High).approvers);
        }
        Ok(verdict)
    }

    /// Rates a request without running it. This call blocks.
    pub fn rate(&self, place: &Place, request: &ClassifyRequest) -> Result<Rating> {
        let subject = place.subject(request.cwd.as_deref(), Work::Command(request.command.clone().into()))?;
        let redactor = Redactor::default();
        let verdict = self.verdict(place, &subject, None, &redactor)?;
        Ok(Rating {
            risk: verdict.risk,
            reason: verdict.reason,
            approvals_needed: verdict.approvers,
            full_snapshot: verdict.risk >= Risk::High
                || (verdict.risk == Risk::Medium && verdict.needs_full_snapshot),
            preview: verdict.preview.map(|preview| CommandLine::from(preview).redacted(&redactor).into()),
            allowance: Allowance { egress: verdict.egress, credentials: verdict.credentials },
            warnings: self.fault.iter().cloned().collect(),
        })
    }
}

fn as_stdin(input: &[u8]) -> Stdin<'_> {
    match str::from_utf8(input) {
        Ok("") => Stdin::Empty,
        Ok(text) if text.len() <= LONGEST_RATED_INPUT && !text.contains('\0') => Stdin::Text(text),
        _ => Stdin::Unknown,
    }
}
