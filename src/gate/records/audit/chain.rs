//! The chain that makes the audit log tamper-evident: each JSON line holds the hash of the one before it.

use serde::Deserialize;

use crate::model::{AuditEntry, AuditEvent, AuditPosition, Result, text};

const MOST_PROBLEMS: usize = 20;

/// The detail of a repair's entry, which declares the gap after `last_kept`, if there is one.
pub fn describe_loss(last_kept: u64, last_written: u64) -> Option<String> {
    if last_kept >= last_written {
        return None;
    }
    Some(format!("entries {} to {last_written} were lost with the catalog", last_kept + 1))
}

fn sha256(line: &str) -> String {
    text::hex(ring::digest::digest(&ring::digest::SHA256, line.as_bytes()).as_ref())
}

/// Gives an entry its place after `head`, and returns its line.
pub fn link(head: &AuditPosition, entry: &mut AuditEntry) -> Result<String> {
    entry.seq = head.seq.saturating_add(1);
    entry.previous = head.hash.clone();
    entry.hash = String::new();
    entry.hash = sha256(&serde_json::to_string(entry)?);
    Ok(serde_json::to_string(entry)?)
}

/// The members that make the chain, so that a later release's entries can be checked too.
#[derive(Deserialize)]
pub struct Link {
    seq: u64,
    previous: String,
    pub hash: String,
}

#[derive(Default)]
pub struct Findings {
    pub problems: Vec<String>,
    /// Gaps that the log itself puts down to a repair. They are reported for ever, but fail no check.
    pub declared_losses: Vec<String>,
}

/// Checks the lines of a log, in order.
pub struct Check {
    seq: u64,
    /// Unknown after a line that was edited.
    hash: Option<String>,
    findings: Findings,
}

impl Check {
    /// Starts checking a log whose entries up to `last_dropped` were exported and deleted.
    pub fn after(last_dropped: AuditPosition) -> Self {
        Self { seq: last_dropped.seq, hash: Some(last_dropped.hash), findings: Findings::default() }
    }

    /// The number of the last line that was checked.
    pub fn seq(&self) -> u64 {
        self.seq
    }

    pub fn line(&mut self, seq: u64, line: &str) {
        let follows = seq == self.seq + 1;
        if !follows {
            self.gap_before(seq, line);
        }
        let link = serde_json::from_str::<Link>(line).ok().filter(|link| {
            let body = line.strip_suffix(&format!(",\"hash\":\"{}\"}}", link.hash));
            body.is_some_and(|body| sha256(&format!("{body}}}")) == link.hash)
        });
        let previous_hash = self.hash.take();
        let expected = if follows { previous_hash } else { None };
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

    pub fn end(mut self, head: &AuditPosition) -> Findings {
        if self.seq < head.seq {
            self.missing(head.seq);
        } else if self.hash.as_ref().is_some_and(|hash| *hash != head.hash) {
            self.problem(format!("entry {} is not the one that was written", head.seq));
        }
        self.findings
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn entry(event: AuditEvent, detail: Option<String>) -> AuditEntry {
        let entry = super::super::Entry::new(event, Some("ada".into()), None).into_bounded();
        AuditEntry { detail, at: Default::default(), ..entry }
    }

    fn log(details: &[String]) -> (Vec<(u64, String)>, AuditPosition) {
        let mut head = AuditPosition::default();
        let lines = details.iter().map(|detail| {
            let mut entry = entry(AuditEvent::Approved, Some(detail.clone()));
            let line = link(&head, &mut entry).unwrap();
            head = AuditPosition { seq: entry.seq, hash: entry.hash };
            (head.seq, line)
        });
        (lines.collect(), head)
    }

    fn problems(lines: &[(u64, String)], head: &AuditPosition) -> Vec<String> {
        let mut check = Check::after(AuditPosition::default());
        lines.iter().for_each(|(seq, line)| check.line(*seq, line));
        check.end(head).problems
    }

    #[test]
    fn a_repair_excuses_only_the_gap_that_it_declares() {
        let (mut lines, head) = log(&["a", "b", "c", "d"].map(String::from));
        let mut repair = entry(AuditEvent::CatalogRepaired, describe_loss(2, 4));
        lines.truncate(2);
        lines.push((5, link(&head, &mut repair).unwrap()));
        let head = AuditPosition { seq: repair.seq, hash: repair.hash };
        assert_eq!(problems(&lines, &head), Vec::<String>::new());
        lines.remove(1);
        assert_eq!(problems(&lines, &head), ["the audit log's entries 2 to 4 are missing"]);
    }

    #[test]
    fn a_log_that_was_cut_must_go_on_from_the_last_dropped_entry() {
        let details = ["a", "b", "c", "d"].map(String::from);
        let (lines, head) = log(&details);
        let problems_after = |last_dropped: AuditPosition, kept: &[(u64, String)]| {
            let mut check = Check::after(last_dropped);
            kept.iter().for_each(|(seq, line)| check.line(*seq, line));
            check.end(&head).problems
        };
        let second = log(&details[..2]).1;
        assert_eq!(problems_after(second.clone(), &lines[2..]), Vec::<String>::new());
        assert_eq!(problems_after(second, &lines[3..]), ["the audit log's entry 3 is missing"]);
        let other = log(&details[2..]).1;
        assert_eq!(
            problems_after(other, &lines[2..]),
            ["the audit log's entry 3 does not follow the one before it"]
        );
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
            let seq = at + 1;
            let next = (at + 1) % lines.len();

            let mut edited = lines.clone();
            edited[at].1 = edited[at].1.replace("ada", "eve");
            prop_assert_eq!(problems(&edited, &head), [format!("the audit log's entry {seq} was edited")]);

            let mut deleted = lines.clone();
            deleted.remove(at);
            prop_assert_eq!(problems(&deleted, &head), [format!("the audit log's entry {seq} is missing")]);
            prop_assert!(problems(&lines[..at], &head)[0].ends_with("missing"));

            let mut swapped = lines.clone();
            swapped[at].1 = lines[next].1.clone();
            swapped[next].1 = lines[at].1.clone();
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
