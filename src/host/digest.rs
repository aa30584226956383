//! BLAKE3 digests, which name everything that is stored by content.

use std::fmt;
use std::fs::File;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::model::{Context, Error, Result, text};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Digest(pub [u8; 32]);

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        Self(blake3::hash(bytes).into())
    }

    pub fn of_file(path: &Path) -> Result<Self> {
        let hashed =
            File::open(path).and_then(|file| Ok(blake3::Hasher::new().update_reader(file)?.finalize()));
        Ok(Self(hashed.with_context(|| format!("cannot read {}", path.display()))?.into()))
    }
}

impl std::str::FromStr for Digest {
    type Err = Error;

    fn from_str(hex: &str) -> Result<Self> {
        let hash = blake3::Hash::from_hex(hex);
        hash.map(|hash| Self(hash.into()))
            .map_err(|_| Error::invalid(format!("{} is not a digest", text::quote(hex))))
    }
}

impl TryFrom<String> for Digest {
    type Error = Error;

    fn try_from(hex: String) -> Result<Self> {
        hex.parse()
    }
}

impl From<Digest> for String {
    fn from(digest: Digest) -> Self {
        digest.to_string()
    }
}

/// Honours a precision, so `{:.12}` gives the short form.
impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&blake3::Hash::from(self.0).to_hex())
    }
}

impl fmt::Debug for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self:.12}")
    }
}
