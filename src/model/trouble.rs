//! Why a VM needs attention, in words. The console, `ls` and filters all take it from here.

use std::time::Duration;

use super::units::{DAY, Size, countdown};
use super::{Health, Timestamp, Vm, VmState, percent, text, word_enum};

/// A deadline needs attention when it is this near.
pub const DEADLINE_NOTICE: Duration = DAY;
/// How long an OOM kill needs attention.
pub const OOM_NOTICE: Duration = DAY;

word_enum! {
    /// The most urgent first.
    TroubleKind {
        Failed = "failed",
        Blocked = "blocked",
        Disk = "disk",
        Oom = "oom",
        Crashed = "crashed",
        Memory = "memory",
        Cpu = "cpu",
        Expiring = "expiring",
        Warning = "warning",
    }
}

/// Its texts are raw: escape them before showing them.
#[derive(Debug, Clone, PartialEq)]
pub struct Trouble {
    pub kind: TroubleKind,
    /// A few words, for a row of a table.
    pub brief: String,
    /// The cause, as a sentence.
    pub cause: String,
}

/// The kinds of trouble that a VM is in, the most urgent first. This words nothing, so it is cheap.
pub fn kinds(vm: &Vm, now: Timestamp) -> impl Iterator<Item = TroubleKind> {
    TroubleKind::ALL.iter().copied().filter(move |kind| applies(*kind, vm, now))
}

pub fn troubles(vm: &Vm, now: Timestamp) -> impl Iterator<Item = Trouble> {
    kinds(vm, now).filter_map(move |kind| describe(kind, vm, now))
}

/// When the VM next loses something if it is left alone: its expiry or, once it has expired, its deletion.
pub fn deadline(vm: &Vm) -> Option<Timestamp> {
    // A VM that renews itself has a warning once that has failed.
    let will_renew = vm.renew && vm.warnings.is_empty();
    match vm.state {
        VmState::Hibernated if vm.pinned.is_none() && !will_renew => vm.expires_at,
        VmState::Expired => vm.deletes_at,
        _ => None,
    }
}

/// The next time at which the passing of time alone changes the kinds of trouble that the VM is in.
pub fn next_change(vm: &Vm, now: Timestamp) -> Option<Timestamp> {
    let deadline_nears = deadline(vm).map(|at| at.before(DEADLINE_NOTICE));
    let oom_lapses = last_own_oom_kill(vm).map(|at| at + OOM_NOTICE);
    deadline_nears.into_iter().chain(oom_lapses).filter(|at| *at > now).min()
}

/// A fork remembers the kills of its parent, which are not its own trouble.
fn last_own_oom_kill(vm: &Vm) -> Option<Timestamp> {
    Some(vm.health.as_ref()?.last_oom_kill.as_ref()?.at).filter(|at| *at >= vm.created_at)
}

fn applies(kind: TroubleKind, vm: &Vm, now: Timestamp) -> bool {
    let is_given_up = matches!(vm.state, VmState::Expired | VmState::Removed);
    let health = vm.health.as_deref();
    match kind {
        TroubleKind::Expiring => deadline(vm).is_some_and(|at| at <= now + DEADLINE_NOTICE),
        _ if is_given_up => false,
        TroubleKind::Failed => vm.state == VmState::Failed,
        TroubleKind::Blocked => vm.blocked.is_some(),
        TroubleKind::Disk => health.is_some_and(Health::is_disk_nearly_full),
        TroubleKind::Oom => last_own_oom_kill(vm).is_some_and(|at| now < at + OOM_NOTICE),
        TroubleKind::Crashed => vm.main.is_some_and(|main| {
            main.has_crashed() && main.last_exit.is_some_and(|exit| exit.at >= vm.created_at)
        }),
        TroubleKind::Memory => health.is_some_and(Health::is_memory_nearly_full),
        TroubleKind::Cpu => health.is_some_and(Health::is_busy_for_long),
        // A failed wake check is among the warnings too.
        TroubleKind::Warning => vm.warnings.len() > usize::from(vm.blocked.is_some()),
    }
}

fn describe(kind: TroubleKind, vm: &Vm, now: Timestamp) -> Option<Trouble> {
    let health = vm.health.as_deref();
    let (brief, cause) = match kind {
        TroubleKind::Failed => {
            let reason = vm.reason.as_deref().unwrap_or("no reason was recorded");
            (reason.to_owned(), format!("It has failed: {reason}."))
        }
        TroubleKind::Blocked => {
            let reason = vm.blocked.as_ref()?;
            (reason.clone(), format!("It takes no work: {reason}."))
        }
        TroubleKind::Disk => {
            (format!("disk {:.0}% full", health?.disk_percent()), format!("Its {}.", disk_fullness(health?)))
        }
        TroubleKind::Oom => {
            let health = health?;
            let kill = health.last_oom_kill.as_ref()?;
            let program = kill.program.as_deref().unwrap_or("a process");
            let cause = format!(
                "It ran out of its {} of memory at {}, and its kernel killed {program}: {} since it booted.",
                Size(health.memory_bytes),
                kill.at,
                text::count(health.oom_kills as usize, "OOM kill"),
            );
            (format!("out of memory: {program} was killed"), cause)
        }
        TroubleKind::Crashed => {
            let exit = vm.main?.last_exit?;
            (
                format!("main command exited with {}", exit.status),
                format!("Its main command exited with status {} at {}.", exit.status, exit.at),
            )
        }
        TroubleKind::Memory => {
            let health = health?;
            let (used, size) = (Size(health.memory_used_bytes), Size(health.memory_bytes));
            (
                format!("memory {:.0}% full", health.memory_percent()),
                format!("It uses {used} of its {size} of memory."),
            )
        }
        TroubleKind::Cpu => {
            let program = health?.busiest.as_deref().unwrap_or("its workload");
            (
                format!("CPU busy with {program}"),
                format!("It has kept a CPU busy since {}, mostly with {program}.", health?.busy_since?),
            )
        }
        TroubleKind::Expiring => {
            let at = deadline(vm)?;
            let left = countdown(at.since(now));
            if vm.state == VmState::Expired {
                (format!("deleted in {left}"), format!("It has expired, and is deleted for good at {at}."))
            } else {
                let cause = format!(
                    "It expires at {at}, when it will have slept for its retention of {}.",
                    vm.retain
                );
                (format!("expires in {left}"), cause)
            }
        }
        TroubleKind::Warning => {
            (vm.warnings.last()?.clone(), format!("Warning: {}.", vm.warnings.join("; ")))
        }
    };
    Some(Trouble { kind, brief, cause })
}

/// As in "its disk is 97% full: 62 MiB of 64 MiB", without the first word.
pub fn disk_fullness(health: &Health) -> String {
    let fullness = health.disk_percent();
    if fullness > percent(health.disk_used_bytes, health.disk_bytes) {
        format!("disk has used {fullness:.0}% of its inodes: {} of {}", health.inodes_used, health.inodes)
    } else {
        format!(
            "disk is {fullness:.0}% full: {} of {}",
            Size(health.disk_used_bytes),
            Size(health.disk_bytes)
        )
    }
}
