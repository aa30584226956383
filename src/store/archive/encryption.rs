//! The envelope of every object in the archive: a line that names the format, then either a
//! checksum and the content, or a nonce and the content under ChaCha20-Poly1305. Both cover the object's name.

use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};

use crate::host::{self, digest::Digest};
use crate::model::{Error, Result};

const FAMILY: &[u8] = b"torpor archive ";
const PLAIN: &[u8] = b"torpor archive 1 plain\n";
const ENCRYPTED: &[u8] = b"torpor archive 1 sealed\n";
/// The secret is not stretched, so a password will not do.
const SHORTEST_SECRET: usize = 32;

/// Wraps and unwraps objects. Without a secret it only adds and checks a checksum.
pub struct Encryption {
    cipher: Option<LessSafeKey>,
    naming_key: [u8; 32],
}

impl Encryption {
    pub fn new(secret: Option<&[u8]>) -> Result<Self> {
        if secret.is_some_and(|secret| secret.len() < SHORTEST_SECRET) {
            return Err(Error::failed(format!("its encryption key is shorter than {SHORTEST_SECRET} bytes"))
                .hint("head -c 32 /dev/urandom | base64"));
        }
        let key = secret.map(|secret| blake3::derive_key("torpor archive 1 content", secret));
        let cipher = key.map(|key| UnboundKey::new(&CHACHA20_POLY1305, &key).map(LessSafeKey::new));
        Ok(Self {
            cipher: cipher.transpose().map_err(|_| Error::failed("cannot make a cipher"))?,
            naming_key: blake3::derive_key("torpor archive 1 names", secret.unwrap_or_default()),
        })
    }

    /// A name that is the same for the same content, and reveals nothing of it without the key.
    pub fn name_for(&self, content: &[u8]) -> String {
        format!("{:.32}", Digest(blake3::keyed_hash(&self.naming_key, content).into()))
    }

    pub fn wrap(&self, name: &str, content: &[u8]) -> Result<Vec<u8>> {
        let Some(cipher) = &self.cipher else {
            return Ok([PLAIN, &checksum(name, content), content].concat());
        };
        let nonce: [u8; NONCE_LEN] = host::random();
        let mut wrapped = [ENCRYPTED, &nonce, content].concat();
        let body = &mut wrapped[ENCRYPTED.len() + NONCE_LEN..];
        let tag =
            cipher.seal_in_place_separate_tag(Nonce::assume_unique_for_key(nonce), Aad::from(name), body);
        wrapped.extend(tag.map_err(|_| Error::failed("cannot encrypt it"))?.as_ref());
        Ok(wrapped)
    }

    /// The content, which is certain to be what was wrapped under this name.
    pub fn unwrap(&self, name: &str, wrapped: &[u8]) -> Result<Vec<u8>> {
        let damaged = || Error::damaged("it does not match its checksum");
        match (wrapped.strip_prefix(PLAIN), wrapped.strip_prefix(ENCRYPTED), &self.cipher) {
            (Some(rest), _, None) => {
                let (sum, content) = rest.split_first_chunk().ok_or_else(damaged)?;
                if *sum == checksum(name, content) { Ok(content.to_vec()) } else { Err(damaged()) }
            }
            (_, Some(rest), Some(cipher)) => {
                let (nonce, body) = rest.split_first_chunk().ok_or_else(damaged)?;
                let nonce = Nonce::assume_unique_for_key(*nonce);
                let mut body = body.to_vec();
                let opened = cipher.open_in_place(nonce, Aad::from(name), &mut body);
                let length = opened.map_err(|_| Error::damaged("it is damaged, or has another key"))?.len();
                body.truncate(length);
                Ok(body)
            }
            (Some(_), ..) => Err(Error::conflict("it is not encrypted")
                .hint("no archive.encryption_key_file, or an archive.url that is new")),
            (_, Some(_), _) => {
                Err(Error::conflict("it is encrypted").hint("set archive.encryption_key_file"))
            }
            _ if wrapped.strip_prefix(FAMILY).is_some_and(|rest| matches!(rest, [b'2'..=b'9', b' ', ..])) => {
                Err(Error::conflict("it has a newer format").hint("upgrade Torpor"))
            }
            _ => Err(damaged()),
        }
    }
}

fn checksum(name: &str, content: &[u8]) -> [u8; 32] {
    blake3::Hasher::new().update(&Digest::of(name.as_bytes()).0).update(content).finalize().into()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::model::mutation::{edits, mutate};

    proptest! {
        #![proptest_config(crate::model::seeded(500))]

        #[test]
        fn an_envelope_opens_only_unchanged_under_its_name_and_key(content: Vec<u8>, edits in edits()) {
            let keys = [None, Some(&[1; 32][..]), Some(&[2; 32][..])].map(|secret| Encryption::new(secret).unwrap());
            for (number, key) in keys.iter().enumerate() {
                let wrapped = key.wrap("a", &content).unwrap();
                for (other_number, other) in keys.iter().enumerate() {
                    prop_assert_eq!(other.unwrap("a", &wrapped).ok(), (number == other_number).then(|| content.clone()));
                }
                prop_assert!(key.unwrap("b", &wrapped).is_err());
                let mutated = mutate(&wrapped, &edits);
                prop_assert!(mutated == wrapped || key.unwrap("a", &mutated).is_err());
            }
        }
    }
}
