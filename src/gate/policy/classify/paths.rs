//! Where a path leads, and what writing or running it means.

use super::judge::{Judge, Reach, Stream, UNKNOWN, UNKNOWN_TEXT};
use super::rule::Place;
use crate::model::Risk;

const WORKSPACE: &str = "/workspace";
const MAX_DIRECTORIES: usize = 16;

pub fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// `path` as seen from `directory`, with `.` and `..` worked out.
fn join(directory: &str, path: &str) -> String {
    let whole = match path.chars().next() {
        Some('/' | UNKNOWN) => path.to_owned(),
        Some('~') => format!("/root/{}", path.split_once('/').map_or("", |(_, rest)| rest)),
        _ => format!("{directory}/{path}"),
    };
    let is_absolute = whole.starts_with('/');
    let mut parts: Vec<&str> = Vec::new();
    for part in whole.split('/').filter(|part| !matches!(*part, "" | ".")) {
        match parts.last() {
            Some(last) if part == ".." && *last != ".." && !last.contains(UNKNOWN) => drop(parts.pop()),
            None if part == ".." && is_absolute => {}
            _ => parts.push(part),
        }
    }
    match (is_absolute, parts.join("/")) {
        (true, path) => format!("/{path}"),
        (false, path) if path.is_empty() => ".".into(),
        (false, path) => path,
    }
}

pub fn is_standard_input(path: &str) -> bool {
    matches!(path, "-" | "/dev/stdin" | "/dev/fd/0" | "/proc/self/fd/0")
}

fn is_sink(path: &str) -> bool {
    matches!(path, "-" | "/dev/null" | "/dev/stdout" | "/dev/stderr" | "/dev/tty" | "/dev/fd/1" | "/dev/fd/2")
}

impl Judge<'_> {
    pub fn likely_path(&self, path: &str) -> String {
        join(self.directories.last().map_or(".", String::as_str), path)
    }

    /// A `cd` may fail or sit in a branch, so the directories before it stay possible.
    fn possible_paths(&self, path: &str) -> Vec<String> {
        let mut paths: Vec<String> =
            self.directories.iter().map(|it| join(WORKSPACE, &join(it, path))).collect();
        paths.dedup();
        paths
    }

    pub fn change_directory(&mut self, path: &str) {
        let is_lost = path == "-" || self.directories.len() >= MAX_DIRECTORIES;
        let directory = if is_lost { UNKNOWN_TEXT.into() } else { self.likely_path(path) };
        self.directories.retain(|it| *it != directory);
        self.directories.push(directory);
    }

    /// Rates what runs in a process of its own, whose `cd` ends with it.
    pub fn apart(&mut self, rate: impl FnOnce(&mut Self) -> Stream) -> Stream {
        let directories = self.directories.clone();
        let output = rate(self);
        self.directories = directories;
        output
    }

    pub fn is_in_workspace(&self, path: &str) -> bool {
        self.possible_paths(path).iter().all(|path| {
            let is_under =
                |root: &str| path.strip_prefix(root).is_some_and(|it| it.is_empty() || it.starts_with('/'));
            !path.contains(UNKNOWN) && (is_under(WORKSPACE) || is_under("/tmp"))
        })
    }

    /// Rates a change to `path` by where it is.
    pub fn touch(&mut self, path: &str) {
        for possible in self.possible_paths(path) {
            if self.spend(possible.len()) && !is_sink(&possible) {
                self.search(Place::Path, &possible, Some(path));
            }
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
