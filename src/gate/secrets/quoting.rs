//! Keeps a secret in a shell line from swallowing the commands around it.
//!
//! A pattern cannot tell `PASSWORD="a; b"` from `echo "password="; b; echo ""`. Only the first is one value.

use std::collections::HashSet;
use std::ops::Range;

/// How many shells within shells are looked into.
const DEEPEST: usize = 3;
const ENDS_A_WORD: &[char] = &[' ', '\t', '\n', ';', '&', '|', '<', '>', '(', ')', '`'];

/// Where a shell line's quoted strings are, without their quotes.
#[derive(Default)]
pub struct QuotedStrings {
    single: HashSet<Range<usize>>,
    double: HashSet<Range<usize>>,
}

impl QuotedStrings {
    /// Adds the strings in one part of `text`, and the strings within those.
    pub fn scan(&mut self, text: &str, part: Range<usize>) {
        self.scan_at_depth(text.as_bytes(), part, 0);
    }

    fn scan_at_depth(&mut self, text: &[u8], part: Range<usize>, depth: usize) {
        let mut position = part.start;
        while position < part.end && depth < DEEPEST {
            let rest = &text[position..part.end];
            // Inside a double-quoted string, the next shell's double quotes are escaped.
            let quote: &[u8] = match rest {
                [b'\\', b'"', ..] if depth > 0 => b"\\\"",
                [b'\'', ..] => b"'",
                [b'"', ..] => b"\"",
                [b'\\', ..] => {
                    position += 2;
                    continue;
                }
                _ => {
                    position += 1;
                    continue;
                }
            };
            let start = position + quote.len();
            let Some(length) = length_before(&text[start..part.end], quote) else { return };
            let string = start..start + length;
            position = string.end + quote.len();
            self.scan_at_depth(text, string.clone(), depth + 1);
            if quote == b"'" {
                self.single.insert(string);
            } else {
                self.double.insert(string);
            }
        }
    }

    /// The part of a suspected value that a shell would take as plain text.
    pub fn clip(&self, text: &str, value: Range<usize>) -> Range<usize> {
        let Some(suspect) = text.get(value.clone()) else { return value };
        let end = if self.single.contains(&value) {
            None
        } else {
            let substitution = [suspect.find("$("), suspect.find('`')].into_iter().flatten();
            let end_of_word = if self.double.contains(&value) { None } else { suspect.find(ENDS_A_WORD) };
            substitution.chain(end_of_word).min()
        };
        value.start..end.map_or(value.end, |end| value.start + end)
    }
}

fn length_before(text: &[u8], quote: &[u8]) -> Option<usize> {
    let mut length = 0;
    while length < text.len() {
        if text[length..].starts_with(quote) {
            return Some(length);
        }
        length += if text[length] == b'\\' && quote == b"\"" { 2 } else { 1 };
    }
    None
}
