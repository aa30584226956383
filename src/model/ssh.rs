//! The request that opens an SSH session with a guest.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Error, Result};

/// An RSA key of 16,384 bits is shorter than this.
const LONGEST_KEY: usize = 4096;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SshRequest {
    /// The one key that may log in during this session: its type, a space, and its Base64 form.
    pub public_key: String,
}

impl SshRequest {
    /// Takes the key from the text of a `.pub` file, without its comment.
    pub fn from_key_file(text: &str) -> Result<Self> {
        let request = Self { public_key: Vec::from_iter(text.split_whitespace().take(2)).join(" ") };
        request.check().map(|()| request)
    }

    /// The key becomes a line of an `authorized_keys` file, so it must hold no options and no second line.
    pub fn check(&self) -> Result<()> {
        let is_made_of = |word: &str, others: &str| {
            !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || others.contains(c))
        };
        let (kind, key) = self.public_key.split_once(' ').unwrap_or_default();
        if self.public_key.len() <= LONGEST_KEY && is_made_of(kind, "-@.") && is_made_of(key, "+/=") {
            return Ok(());
        }
        Err(Error::invalid("the public key is not a type, a space and Base64"))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_key_file_loses_its_comment_and_a_key_with_options_is_refused() {
        let request = SshRequest::from_key_file("ssh-ed25519 AAAA+/== me@host\n").unwrap();
        assert_eq!(request.public_key, "ssh-ed25519 AAAA+/==");
        assert!(SshRequest::from_key_file("command=\"id\" ssh-ed25519 AAAA").is_err());
    }

    proptest! {
        #![proptest_config(crate::model::seeded(512))]

        #[test]
        fn a_key_that_is_accepted_is_two_words_on_one_line(public_key in "[a-z\n ,\"=-]{0,6} [A-Z+\n \0]{0,6}") {
            let request = SshRequest { public_key };
            if request.check().is_ok() {
                prop_assert_eq!(request.public_key.split([' ', '\n', '\0', ',']).count(), 2);
            }
        }
    }
}
