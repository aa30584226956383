//! Overwrites secrets in a stream of bytes, wherever the stream is split.
//!
//! The length stays the same, so a `Content-Length` or a WebSocket frame around a secret stays right.
//!
//! The last word of each piece waits for the next piece, whatever it says. If only the start of a secret waited, a
//! guest that can choose a reply's text could guess the secret a character at a time.

use memchr::memmem;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};

use crate::guest::Secret;

const MASK: u8 = b'*';
/// With letters, digits and a secret's own characters, these make up a word.
const WORD_PUNCTUATION: &[u8] = b"-_.~+/=%\\";
const RESERVED_IN_URLS: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

#[derive(Clone, Default)]
pub struct Scrubber {
    spellings: Vec<Vec<u8>>,
    /// Characters of the secrets that are no part of ordinary words.
    unusual: Vec<u8>,
    /// The last word of the stream so far, as far back as it may be the start of a secret.
    window: Vec<u8>,
    /// How much of the window has been passed on already.
    passed_on: usize,
}

impl Scrubber {
    /// Also knows the secret as JSON and URLs spell it.
    pub fn add(&mut self, Secret(secret): &Secret) {
        let json = serde_json::to_string(&String::from_utf8_lossy(secret)).unwrap_or_default();
        let json = json.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')).unwrap_or_default();
        let url = percent_encode(secret, RESERVED_IN_URLS).to_string();
        for spelling in [secret, json.as_bytes(), json.replace('/', "\\/").as_bytes(), url.as_bytes()] {
            if !spelling.is_empty() && !self.spellings.iter().any(|known| known == spelling) {
                self.spellings.push(spelling.into());
            }
        }
        for byte in secret {
            if !self.is_in_word(byte) {
                self.unusual.push(*byte);
            }
        }
    }

    fn is_in_word(&self, byte: &u8) -> bool {
        byte.is_ascii_alphanumeric() || WORD_PUNCTUATION.contains(byte) || self.unusual.contains(byte)
    }

    pub fn is_empty(&self) -> bool {
        self.spellings.is_empty()
    }

    /// Whether nothing waits for the next piece.
    pub fn is_drained(&self) -> bool {
        self.passed_on == self.window.len()
    }

    /// Scrubs bytes that are whole by themselves, and returns whether they held a secret.
    pub fn scrub_whole(&self, bytes: &mut [u8]) -> bool {
        let mut held_one = false;
        for spelling in &self.spellings {
            for start in Vec::from_iter(memmem::find_iter(bytes, spelling)) {
                bytes[start..start + spelling.len()].fill(MASK);
                held_one = true;
            }
        }
        held_one
    }

    /// Takes the next piece of the stream, and returns what can be passed on now.
    pub fn push(&mut self, piece: &[u8]) -> Vec<u8> {
        let mut window = [&self.window, piece].concat();
        self.scrub_whole(&mut window);
        let longest_start = self.spellings.iter().map(|spelling| spelling.len() - 1).max().unwrap_or(0);
        let last_word =
            window.iter().rev().take(longest_start).take_while(|byte| self.is_in_word(byte)).count();
        self.window = window.split_off(window.len() - last_word);
        let repeated = self.passed_on.min(window.len());
        self.passed_on -= repeated;
        window.drain(..repeated);
        window
    }

    /// Returns what waits, for when the stream ends or pauses. If a secret goes on after that, its rest is
    /// still overwritten.
    pub fn flush(&mut self) -> Vec<u8> {
        let waiting = self.window[self.passed_on..].to_vec();
        self.passed_on = self.window.len();
        waiting
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const SECRET: &str = "sk-sk/live+42";

    fn scrubber() -> Scrubber {
        let mut scrubber = Scrubber::default();
        scrubber.add(&Secret(SECRET.into()));
        scrubber
    }

    #[test]
    fn a_secret_is_known_as_json_and_urls_spell_it() {
        let mut reply = br#"{"a":"sk-sk\/live+42","b":"?k=sk-sk%2Flive%2B42"}"#.to_vec();
        assert!(scrubber().scrub_whole(&mut reply));
        assert_eq!(reply, br#"{"a":"**************","b":"?k=*****************"}"#);
    }

    #[test]
    fn what_waits_does_not_tell_a_right_guess_from_a_wrong_one() {
        for guess in ["sk-sk/l", "sk-sk/x", "unrelated"] {
            assert_eq!(scrubber().push(format!("data: {guess}").as_bytes()), b"data: ");
        }
        assert_eq!(scrubber().push(b"data: 1\n\n"), b"data: 1\n\n");
    }

    #[test]
    fn a_secret_that_goes_on_after_a_pause_loses_its_rest() {
        let mut scrubber = scrubber();
        let pieces = [
            scrubber.push(b"a sk-s"),
            scrubber.flush(),
            scrubber.push(b"k/li"),
            scrubber.push(b"ve+42 b"),
            scrubber.flush(),
        ];
        assert_eq!(pieces.concat(), b"a sk-s********* b");
    }

    proptest! {
        #![proptest_config(crate::model::seeded(2000))]

        #[test]
        fn however_a_stream_is_split_its_secrets_are_overwritten_and_nothing_else_changes(
            parts in prop::collection::vec(prop::sample::select(&[SECRET, "sk-", "sk-sk/li", "s", " "][..]), 0..8),
            sizes in prop::collection::vec(1..20_usize, 1..5),
        ) {
            let stream = parts.concat();
            let mut scrubber = scrubber();
            let mut scrubbed = Vec::new();
            let mut rest = stream.as_bytes();
            for size in sizes.iter().cycle().take(stream.len()) {
                let (piece, after) = rest.split_at(rest.len().min(*size));
                scrubbed.extend(scrubber.push(piece));
                rest = after;
            }
            scrubbed.extend(scrubber.flush());
            prop_assert_eq!(String::from_utf8(scrubbed).unwrap(), stream.replace(SECRET, &"*".repeat(SECRET.len())));
        }
    }
}
