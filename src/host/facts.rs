//! Facts about this host: its boot, kernel, processor and memory.

use std::sync::{LazyLock, OnceLock};

use procfs::{CpuInfo, Current};
use sysinfo::{MemoryRefreshKind, System};

use super::cgroup;
use crate::model::{Error, Result};

/// An id that differs after every start of the host.
pub static BOOT_ID: LazyLock<String> =
    LazyLock::new(|| procfs::sys::kernel::random::boot_id().unwrap_or_default());

pub static CPU: LazyLock<Cpu> =
    LazyLock::new(|| CpuInfo::current().map(|info| Cpu::first_of(&info)).unwrap_or_default());

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Cpu {
    pub vendor: String,
    pub model: String,
    /// The flags of only those instruction sets that a guest may have chosen its code paths by.
    pub instruction_sets: Vec<String>,
    pub has_virtualisation: bool,
    pub khz: Option<u64>,
}

impl Cpu {
    fn first_of(info: &CpuInfo) -> Self {
        const INSTRUCTION_SETS: [&str; 19] = [
            "sse", "ssse", "avx", "amx", "aes", "vaes", "fma", "f16c", "bmi", "adx", "sha_ni", "xsave",
            "gfni", "pclmul", "vpclmul", "popcnt", "movbe", "rdrand", "rdseed",
        ];
        let field = |name: &str| info.get_field(0, name).unwrap_or_default();
        let flags = || field("flags").split(' ');
        Self {
            vendor: field("vendor_id").into(),
            model: field("model name").into(),
            instruction_sets: flags()
                .filter(|flag| INSTRUCTION_SETS.iter().any(|set| flag.starts_with(set)))
                .map(String::from)
                .collect(),
            has_virtualisation: flags().any(|flag| flag == "vmx" || flag == "svm"),
            // The kernel derives this from the time-stamp counter's rate, which frequency scaling leaves
            // alone.
            khz: field("bogomips").parse::<f64>().ok().map(|bogomips| (bogomips * 500.0) as u64),
        }
    }
}

pub fn kernel_release() -> String {
    System::kernel_version().unwrap_or_default()
}

static NODE_NAME: std::sync::OnceLock<String> = std::sync::OnceLock::new();

/// In a pod, the system's host name is the pod's and changes with it. From now on the node's stands in for it.
pub fn set_node_name(name: &str) {
    NODE_NAME.get_or_init(|| name.into());
}

/// Absent unless this process is a node of a cluster.
pub fn node_name() -> Option<&'static str> {
    NODE_NAME.get().map(String::as_str)
}

pub fn host_name() -> String {
    node_name().map_or_else(|| System::host_name().unwrap_or_default(), String::from)
}

#[derive(Debug, Clone, Copy)]
pub struct Memory {
    pub total: u64,
    pub available: u64,
}

/// The host's memory, or less if a control group allows less.
pub fn memory() -> Result<Memory> {
    static GROUPS: OnceLock<Vec<cgroup::Group>> = OnceLock::new();
    let mut system =
        System::new().map_err(|error| Error::failed(format!("cannot read the host's memory: {error}")))?;
    system.refresh_memory_specifics(MemoryRefreshKind::nothing().with_ram());
    let host = Memory { total: system.total_memory(), available: system.available_memory() };
    let groups = GROUPS.get_or_init(|| {
        let membership = procfs::process::Process::myself().and_then(|process| process.cgroups());
        let membership = membership.map(|groups| groups.0).unwrap_or_default();
        cgroup::limiting_groups("/sys/fs/cgroup".as_ref(), &membership, host.total)
    });
    let mut least = host;
    for group in groups.iter().filter_map(cgroup::Group::memory) {
        least.total = least.total.min(group.total);
        least.available = least.available.min(group.available);
    }
    Ok(least)
}

/// Why KVM cannot run guests here, as far as can be told without booting one.
pub fn kvm_obstacle() -> Option<Error> {
    if !CPU.has_virtualisation {
        let error = Error::unavailable("this processor offers no hardware virtualisation (vmx or svm)");
        return Some(
            error.hint("turn it on in the firmware, or turn on nested virtualisation if this host is a VM"),
        );
    }
    let error = std::fs::OpenOptions::new().read(true).write(true).open("/dev/kvm").err()?;
    Some(Error::unavailable(format!("cannot open /dev/kvm: {error}")).hint(match error.kind() {
        std::io::ErrorKind::PermissionDenied => "sudo usermod -aG kvm $USER, then log in again",
        _ => "sudo modprobe kvm_intel, or kvm_amd",
    }))
}

/// A user's login name, or their number if they have none.
pub fn user_name(uid: u32) -> String {
    let mut buffer = [0; 4096];
    let mut entry = std::mem::MaybeUninit::<libc::passwd>::uninit();
    let mut found = std::ptr::null_mut();
    // SAFETY: every pointer is to a live local of the stated size. When `found` is set it points at
    // `entry`, whose name is a terminated string inside `buffer`.
    unsafe {
        libc::getpwuid_r(uid, entry.as_mut_ptr(), buffer.as_mut_ptr(), buffer.len(), &mut found);
        match found.as_ref() {
            Some(entry) => std::ffi::CStr::from_ptr(entry.pw_name).to_string_lossy().into_owned(),
            None => format!("uid {uid}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_processor_without_svm_or_vmx_has_no_virtualisation() {
        let cpuinfo = "processor\t: 0\nvendor_id\t: AuthenticAMD\nflags\t\t: fpu sse2 svm_lock avx2\nbogomips\t: 5200.00\n";
        let cpu = Cpu::first_of(&procfs::FromRead::from_read(cpuinfo.as_bytes()).unwrap());
        assert!(!cpu.has_virtualisation);
        assert_eq!((cpu.instruction_sets, cpu.khz), (vec!["sse2".into(), "avx2".into()], Some(2_600_000)));
    }
}
