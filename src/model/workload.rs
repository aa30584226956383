//! What a VM runs by itself, and the secrets that it is handed.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Error, Name, Restart, Result, SetRequest, text};

/// These three limits make a wake's request fit one frame.
pub const MOST_CREDENTIALS: usize = 16;
pub const LARGEST_CREDENTIAL: usize = 16 << 10;
const MAX_WORKLOAD_BYTES: usize = 64 << 10;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Workload {
    /// The main command: a shell line that is started at each boot.
    pub run: Option<String>,
    #[serde(skip_serializing_if = "Restart::is_never")]
    pub restart: Restart,
    /// Variables for every command in the VM.
    pub env: BTreeMap<String, String>,
    /// Names from the configuration's `[credentials]`.
    pub credentials: Vec<Name>,
}

/// The name of the first variable that no process could be given.
pub fn unusable_variable(env: &BTreeMap<String, String>) -> Option<&str> {
    let mut variables = env.iter();
    let (name, _) = variables
        .find(|(name, value)| name.is_empty() || name.contains(['=', '\0']) || value.contains('\0'))?;
    Some(name)
}

impl Workload {
    pub fn check(&self) -> Result<()> {
        let run = self.run.as_deref();
        if run.is_some_and(|run| run.trim().is_empty() || run.contains('\0')) {
            return Err(Error::invalid("the command to run is empty or holds a NUL character"));
        }
        if run.is_none() && !self.restart.is_never() {
            return Err(Error::invalid("it has no main command to restart").hint("--run CMD"));
        }
        if let Some(name) = unusable_variable(&self.env) {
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

    /// The workload after a request. Removals come first, as they do for the network's settings.
    pub fn changed(&self, request: &SetRequest) -> Result<Self> {
        let mut next = self.clone();
        for name in &request.unenv {
            if !self.env.contains_key(name) {
                return Err(Error::not_found(format!("it has no variable {}", text::quote(name))));
            }
            next.env.remove(name);
        }
        next.env.extend(request.env.clone());
        for name in &request.uncredentials {
            if !self.credentials.contains(name) {
                return Err(Error::not_found(format!("it has no credential {name}")));
            }
            next.credentials.retain(|kept| kept != name);
        }
        // One too many is enough for the check below to refuse the request.
        for name in &request.credentials {
            if next.credentials.len() <= MOST_CREDENTIALS && !next.credentials.contains(name) {
                next.credentials.push(name.clone());
            }
        }
        if request.no_run && request.run.is_some() {
            return Err(Error::invalid("the request both sets and removes the main command"));
        }
        if request.no_run || request.run.is_some() {
            next.run = request.run.clone();
        }
        if request.no_run {
            next.restart = Restart::Never;
        }
        next.restart = request.restart.unwrap_or(next.restart);
        next.check()?;
        Ok(next)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_removes_only_what_is_there_and_stays_within_the_limits() {
        use serde_json::json;
        let changed =
            |workload: &Workload, request| workload.changed(&serde_json::from_value(request).unwrap());
        let request = json!({ "env": { "A": "1", "B": "2" }, "credentials": ["x", "x"], "run": "serve" });
        let first = changed(&Workload::default(), request).unwrap();
        assert_eq!((first.env.len(), first.credentials.len()), (2, 1));
        let request = json!({ "unenv": ["A", "B"], "uncredentials": ["x"], "no_run": true });
        assert_eq!(changed(&first, request).unwrap(), Workload::default());
        let too_many = Vec::from_iter((0..MOST_CREDENTIALS).map(|number| format!("c{number}")));
        for bad in [
            json!({ "unenv": ["C"] }),
            json!({ "uncredentials": ["y"] }),
            json!({ "credentials": too_many }),
            json!({ "run": "serve", "no_run": true }),
            json!({ "env": { "": "1" } }),
        ] {
            assert!(changed(&first, bad.clone()).is_err(), "{bad}");
        }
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
