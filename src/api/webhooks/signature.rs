//! Signs a message as Standard Webhooks specifies.

use std::str::FromStr;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_NO_PAD};
use ring::hmac;

use crate::model::{Error, Result, text};

pub const RECIPE: &str = "echo whsec_$(head -c 32 /dev/urandom | base64)";
const SHORTEST_KEY: usize = 16;

pub struct Key(hmac::Key);

impl FromStr for Key {
    type Err = Error;

    fn from_str(secret: &str) -> Result<Self> {
        let secret = text::decode(secret.as_bytes())?;
        let secret = secret.trim();
        let encoded = secret.strip_prefix("whsec_").unwrap_or(secret).trim_end_matches('=');
        let key = STANDARD_NO_PAD.decode(encoded).ok().filter(|key| key.len() >= SHORTEST_KEY);
        key.map(|key| Self(hmac::Key::new(hmac::HMAC_SHA256, &key))).ok_or_else(|| {
            Error::invalid(format!("its secret is not whsec_ and {SHORTEST_KEY} bytes or more in Base64"))
                .hint(RECIPE)
        })
    }
}

impl Key {
    pub fn sign(&self, id: &str, seconds: u64, body: &str) -> String {
        format!("v1,{}", STANDARD.encode(hmac::sign(&self.0, format!("{id}.{seconds}.{body}").as_bytes())))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_reads_the_same_however_it_was_saved_and_a_weak_one_is_refused() {
        let encoded = STANDARD.encode([7; 32]);
        let sign = |secret: &str| secret.parse::<Key>().map(|key| key.sign("msg_1", 1, "{}"));
        let clean = sign(&format!("whsec_{encoded}")).unwrap();
        for messy in [&format!("\u{feff}whsec_{encoded}\r\n"), &encoded, encoded.trim_end_matches('=')] {
            assert_eq!(sign(messy).unwrap(), clean);
        }
        for bad in ["", "whsec_", "whsec_c2hvcnQ=", "correct horse battery staple"] {
            assert!(sign(bad).is_err(), "{bad}");
        }
    }
}
