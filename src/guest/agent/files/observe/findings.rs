//! The files that have been seen so far, each with the strongest use that was made of it. No I/O.

use std::collections::HashMap;

use crate::wire::{self, LONGEST_LIST, MOST_OBSERVED_CODE, MOST_OBSERVED_DATA, Observed};

/// Past this many, a data file is counted each time that it is opened.
const MOST_REMEMBERED_DATA: usize = 50_000;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Data,
    Code,
    Program,
}

struct Seen {
    order: usize,
    role: Role,
}

#[derive(Default)]
pub struct Findings {
    files: HashMap<String, Seen>,
    /// How many of `files` are code or programs.
    code_count: usize,
    forgotten_data: u64,
    pub is_incomplete: bool,
}

impl Findings {
    pub fn is_code(&self, path: &str) -> bool {
        self.files.get(path).is_some_and(|seen| seen.role != Role::Data)
    }

    pub fn note(&mut self, path: String, role: Role) {
        if role == Role::Data {
            if self.files.len() - self.code_count >= MOST_REMEMBERED_DATA && !self.files.contains_key(&path) {
                self.forgotten_data += 1;
                return;
            }
        } else if !self.is_code(&path) {
            if self.code_count == MOST_OBSERVED_CODE {
                self.is_incomplete = true;
                return;
            }
            self.code_count += 1;
        }
        let order = self.files.len();
        let seen = self.files.entry(path).or_insert(Seen { order, role });
        seen.role = seen.role.max(role);
    }

    pub fn finish(self) -> Observed {
        let mut observed = Observed {
            more_data: self.forgotten_data,
            is_incomplete: self.is_incomplete,
            ..Observed::default()
        };
        let mut files = Vec::from_iter(self.files);
        // Data comes last, so that it is what a reply of very long paths leaves out.
        files.sort_by_key(|(_, seen)| (seen.role == Role::Data, seen.order));
        let mut length = 0;
        for (path, seen) in files {
            length += wire::json(&path).len();
            let fits = length < LONGEST_LIST / 2;
            match seen.role {
                Role::Data if fits && observed.data.len() < MOST_OBSERVED_DATA => observed.data.push(path),
                Role::Data => observed.more_data += 1,
                _ if !fits => observed.is_incomplete = true,
                Role::Code => observed.code.push(path),
                Role::Program => observed.programs.push(path),
            }
        }
        observed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_listed_once_under_its_strongest_use() {
        let mut findings = Findings::default();
        for (path, role) in [("/b", Role::Data), ("/a", Role::Code), ("/b", Role::Code), ("/b", Role::Data)] {
            findings.note(path.into(), role);
        }
        assert_eq!(
            findings.finish(),
            Observed { code: vec!["/b".into(), "/a".into()], ..Observed::default() }
        );
    }

    #[test]
    fn data_past_its_limit_is_counted_and_code_past_its_limit_is_reported_lost() {
        let overfill = |role| {
            let mut findings = Findings::default();
            for number in 0..=MOST_OBSERVED_CODE {
                findings.note(format!("/{number}"), role);
            }
            findings.finish()
        };
        let data = overfill(Role::Data);
        assert_eq!((data.data.len(), data.more_data, data.is_incomplete), (1000, 9001, false));
        let code = overfill(Role::Code);
        assert_eq!((code.code.len(), code.is_incomplete), (MOST_OBSERVED_CODE, true));
    }
}
