//! Loads kernel modules: a few at boot, and the others when the kernel or a program asks for them.
//!
//! The others stay in the initramfs, compressed. They are therefore in every snapshot, and always belong
//! to the kernel that the guest runs, whichever host wakes it. `image::boot::modules` writes them.

use std::ffi::{CString, OsString};
use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::fs::{CWD, FileType, Mode};
use rustix::io::Errno;
use rustix::mount::MountFlags;
use serde::Deserialize;

use crate::{AGENT_PATH, Doing};

const BOOT_SETS: [&str; 3] = ["common", "vsock", "serial"];
const ON_DEMAND: &str = "/run/torpor/modules";
/// The kernel runs this link to the agent when it needs a module.
const KERNELS_MODPROBE: &str = "/run/torpor/modprobe";
const IMAGES_MODPROBE: &str = "/sbin/modprobe";
const MAX_UNPACKED_BYTES: usize = 64 << 20;

const MISC_MAJOR: u32 = 10;
/// Opening one of these loads its driver. Each has a minor number, and the mode that udev would give it.
const MISC_DEVICES: [(&str, u32, u32); 3] =
    [("/dev/fuse", 229, 0o666), ("/dev/net/tun", 200, 0o666), ("/dev/loop-control", 237, 0o660)];
const LOOP_MAJOR: u32 = 7;
const LOOP_DEVICES: u32 = 8;

#[derive(Deserialize)]
struct Index {
    built_in: Vec<String>,
    /// Each comes after those that it needs.
    modules: Vec<Module>,
}

#[derive(Deserialize)]
struct Module {
    name: String,
    /// The other names that the kernel asks for it by. A final `*` matches anything.
    aliases: Vec<String>,
    /// Every module that must be loaded first, directly or not.
    needs: Vec<String>,
    /// Where it is in the unpacked file.
    start: usize,
    end: usize,
}

/// Loads the modules that every guest needs, and those of its channel.
pub fn load_at_boot(channel: &str) -> io::Result<()> {
    for set in BOOT_SETS {
        // A kernel with everything built in has none.
        let Ok(entries) = fs::read_dir(Path::new("/modules").join(set)) else { continue };
        let mut paths: Vec<PathBuf> = entries.flatten().map(|entry| entry.path()).collect();
        paths.sort();
        for path in paths {
            if set == "common" || set == channel {
                let loaded = rustix::system::finit_module(File::open(&path)?, c"", 0);
                unless_declined(loaded).doing(format_args!("cannot load {}", path.display()))?;
            }
            let _ = erase(&path);
        }
    }
    Ok(())
}

/// A module for a CPU feature that is absent declines, and a generic one stands in.
fn unless_declined(loaded: rustix::io::Result<()>) -> rustix::io::Result<()> {
    match loaded {
        Err(Errno::EXIST | Errno::NODEV) => Ok(()),
        loaded => loaded,
    }
}

/// Removes a file of the initramfs. Its pages are zeroed first, or every snapshot would still carry them.
fn erase(path: &Path) -> io::Result<()> {
    let mut file = File::options().write(true).open(path)?;
    io::copy(&mut io::repeat(0).take(file.metadata()?.len()), &mut file)?;
    fs::remove_file(path)
}

/// Has the kernel ask the agent for modules, and makes the devices whose first use loads one.
pub fn offer_on_demand(initramfs: &Path) -> io::Result<()> {
    fs::create_dir_all("/dev/net")?;
    for (path, minor, mode) in MISC_DEVICES {
        make_device(path, FileType::CharacterDevice, rustix::fs::makedev(MISC_MAJOR, minor), mode)?;
    }
    for minor in 0..LOOP_DEVICES {
        let number = rustix::fs::makedev(LOOP_MAJOR, minor);
        make_device(&format!("/dev/loop{minor}"), FileType::BlockDevice, number, 0o660)?;
    }
    fs::create_dir(ON_DEMAND)?;
    rustix::mount::mount_bind(initramfs.join("modules/on-demand"), ON_DEMAND)?;
    rustix::mount::mount_remount(ON_DEMAND, MountFlags::BIND | MountFlags::RDONLY, "")?;
    symlink(AGENT_PATH, KERNELS_MODPROBE)?;
    match fs::write("/proc/sys/kernel/modprobe", KERNELS_MODPROBE) {
        // This kernel takes no modules.
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    }
}

fn make_device(path: &str, kind: FileType, number: u64, mode: u32) -> io::Result<()> {
    match rustix::fs::mknodat(CWD, path, kind, Mode::empty(), number) {
        Ok(()) | Err(Errno::EXIST) => fs::set_permissions(path, Permissions::from_mode(mode)),
        Err(errno) => Err(errno.into()),
    }
}

/// What `modprobe` was asked to load.
#[derive(Debug, Default, PartialEq)]
struct Request {
    names: Vec<String>,
    parameters: Vec<String>,
}

impl Request {
    /// `None` means that the arguments ask for something other than loading modules.
    fn parse(arguments: &[OsString]) -> Option<Self> {
        let mut request = Self::default();
        for word in arguments {
            let word = word.to_str()?;
            match word.strip_prefix('-') {
                Some("-" | "-all" | "-quiet" | "-syslog" | "-use-blacklist" | "-verbose") => {}
                Some(letters) if letters.chars().all(|letter| "abqsv".contains(letter)) => {}
                Some(_) => return None,
                None if word.contains('=') => request.parameters.push(word.into()),
                None => request.names.push(word.replace('-', "_")),
            }
        }
        (!request.names.is_empty()).then_some(request)
    }
}

/// Acts as `modprobe`. What the agent cannot do is left to the image's own.
pub fn modprobe(arguments: &[OsString]) -> io::Result<()> {
    let run_images_own = || Err(Command::new(IMAGES_MODPROBE).args(arguments).exec());
    let Some(request) = Request::parse(arguments) else {
        return run_images_own().doing(format_args!("that needs {IMAGES_MODPROBE}"));
    };
    let index: Index = serde_json::from_slice(&fs::read(Path::new(ON_DEMAND).join("index"))?)?;
    for name in &request.names {
        let mut found = index.modules.iter().filter(|module| module.answers_to(name)).peekable();
        if found.peek().is_none() && !index.built_in.contains(name) && !is_loaded(name) {
            let release = rustix::system::uname().release().to_string_lossy().into_owned();
            let missing =
                format!("there is no module {name}; more can be installed in /lib/modules/{release}");
            if Path::new("/lib/modules").join(release).is_dir() {
                return run_images_own().doing(missing);
            }
            return Err(io::Error::other(missing));
        }
        for module in found {
            index.load(module, &request.parameters.join(" "))?;
        }
    }
    Ok(())
}

fn is_loaded(name: &str) -> bool {
    fs::read(format!("/sys/module/{name}/initstate")).is_ok_and(|state| state == b"live\n")
}

impl Module {
    fn answers_to(&self, name: &str) -> bool {
        let matches = |alias: &String| match alias.strip_suffix('*') {
            Some(prefix) => name.starts_with(prefix),
            None => alias == name,
        };
        self.name == name || self.aliases.iter().any(matches)
    }
}

impl Index {
    fn load(&self, wanted: &Module, parameters: &str) -> io::Result<()> {
        if is_loaded(&wanted.name) {
            return Ok(());
        }
        let packed = fs::read(Path::new(ON_DEMAND).join("modules.zst"))?;
        let size = self.modules.last().map_or(0, |last| last.end.min(MAX_UNPACKED_BYTES));
        let unpacked = zstd::bulk::decompress(&packed, size).doing("cannot unpack the modules")?;
        let load = |module: &Module, parameters: &str| {
            let bytes = unpacked.get(module.start..module.end).unwrap_or_default();
            let loaded = rustix::system::init_module(bytes, &CString::new(parameters)?);
            unless_declined(loaded).doing(format_args!("cannot load {}", module.name))
        };
        for module in &self.modules {
            if wanted.needs.contains(&module.name) && !is_loaded(&module.name) {
                load(module, "")?;
            }
        }
        load(wanted, parameters)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_request_to_load_modules_is_taken_for_one() {
        let parse = |line: &str| Request::parse(&Vec::from_iter(line.split(' ').map(OsString::from)));
        assert_eq!(parse("-q -- char-major-10-229").unwrap().names, ["char_major_10_229"]);
        assert_eq!(parse("-va bridge br_netfilter").unwrap().names, ["bridge", "br_netfilter"]);
        assert_eq!(parse("loop max_part=8").unwrap().parameters, ["max_part=8"]);
        for other in ["-r fuse", "-qn fuse", "--remove fuse", "-q"] {
            assert_eq!(parse(other), None, "{other}");
        }
    }
}
