//! Finds known secrets in a text without holding them: each is known by its length and a keyed digest.
//!
//! Taking a digest at every position would be slow. So a rolling hash of each secret's last few bytes
//! picks the positions that are worth one.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::host::digest::Digest;

/// A shorter value would be found in ordinary words.
const SHORTEST_SECRET: usize = 4;
/// Each line of a longer secret, such as a key file, counts by itself if it is at least this long.
const SHORTEST_LINE: usize = 20;
const LONGEST_WINDOW: usize = 16;
/// How many bits of the rolling hash are kept.
const HINT_BITS: u32 = 24;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Fingerprint {
    hint: u32,
    length: usize,
    digest: Digest,
}

#[derive(Debug, Clone)]
pub struct Fingerprints {
    key: Digest,
    /// Sorted, and grouped by the size of their rolling window.
    by_window: BTreeMap<usize, Vec<Fingerprint>>,
}

impl Default for Fingerprints {
    fn default() -> Self {
        Self::new(Digest::of(b""), [])
    }
}

impl Fingerprints {
    pub fn new(key: Digest, known: impl IntoIterator<Item = Fingerprint>) -> Self {
        let mut fingerprints = Self { key, by_window: BTreeMap::new() };
        fingerprints.extend(known);
        fingerprints
    }

    pub fn extend(&mut self, more: impl IntoIterator<Item = Fingerprint>) {
        for fingerprint in more {
            let window = fingerprint.length.clamp(1, LONGEST_WINDOW);
            self.by_window.entry(window).or_default().push(fingerprint);
        }
        for group in self.by_window.values_mut() {
            group.sort();
            group.dedup();
        }
    }

    pub fn digest(&self, bytes: &[u8]) -> Digest {
        Digest(blake3::keyed_hash(&self.key.0, bytes).into())
    }

    /// The fingerprints of a secret as it is, and as quoting or a cut between its lines would leave it.
    pub fn of(&self, secret: &[u8]) -> Vec<Fingerprint> {
        let forms = forms_of(&String::from_utf8_lossy(secret));
        let long_enough = forms.iter().map(String::as_bytes).filter(|form| form.len() >= SHORTEST_SECRET);
        let fingerprint = |form: &[u8]| {
            let window = &form[form.len().saturating_sub(LONGEST_WINDOW)..];
            let hash = window.iter().fold(0, |hash, &byte| self.roll(hash, byte));
            Fingerprint { hint: hint_of(hash), length: form.len(), digest: self.digest(form) }
        };
        long_enough.map(fingerprint).collect()
    }

    /// Where the known secrets are in `text`.
    pub fn find(&self, text: &str) -> Vec<Range<usize>> {
        let text = text.as_bytes();
        let mut found = Vec::new();
        for (&window, group) in &self.by_window {
            let weight_of_oldest = self.base().wrapping_pow(window as u32 + 1);
            let mut hash = 0;
            for (index, &byte) in text.iter().enumerate() {
                hash = self.roll(hash, byte);
                if index >= window {
                    hash = hash.wrapping_sub(u64::from(text[index - window]).wrapping_mul(weight_of_oldest));
                }
                let hint = hint_of(hash);
                let first = group.partition_point(|known| known.hint < hint);
                for known in group[first..].iter().take_while(|known| known.hint == hint) {
                    if let Some(start) = (index + 1).checked_sub(known.length)
                        && self.digest(&text[start..=index]) == known.digest
                    {
                        found.push(start..index + 1);
                    }
                }
            }
        }
        found
    }

    fn base(&self) -> u64 {
        u64::from_le_bytes(self.key.0.as_chunks().0[0]) | 1
    }

    fn roll(&self, hash: u64, byte: u8) -> u64 {
        hash.wrapping_add(byte.into()).wrapping_mul(self.base())
    }
}

fn hint_of(hash: u64) -> u32 {
    (hash >> (u64::BITS - HINT_BITS)) as u32
}

fn forms_of(secret: &str) -> Vec<String> {
    let secret = secret.trim();
    let in_json = serde_json::Value::from(secret).to_string();
    let mut in_double_quotes = String::new();
    let mut in_url = String::new();
    for character in secret.chars() {
        if "\"$`\\".contains(character) {
            in_double_quotes.push('\\');
        }
        in_double_quotes.push(character);
    }
    for byte in secret.bytes() {
        if byte.is_ascii_alphanumeric() || b"-_.~".contains(&byte) {
            in_url.push(byte.into());
        } else {
            in_url += &format!("%{byte:02X}");
        }
    }
    let mut forms = vec![
        secret.to_owned(),
        secret.replace('\'', r"'\''"),
        in_json[1..in_json.len() - 1].to_owned(),
        in_double_quotes,
        in_url,
    ];
    // The lines that frame a key are the same in every key.
    let telling_lines = secret
        .lines()
        .map(str::trim)
        .filter(|line| line.len() >= SHORTEST_LINE && !line.starts_with("-----"));
    forms.extend(telling_lines.map(String::from));
    forms.sort();
    forms.dedup();
    forms
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn knowing(secret: &str) -> Fingerprints {
        let mut fingerprints = Fingerprints::default();
        fingerprints.extend(fingerprints.of(secret.as_bytes()));
        fingerprints
    }

    #[test]
    fn one_line_of_a_key_is_found_and_its_frame_is_not() {
        let line = "MIIEvQIBADANBgkqhkiG9w0BAQEFAASC";
        let known = knowing(&format!("-----BEGIN PRIVATE KEY-----\n{line}\n-----END PRIVATE KEY-----\n"));
        assert_eq!(known.find(&format!("2:{line}")), [Range { start: 2, end: 2 + line.len() }]);
        assert!(known.find("# -----BEGIN PRIVATE KEY-----").is_empty());
    }

    proptest! {
        #![proptest_config(crate::model::seeded(256))]

        #[test]
        fn a_secret_is_found_exactly_where_it_is(secret in "[a-zé]{4,40}", before in "[A-Z ]{0,40}", after in "[A-Z ]{0,9}") {
            let found = knowing(&secret).find(&format!("{before}{secret}{after}"));
            prop_assert_eq!(found, [Range { start: before.len(), end: before.len() + secret.len() }]);
        }
    }
}
