//! Recognises a read of another process's environment or memory, where an approved action's credentials are.

use super::args::Args;
use super::command::Call;
use super::judge::{Judge, Reach, UNKNOWN};
use super::rule::Reads;
use crate::model::Risk;

const EXPOSES: &str = "reads another process's environment or memory, which may hold credentials";
const PRIVATE_FILES: [&str; 2] = ["environ", "mem"];

/// How much of what a path names is read.
#[derive(Clone, Copy, PartialEq)]
pub enum Depth {
    File,
    Tree,
}

/// Whether one component of a path, which may hold wildcards or unknown text, can stand for a short `name`.
fn may_match(pattern: &str, name: &str) -> bool {
    // Bit n is set while the pattern so far can match the first n characters of the name.
    let mut matched = 1u32;
    let mut chars = pattern.chars();
    while let Some(c) = chars.next()
        && matched != 0
    {
        if c == '*' || c == UNKNOWN {
            matched = u32::MAX << matched.trailing_zeros();
            continue;
        }
        let is_any = c == '?' || (c == '[' && chars.any(|next| next == ']'));
        let fitting = name.chars().enumerate().filter(|(_, letter)| is_any || *letter == c);
        matched = (matched & fitting.map(|(at, _)| 1 << at).sum::<u32>()) << 1;
    }
    matched & (1 << name.len()) != 0
}

fn may_be_private_file(pattern: &str) -> bool {
    PRIVATE_FILES.iter().any(|name| may_match(pattern, name))
}

/// Whether a component can be a process id. Braces and `%` are where a program's format string puts one.
fn may_be_process_id(component: &str) -> bool {
    component.starts_with(|c: char| c.is_ascii_digit() || "*?[{%$#".contains(c) || c == UNKNOWN)
}

/// Whether reading the normalised `path` can show another process's environment or memory.
fn is_private(path: &str, depth: Depth) -> bool {
    let components: Vec<&str> = path.split('/').filter(|component| !component.is_empty()).collect();
    if !path.starts_with('/') {
        return matches!(components[..], [.., process, "environ"] if process.ends_with(UNKNOWN));
    }
    let mut components = components.as_slice();
    while let ["proc", _, "root", rest @ ..] = components {
        components = rest;
    }
    let in_process = match components {
        ["proc", "kcore"] | ["dev", "mem" | "kmem"] => return true,
        [] => return depth == Depth::Tree,
        [top, ..] if !may_match(top, "proc") => return false,
        [_] => return depth == Depth::Tree,
        [_, process, rest @ ..] if may_be_process_id(process) => rest,
        _ => return false,
    };
    match in_process {
        [] => depth == Depth::Tree,
        [file] if may_be_private_file(file) => true,
        [task] | [task, _] => depth == Depth::Tree && may_match(task, "task"),
        [task, _, file] => may_match(task, "task") && may_be_private_file(file),
        _ => false,
    }
}

/// Whether `ps` is asked for environments. That is `e` among BSD options, whereas `-e` lists every process.
fn ps_shows_environments(arguments: &[String]) -> bool {
    let mut arguments = arguments.iter();
    while let Some(argument) = arguments.next() {
        // `ps` falls back on BSD options when a word with a dash has an `x`, as in `-auxe`.
        let is_bsd = !argument.starts_with('-') || (argument.contains('x') && !argument.starts_with("--"));
        let take_values = if is_bsd { "oOpUktqC" } else { "oOpUuCGgtsq" };
        let (options, value) = match argument.split_once(|c| take_values.contains(c)) {
            _ if matches!(argument.as_str(), "--sort" | "--format" | "--user" | "--group") => {
                ("", arguments.next().map_or("", String::as_str))
            }
            _ if argument.starts_with("--") => argument.split_once('=').unwrap_or_default(),
            Some((options, "")) => (options, arguments.next().map_or("", String::as_str)),
            Some(parts) => parts,
            None => (argument.as_str(), ""),
        };
        if (is_bsd && options.contains('e')) || value.split([',', ' ']).any(|column| column == "environ") {
            return true;
        }
    }
    false
}

impl Judge<'_> {
    pub fn is_private_path(&mut self, path: &str, depth: Depth) -> bool {
        // Most arguments are plain relative words, which cannot lead from an ordinary directory into /proc.
        let may_leave = path.starts_with(['/', '~', UNKNOWN]) || path.contains("..");
        let is_near = |directory: &String| {
            let top = directory.split('/').nth(1).unwrap_or_default();
            directory.starts_with(UNKNOWN) || top.is_empty() || may_match(top, "proc")
        };
        (may_leave || self.directories.iter().any(is_near))
            && self.possible_paths(path).iter().any(|possible| is_private(possible, depth))
    }

    /// Rates a read of `path`.
    pub fn read(&mut self, path: &str, depth: Depth) {
        if self.is_private_path(path, depth) {
            self.note(Risk::High, Reach::Anywhere, path, EXPOSES);
        }
    }

    /// Rates a program's arguments as files that it reads, unless its rules say that it reads none.
    pub fn read_arguments(&mut self, program: &str, arguments: &[String], calls: &[&Call]) {
        if program == "ps" && ps_shows_environments(arguments) {
            self.note(Risk::High, Reach::Anywhere, "ps e", EXPOSES);
        }
        let any_rule_says = |reads: Reads| calls.iter().any(|call| call.rule.reads == Some(reads));
        if any_rule_says(Reads::Nothing) {
            return;
        }
        let depth = if any_rule_says(Reads::Trees) { Depth::Tree } else { Depth::File };
        // The command that a wrapper runs is rated on its own.
        let wrapper = calls.iter().find(|call| call.rule.runs.is_some());
        let arguments = wrapper.map_or(arguments, |call| call.args.all);
        let search = calls.iter().find(|call| call.rule.searches).map(|call| &call.args);
        let pattern_at = search.and_then(pattern_position);
        for (position, argument) in arguments.iter().enumerate() {
            if Some(position) == pattern_at {
                continue;
            }
            self.read(argument, depth);
            // A path may also follow a prefix, as in `if=PATH`, `@PATH` or `file://PATH`.
            let prefixed = argument.split_once("file://").or(argument.rsplit_once(['=', '@']));
            if let Some((_, path)) = prefixed {
                self.read(path, Depth::File);
            }
        }
        if search.is_some_and(|args| args.operands.len() == usize::from(pattern_at.is_some())) {
            self.read(".", depth);
        }
    }

    /// Whether `find`, with these arguments, can turn up another process's environment or memory.
    pub fn may_find_private_files(&mut self, roots: &[String], arguments: &[String]) -> bool {
        let has = |words: &[&str]| arguments.iter().any(|argument| words.contains(&argument.as_str()));
        let name_tests = arguments.windows(2).filter(|pair| matches!(pair[0].as_str(), "-name" | "-iname"));
        let names: Vec<String> = name_tests.map(|pair| pair[1].to_lowercase()).collect();
        let names_exclude_them = !names.is_empty()
            && !has(&["!", "-not", "-prune"])
            && !names.iter().any(|name| may_be_private_file(name));
        let stays_on_disk = has(&["-xdev", "-mount"]) && roots == ["/"];
        !names_exclude_them
            && !stays_on_disk
            && roots.iter().any(|root| self.is_private_path(root, Depth::Tree))
    }
}

/// Where a search's pattern stands among its arguments, unless a flag gives the pattern.
fn pattern_position(args: &Args) -> Option<usize> {
    if args.find_exact(["-e", "--regexp", "-f", "--file", "--files"]).is_some() {
        return None;
    }
    args.positions.first().copied()
}
