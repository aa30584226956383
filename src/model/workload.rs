//! What a VM runs by itself, and the secrets that it is handed.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::units::Span;
use super::{Error, Name, Result, text};

/// These three limits make a wake's request fit one frame.
pub const MOST_CREDENTIALS: usize = 16;
pub const LARGEST_CREDENTIAL: usize = 16 << 10;
const MAX_WORKLOAD_BYTES: usize = 64 << 10;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Workload {
    /// A shell line, started once at each boot.
    pub run: Option<String>,
    /// Variables for every command in the VM.
    pub env: BTreeMap<String, String>,
    /// Names from the configuration's `[credentials]`.
    pub credentials: Vec<Name>,
}

impl Workload {
    pub fn check(&self) -> Result<()> {
        let run = self.run.as_deref();
        if run.is_some_and(|run| run.trim().is_empty() || run.contains('\0')) {
            return Err(Error::invalid("the command to run is empty or holds a NUL character"));
        }
        let is_unusable = |(name, value): &(&String, &String)| {
            name.is_empty() || name.contains(['=', '\0']) || value.contains('\0')
        };
        if let Some((name, _)) = self.env.iter().find(is_unusable) {
            return Err(Error::invalid(format!(
                "the variable {} needs a name without \"=\", and cannot hold a NUL character",
                text::quote(name)
            )));
        }
        let variables: usize = self.env.iter().map(|(name, value)| name.len() + value.len() + 2).sum();
        if variables + run.map_or(0, str::len) > MAX_WORKLOAD_BYTES {
            return Err(Error::invalid("the command to run and its variables are over 64 KiB together"));
        }
        if self.credentials.len() > MOST_CREDENTIALS {
            return Err(Error::invalid(format!("a VM has at most {MOST_CREDENTIALS} credentials")));
        }
        Ok(())
    }
}

/// One `[credentials.NAME]` of the configuration. Nothing else can say where a secret comes from.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(try_from = "CredentialKeys")]
pub struct CredentialConfig {
    pub source: CredentialSource,
    /// The namespaces that may use it, where `*` stands for all.
    namespaces: Vec<String>,
    pub timeout: Span,
    /// Whether it is granted only to approved actions, and never to a whole VM.
    pub actions_only: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub enum CredentialSource {
    /// A shell line that prints the secret.
    Command(String),
    File(PathBuf),
}

impl CredentialConfig {
    pub fn is_open_to(&self, namespace: &Name) -> bool {
        self.namespaces.iter().any(|allowed| allowed == "*" || allowed == namespace.as_str())
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct CredentialKeys {
    command: Option<String>,
    file: Option<PathBuf>,
    namespaces: Option<Vec<String>>,
    timeout: Option<Span>,
    #[serde(default)]
    actions_only: bool,
}

impl TryFrom<CredentialKeys> for CredentialConfig {
    type Error = Error;

    fn try_from(keys: CredentialKeys) -> Result<Self> {
        let source = match (keys.command, keys.file) {
            (Some(command), None) => CredentialSource::Command(command),
            (None, Some(file)) => CredentialSource::File(file),
            _ => return Err(Error::invalid("a credential has either `command` or `file`")),
        };
        let namespaces = keys.namespaces.unwrap_or_else(|| vec![Name::default().to_string()]);
        for namespace in namespaces.iter().filter(|namespace| *namespace != "*") {
            namespace.parse::<Name>()?;
        }
        let timeout = keys.timeout.unwrap_or(Span(Duration::from_secs(10)));
        Ok(Self { source, namespaces, timeout, actions_only: keys.actions_only })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::config::{Config, parse_toml};

    #[test]
    fn a_credential_has_one_source_and_is_closed_to_namespaces_that_it_does_not_name() {
        let read = |keys: &str| parse_toml::<Config>(format!("[credentials.token]\n{keys}").as_bytes());
        for bad in ["", "file = 'a'\ncommand = 'b'", "file = 'a'\nnamespaces = ['a b']"] {
            assert!(read(bad).is_err(), "{bad}");
        }
        let opens = |keys: &str| {
            let credential = read(keys).unwrap().credentials.pop_first().unwrap().1;
            ["default", "team"].map(|namespace| credential.is_open_to(&namespace.parse().unwrap()))
        };
        assert_eq!(opens("file = 'a'"), [true, false]);
        assert_eq!(opens("file = 'a'\nnamespaces = ['team']"), [false, true]);
        assert_eq!(opens("file = 'a'\nnamespaces = ['*']"), [true, true]);
    }

    #[test]
    fn a_workload_that_no_guest_could_start_is_refused() {
        let with_env = |name: &str, value: &str| Workload {
            env: [(name.into(), value.into())].into(),
            ..Workload::default()
        };
        assert!(with_env("A", "b=c").check().is_ok());
        assert!(with_env("A=", "b").check().is_err());
        assert!(with_env("A", &"b".repeat(MAX_WORKLOAD_BYTES)).check().is_err());
        assert!(Workload { run: Some(" ".into()), ..Workload::default() }.check().is_err());
    }
}
