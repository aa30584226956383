//! Decides what a person is told about an action, in which words and in which order.
//!
//! The console, `torpor action` and webhooks only lay this out, so they cannot disagree. Nothing here
//! does I/O or reads a clock. Every text is raw: escape it before showing it.

mod alarms;
mod boundary;
mod documents;
#[cfg(test)]
pub mod fixtures;
mod paths;
mod rollback;
mod runner;
mod sections;
mod summary;
#[cfg(test)]
mod tests;

pub use alarms::alarms;
pub use boundary::noun;
pub use documents::{Document, DocumentKind, Group, documents};
pub use paths::{directory_of, short_path};
pub use rollback::not_undone;
pub use runner::runner_terms;
pub use sections::{Brief, brief, grants, history, identity, progress};
pub use summary::summary;

use crate::model::Timestamp;

/// No label is longer than this, so that a layout can keep a column for them.
pub const LONGEST_LABEL: usize = 11;

/// One labelled fact.
#[derive(Debug, Clone, PartialEq)]
pub struct Item {
    pub label: &'static str,
    pub text: String,
    pub tone: Tone,
    /// A time to put after the text. The layout words it, because only the layout has a clock.
    pub time: Option<Time>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Tone {
    Plain,
    Good,
    Warning,
    Danger,
    /// A command that would run, of which every character must be shown.
    Command,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Time {
    /// What matters is how long ago it was.
    Age(Timestamp),
    /// What matters is the date and the time of day.
    Date(Timestamp),
}

impl Item {
    fn new(label: &'static str, text: impl ToString, tone: Tone) -> Self {
        Self { label, text: text.to_string(), tone, time: None }
    }

    fn plain(label: &'static str, text: impl ToString) -> Self {
        Self::new(label, text, Tone::Plain)
    }

    fn at(self, time: Time) -> Self {
        Self { time: Some(time), ..self }
    }

    /// The text, followed by its time as `word` puts it.
    pub fn text_with_time(&self, word: impl FnOnce(Time) -> String) -> String {
        match self.time {
            None => self.text.clone(),
            Some(time) if self.text.is_empty() => word(time),
            Some(time) => format!("{}, {}", self.text, word(time)),
        }
    }
}

/// A number with its noun in the right form, for numbers that come from a record.
fn count(number: u64, noun: &str) -> String {
    crate::model::text::count(usize::try_from(number).unwrap_or(usize::MAX), noun)
}

/// Adds numbers that come from a record, and so may be of any size.
fn total(numbers: impl IntoIterator<Item = u64>) -> u64 {
    numbers.into_iter().fold(0, u64::saturating_add)
}

/// The first `most` of some names, and how many more there are.
fn first_few(names: impl IntoIterator<Item = String>, most: usize, separator: &str) -> String {
    let mut names = names.into_iter();
    let named = Vec::from_iter(names.by_ref().take(most)).join(separator);
    match names.count() {
        0 => named,
        more => format!("{named}{separator}and {more} more"),
    }
}
