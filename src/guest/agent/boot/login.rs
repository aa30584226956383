//! Passes the VM's variables to login shells, `sudo` and SSH sessions, each of which clears its environment.
//!
//! The values may be secret, so they are written only under `/run`, which is in memory. The disk gets only
//! the files in `drop_ins`, which point there.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use crate::system_file;
use crate::user::DEFAULT_PATH;

const DIRECTORY: &str = "/run/torpor/login";

/// These describe one session, so its own program sets them.
const SESSION_VARIABLES: [&str; 7] = ["HOME", "LOGNAME", "MAIL", "PWD", "SHELL", "TERM", "USER"];

type Variables<'a> = BTreeMap<&'a str, &'a str>;

/// Makes these the variables of every session that starts from now on. If a name repeats, the last wins.
pub fn publish<'a>(variables: impl Iterator<Item = (&'a str, &'a str)>) -> io::Result<()> {
    let variables: Variables =
        variables.filter(|(name, _)| is_shell_name(name) && !SESSION_VARIABLES.contains(name)).collect();
    let write = |name: &str, text: &str, mode: u32| {
        system_file::replace(&Path::new(DIRECTORY).join(name), text.as_bytes(), mode, None)
    };
    let sudo = SudoFiles::new(&variables);
    write("profile", &profile(&variables), 0o644)?;
    write("sshd_config", &sshd_config(&variables), 0o644)?;
    write("sudo-environment", &sudo.environment, 0o440)?;
    write("sudoers.d/variables", &sudo.sudoers, 0o440)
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
