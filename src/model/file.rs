//! Files, input and output, in forms that JSON carries byte for byte.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::units::Size;
use super::{Error, Result, word_enum};

/// The directory in a guest where an agent keeps its work.
pub const WORKSPACE: &str = "/workspace";

/// The limit on an action's stdin, and on the content that it writes.
pub const LARGEST_INPUT: usize = 64 << 20;

word_enum! {
    #[derive(Default)]
    Encoding {
        #[default]
        Text = "utf-8",
        Base64 = "base64",
    }
}

impl Encoding {
    pub fn decode(self, content: String) -> Result<Vec<u8>> {
        match self {
            Self::Text => Ok(content.into_bytes()),
            Self::Base64 => {
                let mut digits = content.into_bytes();
                digits.retain(|byte| !byte.is_ascii_whitespace());
                STANDARD
                    .decode(digits)
                    .map_err(|error| Error::invalid(format!("the content is not Base64: {error}")))
            }
        }
    }

    /// Text stays text, and anything else becomes Base64.
    pub fn encode(bytes: &[u8]) -> (Self, String) {
        match str::from_utf8(bytes) {
            Ok(text) if !text.contains('\0') => (Self::Text, text.to_owned()),
            _ => (Self::Base64, STANDARD.encode(bytes)),
        }
    }
}

/// Up to 64 MiB of any bytes.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Content {
    #[serde(default)]
    pub encoding: Encoding,
    pub content: String,
}

impl Content {
    /// It is always Base64, whose size is known. JSON's escapes can make text six times as long.
    pub fn of(bytes: &[u8]) -> Result<Self> {
        check_input_size(bytes.len())?;
        Ok(Self { encoding: Encoding::Base64, content: STANDARD.encode(bytes) })
    }

    pub fn into_bytes(self) -> Result<Vec<u8>> {
        let bytes = self.encoding.decode(self.content)?;
        check_input_size(bytes.len())?;
        Ok(bytes)
    }
}

fn check_input_size(size: usize) -> Result<()> {
    if size > LARGEST_INPUT {
        return Err(Error::invalid(format!("its input is larger than {}", Size(LARGEST_INPUT as u64))));
    }
    Ok(())
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct WriteRequest {
    /// An absolute path, or one relative to the action's directory. Missing directories are made.
    pub path: String,
    pub content: Content,
    /// Add to the file's end, in place of replacing it.
    #[serde(default)]
    pub append: bool,
    /// Write only if the file still has this BLAKE3 digest.
    pub replaces: Option<String>,
}

word_enum! {
    OutputStream {
        Stdout = "stdout",
        Stderr = "stderr",
    }
}

/// Some of what an action printed.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct OutputPiece {
    pub stream: OutputStream,
    pub encoding: Encoding,
    pub content: String,
    /// How much output came before this piece and is no longer held.
    pub skipped_bytes: u64,
    /// Whether this is from the stored form of the output.
    pub redacted: bool,
    /// How many bytes of the stored form were redacted.
    pub hidden_bytes: u64,
}

impl OutputPiece {
    pub fn exact(stream: OutputStream, bytes: &[u8]) -> Self {
        let (encoding, content) = Encoding::encode(bytes);
        Self { stream, encoding, content, skipped_bytes: 0, redacted: false, hidden_bytes: 0 }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ReadRequest {
    /// An absolute path, or one relative to the directory that commands start in.
    pub path: String,
    #[serde(default)]
    pub offset: u64,
    /// How many bytes to read: 64 KiB by default, and 1 MiB at most.
    pub limit: Option<u32>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct FilePart {
    pub encoding: Encoding,
    pub content: String,
    /// The size of the whole file.
    pub size_bytes: u64,
    /// Where the rest begins, if there is more.
    pub next_offset: Option<u64>,
}

impl FilePart {
    /// If the part ends inside a character, that character is left to the next part, so that text stays text.
    pub fn new(mut bytes: Vec<u8>, offset: u64, size_bytes: u64) -> Self {
        let next_offset = |bytes: &[u8]| {
            let end = offset.saturating_add(bytes.len() as u64);
            (end < size_bytes && !bytes.is_empty()).then_some(end)
        };
        if let Err(error) = str::from_utf8(&bytes)
            && error.error_len().is_none()
            && error.valid_up_to() > 0
            && next_offset(&bytes).is_some()
        {
            bytes.truncate(error.valid_up_to());
        }
        let (encoding, content) = Encoding::encode(&bytes);
        Self { encoding, content, size_bytes, next_offset: next_offset(&bytes) }
    }
}

/// Checks a path in a guest, and writes it so that no command takes it for a flag.
pub fn guest_path(path: &str) -> Result<String> {
    if path.is_empty() || path.len() > 4095 || path.contains('\0') {
        return Err(Error::invalid("a path has from 1 to 4095 bytes, none of them NUL"));
    }
    Ok(if path.starts_with('-') { format!("./{path}") } else { path.into() })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::model::seeded(256))]

        #[test]
        fn parts_join_up_to_the_exact_file(
            file in prop_oneof![any::<Vec<u8>>(), "\\PC{0,40}".prop_map(String::into_bytes)],
            limit in 1..20usize,
        ) {
            let mut joined = Vec::new();
            let mut next = Some(0);
            while let Some(offset) = next {
                let bytes = file.iter().copied().skip(offset as usize).take(limit).collect();
                let part = FilePart::new(bytes, offset, file.len() as u64);
                let is_text = str::from_utf8(&file).is_ok_and(|text| !text.contains('\0'));
                prop_assert!(part.encoding == Encoding::Text || limit < 4 || !is_text);
                joined.extend(part.encoding.decode(part.content).unwrap());
                next = part.next_offset;
            }
            prop_assert_eq!(joined, file);
        }
    }
}
