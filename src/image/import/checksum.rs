//! The digests that OCI images name their parts by.

use std::fmt;
use std::io::{self, Read};

use ring::digest::{Algorithm, Context, SHA256, SHA512};
use serde::Deserialize;

use crate::model::{Error, Result, text};

/// `ALGORITHM:HEX`, checked so that it is safe in a path and in a URL.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Checksum {
    algorithm: &'static Algorithm,
    text: String,
}

impl TryFrom<String> for Checksum {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        let is_hex = |hex: &str| hex.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
        let algorithm = match text.split_once(':') {
            Some(("sha256", hex)) if hex.len() == 64 && is_hex(hex) => &SHA256,
            Some(("sha512", hex)) if hex.len() == 128 && is_hex(hex) => &SHA512,
            _ => {
                return Err(Error::invalid(format!(
                    "{} is not a SHA-256 or SHA-512 digest",
                    text::quote(&text)
                )));
            }
        };
        Ok(Self { algorithm, text })
    }
}

impl fmt::Display for Checksum {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl Checksum {
    pub fn reader<R>(&self, inner: R) -> Checked<'_, R> {
        Checked { inner, expected: self, context: Context::new(self.algorithm) }
    }

    pub fn check(&self, bytes: &[u8]) -> Result<()> {
        let mut checked = self.reader(());
        checked.context.update(bytes);
        checked.finish()
    }
}

/// A reader that hashes what passes through it.
pub struct Checked<'a, R> {
    inner: R,
    expected: &'a Checksum,
    context: Context,
}

impl<R> Checked<'_, R> {
    /// Fails unless what has been read is what was expected.
    pub fn finish(self) -> Result<()> {
        let found = text::hex(self.context.finish().as_ref());
        if !self.expected.text.ends_with(&found) {
            return Err(Error::damaged(format!("its digest should be {} and is {found}", self.expected)));
        }
        Ok(())
    }
}

impl<R: Read> Read for Checked<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.inner.read(buffer).inspect(|count| self.context.update(&buffer[..*count]))
    }
}
