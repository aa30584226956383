//! Verbs that let OpenSSH reach a VM: `ssh` and `ssh-config`.
//!
//! Both give OpenSSH the same options. It then runs `torpor ssh --stdio` as its `ProxyCommand`, which joins
//! it to a server in the guest through the orchestrator's socket.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};

use clap::Args;
use serde_json::json;

use super::{Invocation, Verb};
use crate::host::settings::Settings;
use crate::host::{self, files, terminal};
use crate::model::units::MIB;
use crate::model::{Context, Error, FullName, Result, SshRequest, VmRef, text};

const HOST_SUFFIX: &str = ".torpor";
/// Stands for the slash after a namespace, which would make scp and rsync take a host for a path.
const NAMESPACE_MARK: &str = "+";
/// The variables that choose a fleet. An editor starts `ssh` without the user's shell, and so without them.
const FLEET_VARIABLES: [&str; 5] =
    ["TORPOR_CACHE", "TORPOR_SOCKET", "TORPOR_BACKEND", "XDG_CONFIG_HOME", "TORPOR_HOME"];

/// Log in to a VM with OpenSSH, waking it if it sleeps
///
/// The VM needs an sshd, but no port is published and no key is copied. It stays awake until the
/// session ends. The exit status is that of ssh, or 125 if torpor itself failed.
#[derive(Args)]
#[command(after_help = "Examples:
  torpor ssh coder
  torpor ssh coder --user app -- make test
  torpor ssh coder -- -N -L 8080:localhost:8000")]
pub struct Ssh {
    /// The VM to log in to
    #[arg(value_name = "NAME")]
    vm: String,
    /// Who to log in as
    #[arg(long, default_value = "root")]
    user: String,
    /// Carry a session on stdin and stdout, as OpenSSH's ProxyCommand; NAME is then a host
    #[arg(long, conflicts_with_all = ["user", "arguments"])]
    stdio: bool,
    /// Options for ssh, and then a command to run
    #[arg(value_name = "ARGUMENTS", trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<OsString>,
}

impl Verb for Ssh {
    const PASSES_GUEST_STATUS: bool = true;

    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        if self.stdio {
            return carry_session(call, &vm_of_host(&self.vm)?).await;
        }
        let vm: VmRef = self.vm.parse()?;
        let vm = call.connect().await?.vm(&vm).await?;
        let mut ssh = Command::new(openssh_program("ssh")?);
        for option in options(&call.settings)? {
            ssh.args(["-o", &option]);
        }
        ssh.args(["-l", &self.user, &host_of(&vm.full_name())]).args(self.arguments);
        Err(ssh.exec()).context("cannot run ssh")
    }
}

async fn carry_session(call: &Invocation, vm: &VmRef) -> Result<ExitCode> {
    let key_file = identity(&call.settings)?.with_extension("pub");
    let request = SshRequest::from_key_file(&text::decode(&files::read_limited(&key_file, MIB)?)?)
        .with_context(|| format!("cannot use {}", key_file.display()))?;
    terminal::join_to(call.connect().await?.ssh(vm, &request).await?).await;
    Ok(ExitCode::SUCCESS)
}

/// Print the configuration with which ssh, scp, rsync and editors reach VMs
///
/// Each VM, also one that is made later, is then the host NAME.torpor, or NAMESPACE+NAME.torpor.
#[derive(Args)]
#[command(after_help = "Examples:
  torpor ssh-config > ~/.ssh/torpor.conf     Then put `Include torpor.conf` at the top of ~/.ssh/config
  rsync -a src coder.torpor:/workspace")]
pub struct SshConfig {
    /// VMs that are also to be hosts under their plain names, which an editor can then list
    #[arg(value_name = "NAME")]
    vms: Vec<FullName>,
}

impl Verb for SshConfig {
    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        let mut config = format!("Host *{HOST_SUFFIX}");
        for vm in &self.vms {
            // The suffix is cut from a host once, so a name that ends in it has no plain form.
            let host = host_of(vm);
            let plain = host.strip_suffix(HOST_SUFFIX).filter(|plain| !plain.ends_with(HOST_SUFFIX));
            config += &format!(" {}", plain.unwrap_or(&host));
        }
        config += "\n    User root";
        for option in options(&call.settings)? {
            config += &format!("\n    {option}");
        }
        call.report(&json!({ "config": config }), |_| config.clone())
    }
}

fn host_of(vm: &FullName) -> String {
    vm.to_string().replace('/', NAMESPACE_MARK) + HOST_SUFFIX
}

fn vm_of_host(host: &str) -> Result<VmRef> {
    host.strip_suffix(HOST_SUFFIX).unwrap_or(host).replacen(NAMESPACE_MARK, "/", 1).parse()
}

fn options(settings: &Settings) -> Result<Vec<String>> {
    let identity = for_openssh(identity(settings)?.as_os_str())?.replace('\\', r"\\").replace('"', "\\\"");
    let fixed = [
        "IdentitiesOnly yes",
        "PreferredAuthentications publickey",
        // The orchestrator's socket already says which VM answers, and a guest's key changes at each boot.
        "StrictHostKeyChecking no",
        "UserKnownHostsFile /dev/null",
        "GlobalKnownHostsFile /dev/null",
        "LogLevel ERROR",
        // The name is not one to look up.
        "CanonicalizeHostname no",
        // A guest is not trusted with the user's other keys or display, whatever other hosts get.
        "ForwardAgent no",
        "ForwardX11 no",
        // The session crosses no network, and the post-quantum default takes an emulated guest seconds.
        "KexAlgorithms curve25519-sha256",
    ];
    let own = [format!("ProxyCommand {}", proxy_command(settings)?), format!("IdentityFile \"{identity}\"")];
    Ok(own.into_iter().chain(fixed.map(String::from)).collect())
}

/// It names the fleet that this command uses. A token is never written into it.
fn proxy_command(settings: &Settings) -> Result<String> {
    let mut words = vec!["env".to_owned()];
    for name in FLEET_VARIABLES {
        let Some(value) = std::env::var_os(name).filter(|value| !value.is_empty()) else { continue };
        let value = if name == "TORPOR_BACKEND" { value } else { std::path::absolute(value)?.into() };
        words.push(format!("{name}={}", for_openssh(&value)?));
    }
    words.push(for_openssh(std::env::current_exe().context("cannot find this program")?.as_os_str())?);
    if let Some(file) = &settings.config_file {
        words.extend(["--config".into(), for_openssh(file.as_os_str())?]);
    }
    // The context is named, so that a later `torpor context use` does not turn these hosts into others.
    let context = settings.context.as_ref().map_or(crate::model::LOCAL_CONTEXT, |remote| &remote.name);
    words.extend(["--context".into(), context.into()]);
    // `%n` is the host as it was typed. `%h` would be in lower case.
    Ok(format!("{} ssh --stdio '%n'", text::shell_line(&words)))
}

/// Escapes a path against OpenSSH's expansion of `%`. Its configuration cannot hold every path.
fn for_openssh(path: &std::ffi::OsStr) -> Result<String> {
    match path.to_str() {
        Some(path) if !path.contains(char::is_control) && !path.contains("${") => Ok(path.replace('%', "%%")),
        _ => {
            let path = text::quote(&path.to_string_lossy());
            Err(Error::failed(format!("OpenSSH's configuration cannot hold the path {path}")))
        }
    }
}

fn openssh_program(name: &str) -> Result<PathBuf> {
    host::find_program(name).ok_or_else(|| {
        Error::unavailable(format!("{name} is not installed"))
            .hint("install OpenSSH's client, or use torpor shell")
    })
}

/// The user's key for guests, which is made on first use. It opens nothing by itself, because a guest
/// accepts it only in a session that the orchestrator has let in.
fn identity(settings: &Settings) -> Result<PathBuf> {
    let directory = settings.home.join("ssh");
    let key = directory.join("id_ed25519");
    if !key.exists() {
        make_key(&settings.home, &directory).context("cannot make a key for SSH")?;
    }
    Ok(key)
}

fn make_key(home: &Path, directory: &Path) -> Result<()> {
    files::create_private_dir(home)?;
    let staged = tempfile::tempdir_in(home)?;
    let mut keygen = Command::new(openssh_program("ssh-keygen")?);
    keygen
        .args(["-q", "-t", "ed25519", "-N", "", "-C", "torpor", "-f"])
        .arg(staged.path().join("id_ed25519"));
    let made = keygen.stdin(Stdio::null()).output()?;
    if !made.status.success() {
        return Err(Error::failed(String::from_utf8_lossy(&made.stderr).trim()));
    }
    // Both halves appear at once. If another command has just made a pair, that one stays.
    match files::rename(staged.path(), directory) {
        Err(error) if !directory.join("id_ed25519").exists() => {
            Err(error.hint(format!("remove {}", directory.display())))
        }
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::model::seeded(256))]

        #[test]
        fn every_vm_has_a_host_that_leads_back_to_it(name in r"([a-zA-Z][a-z._-]{0,4}/)?[a-zA-Z][a-z._-]{0,4}(\.torpor)?") {
            let vm: FullName = name.parse().unwrap();
            prop_assert!(!host_of(&vm).contains('/'));
            prop_assert_eq!(vm_of_host(&host_of(&vm)).unwrap(), VmRef::Name(vm));
        }
    }
}
