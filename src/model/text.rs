//! Makes text from users and guests safe to show.

use std::borrow::Cow;
use std::fmt::Write;

/// Spells out control, invisible and direction-changing characters, so what is seen is what is there.
pub fn escape(text: &str) -> Cow<'_, str> {
    if !text.chars().any(is_hidden) {
        return Cow::Borrowed(text);
    }
    let mut shown = String::with_capacity(text.len() + 8);
    for c in text.chars() {
        let _ = match c {
            '\n' => shown.write_str("\\n"),
            '\r' => shown.write_str("\\r"),
            '\t' => shown.write_str("\\t"),
            c if !is_hidden(c) => shown.write_char(c),
            c if c.is_ascii() => write!(shown, "\\x{:02x}", c as u32),
            c => write!(shown, "\\u{{{:x}}}", c as u32),
        };
    }
    Cow::Owned(shown)
}

fn is_hidden(c: char) -> bool {
    c.is_control()
        || (c.is_whitespace() && c != ' ')
        || matches!(c,
            '\u{ad}' | '\u{34f}' | '\u{61c}' | '\u{115f}' | '\u{1160}' | '\u{17b4}' | '\u{17b5}'
            | '\u{180b}'..='\u{180f}' | '\u{200b}'..='\u{200f}' | '\u{202a}'..='\u{202e}'
            | '\u{2060}'..='\u{206f}' | '\u{2800}' | '\u{3164}' | '\u{fe00}'..='\u{fe0f}' | '\u{feff}'
            | '\u{ffa0}' | '\u{fff0}'..='\u{fffb}' | '\u{1d173}'..='\u{1d17a}' | '\u{e0000}'..='\u{e0fff}')
}

/// At most `limit` characters, ending in an ellipsis when some were dropped.
pub fn shorten(text: &str, limit: usize) -> Cow<'_, str> {
    match text.char_indices().nth(limit) {
        None => Cow::Borrowed(text),
        Some(_) => Cow::Owned(text.chars().take(limit.saturating_sub(1)).chain(['…']).collect()),
    }
}

/// A value as an error message cites it: quoted, escaped and of bounded length.
pub fn quote(text: &str) -> String {
    format!("\"{}\"", escape(&shorten(text, 80)))
}

/// The shell line that runs exactly these arguments.
pub fn shell_line(arguments: &[String]) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_./:=,+@%".contains(c);
    let words = arguments.iter().map(|word| match !word.is_empty() && word.chars().all(is_plain) {
        true => word.clone(),
        false if word.contains('\'') && !word.contains(['"', '$', '`', '\\', '!']) => format!("\"{word}\""),
        false => format!("'{}'", word.replace('\'', r"'\''")),
    });
    words.collect::<Vec<String>>().join(" ")
}

/// `1 VM`, `2 VMs`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// The candidate that `word` most likely misspells.
pub fn nearest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = shorten(word, 80);
    let scored = candidates.into_iter().map(|it| (strsim::damerau_levenshtein(&word, it), it));
    scored.min().filter(|(distance, _)| *distance <= 1 + word.len() / 4).map(|(_, it)| it)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hidden_characters_are_spelt_out() {
        assert_eq!(escape("a\x1b[1m\u{202e}b\n日本"), "a\\x1b[1m\\u{202e}b\\n日本");
    }

    #[test]
    fn a_shell_line_keeps_argument_boundaries() {
        let arguments = ["sh", "-c", "echo $x's", "", "it's"].map(String::from);
        assert_eq!(shell_line(&arguments), r#"sh -c 'echo $x'\''s' '' "it's""#);
    }

    #[test]
    fn only_a_close_word_is_suggested() {
        assert_eq!(nearest("codr", ["coder", "billing"]), Some("coder"));
        assert_eq!(nearest("zebra", ["coder", "billing"]), None);
    }
}
