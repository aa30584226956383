//! Identifiers. They are never reused, so a dialog or a script that holds one cannot hit another target.
//!
//! Ids and names are stored inline, because the fleet holds and compares some twenty of them for each VM.

use std::borrow::Cow;
use std::fmt;

use compact_str::{CompactString, format_compact};
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Deserialize, Serialize};

const DIGITS: usize = 12;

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
