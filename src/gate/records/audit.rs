//! The audit log: JSON lines, each of which holds the hash of the one before it.
//!
//! A chain cannot show that its own end is missing. So its head is also kept in the catalog's settings
//! and in a file beside the catalog.

use std::fmt::Write;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::host::{self, files};
use crate::model::{AuditEntry, AuditEvent, Result};
use crate::store::{Catalog, Transaction};

const HEAD_SETTING: &str = "audit";
const HEAD_FILE: &str = "audit.head";
pub const PAGE: u32 = 1000;
const MOST_PROBLEMS: usize = 20;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Head {
    seq: u64,
    hash: String,
}

impl Head {
    pub fn seq(&self) -> u64 {
        self.seq
    }
}

pub struct Audit {
    head: Head,
    file: PathBuf,
}

/// An entry that is about nothing yet, and has no place in the chain.
pub fn entry(event: AuditEvent, by: Option<String>, detail: Option<String>) -> AuditEntry {
    AuditEntry {
        seq: 0,
        at: host::now(),
        event,
        by,
        namespace: None,
        vm: None,
        vm_id: None,
        action: None,
        risk: None,
        state: None,
        revision: None,
        command: None,
        exit_code: None,
        detail,
        verb: None,
        from: None,
        hidden_bytes: None,
        cut_bytes: None,
        dropped: None,
        previous: String::new(),
        hash: String::new(),
    }
}

/// The detail of a repair's entry, which declares the gap after `last_kept`, if there is one.
pub fn describe_loss(last_kept: u64, last_written: u64) -> Option<String> {
    (last_kept < last_written)
        .then(|| format!("entries {} to {last_written} were lost with the catalog", last_kept + 1))
}

fn sha256(text: &str) -> String {
    let digest = ring::digest::digest(&ring::digest::SHA256, text.as_bytes());
    digest.as_ref().iter().fold(String::new(), |mut hex, byte| {
        let _ = write!(hex, "{byte:02x}");
        hex
    })
}

/// Gives an entry its place after `head`, and returns its line.
fn chain(head: &Head, entry: &mut AuditEntry) -> Result<String> {
    (entry.seq, entry.previous, entry.hash) = (head.seq.saturating_add(1), head.hash.clone(), String::new());
    entry.hash = sha256(&serde_json::to_string(entry)?);
    Ok(serde_json::to_string(entry)?)
}

impl Audit {
    /// It goes on from the furthest head that is known, so that lost entries leave a gap for good.
    pub fn open(catalog: &Catalog, home: &Path) -> Result<Self> {
        let file = home.join(HEAD_FILE);
        let outside =
            files::read_limited(&file, 1 << 10).ok().and_then(|it| serde_json::from_slice(&it).ok());
        let inside = catalog.setting(HEAD_SETTING).ok().flatten();
        let mut head: Head =
            [inside, outside].into_iter().flatten().max_by_key(|it: &Head| it.seq).unwrap_or_default();
        // Lines past the head would keep any new one from being written.
        while let Some((seq, line)) = catalog.audit_lines(head.seq, PAGE)?.pop() {
            head =
                Head { seq, hash: serde_json::from_str::<Link>(&line).map(|it| it.hash).unwrap_or_default() };
        }
        Ok(Self { head, file })
    }

    pub fn head(&self) -> Head {
        self.head.clone()
    }

    /// Pass the entry to `committed` once the transaction is.
    pub fn append(&self, transaction: &Transaction, entry: &mut AuditEntry) -> Result<()> {
        let line = chain(&self.head, entry)?;
        transaction.add_audit_line(entry.seq, &line)?;
        transaction.put_setting(HEAD_SETTING, &Head { seq: entry.seq, hash: entry.hash.clone() })
    }

    pub fn committed(&mut self, entry: &AuditEntry) {
        self.head = Head { seq: entry.seq, hash: entry.hash.clone() };
        // It only ever grows, and may lag after a power cut, so one write in place is enough.
        let write = || -> Result<()> {
            let file = std::fs::File::options().write(true).create(true).truncate(false).open(&self.file)?;
            Ok(file.write_all_at(&serde_json::to_vec(&self.head)?, 0)?)
        };
        write().unwrap_or_else(|error| tracing::warn!("cannot write {}: {error}", self.file.display()));
    }
}

/// The members that make the chain, so that a later release's entries can be checked too.
#[derive(Deserialize)]
struct Link {
    seq: u64,
    previous: String,
    hash: String,
}

#[derive(Default)]
pub struct Findings {
    pub problems: Vec<String>,
    /// Gaps that the log itself puts down to a repair. They are reported for ever, but fail no check.
    pub declared_losses: Vec<String>,
}

#[derive(Default)]
struct Check {
    seq: u64,
    /// Unknown after a line that was edited.
    hash: Option<String>,
    findings: Findings,
}

impl Check {
    fn line(&mut self, seq: u64, line: &str) {
        let follows = seq == self.seq + 1;
        if !follows {
            self.gap_before(seq, line);
        }
        let link = serde_json::from_str::<Link>(line).ok().filter(|link| {
            let body = line.strip_suffix(&format!(",\"hash\":\"{}\"}}", link.hash));
            body.is_some_and(|body| sha256(&format!("{body}}}")) == link.hash)
        });
        let expected = self.hash.take().or((seq == 1).then(String::new)).filter(|_| follows);
        match link {
            None => self.problem(format!("entry {seq} was edited")),
            Some(link) if link.seq != seq => {
                self.problem(format!("entry {} is in the place of {seq}", link.seq))
            }
            Some(link) => {
                if expected.is_some_and(|hash| hash != link.previous) {
                    self.problem(format!("entry {seq} does not follow the one before it"));
                }
                self.hash = Some(link.hash);
            }
        }
        self.seq = seq;
    }

    fn gap_before(&mut self, seq: u64, line: &str) {
        let loss = describe_loss(self.seq, seq - 1);
        let is_declared = serde_json::from_str::<AuditEntry>(line)
            .is_ok_and(|entry| entry.event == AuditEvent::CatalogRepaired && entry.detail == loss);
        match loss {
            Some(loss) if is_declared => {
                self.findings.declared_losses.push(format!("the audit log's {loss}"))
            }
            _ => self.missing(seq - 1),
        }
    }

    fn missing(&mut self, last: u64) {
        self.problem(match self.seq + 1 {
            first if first == last => format!("entry {first} is missing"),
            first => format!("entries {first} to {last} are missing"),
        });
    }

    fn problem(&mut self, problem: String) {
        if self.findings.problems.len() < MOST_PROBLEMS {
            self.findings.problems.push(format!("the audit log's {problem}"));
        }
    }

    fn end(mut self, head: &Head) -> Findings {
        if self.seq < head.seq {
            self.missing(head.seq);
        } else if self.hash.as_ref().is_some_and(|hash| *hash != head.hash) {
            self.problem(format!("entry {} is not the one that was written", head.seq));
        }
        self.findings
    }
}

/// What is wrong with the log up to `head`.
pub fn verify(catalog: &Catalog, head: &Head) -> Result<Findings> {
    let mut check = Check::default();
    loop {
        let mut lines = catalog.audit_lines(check.seq, PAGE)?;
        lines.retain(|(seq, _)| *seq <= head.seq);
        if lines.is_empty() {
            return Ok(check.end(head));
        }
        lines.iter().for_each(|(seq, line)| check.line(*seq, line));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn log(details: &[String]) -> (Vec<(u64, String)>, Head) {
        let mut head = Head::default();
        let lines = details.iter().map(|detail| {
            let mut entry = entry(AuditEvent::Approved, Some("ada".into()), Some(detail.clone()));
            entry.at = Default::default();
            let line = chain(&head, &mut entry).unwrap();
            head = Head { seq: entry.seq, hash: entry.hash };
            (head.seq, line)
        });
        (lines.collect(), head)
    }

    fn problems(lines: &[(u64, String)], head: &Head) -> Vec<String> {
        let mut check = Check::default();
        lines.iter().for_each(|(seq, line)| check.line(*seq, line));
        check.end(head).problems
    }

    #[test]
    fn a_repair_excuses_only_the_gap_that_it_declares() {
        let (mut lines, head) = log(&["a", "b", "c", "d"].map(String::from));
        let mut repair = entry(AuditEvent::CatalogRepaired, None, describe_loss(2, 4));
        lines.truncate(2);
        lines.push((5, chain(&head, &mut repair).unwrap()));
        let head = Head { seq: repair.seq, hash: repair.hash };
        assert_eq!(problems(&lines, &head), Vec::<String>::new());
        lines.remove(1);
        assert_eq!(problems(&lines, &head), ["the audit log's entries 2 to 4 are missing"]);
    }

    proptest! {
        #![proptest_config(crate::model::seeded(64))]

        #[test]
        fn edits_deletions_reordering_truncation_and_rewriting_are_found(
            details in prop::collection::vec(".{0,12}", 3..9),
            place in any::<prop::sample::Index>(),
        ) {
            let (lines, head) = log(&details);
            prop_assert_eq!(problems(&lines, &head), Vec::<String>::new());
            let at = place.index(lines.len());
            let (seq, next) = (at + 1, (at + 1) % lines.len());

            let mut edited = lines.clone();
            edited[at].1 = edited[at].1.replace("ada", "eve");
            prop_assert_eq!(problems(&edited, &head), [format!("the audit log's entry {seq} was edited")]);

            let mut deleted = lines.clone();
            deleted.remove(at);
            prop_assert_eq!(problems(&deleted, &head), [format!("the audit log's entry {seq} is missing")]);
            prop_assert!(problems(&lines[..at], &head)[0].ends_with("missing"));

            let mut swapped = lines.clone();
            (swapped[at].1, swapped[next].1) = (lines[next].1.clone(), lines[at].1.clone());
            prop_assert!(problems(&swapped, &head)[0].contains("in the place of"));

            let mut other = details.clone();
            other[at] += "!";
            let rewritten = log(&other).0;
            prop_assert!(problems(&rewritten, &head)[0].ends_with("not the one that was written"));
            let spliced = [&rewritten[..=at], &lines[at + 1..]].concat();
            prop_assert_eq!(problems(&spliced, &head).len(), 1);
        }
    }
}
