//! Where a path leads, and what writing or running it means.

use super::judge::{Judge, Reach, Stream, UNKNOWN, UNKNOWN_TEXT};
use super::rule::{Local, Place};
use crate::model::{Risk, WORKSPACE};

const MAX_DIRECTORIES: usize = 16;
const MAX_DIRECTORY_BYTES: usize = 4096;

pub fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// `path` as seen from the absolute `directory`, with `.` and `..` worked out. It does not expand `~`.
pub fn resolve(directory: &str, path: &str) -> String {
    if path.starts_with('/') { normalise(path) } else { normalise(&format!("{directory}/{path}")) }
}

fn normalise(whole: &str) -> String {
    let is_absolute = whole.starts_with('/');
    let mut parts: Vec<&str> = Vec::new();
    for part in whole.split('/').filter(|part| !matches!(*part, "" | ".")) {
        match parts.last() {
            Some(last) if part == ".." && *last != ".." && !last.contains(UNKNOWN) => {
                parts.pop();
            }
            None if part == ".." && is_absolute => {}
            _ => parts.push(part),
        }
    }
    let root = if is_absolute { "/" } else { "" };
    format!("{root}{}", parts.join("/"))
}

/// Whether the normalised `path` is certain to be `root` or below it.
fn is_under(root: &str, path: &str) -> bool {
    !path.contains(UNKNOWN)
        && path.strip_prefix(root).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

pub fn is_in_workspace(path: &str) -> bool {
    is_under(WORKSPACE, path)
}

/// Whether an ordinary change at `path` needs no full snapshot. Nobody expects to get /tmp back.
fn is_workspace_or_temporary(path: &str) -> bool {
    is_in_workspace(path) || is_under("/tmp", path)
}

/// Which kind of checkpoint holds the normalised `path`.
pub fn location(path: &str) -> Reach {
    if is_in_workspace(path) { Reach::Workspace } else { Reach::Guest }
}

pub fn is_standard_input(path: &str) -> bool {
    matches!(path, "-" | "/dev/stdin" | "/dev/fd/0" | "/proc/self/fd/0")
}

fn is_sink(path: &str) -> bool {
    matches!(path, "-" | "/dev/null" | "/dev/stdout" | "/dev/stderr" | "/dev/tty" | "/dev/fd/1" | "/dev/fd/2")
}

impl Judge<'_> {
    /// `path` as a shell in `directory` would take it. The result is absolute, or starts with unknown text.
    fn join(&self, directory: &str, path: &str) -> String {
        if path.starts_with(UNKNOWN) {
            return normalise(path);
        }
        let Some(after_tilde) = path.strip_prefix('~') else { return resolve(directory, path) };
        let (user, rest) = after_tilde.split_once('/').unwrap_or((after_tilde, ""));
        let home = match user {
            "" if !self.variables.contains_key("HOME") => self.surroundings.home,
            "root" => "/root",
            _ => UNKNOWN_TEXT,
        };
        normalise(&format!("{home}/{rest}"))
    }

    pub fn likely_path(&self, path: &str) -> String {
        self.join(self.directories.last().map_or(UNKNOWN_TEXT, String::as_str), path)
    }

    /// Every place that `path` may lead to. A `cd` may fail or sit in a branch, so the directories before
    /// it stay possible.
    pub fn possible_paths(&mut self, path: &str) -> Vec<String> {
        if !self.allow(Ok(())) {
            return Vec::new();
        }
        let mut paths: Vec<String> =
            self.directories.iter().map(|directory| self.join(directory, path)).collect();
        paths.dedup();
        self.spend(paths.iter().map(String::len).sum());
        paths
    }

    pub fn change_directory(&mut self, path: &str) {
        let mut directory = self.likely_path(path);
        if path == "-" || self.directories.len() >= MAX_DIRECTORIES || directory.len() > MAX_DIRECTORY_BYTES {
            directory = UNKNOWN_TEXT.into();
        }
        self.directories.retain(|other| *other != directory);
        self.directories.push(directory);
    }

    /// Rates what runs in a process of its own, whose `cd` ends with it.
    pub fn apart(&mut self, rate: impl FnOnce(&mut Self) -> Stream) -> Stream {
        let directories = self.directories.clone();
        let output = rate(self);
        self.directories = directories;
        output
    }

    /// How far a destructive change to `path` reaches. A path that is known only at run time, or that a
    /// pattern protects, is beyond what a profile may lower.
    pub fn reach_of(&mut self, path: &str) -> Reach {
        let mut reach = Reach::Workspace;
        for possible in self.possible_paths(path) {
            let is_protected = self.policy.patterns(Place::Path).any(|pattern| {
                pattern.risk >= Risk::High
                    && pattern.local == Local::No
                    && pattern.find_in(&possible).is_some()
            });
            if is_protected || possible.contains(UNKNOWN) {
                return Reach::Anywhere;
            }
            reach = reach.max(location(&possible));
        }
        reach
    }

    /// Rates a change to `path` by where it is.
    pub fn touch(&mut self, path: &str) {
        self.footprint.names_written_paths = true;
        for possible in self.possible_paths(path).iter().filter(|possible| !is_sink(possible)) {
            let is_covered = is_workspace_or_temporary(possible) || possible.starts_with("/dev/fd/");
            self.needs_full_snapshot |= !is_covered && !self.is_remote;
            // A reason says where a relative path leads, since the path alone would not explain the tier.
            let is_relative = !path.starts_with(['/', '~']);
            let part = if is_relative && !is_in_workspace(possible) { possible } else { path };
            self.search(Place::Path, possible, Some(part));
        }
    }

    /// Rates the place where a program that changes something works. Unless the program names the paths
    /// that it writes, it is taken to write there.
    pub fn touch_working_directory(&mut self) {
        if self.footprint.risk == Risk::Low || self.is_remote {
            return;
        }
        self.needs_full_snapshot |=
            !self.directories.iter().all(|directory| is_workspace_or_temporary(directory));
        if !self.footprint.names_written_paths {
            self.touch(&self.likely_path("."));
        }
    }

    pub fn write(&mut self, path: &str, part: &str, content: &Stream) {
        if is_sink(path) || !self.spend(content.text().len()) {
            return;
        }
        self.touch(path);
        self.note(Risk::Medium, Reach::Guest, part, "writes a file");
        let file = self.written.entry(self.likely_path(path)).or_default();
        *file = std::mem::take(file).then(content.clone());
    }

    /// Lists a file among those that an approval is bound to.
    pub fn name_script(&mut self, path: &str) {
        let path = self.likely_path(path);
        if !self.is_remote && !path.contains(UNKNOWN) && !path.contains(":/") && !path.ends_with('-') {
            self.scripts.push(path);
        }
    }
}
