//! Passes the VM's variables to login shells, `sudo` and SSH sessions, each of which clears its environment.
//!
//! The values may be secret, so they are written only under `/run`, which is in memory. The disk gets one
//! fixed file for each of the three, which points there.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use crate::Doing;
use crate::user::DEFAULT_PATH;

const DIRECTORY: &str = "/run/torpor/login";

/// These describe one session, so its own program sets them.
const SESSION_VARIABLES: [&str; 7] = ["HOME", "LOGNAME", "MAIL", "PWD", "SHELL", "TERM", "USER"];

/// The files on the disk, with their contents. Most images have an `/etc/profile` of their own.
const POINTERS: [(&str, &str); 4] = [
    (
        "/etc/profile",
        "for file in /etc/profile.d/*.sh; do [ ! -r \"$file\" ] || . \"$file\"; done\nunset file\n",
    ),
    ("/etc/profile.d/00-torpor.sh", "[ ! -r /run/torpor/login/profile ] || . /run/torpor/login/profile\n"),
    ("/etc/sudoers.d/torpor", "#includedir /run/torpor/login/sudoers.d\n"),
    ("/etc/ssh/sshd_config.d/torpor.conf", "Include /run/torpor/login/sshd_config\n"),
];

type Variables<'a> = BTreeMap<&'a str, &'a str>;

/// Writes each pointer unless something has its name, so that emptying one turns it off for good.
pub fn install_pointers() -> io::Result<()> {
    for (path, contents) in POINTERS {
        let path = Path::new(path);
        if path.symlink_metadata().is_err() {
            // `visudo -c` accepts no other mode.
            let mode = if path.starts_with("/etc/sudoers.d") { 0o440 } else { 0o644 };
            replace(path, contents, mode)?;
        }
    }
    Ok(())
}

/// Makes these the variables of every session that starts from now on. If a name repeats, the last wins.
pub fn publish<'a>(variables: impl Iterator<Item = (&'a str, &'a str)>) -> io::Result<()> {
    let variables: Variables =
        variables.filter(|(name, _)| is_shell_name(name) && !SESSION_VARIABLES.contains(name)).collect();
    let directory = Path::new(DIRECTORY);
    replace(&directory.join("profile"), &profile(&variables), 0o644)?;
    replace(&directory.join("sshd_config"), &sshd_config(&variables), 0o644)?;
    let sudo = SudoFiles::new(&variables);
    replace(&directory.join("sudo-environment"), &sudo.environment, 0o440)?;
    replace(&directory.join("sudoers.d/variables"), &sudo.sudoers, 0o440)
}

fn replace(path: &Path, contents: &str, mode: u32) -> io::Result<()> {
    let staged = path.with_file_name(".torpor-new");
    let write = || {
        fs::create_dir_all(path.parent().unwrap_or(path))?;
        let _ = fs::remove_file(&staged);
        File::options()
            .write(true)
            .create_new(true)
            .mode(mode)
            .open(&staged)?
            .write_all(contents.as_bytes())?;
        fs::rename(&staged, path)
    };
    write().doing(format_args!("cannot write {}", path.display()))
}

fn is_shell_name(name: &str) -> bool {
    name.starts_with(|first: char| first.is_ascii_alphabetic() || first == '_')
        && name.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_')
}

/// A script that sets the variables that its shell lacks, so that `exec --env` still overrides them.
fn profile(variables: &Variables) -> String {
    let mut script = String::new();
    for (name, value) in variables {
        let quoted = value.replace('\'', r"'\''");
        if *name != "PATH" {
            script += &format!("[ -n \"${{{name}+set}}\" ] || export {name}='{quoted}'\n");
        } else if *value != DEFAULT_PATH {
            // `/etc/profile` has just replaced the image's.
            script += &format!("export PATH='{quoted}'\n");
        }
    }
    script
}

/// One line, because `sshd` takes only the first `SetEnv`. It has no way to write a line break.
fn sshd_config(variables: &Variables) -> String {
    let mut line = String::from("SetEnv");
    for (name, value) in variables.iter().filter(|(_, value)| !value.contains(['\n', '\r'])) {
        line += &format!(" \"{name}={}\"", value.replace('\\', r"\\").replace('"', "\\\""));
    }
    line + "\n"
}

struct SudoFiles {
    sudoers: String,
    environment: String,
}

impl SudoFiles {
    /// The values come from a file wherever its format allows, so that a caller cannot choose them.
    fn new(variables: &Variables) -> Self {
        let mut sudoers = format!("Defaults env_file={DIRECTORY}/sudo-environment\n");
        let mut environment = String::new();
        for (name, value) in variables.iter().filter(|(name, _)| **name != "PATH") {
            if value.contains(['\n', '\r', '#']) {
                sudoers += &format!("Defaults env_keep += \"{name}\"\n");
            } else {
                environment += &format!("{name}=\"{value}\"\n");
            }
        }
        Self { sudoers, environment }
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_shell_reads_any_value_back_unchanged(value in r#"['"\\$`!#;*\n a-cé]{0,12}"#) {
            let script = profile(&[("VALUE", &*value)].into()) + r#"printf %s "$VALUE""#;
            let output = Command::new("/bin/sh").args(["-c", &script]).env_clear().output().unwrap();
            prop_assert_eq!(output.stdout, value.as_bytes());
        }
    }
}
