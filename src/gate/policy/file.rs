//! The user's policy file. A copy of the last good one is kept, and stands in while the file is broken or gone.

use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::inotify;
use tokio::io::unix::AsyncFd;

use super::rules::Rules;
use crate::host::digest::Digest;
use crate::host::files;
use crate::host::settings::Settings;
use crate::model::units::MIB;
use crate::model::{Error, Result};

pub struct PolicyFile {
    path: PathBuf,
    /// A file that the configuration names must exist.
    is_required: bool,
    last_good: PathBuf,
    /// What was read last, and what came of it.
    seen: Option<(Result<Vec<u8>>, Rules)>,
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
    pub fn rules(&mut self) -> Rules {
        let read = self.read();
        if let Some((seen, rules)) = &self.seen
            && *seen == read
        {
            return rules.clone();
        }
        let rules = match read.clone().and_then(|bytes| self.accept(&bytes)) {
            Ok(rules) => rules,
            Err(error) => self.fall_back(&error),
        };
        self.seen = Some((read, rules.clone()));
        rules
    }

    /// A missing file means "no rules" only in a home that has none to lose.
    fn read(&self) -> Result<Vec<u8>> {
        if self.is_required || self.path.symlink_metadata().is_ok() {
            return files::read_limited(&self.path, MIB);
        }
        if self.last_good.metadata().is_ok_and(|copy| copy.len() > 0) {
            return Err(Error::not_found(format!("{} has gone", self.path.display()))
                .hint("putting it back, or an empty file there to drop its rules"));
        }
        Ok(Vec::new())
    }

    fn accept(&self, bytes: &[u8]) -> Result<Rules> {
        let rules = Rules::parse(&self.path, bytes)?;
        if bytes != files::read_limited(&self.last_good, MIB).unwrap_or_default() {
            files::write_atomically(&self.last_good, bytes).unwrap_or_else(|error| tracing::warn!("{error}"));
        }
        Ok(rules)
    }

    fn fall_back(&mut self, error: &Error) -> Rules {
        let former = self.seen.take().map(|(_, former)| former);
        let former = former.or_else(|| Rules::of_file(&self.last_good).ok()).unwrap_or_else(Rules::built_in);
        let stays = if former.digest == Digest::of(b"") { "built-in" } else { "last good" };
        let hint = error.hint.as_ref().map(|hint| format!(" (try {hint})")).unwrap_or_default();
        Rules { fault: Some(format!("{error}{hint}; the {stays} policy stays in force")), ..former }
    }

    /// Calls `changed` whenever the file has been saved or removed, without polling.
    pub fn watch(&self, changed: impl Fn() + Send + 'static) -> Result<()> {
        use inotify::{CreateFlags, WatchFlags};
        let watcher = inotify::init(CreateFlags::NONBLOCK | CreateFlags::CLOEXEC)?;
        // Editors replace a file, so it is the directory that is watched.
        let changes =
            WatchFlags::CLOSE_WRITE | WatchFlags::MOVED_TO | WatchFlags::MOVED_FROM | WatchFlags::DELETE;
        inotify::add_watch(&watcher, self.path.parent().unwrap_or(Path::new("/")), changes)?;
        // SAFETY: it takes over the descriptor, which so stays open and the same for as long as it is watched.
        let watcher = unsafe { AsyncFd::register_with_interest(watcher, tokio::io::Interest::READABLE) };
        let watcher = watcher.map_err(std::io::Error::from)?;
        let name = self.path.file_name().unwrap_or_default().to_owned();
        tokio::spawn(async move {
            while let Ok(mut ready) = watcher.readable().await {
                let mut buffer = [MaybeUninit::uninit(); 4096];
                let mut is_ours = false;
                let mut events = inotify::Reader::new(watcher.get_ref(), &mut buffer);
                while let Ok(event) = events.next() {
                    is_ours |= event.file_name().is_some_and(|changed| changed.to_bytes() == name.as_bytes());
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
