//! Results on stdout, notes and questions on stderr, and the wording of times and counts.

use std::io::{self, IsTerminal};
use std::os::fd::AsFd;

use serde::Serialize;

use crate::host::{self, terminal};
pub use crate::model::text::{count, escape_json};
use crate::model::{Context, Error, Result, Timestamp, text, units};

/// What stands for an absent value, so that every column of a table has a word in it.
pub const ABSENT: &str = "-";

/// A reader that has gone, as `head` does, has all that it wanted: that is no failure.
pub fn write(to: impl AsFd, bytes: &[u8]) -> Result<()> {
    match terminal::write_all(to.as_fd(), bytes) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        other => other.context("cannot write the output"),
    }
}

/// Writes the lines of a result. They must already be safe for a terminal.
pub fn print(lines: impl AsRef<str>) -> Result<()> {
    match lines.as_ref() {
        "" => Ok(()),
        lines => write(io::stdout(), format!("{lines}\n").as_bytes()),
    }
}

pub fn print_json(value: &impl Serialize) -> Result<()> {
    print(escape_json(&serde_json::to_string_pretty(value)?))
}

/// Writes lines to stderr. They must already be safe for a terminal.
pub fn note(lines: impl AsRef<str>) {
    let _ = write(io::stderr(), format!("{}\n", lines.as_ref()).as_bytes());
}

pub fn warn(warning: &str) {
    note(format!("warning: {}", text::escape(warning)));
}

/// Writes what a guest printed: escaped for a terminal, and unchanged for a file or a pipe.
pub fn write_guest_text(to: impl AsFd + IsTerminal, printed: &str) -> Result<()> {
    if to.is_terminal() { write(to, escape_lines(printed).as_bytes()) } else { write(to, printed.as_bytes()) }
}

/// Escapes all but line ends and tabs.
pub fn escape_lines(printed: &str) -> String {
    let escape = |line: &str| line.split('\t').map(text::escape).collect::<Vec<_>>().join("\t") + "\n";
    printed.lines().map(|line| escape(line.trim_end_matches('\r'))).collect()
}

/// Asks whether to do `what`, and fails unless the answer is yes. `details` are shown first.
pub fn confirm(details: &str, what: &str) -> Result<()> {
    let is_yes = |answer: &str| matches!(answer.to_lowercase().as_str(), "y" | "yes");
    ask(&format!("{details}\nReally {what}? [y/N] "), what, is_yes)
}

/// Like `confirm`, but only `word` will do.
pub fn confirm_by_typing(details: &str, what: &str, word: &str) -> Result<()> {
    ask(&format!("{details}\nTo {what}, type {word}: "), what, |answer| answer == word)
}

fn ask(question: &str, what: &str, agrees: impl Fn(&str) -> bool) -> Result<()> {
    if !(io::stdin().is_terminal() && io::stderr().is_terminal()) {
        return Err(Error::failed(format!("cannot {what}: there is no terminal to confirm it on"))
            .safe("nothing was changed")
            .hint("the same command with --yes"));
    }
    // What was typed before the question showed is not an answer to it.
    let _ = rustix::termios::tcflush(io::stdin(), rustix::termios::QueueSelector::IFlush);
    write(io::stderr(), question.as_bytes())?;
    let mut answer = String::new();
    if io::stdin().read_line(&mut answer).unwrap_or(0) == 0 {
        note("");
    }
    if agrees(answer.trim()) {
        Ok(())
    } else {
        Err(Error::failed("not confirmed").safe("nothing was changed"))
    }
}

pub fn or_absent(value: Option<impl ToString>) -> String {
    value.map_or(ABSENT.into(), |value| value.to_string())
}

pub fn time_left(until: Timestamp) -> String {
    units::countdown(until.since(host::now()))
}

pub fn age(since: Timestamp) -> String {
    units::countdown(host::now().since(since))
}

/// A time in full, and how far off it is.
pub fn moment(at: Timestamp) -> String {
    if at > host::now() { format!("{at} (in {})", time_left(at)) } else { format!("{at} ({} ago)", age(at)) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn guest_text_keeps_its_lines_and_loses_its_control_over_the_terminal() {
        assert_eq!(escape_lines("a\tb\r\n\x1b[2Jc\rd"), "a\tb\n\\x1b[2Jc\\rd\n");
    }

    #[test]
    fn json_hides_nothing_and_reads_back_the_same() {
        let text = "日本\u{9b}2J\u{202e}\u{e0041}\x7f";
        let json = escape_json(&serde_json::to_string(text).unwrap());
        assert_eq!(json, "\"日本\\u009b2J\\u202e\\udb40\\udc41\\u007f\"");
        assert_eq!(serde_json::from_str::<String>(&json).unwrap(), text);
    }
}
