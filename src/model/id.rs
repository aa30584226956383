//! Identifiers. They are never reused, so a dialog or a script that holds one cannot hit another target.
//!
//! Ids and names are stored inline, because the fleet holds and compares some twenty of them for each VM.

use std::borrow::Cow;
use std::fmt;

use compact_str::{CompactString, format_compact};
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Deserialize, Serialize};

use super::{Error, Result};

const DIGITS: usize = 12;
const FEWEST_DIGITS: usize = 4;

macro_rules! id {
    ($name:ident, $prefix:literal) => {
        #[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(CompactString);

        /// The API describes an id as a plain string.
        impl JsonSchema for $name {
            fn inline_schema() -> bool {
                true
            }

            fn schema_name() -> Cow<'static, str> {
                String::schema_name()
            }

            fn json_schema(generator: &mut SchemaGenerator) -> Schema {
                String::json_schema(generator)
            }
        }

        impl $name {
            pub fn from_random(bytes: [u8; 8]) -> Self {
                let digits = format!("{:016x}", u64::from_be_bytes(bytes));
                Self(format_compact!("{}{}", $prefix, &digits[..DIGITS]))
            }

            pub fn parse(text: &str) -> Option<Self> {
                let digits = text.strip_prefix($prefix)?;
                let is_hex = digits.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
                (is_hex && digits.len() == DIGITS).then(|| Self(text.into()))
            }

            pub fn as_str(&self) -> &str {
                &self.0
            }

            /// How the ids that `written` abbreviates begin, if it is four digits or more, with or without the
            /// letters before them.
            pub fn beginning(written: &str) -> Option<String> {
                let digits = written.strip_prefix($prefix).unwrap_or(written);
                let is_hex = digits.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
                (is_hex && (FEWEST_DIGITS..=DIGITS).contains(&digits.len())).then(|| format!("{}{digits}", $prefix))
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&self.0)
            }
        }
    };
}

id!(VmId, "vm-");
id!(SnapshotId, "snap-");
id!(ActionId, "act-");

/// The one id among those that `written` abbreviates. `noun` says what they identify.
pub fn only_match<Id: fmt::Display>(written: &str, noun: &str, mut matches: Vec<Id>) -> Result<Option<Id>> {
    if let [first, second, ..] = matches.as_slice() {
        return Err(
            Error::invalid(format!("{written} could be the {noun} {first} or {second}")).hint("more digits")
        );
    }
    Ok(matches.pop())
}

/// What a request does with the VM that it names.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Intent {
    Look,
    Change,
}

impl VmId {
    /// As `beginning`, for a word that may as well be the name of a VM that does not exist. It takes more digits
    /// where a match by chance would do harm, and still more without the letters before them.
    pub fn beginning_for(written: &str, intent: Intent) -> Option<String> {
        let fewest = match (written.strip_prefix("vm-"), intent) {
            (Some(_), Intent::Look) => "vm-".len() + FEWEST_DIGITS,
            (Some(_), Intent::Change) => "vm-".len() + 6,
            (None, _) => 8,
        };
        if written.len() < fewest { None } else { Self::beginning(written) }
    }

    /// Sorts before every id that has this beginning.
    pub fn first_with(beginning: &str) -> Self {
        Self(beginning.into())
    }
}
