//! Shell text that does not parse. A shell may still run part of it, so what can be recognised counts.

use super::judge::{Judge, Reach, Stream, UNKNOWN_TEXT};
use super::words::assignment;
use crate::model::Risk;

pub fn is_keyword(word: &str) -> bool {
    matches!(
        word,
        "if" | "then"
            | "else"
            | "elif"
            | "fi"
            | "while"
            | "until"
            | "do"
            | "done"
            | "esac"
            | "{"
            | "}"
            | "!"
            | "time"
            | "coproc"
    )
}

impl Judge<'_> {
    pub fn salvage(&mut self, text: &str) {
        self.note(Risk::High, Reach::Anywhere, text, "does not parse as shell, so it cannot be seen into");
        self.descend(text.len(), |judge| {
            let mut input = Stream::Empty;
            for (words, is_piped) in split(text) {
                for inner in
                    words.iter().filter_map(|word| Some(word.split_once("$(").or(word.split_once('`'))?.1))
                {
                    judge.salvage(inner);
                }
                let start = words.iter().position(|word| !is_keyword(word) && assignment(word).is_none());
                let output = judge.shell_command(&words[start.unwrap_or(words.len())..], &input);
                input = if is_piped { output } else { Stream::Text(UNKNOWN_TEXT.into()) };
            }
            Stream::Unknown
        });
    }
}

/// The words of each command, and whether a pipe follows it. A quote that is never closed ends with the text.
fn split(text: &str) -> Vec<(Vec<String>, bool)> {
    let mut commands = Vec::new();
    let mut words = Vec::new();
    let mut word = String::new();
    let mut quote = None;
    let mut chars = text.chars();
    loop {
        let next = chars.next();
        match next {
            Some(c) if quote == Some(c) => quote = None,
            Some('\\') if quote != Some('\'') => word.extend(chars.next()),
            Some(c) if quote.is_some() => word.push(c),
            Some(c @ ('\'' | '"')) => quote = Some(c),
            Some(c) if !c.is_whitespace() && !";|&()`<>".contains(c) => word.push(c),
            _ => {
                if !word.is_empty() {
                    words.push(std::mem::take(&mut word));
                }
                if next.is_none_or(|c| ";|&()`\n".contains(c)) && !words.is_empty() {
                    commands.push((std::mem::take(&mut words), next == Some('|')));
                }
                if next.is_none() {
                    return commands;
                }
            }
        }
    }
}
