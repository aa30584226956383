//! The image's defaults for commands, and the user that they name.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

use serde::Deserialize;

use crate::Doing;

pub const WORKSPACE: &str = "/workspace";
pub const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const IMAGE_FILE: &str = "/.torpor/image.json";

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Image {
    /// Each entry is `NAME=value`. If a name repeats, the last entry wins.
    pub env: Vec<String>,
    workdir: Option<String>,
    user: Option<String>,
}

#[derive(Debug, PartialEq)]
pub struct User {
    /// Its number, if it has no account.
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub home: String,
}

impl Image {
    pub fn load() -> io::Result<Self> {
        match fs::read(IMAGE_FILE) {
            Ok(bytes) => serde_json::from_slice(&bytes).doing(format_args!("cannot read {IMAGE_FILE}")),
            Err(_) => Ok(Self::default()),
        }
    }

    pub fn directory(&self) -> &str {
        self.workdir.as_deref().filter(|directory| !directory.is_empty()).unwrap_or(WORKSPACE)
    }

    pub fn path(&self) -> &str {
        self.env.iter().rev().find_map(|pair| pair.strip_prefix("PATH=")).unwrap_or(DEFAULT_PATH)
    }

    /// The image's user if it names one, and otherwise `user`, whom E2B's clients expect, if there is one.
    pub fn user_of_jobs(&self) -> io::Result<User> {
        match self.user.as_deref() {
            None | Some("") => User::look_up("user").or_else(|_| self.user()),
            Some(_) => self.user(),
        }
    }

    /// The absolute form of a job's path. It starts in the image's working directory, or else in the user's home.
    pub fn path_for(&self, user: &User, path: &Path) -> PathBuf {
        let workdir = self.workdir.as_deref().filter(|directory| !directory.is_empty());
        let joined = match path.strip_prefix("~") {
            Ok(in_home) => Path::new(&user.home).join(in_home),
            Err(_) => Path::new(workdir.unwrap_or(&user.home)).join(path),
        };
        joined.components().collect()
    }

    pub fn user(&self) -> io::Result<User> {
        User::look_up(self.user.as_deref().filter(|user| !user.is_empty()).unwrap_or("0"))
    }
}

impl User {
    /// Resolves `USER[:GROUP]` from the account files, because a static binary cannot use the image's
    /// name service.
    pub fn look_up(spec: &str) -> io::Result<Self> {
        let read = |path| {
            let mut bytes = Vec::with_capacity(4096);
            // Reading through `take` saves the system calls that ask for the file's size.
            let _ = fs::File::open(path)
                .and_then(|file| io::Read::read_to_end(&mut io::Read::take(file, u64::MAX), &mut bytes));
            String::from_utf8(bytes)
                .unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned())
        };
        Self::resolve(spec, &read("/etc/passwd"), &read("/etc/group"))
    }

    fn resolve(spec: &str, passwd: &str, groups: &str) -> io::Result<Self> {
        let (name, group) = spec.split_once(':').unwrap_or((spec, ""));
        let missing =
            |what, name, file| io::Error::other(format!("there is no {what} {name} in the guest's {file}"));
        let number = |name: &str| if name == "root" { Some(0) } else { name.parse::<u32>().ok() };
        let account = rows(passwd, 6).find(|row| row[0] == name || row[2] == name);
        let uid = account.as_ref().map_or(number(name), |row| row[2].parse().ok());
        let uid = uid.ok_or_else(|| missing("user", name, "/etc/passwd"))?;
        let home = account.as_ref().map_or(if uid == 0 { "/root" } else { "/" }, |row| row[5]).into();
        let name = account.as_ref().map_or(name, |row| row[0]).to_owned();
        if !group.is_empty() {
            let gid =
                rows(groups, 3).find(|row| row[0] == group).map_or(number(group), |row| row[2].parse().ok());
            let gid = gid.ok_or_else(|| missing("group", group, "/etc/group"))?;
            return Ok(Self { name, uid, gid, groups: vec![gid], home });
        }
        let gid = account.as_ref().and_then(|row| row[3].parse().ok()).unwrap_or(0);
        let is_member = |members: &str| {
            account.as_ref().is_some_and(|row| members.split(',').any(|member| member == row[0]))
        };
        let others = rows(groups, 4).filter(|row| is_member(row[3])).filter_map(|row| row[2].parse().ok());
        let groups = [gid].into_iter().chain(others.filter(|other| *other != gid)).collect();
        Ok(Self { name, uid, gid, groups, home })
    }
}

/// The names in `/etc/passwd` or `/etc/group`, each cut to the length that Linux allows one.
pub fn names_by_id(file: &str) -> HashMap<u32, String> {
    let table = fs::read(file).unwrap_or_default();
    let table = String::from_utf8_lossy(&table);
    let accounts =
        rows(&table, 3).filter_map(|row| Some((row[2].parse().ok()?, row[0].chars().take(32).collect())));
    // The first account with an id is the one that names it.
    Vec::from_iter(accounts).into_iter().rev().collect()
}

fn rows(table: &str, fields: usize) -> impl Iterator<Item = Vec<&str>> {
    table.lines().map(|line| line.split(':').collect::<Vec<_>>()).filter(move |row| row.len() >= fields)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve(spec: &str) -> io::Result<(u32, u32, Vec<u32>, String)> {
        let passwd = "broken\nroot:x:0:0::/root:/bin/sh\napp:x:1000:100::/home/app:/bin/sh\n";
        let user = User::resolve(spec, passwd, "users:x:100:app\nsudo:x:27:other,app\nstaff:x:50:\n")?;
        Ok((user.uid, user.gid, user.groups, user.home))
    }

    #[test]
    fn a_user_resolves_as_in_a_container() {
        assert_eq!(resolve("app").unwrap(), (1000, 100, vec![100, 27], "/home/app".into()));
        assert_eq!(resolve("1000").unwrap(), resolve("app").unwrap());
        assert_eq!(resolve("app:staff").unwrap(), (1000, 50, vec![50], "/home/app".into()));
        assert_eq!(resolve("7").unwrap(), (7, 0, vec![0], "/".into()));
        assert_eq!(resolve("7:8").unwrap(), (7, 8, vec![8], "/".into()));
    }

    #[test]
    fn an_unknown_name_is_never_taken_for_root() {
        assert!(resolve("ghost").is_err());
        assert!(resolve("app:ghosts").is_err());
    }
}
