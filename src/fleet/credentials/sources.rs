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

use crate::guest::{CheckResult, Secret};
use crate::host;
use crate::host::settings::Settings;
use crate::model::units::Size;
use crate::model::*;

const PLACEHOLDER_PREFIX: &str = "torpor-placeholder-";

/// Who a credential is fetched for.
#[derive(Debug, Clone, Copy)]
pub struct Recipient<'a> {
    pub namespace: &'a Name,
    /// Absent for an approved action.
    pub vm: Option<&'a Name>,
}

/// Fresh values for one action. It fails unless the namespace may use them all, and all arrive.
pub async fn fetch_for_action(
    settings: &Settings,
    namespace: &Name,
    names: &[Name],
) -> Result<BTreeMap<String, Secret>> {
    let recipient = Recipient { namespace, vm: None };
    check(settings, recipient, names)?;
    let fetches =
        names.iter().map(async |name| Ok((name.to_string(), fetch_one(settings, recipient, name).await?)));
    join_all(fetches).await.into_iter().collect()
}

/// Those of a VM's credentials that arrived, and a failed check for each of the others.
pub async fn fetch_for_vm(
    settings: &Settings,
    vm: &FullName,
    names: &[Name],
) -> (BTreeMap<String, Secret>, Vec<CheckResult>) {
    let recipient = Recipient { namespace: &vm.namespace, vm: Some(&vm.name) };
    let outcomes = join_all(names.iter().map(|name| fetch_one(settings, recipient, name))).await;
    let mut secrets = BTreeMap::new();
    let mut failures = Vec::new();
    for (name, outcome) in names.iter().zip(outcomes) {
        match outcome {
            Ok(secret) => {
                secrets.insert(name.to_string(), secret);
            }
            Err(error) => {
                failures.push(CheckResult::failed_before_thaw(format!("credential:{name}"), error.message))
            }
        }
    }
    (secrets, failures)
}

/// The credentials that are files and can be read now. No command is run, since that may mint a new secret.
pub async fn read_files(settings: &Settings) -> Vec<Secret> {
    let directory = settings.beside_config(Path::new(""));
    let files = settings
        .config
        .credentials
        .values()
        .filter(|credential| matches!(credential.source, CredentialSource::File(_)));
    let fetches = files.map(|credential| fetch(credential, &directory, &[]));
    join_all(fetches).await.into_iter().flatten().collect()
}

/// Checks that the recipient may have these credentials. It runs and reads nothing.
pub fn check(settings: &Settings, recipient: Recipient, names: &[Name]) -> Result<()> {
    if names.len() > MOST_CREDENTIALS {
        return Err(Error::invalid(format!("at most {MOST_CREDENTIALS} credentials can be granted")));
    }
    names.iter().try_for_each(|name| find(settings, recipient, name).map(drop))
}

/// A credential that is closed to a namespace reads as absent there.
pub(super) fn find<'a>(
    settings: &'a Settings,
    recipient: Recipient,
    name: &Name,
) -> Result<&'a CredentialConfig> {
    let namespace = recipient.namespace;
    match settings.config.credentials.get(name).filter(|credential| credential.is_open_to(namespace)) {
        Some(credential) if credential.actions_only && recipient.vm.is_some() => Err(Error::new(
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

/// What a guest gets for a credential: its value, or a placeholder if the host injects it.
async fn fetch_one(settings: &Settings, recipient: Recipient<'_>, name: &Name) -> Result<Secret> {
    if find(settings, recipient, name)?.inject.is_some() {
        return Ok(Secret(format!("{PLACEHOLDER_PREFIX}{name}").into()));
    }
    fetch_value(settings, recipient, name).await
}

pub(super) fn is_placeholder(secret: &Secret) -> bool {
    secret.0.starts_with(PLACEHOLDER_PREFIX.as_bytes())
}

pub(super) async fn fetch_value(
    settings: &Settings,
    recipient: Recipient<'_>,
    name: &Name,
) -> Result<Secret> {
    let credential = find(settings, recipient, name)?;
    let directory = settings.beside_config(Path::new(""));
    let env = [
        ("TORPOR_NAMESPACE", recipient.namespace.as_str()),
        ("TORPOR_VM", recipient.vm.map_or("", Name::as_str)),
    ];
    fetch(credential, &directory, &env).await.with_context(|| format!("cannot fetch the credential {name}"))
}

async fn fetch(credential: &CredentialConfig, directory: &Path, env: &[(&str, &str)]) -> Result<Secret> {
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
    if bytes.len() > LARGEST_CREDENTIAL {
        return Err(Error::failed(format!("it is larger than {}", Size(LARGEST_CREDENTIAL as u64))));
    }
    let secret = tidy(&bytes);
    if secret.is_empty() { Err(Error::failed("it is empty")) } else { Ok(Secret(secret)) }
}

/// One line of text loses the mark and the line end that an editor or `echo` gave it. All else stays as it is.
fn tidy(bytes: &[u8]) -> Vec<u8> {
    let Ok(text) = str::from_utf8(text::without_utf8_bom(bytes)) else { return bytes.to_vec() };
    let line = text.trim_end_matches(['\r', '\n']);
    if line.contains('\n') { bytes.to_vec() } else { line.into() }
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
struct ProcessGroup(tokio::process::Child);

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        // There is an id only until the leader is reaped, so it cannot be another's.
        if let Some(leader) = self.0.id().and_then(|id| Pid::from_raw(id as i32)) {
            let _ = kill_process_group(leader, Signal::KILL);
        }
    }
}

async fn run(line: &str, directory: &Path, env: &[(&str, &str)]) -> Result<Vec<u8>> {
    let mut command = tokio::process::Command::new("/bin/sh");
    command.args(["-c", line]).current_dir(directory).envs(env.iter().copied()).process_group(0);
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut group = ProcessGroup(command.spawn().context("cannot start its command")?);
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
        let outcome = fetch(&parse_toml(keys.as_bytes()).unwrap(), directory.path(), &env).await;
        outcome.map(|secret| String::from_utf8(secret.0).unwrap()).map_err(|error| error.report())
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
