//! The user's policy file. A copy of the last good one is kept, and stands in while the file is broken.

use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::inotify;
use tokio::io::unix::AsyncFd;

use crate::gate::policy::classify::{Policy, Stdin, Surroundings, Verdict};
use crate::gate::records::record;
use crate::gate::secrets::patterns::redact;
use crate::host::digest::Digest;
use crate::host::files;
use crate::host::settings::Settings;
use crate::model::units::MIB;
use crate::model::{Allowance, ClassifyRequest, Context, Error, Name, Rating, Result, Risk};

pub struct PolicyFile {
    path: PathBuf,
    /// A file that the configuration names must exist.
    is_required: bool,
    last_good: PathBuf,
    /// What was read last, and what came of it.
    seen: Option<(Result<Vec<u8>>, InForce)>,
}

#[derive(Debug, Clone)]
pub struct InForce {
    pub policy: Policy,
    /// Of the file that it came from.
    pub digest: Digest,
    /// Why the file is refused.
    pub fault: Option<String>,
}

impl PolicyFile {
    pub fn new(settings: &Settings) -> Self {
        let named = settings.config.gate.policy.as_ref();
        let beside = settings.config_file.as_deref().and_then(Path::parent).unwrap_or(&settings.home);
        Self {
            path: named.map_or(settings.home.join("policy.toml"), |path| beside.join(path)),
            is_required: named.is_some(),
            last_good: settings.home.join("policy.last-good"),
            seen: None,
        }
    }

    /// Reads the file afresh, and parses it if it has changed.
    pub fn in_force(&mut self) -> InForce {
        let read = match self.is_required || self.path.symlink_metadata().is_ok() {
            true => files::read_limited(&self.path, MIB),
            false => Ok(Vec::new()),
        };
        if let Some((_, in_force)) = self.seen.as_ref().filter(|(seen, _)| *seen == read) {
            return in_force.clone();
        }
        let kept = files::read_limited(&self.last_good, MIB).unwrap_or_default();
        let in_force = match read.clone().and_then(|bytes| Ok((parse(&self.path, &bytes)?, bytes))) {
            Ok((in_force, bytes)) => {
                if bytes != kept {
                    files::write_atomically(&self.last_good, &bytes)
                        .unwrap_or_else(|it| tracing::warn!("{it}"));
                }
                in_force
            }
            Err(error) => {
                let former = self.seen.take().map(|(_, former)| former);
                let former = former.or_else(|| parse(&self.last_good, &kept).ok());
                let former = former.unwrap_or_else(InForce::built_in);
                let stays = if former.digest == Digest::of(b"") { "built-in" } else { "last good" };
                let hint = error.hint.as_ref().map(|hint| format!(" (try {hint})")).unwrap_or_default();
                InForce { fault: Some(format!("{error}{hint}; the {stays} policy stays in force")), ..former }
            }
        };
        self.seen.insert((read, in_force)).1.clone()
    }

    /// Calls `changed` whenever the file has been saved, without polling.
    pub fn watch(&self, changed: impl Fn() + Send + 'static) -> Result<()> {
        use inotify::{CreateFlags, WatchFlags};
        let watcher = inotify::init(CreateFlags::NONBLOCK | CreateFlags::CLOEXEC)?;
        // Editors replace a file, so it is the directory that is watched.
        let saves = WatchFlags::CLOSE_WRITE | WatchFlags::MOVED_TO;
        inotify::add_watch(&watcher, self.path.parent().unwrap_or(Path::new("/")), saves)?;
        // SAFETY: it takes over the descriptor, which so stays open and the same for as long as it is watched.
        let watcher = unsafe { AsyncFd::register_with_interest(watcher, tokio::io::Interest::READABLE) };
        let watcher = watcher.map_err(std::io::Error::from)?;
        let name = self.path.file_name().unwrap_or_default().to_owned();
        tokio::spawn(async move {
            while let Ok(mut ready) = watcher.readable().await {
                let (mut buffer, mut is_ours) = ([MaybeUninit::uninit(); 4096], false);
                let mut events = inotify::Reader::new(watcher.get_ref(), &mut buffer);
                while let Ok(event) = events.next() {
                    is_ours |= event.file_name().is_some_and(|it| it.to_bytes() == name.as_bytes());
                }
                ready.clear_ready();
                if is_ours {
                    changed();
                }
            }
        });
        Ok(())
    }
}

fn parse(path: &Path, bytes: &[u8]) -> Result<InForce> {
    let policy = Policy::extended(bytes).with_context(|| format!("cannot use {}", path.display()))?;
    Ok(InForce { policy, digest: Digest::of(bytes), fault: None })
}

impl InForce {
    fn built_in() -> Self {
        Self { policy: Policy::builtin(), digest: Digest::of(b""), fault: None }
    }

    /// A file that is only being tried out.
    pub fn of_file(path: &Path) -> Result<Self> {
        parse(path, &files::read_limited(path, MIB)?)
    }

    /// It blocks.
    pub fn verdict(&self, namespace: &Name, command: &[String]) -> Result<Verdict> {
        if command.iter().any(|word| word.contains('\0')) {
            return Err(Error::invalid("a command cannot hold a NUL character"));
        }
        let surroundings = Surroundings {
            namespace,
            directory: "/workspace",
            home: "/root",
            forwarded_ports: &[],
            has_egress: true,
            stdin: Stdin::Empty,
            hide: &|part| redact(part).into_owned(),
        };
        let mut verdict = self.policy.classify(&surroundings, command)?;
        if verdict.approvers > 0 && verdict.risk < Risk::High {
            verdict.risk = Risk::High;
            verdict.reason += "; policy wants it approved";
            verdict.approvers = verdict.approvers.max(self.policy.terms(namespace, Risk::High).approvers);
        }
        Ok(verdict)
    }

    /// It blocks.
    pub fn rate(&self, request: &ClassifyRequest) -> Result<Rating> {
        let verdict = self.verdict(&request.namespace, &request.command)?;
        Ok(Rating {
            risk: verdict.risk,
            reason: verdict.reason,
            approvals_needed: verdict.approvers,
            preview: verdict.preview.map(|preview| redact(&record::line(&preview)).into_owned()),
            allowance: Allowance { egress: verdict.egress, credentials: verdict.credentials },
            warnings: self.fault.iter().cloned().collect(),
        })
    }
}
