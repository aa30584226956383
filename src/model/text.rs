//! Reads text that people wrote, and makes text from users and guests safe to show.

use std::borrow::Cow;
use std::fmt::Write;

use encoding_rs::{Encoding, UTF_8};

use super::{Error, Result};

/// Turns a file's bytes into text. It takes UTF-8 with or without a byte order mark, and UTF-16
/// with one, because Windows editors save all three.
pub fn decode(bytes: &[u8]) -> Result<Cow<'_, str>> {
    let (text, _encoding, is_malformed) = UTF_8.decode(bytes);
    if is_malformed {
        return Err(Error::invalid("it is not Unicode text").hint("save it as UTF-8"));
    }
    Ok(text)
}

/// Drops only a UTF-8 byte order mark. This is for keys, which may be any bytes and must not be decoded.
pub fn without_utf8_bom(bytes: &[u8]) -> &[u8] {
    match Encoding::for_bom(bytes) {
        Some((encoding, length)) if encoding == UTF_8 => &bytes[length..],
        _ => bytes,
    }
}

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
    arguments.iter().map(|word| shell_word(word)).collect::<Vec<String>>().join(" ")
}

fn shell_word(word: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_./:=,+@%".contains(c);
    if !word.is_empty() && word.chars().all(is_plain) {
        word.to_owned()
    } else if word.contains('\'') && !word.contains(['"', '$', '`', '\\', '!']) {
        format!("\"{word}\"")
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}

/// Two lower-case hexadecimal digits for each byte.
pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// A number with its noun in the right form: `1 VM`, `2 VMs`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Splits a label or a variable as a person gives it. The value may be empty, and may hold `=`.
pub fn key_value(pair: &str) -> Result<(String, String)> {
    match pair.split_once('=') {
        Some((key, value)) if !key.is_empty() => Ok((key.into(), value.into())),
        _ => Err(Error::invalid(format!("{} is not KEY=VALUE", quote(pair)))),
    }
}

/// The candidate that `word` most likely misspells.
pub fn nearest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = shorten(word, 80);
    let scored =
        candidates.into_iter().map(|candidate| (strsim::damerau_levenshtein(&word, candidate), candidate));
    let (distance, candidate) = scored.min()?;
    (distance <= 1 + word.len() / 4).then_some(candidate)
}

/// Compares runs of digits by value, so that `vm-2` comes before `vm-10`.
pub fn natural(a: &str, b: &str) -> std::cmp::Ordering {
    fn runs(text: &str) -> impl Iterator<Item = (usize, &[u8])> {
        let runs = text.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
        runs.map(|run| (if run[0].is_ascii_digit() { run.len() } else { usize::MAX }, run))
    }
    runs(a).cmp(runs(b))
}

/// JSON may hold raw C1 controls and direction marks; as `\u` escapes they read back the same.
pub fn escape_json(json: &str) -> String {
    let mut safe = String::with_capacity(json.len());
    for c in json.chars() {
        if c < '\x7f' || escape(c.encode_utf8(&mut [0; 4])).len() == c.len_utf8() {
            safe.push(c);
        } else {
            safe.extend(c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
        }
    }
    safe
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_decoded_by_its_byte_order_mark_and_other_bytes_are_refused() {
        for bytes in [&b"\xc3\xa9"[..], b"\xef\xbb\xbf\xc3\xa9", b"\xff\xfe\xe9\0", b"\xfe\xff\0\xe9"] {
            assert_eq!(decode(bytes).unwrap(), "é");
        }
        for bytes in [&b"caf\xe9"[..], b"\xff\xfea\0b", b"\xff\xfe\0\xd8"] {
            assert_eq!(decode(bytes).unwrap_err().message, "it is not Unicode text");
        }
    }

    #[test]
    fn a_key_loses_a_utf8_byte_order_mark_and_no_other_bytes() {
        assert_eq!(without_utf8_bom(b"\xef\xbb\xbf\x80key"), b"\x80key");
        assert_eq!(without_utf8_bom(b"\xff\xfek\0"), b"\xff\xfek\0");
    }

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
