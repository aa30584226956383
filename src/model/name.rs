//! Names of VMs, namespaces and images. A valid name is safe as a path segment and as a hostname.

use std::fmt;
use std::str::FromStr;

use compact_str::CompactString;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Error, Result, VmId, text};

pub const MAX_NAME_LENGTH: usize = 63;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
pub struct Name(#[schemars(with = "String")] CompactString);

impl Name {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn is_default(&self) -> bool {
        self.0 == "default"
    }
}

/// The name of the default namespace and of the built-in image.
impl Default for Name {
    fn default() -> Self {
        Self("default".into())
    }
}

impl FromStr for Name {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let fault = if name.is_empty() {
            "it is empty"
        } else if !name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c)) {
            "it holds a character other than letters, digits, '-', '_' and '.'"
        } else if !name.starts_with(|c: char| c.is_ascii_alphanumeric()) {
            "it does not start with a letter or a digit"
        } else if name.len() > MAX_NAME_LENGTH {
            "it is longer than 63 characters"
        } else if VmId::parse(name).is_some() {
            "it has the form of a VM's id"
        } else {
            return Ok(Self(name.into()));
        };
        Err(Error::invalid(format!("{} is not a valid name: {fault}", text::quote(name)))
            .hint("a name like coder-17"))
    }
}

impl TryFrom<String> for Name {
    type Error = Error;

    fn try_from(name: String) -> Result<Self> {
        name.parse()
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

/// A name within its namespace. It reads and prints as `NAME` or `NAMESPACE/NAME`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FullName {
    pub namespace: Name,
    pub name: Name,
}

impl FromStr for FullName {
    type Err = Error;

    fn from_str(full: &str) -> Result<Self> {
        let Some((namespace, name)) = full.split_once('/') else {
            return Ok(Self { namespace: Name::default(), name: full.parse()? });
        };
        let part = |part: &str| {
            part.parse::<Name>().map_err(|error| {
                error.context(format!("{} is not NAME or NAMESPACE/NAME", text::quote(full)))
            })
        };
        Ok(Self { namespace: part(namespace)?, name: part(name)? })
    }
}

impl fmt::Display for FullName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.namespace.is_default() {
            self.name.fmt(f)
        } else {
            f.pad(&format!("{}/{}", self.namespace, self.name))
        }
    }
}

/// How a request names its VM.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum VmRef {
    Id(VmId),
    Name(FullName),
}

impl FromStr for VmRef {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match VmId::parse(text) {
            Some(id) => Ok(Self::Id(id)),
            None => text.parse().map(Self::Name),
        }
    }
}

impl From<VmId> for VmRef {
    fn from(id: VmId) -> Self {
        Self::Id(id)
    }
}

impl fmt::Display for VmRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Id(id) => id.fmt(f),
            Self::Name(name) => name.fmt(f),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn names_that_could_leave_a_directory_are_refused() {
        for bad in ["../x", "..", ".", "a/../b", "/x", "x/", "", "-rf", "a b", "a\n", "é", &"a".repeat(64)] {
            assert!(bad.parse::<VmRef>().is_err(), "{bad:?}");
        }
    }

    proptest! {
        #![proptest_config(crate::model::seeded(256))]

        #[test]
        fn a_reference_prints_as_it_reads(text in "[a-z./_ -]{0,8}|vm-[0-9a-f]{12}") {
            if let Ok(reference) = text.parse::<VmRef>() {
                prop_assert_eq!(reference.to_string(), text);
            }
        }
    }
}
