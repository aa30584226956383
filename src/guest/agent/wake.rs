//! Makes a woken guest's clock, randomness, identity and credentials current.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use rustix::time::{ClockId, Timespec};

use crate::user::Image;
use crate::wire::{self, Check, Clock, Hooks, Moment};
use crate::{Doing, checked, system_file};

const RNDADDENTROPY: u32 = 0x4008_5203;
const RNDRESEEDCRNG: u32 = 0x5207;
const CREDENTIALS: &str = "/run/torpor/credentials";
/// The id is kept on the disk, so that a reboot is not taken for a fork.
const VM_ID_FILE: &str = "/.torpor/vm-id";
const HOSTS_MARK: &str = "# torpor";

pub fn uptime_ms() -> u64 {
    let now = rustix::time::clock_gettime(ClockId::Monotonic);
    now.tv_sec as u64 * 1000 + now.tv_nsec as u64 / 1_000_000
}

pub fn check(name: &str, work: impl FnOnce() -> io::Result<String>) -> Check {
    let started = std::time::Instant::now();
    let outcome = work();
    Check {
        name: name.into(),
        ok: outcome.is_ok(),
        detail: outcome.unwrap_or_else(|error| error.to_string()),
        micros: Some(started.elapsed().as_micros() as u64),
    }
}

pub fn set_clock(clock: Clock) -> io::Result<String> {
    const BILLION: u64 = 1_000_000_000;
    let time = Timespec { tv_sec: (clock.unix_ns / BILLION) as _, tv_nsec: (clock.unix_ns % BILLION) as _ };
    let behind = time.tv_sec - rustix::time::clock_gettime(ClockId::Realtime).tv_sec;
    rustix::time::clock_settime(ClockId::Realtime, time).doing("cannot set the clock")?;
    Ok(format!("set to the host's time ({behind:+} s)"))
}

/// For a clock that cannot be set, because it is the host's own.
pub fn check_clock(clock: Clock) -> io::Result<String> {
    let now = rustix::time::clock_gettime(ClockId::Realtime).tv_sec;
    let behind = (clock.unix_ns / 1_000_000_000) as i64 - now;
    // The host's time was read before it was sent, so the guest's may well be later.
    if behind > 1 {
        return Err(io::Error::other(format!(
            "the clock is {behind} s behind the host's, and cannot be set"
        )));
    }
    Ok("follows the host's".into())
}

/// Mixes the host's entropy into the kernel's generator through `device`, which is `/dev/urandom`.
pub fn reseed(device: &File, entropy: &str) -> io::Result<String> {
    #[repr(C)]
    struct Pool {
        bits: i32,
        size: i32,
        bytes: [u8; 32],
    }
    let bytes =
        *decode_hex(entropy)?.first_chunk().ok_or_else(|| io::Error::other("the host sent too little"))?;
    let pool = Pool { bits: 256, size: 32, bytes };
    // SAFETY: the ioctl reads the two counts and then `size` bytes, all within `pool`.
    checked(unsafe { libc::ioctl(device.as_raw_fd(), RNDADDENTROPY as _, &pool) })
        .doing("cannot add entropy")?;
    // SAFETY: this ioctl takes no argument.
    checked(unsafe { libc::ioctl(device.as_raw_fd(), RNDRESEEDCRNG as _, 0) }).doing("cannot reseed")?;
    Ok("reseeded with 256 bits from the host".into())
}

fn decode_hex(text: &str) -> io::Result<Vec<u8>> {
    let digit = |digit: u8| char::from(digit).to_digit(16);
    let bytes =
        text.as_bytes().chunks(2).map(|pair| Some((digit(pair[0])? * 16 + digit(*pair.get(1)?)?) as u8));
    bytes.collect::<Option<_>>().ok_or_else(|| io::Error::other("the host sent malformed bytes"))
}

#[derive(Default)]
pub struct Identity {
    vm_id: Option<String>,
    hostname: String,
    /// Whether this guest is a fork whose wake hooks have not passed yet.
    pub forked: bool,
}

impl Identity {
    /// Takes on the id and hostname that the host sent. It touches the disk only when something changed.
    pub fn update(&mut self, vm_id: &str, hostname: &str) -> io::Result<String> {
        rustix::system::sethostname(hostname.as_bytes()).doing("cannot set the hostname")?;
        if self.vm_id.is_none() {
            self.vm_id = fs::read_to_string(VM_ID_FILE).ok();
        }
        let is_new = self.vm_id.as_deref() != Some(vm_id);
        self.forked |= is_new && self.vm_id.is_some();
        if self.hostname != hostname {
            system_file::write("/etc/hostname", &format!("{hostname}\n"))?;
            system_file::write(
                "/etc/hosts",
                &hosts(&fs::read_to_string("/etc/hosts").unwrap_or_default(), hostname),
            )?;
            self.hostname = hostname.into();
        }
        if !is_new {
            return Ok(format!("{hostname}, unchanged"));
        }
        let mut random = [0; 16];
        File::open("/dev/urandom")?.read_exact(&mut random)?;
        system_file::write("/etc/machine-id", &format!("{:032x}\n", u128::from_le_bytes(random)))?;
        system_file::write(VM_ID_FILE, vm_id)?;
        self.vm_id = Some(vm_id.into());
        Ok(format!("{hostname}, with a new machine id"))
    }

    pub fn hooks(&mut self, moment: Moment) -> Hooks {
        let mut names = Vec::new();
        if let Ok(entries) = fs::read_dir(moment.hook_directory()) {
            let is_program =
                |metadata: fs::Metadata| metadata.is_file() && metadata.permissions().mode() & 0o111 != 0;
            let programs = entries.flatten().filter(|entry| fs::metadata(entry.path()).is_ok_and(is_program));
            names.extend(programs.filter_map(|entry| entry.file_name().into_string().ok()));
            names.retain(|name| wire::is_file_name(name) && !name.ends_with('~'));
            names.sort();
            // One too many tells the host that there are too many.
            names.truncate(wire::MAX_HOOKS + 1);
        }
        if moment == Moment::Wake && names.is_empty() {
            self.forked = false;
        }
        Hooks { names, forked: self.forked && moment == Moment::Wake, hostname: self.hostname.clone() }
    }
}

/// The new `/etc/hosts`, which must hold the guest's own names, or the resolver would send them to the
/// host. Other lines are kept.
fn hosts(old: &str, hostname: &str) -> String {
    let mut new = format!("127.0.0.1 localhost {hostname} {HOSTS_MARK}\n");
    new.extend(old.lines().filter(|line| !line.ends_with(HOSTS_MARK)).flat_map(|line| [line, "\n"]));
    new
}

/// Makes the credentials directory hold exactly `credentials`. `had_any` records whether this guest was
/// ever given one, so that the wakes of all other guests skip the directory.
pub fn install_credentials(
    credentials: &BTreeMap<String, String>,
    image: &Image,
    had_any: &mut bool,
) -> io::Result<String> {
    if !credentials.is_empty() {
        *had_any = true;
        let user = image.user()?;
        for (name, secret) in credentials.iter().filter(|(name, _)| wire::is_file_name(name)) {
            system_file::replace(
                &Path::new(CREDENTIALS).join(name),
                &decode_hex(secret)?,
                0o600,
                Some((user.uid, user.gid)),
            )?;
        }
    }
    if *had_any && let Ok(entries) = fs::read_dir(CREDENTIALS) {
        for entry in entries.flatten() {
            if !entry.file_name().to_str().is_some_and(|name| credentials.contains_key(name)) {
                let path = entry.path();
                let removed = fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path));
                removed.doing(format_args!("cannot remove {}", path.display()))?;
            }
        }
    }
    Ok(format!("{} in {CREDENTIALS}", credentials.len()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fork_replaces_its_parents_name_in_hosts_and_keeps_the_rest() {
        let parent = hosts("10.0.0.1 db", "parent");
        assert_eq!(hosts(&parent, "child"), "127.0.0.1 localhost child # torpor\n10.0.0.1 db\n");
    }
}
