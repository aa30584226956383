//! This host as the other layers need it: paths, files, processes and clocks.

mod cgroup;
pub mod contexts;
pub mod digest;
pub mod disk_usage;
pub mod facts;
pub mod failpoint;
pub mod files;
pub mod heap;
pub mod mapping;
pub mod pace;
pub mod packages;
pub mod requester;
pub mod settings;
pub mod socket;
pub mod sparse;
pub mod terminal;
pub mod userfault;

use std::time::{Duration, SystemTime};

use rustix::time::{ClockId, clock_gettime};

use crate::model::retention::Reading;
use crate::model::{Result, Timestamp};

pub fn now() -> Timestamp {
    SystemTime::now().into()
}

/// Reads the clocks from which the fleet's steady clock is worked out.
pub fn read_clocks() -> Reading {
    let uptime = Duration::try_from(clock_gettime(ClockId::Boottime)).unwrap_or_default();
    Reading { boot: facts::BOOT_ID.clone(), uptime, date: now() }
}

/// Returns random bytes from the kernel's generator.
pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    let mut filled = 0;
    while filled < N {
        // The call fails only when a signal interrupts it.
        let flags = rustix::rand::GetRandomFlags::empty();
        filled += rustix::rand::getrandom(&mut bytes[filled..], flags).unwrap_or(0);
    }
    bytes
}

/// Runs disk- or CPU-bound work where it cannot stall the runtime.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await?
}

/// Runs `work` on a task of its own, so that it is finished even if the caller goes away.
pub async fn finish<T: Send + 'static>(work: impl Future<Output = Result<T>> + Send + 'static) -> Result<T> {
    tokio::spawn(requester::on_behalf_of(requester::current(), work)).await?
}

/// Finds a program on `PATH`, or in the system directories that an ordinary user's `PATH` lacks.
pub fn find_program(name: &str) -> Option<std::path::PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let directories = std::env::split_paths(&path).chain(["/usr/sbin".into(), "/sbin".into()]);
    let is_runnable = |file: &std::path::PathBuf| {
        file.is_file() && rustix::fs::access(file, rustix::fs::Access::EXEC_OK).is_ok()
    };
    directories
        .filter(|directory| directory.is_absolute())
        .map(|directory| directory.join(name))
        .find(is_runnable)
}
