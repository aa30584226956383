//! Downloads and unpacks the distribution's packages, as any user and without installing them.
//!
//! apt runs with the host's keys, mirrors and proxies, and with lists of its own. It checks the
//! signature on each list, and each package against its list.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::host::{self, files};
use crate::image::{Progress, tools};
use crate::model::units::MIB;
use crate::model::{Context, Error, Result};

pub const BUSYBOX: &str = "busybox-static";
pub const WITHOUT_APT: &str = "torpor setup --kernel FILE --modules DIRECTORY --busybox FILE";

/// Debian's and Ubuntu's names for the newest kernel for virtual machines.
const KERNELS: [&str; 2] = ["linux-image-cloud-amd64", "linux-image-virtual"];

/// Turns off the host's hooks, which need root, and its other indexes, which are of no use here.
const CONFIGURATION: &str = r#"
#clear APT::Update;
#clear APT::Architectures;
#clear Acquire::IndexTargets::deb::DEP-11;
APT::Architecture "amd64";
APT::Architectures { "amd64"; };
APT::Get::AllowUnauthenticated "false";
Acquire::AllowInsecureRepositories "false";
Acquire::GzipIndexes "false";
Acquire::Languages "none";
Acquire::Retries "2";
Acquire::http::Timeout "30";
Dir::Cache::pkgcache "pkgcache.bin";
Dir::Cache::srcpkgcache "";
"#;

/// Whether `setup` can fetch a kernel and BusyBox by itself on this host.
pub fn can_download() -> bool {
    ["apt-get", "apt-cache", "dpkg-deb"].iter().all(|program| host::find_program(program).is_some())
}

#[derive(Debug, PartialEq, Eq)]
pub struct Package {
    pub name: String,
    pub version: String,
    depends: Vec<String>,
}

pub struct Apt {
    directory: PathBuf,
    /// Whether to read only the sources of the distribution's own release.
    own_sources_only: bool,
    /// What the update said about sources that it could not use.
    update_warning: Option<String>,
}

impl Apt {
    /// Fetches fresh package lists into `directory`.
    pub fn update(directory: PathBuf, progress: Progress) -> Result<Self> {
        if !can_download() {
            return Err(Error::unavailable("this host has no apt to fetch it with").hint(WITHOUT_APT));
        }
        progress("reading the distribution's package lists");
        for part in ["lists/partial", "cache/archives/partial", "sources"] {
            files::create_private_dir(&directory.join(part))?;
        }
        fs::write(directory.join("apt.conf"), CONFIGURATION)?;
        fs::write(directory.join("empty"), "")?;
        let mut apt =
            Self { own_sources_only: copy_own_sources(&directory)?, directory, update_warning: None };
        loop {
            // The status is ignored, because one broken source fails the update and leaves the others'
            // lists good.
            let output = tools::attempt(apt.command("apt-get")?.args(["update", "-qq"]))?;
            let stderr = String::from_utf8_lossy(&output.stderr);
            let warning =
                stderr.lines().find(|line| !line.contains("unsandboxed") && line.get(1..3) == Some(": "));
            apt.update_warning = warning.map(|line| line[3..].to_owned());
            if !apt.own_sources_only || apt.package(BUSYBOX).is_ok() {
                return Ok(apt);
            }
            apt.own_sources_only = false;
        }
    }

    fn command(&self, program: &str) -> Result<Command> {
        let mut places =
            vec![("Dir::State::lists", "lists"), ("Dir::State::status", "empty"), ("Dir::Cache", "cache")];
        if self.own_sources_only {
            places.extend([("Dir::Etc::sourcelist", "empty"), ("Dir::Etc::sourceparts", "sources")]);
        }
        let mut command = tools::command(program)?;
        command.arg("-c").arg(self.directory.join("apt.conf"));
        for (option, place) in places {
            let mut setting = std::ffi::OsString::from(format!("{option}="));
            setting.push(self.directory.join(place));
            command.arg("-o").arg(setting);
        }
        Ok(command)
    }

    pub fn package(&self, name: &str) -> Result<Package> {
        let shown = tools::attempt(self.command("apt-cache")?.args(["show", "--no-all-versions", name]))?;
        parse_package(&String::from_utf8_lossy(&shown.stdout)).ok_or_else(|| {
            let cause = self.update_warning.clone().unwrap_or_else(|| format!("no source has {name}"));
            Error::unavailable(format!("apt says: {cause}"))
                .hint(format!("check the network and apt's sources, or {WITHOUT_APT}"))
        })
    }

    /// The packages that hold the newest kernel and its modules.
    pub fn kernel_packages(&self) -> Result<Vec<Package>> {
        let newest = self.package(KERNELS[0]).or_else(|error| self.package(KERNELS[1]).map_err(|_| error))?;
        let mut packages = Vec::<Package>::new();
        let mut pending = newest.depends;
        while let Some(name) = pending.pop() {
            if is_kernel_part(&name) && packages.iter().all(|package| package.name != name) {
                let package = self.package(&name)?;
                pending.extend(package.depends.iter().cloned());
                packages.push(package);
            }
        }
        Ok(packages)
    }

    pub fn unpack(&self, package: &Package, into: &Path, progress: Progress) -> Result<()> {
        progress(&format!("downloading {} {}", package.name, package.version));
        let downloads = self.directory.join(&package.name);
        files::create_private_dir(&downloads)?;
        tools::run(self.command("apt-get")?.args(["download", "-qq", &package.name]).current_dir(&downloads))
            .map_err(|error| error.hint("check the network, then run torpor setup again"))?;
        for (_, file) in files::entries(&downloads) {
            tools::run(tools::command("dpkg-deb")?.arg("--extract").arg(file).arg(into))?;
        }
        Ok(())
    }
}

fn is_kernel_part(package: &str) -> bool {
    let mut rests = ["image", "binary", "modules", "base"]
        .into_iter()
        .filter_map(|part| package.strip_prefix(&format!("linux-{part}-")));
    rests.any(|rest| rest.starts_with(|c: char| c.is_ascii_digit()))
}

fn field<'a>(stanza: &'a str, name: &str) -> Option<&'a str> {
    let mut fields = stanza.lines().filter_map(|line| line.split_once(':'));
    fields.find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value.trim())
}

fn parse_package(stanza: &str) -> Option<Package> {
    let depends = field(stanza, "Depends").unwrap_or_default().split(',');
    Some(Package {
        name: field(stanza, "Package")?.into(),
        version: field(stanza, "Version")?.into(),
        depends: depends
            .filter_map(|dependency| Some(dependency.split_whitespace().next()?.into()))
            .collect(),
    })
}

/// Copies the host's sources for its own release, and says whether there were any.
fn copy_own_sources(directory: &Path) -> Result<bool> {
    let read = |path: &Path| files::tail(path, MIB).replace('\r', "");
    let release = read(Path::new("/etc/os-release"));
    let codenames =
        release.lines().filter_map(|line| Some(line.split_once("_CODENAME=")?.1.trim_matches('"')));
    let codenames: Vec<&str> = codenames.collect();
    let mut lists = files::entries(Path::new("/etc/apt/sources.list.d"));
    lists.push(("sources.list".into(), "/etc/apt/sources.list".into()));
    let mut found = false;
    for (index, (name, path)) in lists.iter().enumerate() {
        let (extension, kept) = match name.rsplit_once('.') {
            Some((_, "list")) => ("list", own_lines(&read(path), &codenames)),
            Some((_, "sources")) => ("sources", own_stanzas(&read(path), &codenames)),
            _ => continue,
        };
        found |= !kept.is_empty();
        fs::write(directory.join(format!("sources/{index}.{extension}")), kept)
            .context("cannot copy apt's sources")?;
    }
    Ok(found)
}

fn is_own_suite(suite: &str, codenames: &[&str]) -> bool {
    let mut suffixes = codenames.iter().filter_map(|codename| suite.strip_prefix(codename));
    suffixes.any(|suffix| ["", "-updates", "-security"].contains(&suffix))
}

fn own_lines(list: &str, codenames: &[&str]) -> String {
    let own = list.lines().filter_map(|line| {
        let words: Vec<&str> = line.split('#').next()?.split_whitespace().collect();
        let suite = words.iter().position(|word| is_own_suite(word, codenames))?;
        let is_own = suite >= 2 && words[0] == "deb" && words[suite..].contains(&"main");
        is_own.then(|| format!("{} main\n", words[..=suite].join(" ")))
    });
    own.collect()
}

fn own_stanzas(list: &str, codenames: &[&str]) -> String {
    let own = list.split("\n\n").filter_map(|stanza| {
        let words = |name| field(stanza, name).unwrap_or_default().split_whitespace();
        let suites: Vec<&str> = words("Suites").filter(|suite| is_own_suite(suite, codenames)).collect();
        let has = |name, wanted| words(name).any(|word| word == wanted);
        if suites.is_empty() || !has("Components", "main") || !has("Types", "deb") {
            return None;
        }
        let is_replaced =
            |line: &str| ["Types", "Suites", "Components"].iter().any(|name| field(line, name).is_some());
        let rest: Vec<&str> = stanza.lines().filter(|line| !line.is_empty() && !is_replaced(line)).collect();
        Some(format!("Types: deb\nSuites: {}\nComponents: main\n{}\n\n", suites.join(" "), rest.join("\n")))
    });
    own.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_distributions_own_sources_are_read() {
        let lines = "deb [arch=amd64] file:/a noble-updates main universe # ours\ndeb-src file:/a noble main\n\
                     deb file:/b noble stable\n# deb file:/c noble main\ndeb file:/d sdk-noble main\nnonsense";
        assert_eq!(own_lines(lines, &["noble"]), "deb [arch=amd64] file:/a noble-updates main\n");
        let stanzas = "Types: deb deb-src\nURIs: file:/a\nSuites: noble noble-backports\nComponents: main x\n\n\
                       Types: deb\nURIs: file:/b\nSuites: nodistro\nComponents: main\n";
        let kept = "Types: deb\nSuites: noble\nComponents: main\nURIs: file:/a\n\n";
        assert_eq!(own_stanzas(stanzas, &["noble"]), kept);
    }

    #[test]
    fn a_kernel_is_its_image_and_its_usual_modules() {
        let stanza = "Package: a\nVersion: 1\nDepends: kmod, linux-base (>= 4), linux-modules-6.8.0-1-generic, \
                      linux-modules-extra-6.8.0-1-generic, linux-image-6.8.0-1-generic (= 1) | b\n";
        let mut parts = parse_package(stanza).unwrap().depends;
        parts.retain(|package| is_kernel_part(package));
        assert_eq!(parts, ["linux-modules-6.8.0-1-generic", "linux-image-6.8.0-1-generic"]);
    }
}
