//! Keeps a secret in a shell line from swallowing the commands around it.
//!
//! A pattern cannot tell `PASSWORD="a; b"` from `echo "password="; b; echo ""`. Only the first is one value.

use std::collections::HashSet;
use std::ops::Range;

/// How many shells within shells are looked into.
pub const DEEPEST: usize = 3;
pub const ENDS_A_WORD: &[char] = &[' ', '\t', '\n', ';', '&', '|', '<', '>', '(', ')', '`'];

/// Where a shell line's quoted strings are, without their quotes.
#[derive(Default)]
pub struct QuotedStrings {
    single: HashSet<Range<usize>>,
    double: HashSet<Range<usize>>,
}

impl QuotedStrings {
    /// Adds the strings in one part of `text`, and the strings within those.
    pub fn scan(&mut self, text: &str, part: Range<usize>) {
        self.scan_at_depth(text.as_bytes(), part, 0, false);
    }

    /// `is_expanded` is set within double quotes, where an outer shell runs substitutions whatever else quotes them.
    fn scan_at_depth(&mut self, text: &[u8], part: Range<usize>, depth: usize, is_expanded: bool) {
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
            let is_expanded = is_expanded || quote != b"'";
            self.scan_at_depth(text, string.clone(), depth + 1, is_expanded);
            if is_expanded {
                self.double.insert(string);
            } else {
                self.single.insert(string);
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

/// A word of a shell line without its quotes, as a further shell would be given it.
#[derive(Default)]
pub struct Unquoted {
    pub text: String,
    /// Where each byte of `text` is in the line.
    places: Vec<usize>,
}

impl Unquoted {
    fn push(&mut self, place: usize, character: char) {
        self.text.push(character);
        self.places.extend(place..place + character.len_utf8());
    }

    pub fn place_in_line(&self, part: Range<usize>) -> Option<Range<usize>> {
        Some(*self.places.get(part.start)?..self.places.get(part.end.checked_sub(1)?)? + 1)
    }
}

/// The words that still hold quotes once a shell has taken off its own. A substitution ends a word.
pub fn words_with_inner_quotes(line: &str) -> Vec<Unquoted> {
    let mut words = Vec::new();
    let mut word = Unquoted::default();
    let mut end_word = |word: &mut Unquoted| {
        let word = std::mem::take(word);
        if word.text.contains(['\'', '"']) {
            words.push(word);
        }
    };
    let mut quote = None;
    let mut characters = line.char_indices().peekable();
    while let Some((place, character)) = characters.next() {
        match (quote, character) {
            (Some(open), _) if character == open => quote = None,
            (Some('\''), _) => word.push(place, character),
            (None, '\'' | '"') => quote = Some(character),
            (_, '\\') => {
                let escaped = characters.next_if(|&(_, next)| quote.is_none() || "$`\"\\".contains(next));
                let (place, character) = escaped.unwrap_or((place, character));
                word.push(place, character);
            }
            (None, _) if ENDS_A_WORD.contains(&character) => end_word(&mut word),
            _ if character == '`' || line[place..].starts_with("$(") => end_word(&mut word),
            _ => word.push(place, character),
        }
    }
    end_word(&mut word);
    words
}
