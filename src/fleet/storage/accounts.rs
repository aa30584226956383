//! Accounts for every byte of the home, and works out what would free the most.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

use crate::fleet::shared::Shared;
use crate::host::digest::Digest;
use crate::host::disk_usage::DiskUsage;
use crate::host::files;
use crate::model::units::MIB;
use crate::model::{DiskPart, DiskReport, FullName, Result, Saving, VmId, VmState};
use crate::store::Part;

const SAVINGS_SHOWN: usize = 5;
/// A report is reused for this many times as long as it took, so that clients cannot keep a core walking.
const REUSE_FACTOR: u32 = 10;

pub struct DiskAccounts {
    shared: Arc<Shared>,
    /// The latest report, and until when it may be reused.
    latest: Mutex<Option<(DiskReport, Instant)>>,
}

/// What one VM could give up.
struct Holdings {
    id: VmId,
    name: FullName,
    state: VmState,
    head: Option<Digest>,
    has_older_snapshots: bool,
}

impl DiskAccounts {
    pub fn new(shared: Arc<Shared>) -> Self {
        Self { shared, latest: Mutex::default() }
    }

    /// This call blocks.
    pub fn report(&self) -> Result<DiskReport> {
        let mut latest = self.latest.lock();
        let began = Instant::now();
        if let Some((report, _)) = latest.as_ref().filter(|(_, until)| began < *until) {
            return Ok(report.clone());
        }
        let report = self.measure()?;
        *latest = Some((report.clone(), Instant::now() + began.elapsed() * REUSE_FACTOR));
        Ok(report)
    }

    fn measure(&self) -> Result<DiskReport> {
        let home = &self.shared.settings().home;
        let mut usage = DiskUsage::default();
        let mut parts = BTreeMap::from([(part_name(""), files::allocated_bytes(home))]);
        let mut directories = HashMap::new();
        // In order of name a VM's directory comes after the artifacts and the store, whose files it links to.
        let mut entries = files::list(home)?;
        entries.sort_by_key(|(name, _)| (name == "vms", name.clone()));
        for (name, path) in entries {
            let part = parts.entry(part_name(&name)).or_default();
            if path != self.shared.vms_directory() {
                *part += usage.measure(&path);
                continue;
            }
            *part += files::allocated_bytes(&path);
            for (id, directory) in files::entries(&path) {
                let bytes = usage.measure(&directory);
                *part += bytes;
                directories.insert(id, bytes);
            }
        }
        let mut parts =
            Vec::from_iter(parts.into_iter().map(|(name, bytes)| DiskPart { name: name.into(), bytes }));
        parts.sort_by_key(|part| std::cmp::Reverse(part.bytes));
        Ok(DiskReport {
            home_bytes: parts.iter().map(|part| part.bytes).sum(),
            free_bytes: files::free_bytes(home)?,
            parts,
            savings: self.savings(&directories),
        })
    }

    /// `directories` has the size of each VM's own directory, by its id.
    fn savings(&self, directories: &HashMap<String, u64>) -> Vec<Saving> {
        let candidates = self.shared.registry.collect(|entry| {
            let record = &entry.record;
            let is_spared = record.schedule.held || entry.pin().is_some() || record.temporary.is_some();
            (!is_spared && !record.is_away()).then(|| Holdings {
                id: record.id.clone(),
                name: record.full_name(),
                state: record.state(),
                head: entry.head().map(|head| head.manifest),
                has_older_snapshots: entry.snapshots().nth(1).is_some(),
            })
        });
        let mut savings = Vec::new();
        for vm in candidates {
            let directory_bytes = directories.get(vm.id.as_str()).copied().unwrap_or(0);
            self.add_savings(&vm, directory_bytes, &mut savings);
        }
        savings.sort_by_key(|saving| std::cmp::Reverse(saving.bytes));
        savings.truncate(SAVINGS_SHOWN);
        savings
    }

    fn add_savings(&self, vm: &Holdings, directory_bytes: u64, savings: &mut Vec<Saving>) {
        let Holdings { id, name, state, .. } = vm;
        let registry = &self.shared.registry;
        let stored_bytes = registry.vm_stored_bytes(id);
        let warm_bytes = vm.head.map_or(0, |head| self.own_warm_bytes(&head));
        let mut offer = |bytes: u64, what: std::fmt::Arguments, command: std::fmt::Arguments| {
            if bytes >= MIB {
                savings.push(Saving { bytes, what: what.to_string(), command: command.to_string() });
            }
        };
        if *state == VmState::Hibernated {
            offer(
                warm_bytes,
                format_args!("the warm copy of {name}"),
                format_args!("torpor hibernate --cold {name}"),
            );
        }
        if vm.has_older_snapshots && *state != VmState::Removed {
            let snapshots = registry.snapshots(&id.clone().into()).unwrap_or_default();
            let older =
                snapshots.iter().filter(|snapshot| !snapshot.latest).map(|snapshot| snapshot.stored_bytes);
            offer(
                older.sum(),
                format_args!("the older snapshots of {name}"),
                format_args!("torpor prune --keep 1 --vm {name}"),
            );
        }
        // Destroying a VM that is at work is no way to save space.
        if *state == VmState::Running {
            return;
        }
        // A removed VM may have lost its name to another.
        let target = if *state == VmState::Removed { id.to_string() } else { name.to_string() };
        let bytes = stored_bytes + warm_bytes + directory_bytes;
        offer(
            bytes,
            format_args!("all of {name}, which is {state}"),
            format_args!("torpor rm --purge {target}"),
        );
    }

    /// The size of a warm copy that only one VM has a use for.
    fn own_warm_bytes(&self, head: &Digest) -> u64 {
        let heads = self.shared.registry.heads(head);
        if heads.asleep + heads.running > 1 {
            return 0;
        }
        let Some(warm) = self.shared.store.warm.find(head) else { return 0 };
        Part::ALL.iter().map(|&part| files::allocated_bytes(&warm.path(part))).sum()
    }
}

/// What an entry of the home is called in the report.
fn part_name(entry: &str) -> &'static str {
    match entry {
        "store" => "snapshots",
        "warm" => "warm copies",
        "vms" => "disks and logs of VMs",
        "artifacts" | "images" => "images and VMMs",
        _ if entry.ends_with(".reserve") => "reserve for a full disk",
        _ => "records and the rest",
    }
}
