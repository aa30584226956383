//! Fetches secrets from the sources that the configuration names.
//!
//! No error made here holds anything that a source printed, not even on stderr.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use futures_util::future::join_all;
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::AsyncReadExt;

use super::Fleet;
use crate::guest::Secret;
use crate::host;
use crate::model::units::Size;
use crate::model::*;

impl Fleet {
    /// Fresh values, for one action. It fails unless the namespace may use them all, and all arrive.
    pub async fn fetch_credentials(
        &self,
        namespace: &Name,
        names: &[Name],
    ) -> Result<BTreeMap<String, Secret>> {
        self.check_credentials(namespace, names)?;
        let fetches =
            names.iter().map(async |name| Ok((name.to_string(), self.fetch(name, namespace, None).await?)));
        join_all(fetches).await.into_iter().collect()
    }

    /// Whether `fetch_credentials` would try. It runs and reads nothing.
    pub fn check_credentials(&self, namespace: &Name, names: &[Name]) -> Result<()> {
        if names.len() > MOST_CREDENTIALS {
            return Err(Error::invalid(format!("at most {MOST_CREDENTIALS} credentials can be granted")));
        }
        names.iter().try_for_each(|name| self.credential(name, namespace, false).map(drop))
    }

    pub(super) fn check_workload(&self, namespace: &Name, workload: &Workload) -> Result<()> {
        workload.check()?;
        workload.credentials.iter().try_for_each(|name| self.credential(name, namespace, true).map(drop))
    }

    /// Those of a VM's credentials that arrived, and a failed check for each of the others.
    pub(super) async fn credentials_of(
        &self,
        vm: &FullName,
        names: &[Name],
    ) -> (BTreeMap<String, Secret>, Vec<Check>) {
        let fetched =
            join_all(names.iter().map(|name| self.fetch(name, &vm.namespace, Some(&vm.name)))).await;
        let (mut secrets, mut failures) = (BTreeMap::new(), Vec::new());
        for (name, outcome) in names.iter().zip(fetched) {
            match outcome {
                Ok(secret) => drop(secrets.insert(name.to_string(), secret)),
                Err(error) => failures.push(Check {
                    name: format!("credential:{name}"),
                    ok: false,
                    detail: error.message,
                }),
            }
        }
        (secrets, failures)
    }

    /// One that is closed to a namespace reads as absent there.
    fn credential(&self, name: &Name, namespace: &Name, for_vm: bool) -> Result<&CredentialConfig> {
        match self.settings.config.credentials.get(name).filter(|it| it.is_open_to(namespace)) {
            Some(credential) if credential.actions_only && for_vm => Err(Error::new(
                ErrorKind::Forbidden,
                format!("the credential {name} is granted only to approved actions"),
            )),
            Some(credential) => Ok(credential),
            None => Err(Error::not_found(format!("there is no credential {name} for the namespace {namespace}"))
                .hint(format!(
                    "add [credentials.{name}] with namespaces = [\"{namespace}\"] to the configuration, and run torpor reload"
                ))),
        }
    }

    async fn fetch(&self, name: &Name, namespace: &Name, vm: Option<&Name>) -> Result<Secret> {
        let credential = self.credential(name, namespace, vm.is_some())?;
        let directory = &self.settings.beside_config(Path::new(""));
        let env = [("TORPOR_NAMESPACE", namespace.as_str()), ("TORPOR_VM", vm.map_or("", Name::as_str))];
        fetch(credential, directory, env).await.with_context(|| format!("cannot fetch the credential {name}"))
    }
}

async fn fetch(credential: &CredentialConfig, directory: &Path, env: [(&str, &str); 2]) -> Result<Secret> {
    let fetched = async {
        match &credential.source {
            CredentialSource::Command(line) => run(line, directory, env).await,
            CredentialSource::File(file) => {
                let in_home =
                    file.strip_prefix("~").ok().and_then(|rest| Some(std::env::home_dir()?.join(rest)));
                read(in_home.unwrap_or_else(|| directory.join(file))).await
            }
        }
    };
    let late = |_| Error::failed(format!("it took more than {}", credential.timeout));
    let bytes = tokio::time::timeout(credential.timeout.0, fetched).await.map_err(late)??;
    match tidy(&bytes) {
        _ if bytes.len() > LARGEST_CREDENTIAL => {
            Err(Error::failed(format!("it is larger than {}", Size(LARGEST_CREDENTIAL as u64))))
        }
        [] => Err(Error::failed("it is empty")),
        secret => Ok(Secret(secret.to_vec())),
    }
}

/// One line of text loses the mark and the line end that an editor or `echo` gave it. All else stays as it is.
fn tidy(bytes: &[u8]) -> &[u8] {
    let line =
        str::from_utf8(bytes).map(|it| it.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']));
    line.ok().filter(|line| !line.contains('\n')).map_or(bytes, str::as_bytes)
}

async fn read(path: PathBuf) -> Result<Vec<u8>> {
    host::blocking(move || {
        // Opening a pipe could block this thread for good.
        if !path.metadata().context("cannot read its file")?.is_file() {
            return Err(Error::failed("its file is not a regular file"));
        }
        let mut bytes = Vec::new();
        let file = std::fs::File::open(&path);
        file.and_then(|file| file.take(LARGEST_CREDENTIAL as u64 + 1).read_to_end(&mut bytes))
            .context("cannot read its file")?;
        Ok(bytes)
    })
    .await
}

/// Ends a command that was given up on, with all that it started.
struct Group(tokio::process::Child);

impl Drop for Group {
    fn drop(&mut self) {
        // There is an id only until the leader is reaped, so it cannot be another's.
        if let Some(leader) = self.0.id().and_then(|id| Pid::from_raw(id as i32)) {
            let _ = kill_process_group(leader, Signal::KILL);
        }
    }
}

async fn run(line: &str, directory: &Path, env: [(&str, &str); 2]) -> Result<Vec<u8>> {
    let mut command = tokio::process::Command::new("/bin/sh");
    command.args(["-c", line]).current_dir(directory).envs(env).process_group(0);
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut group = Group(command.spawn().context("cannot start its command")?);
    let mut bytes = Vec::new();
    if let Some(stdout) = group.0.stdout.take() {
        stdout.take(LARGEST_CREDENTIAL as u64 + 1).read_to_end(&mut bytes).await?;
    }
    if bytes.len() > LARGEST_CREDENTIAL {
        return Ok(bytes);
    }
    match group.0.wait().await? {
        status if status.success() => Ok(bytes),
        status => Err(Error::failed(format!("its command failed ({status})"))
            .hint("run that command yourself to see why; what it prints is never shown here")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::config::parse_toml;

    async fn fetched(keys: &str) -> Result<String, String> {
        let directory = tempfile::tempdir().unwrap();
        std::fs::write(directory.path().join("token"), "\u{feff}hush\r\n").unwrap();
        let env = [("TORPOR_NAMESPACE", "team"), ("TORPOR_VM", "coder")];
        let outcome = fetch(&parse_toml(keys.as_bytes()).unwrap(), directory.path(), env).await;
        outcome.map(|it| String::from_utf8(it.0).unwrap()).map_err(|error| error.report())
    }

    #[tokio::test]
    async fn a_token_loses_its_line_end_and_a_key_keeps_every_byte() {
        assert_eq!(fetched("file = 'token'").await.unwrap(), "hush");
        assert_eq!(fetched("command = 'echo $TORPOR_NAMESPACE/$TORPOR_VM'").await.unwrap(), "team/coder");
        assert_eq!(fetched("command = 'echo a; echo b'").await.unwrap(), "a\nb\n");
    }

    #[tokio::test]
    async fn a_failure_names_its_cause_and_nothing_that_the_source_printed() {
        for (keys, cause) in [
            ("command = 'cat token; cat token >&2; exit 3'", "exit status: 3"),
            ("command = 'cat token; sleep 600'\ntimeout = '1s'", "more than 1s"),
            ("command = 'yes hush'", "larger than 16"),
            ("command = 'echo'", "empty"),
            ("file = 'absent'", "No such file"),
            ("file = '.'", "not a regular file"),
        ] {
            let error = fetched(keys).await.unwrap_err();
            assert!(error.contains(cause) && !error.contains("hush"), "{keys}: {error}");
        }
    }
}
