//! Part of a file in a guest, in a form that JSON carries byte for byte.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Error, Result, word_enum};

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
            Self::Base64 => STANDARD
                .decode(content.split_ascii_whitespace().collect::<String>())
                .map_err(|error| Error::invalid(format!("the content is not Base64: {error}"))),
        }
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
        let (encoding, content) = match str::from_utf8(&bytes) {
            Ok(text) if !text.contains('\0') => (Encoding::Text, text.to_owned()),
            _ => (Encoding::Base64, STANDARD.encode(&bytes)),
        };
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
