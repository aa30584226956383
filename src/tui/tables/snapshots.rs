//! The table of snapshots: each VM's together, newest first.

use std::cmp::Ordering;

use ratatui::text::Line;

use super::{size, vms, wakes, words};
use crate::model::filter::{Key, Kind, Value};
use crate::model::text::natural;
use crate::model::{Snapshot, SnapshotId, Tier, Timestamp, VmState};
use crate::tui::data::{Data, full_name};
use crate::tui::list::{Column, Item, SortKey, Width};
use crate::tui::paint::{Paint, day_and_clock};

impl Item for Snapshot {
    type Id = SnapshotId;

    const COLUMNS: &[Column<Self>] = &[
        super::label_column("VM", 8),
        Column {
            title: "ID",
            width: Width::Left(17),
            priority: 2,
            cell: |snapshot, paint| Line::styled(snapshot.id.to_string(), paint.theme.dim),
            key: |snapshot, _| SortKey::text(&snapshot.id),
        },
        Column {
            title: "TAKEN UTC",
            width: Width::Left(14),
            priority: 8,
            // An age would read the same for all those taken within a minute.
            cell: |snapshot, _| day_and_clock(snapshot.created_at).into(),
            key: |snapshot, _| SortKey::Number(snapshot.created_at.millis()),
        },
        Column {
            title: "CAUSE",
            width: Width::Left(9),
            priority: 7,
            cell: |snapshot, _| snapshot.cause.as_str().into(),
            key: |snapshot, _| SortKey::text(snapshot.cause),
        },
        Column {
            title: "DEPTH",
            width: Width::Left(9),
            priority: 3,
            cell: |snapshot, _| snapshot.depth.as_str().into(),
            key: |snapshot, _| SortKey::text(snapshot.depth),
        },
        Column {
            title: "TIER",
            width: Width::Left(7),
            priority: 4,
            cell: |snapshot, paint| wakes::tier(snapshot.tier, paint).into(),
            key: |snapshot, _| SortKey::Number(snapshot.tier as u64),
        },
        Column {
            title: "STORED",
            width: Width::Right(8),
            priority: 6,
            cell: |snapshot, _| size(snapshot.stored_bytes),
            key: |snapshot, _| SortKey::size(snapshot.stored_bytes),
        },
        Column {
            title: "EXPIRES IN",
            width: Width::Left(15),
            priority: 5,
            cell: expiry,
            key: |snapshot, _| SortKey::maybe(snapshot.expires_at.map(Timestamp::millis)),
        },
        Column {
            title: "LINEAGE",
            width: Width::Fill(22),
            priority: 1,
            cell: |snapshot, paint| Line::styled(lineage(snapshot, paint.data), paint.theme.dim),
            key: |snapshot, data| SortKey::Text(lineage(snapshot, data)),
        },
    ];

    const KEYS: &[Key] = &[
        Key::new(&["name", "vm"], Kind::Searched),
        Key::new(&["ns", "namespace"], Kind::Whole),
        Key::new(&["id"], Kind::Searched),
        Key::new(&["cause"], Kind::Searched),
        Key::new(&["tier"], Kind::Word(|| words(Tier::ALL, Tier::as_str))),
        Key::new(&["state"], Kind::Word(|| words(VmState::ALL, VmState::as_str))),
        Key::new(&["stored"], Kind::Size),
        Key::new(&["expires"], Kind::Duration),
        Key::new(&["age"], Kind::Duration),
    ];

    fn all(data: &Data) -> impl Iterator<Item = &Self> {
        data.snapshots.values()
    }

    fn find<'a>(data: &'a Data, id: &SnapshotId) -> Option<&'a Self> {
        data.snapshots.get(id)
    }

    fn id(&self) -> &SnapshotId {
        &self.id
    }

    fn label(&self) -> String {
        full_name(&self.namespace, &self.vm)
    }

    fn value(&self, key: &str, data: &Data) -> Value {
        match key {
            "name" => Value::text(self.label()),
            "ns" => Value::text(&self.namespace),
            "id" => Value::text(&self.id),
            "cause" => Value::text(self.cause),
            "tier" => Value::text(self.tier),
            "state" => Value::texts(data.vms.get(&self.vm_id).map(|vm| vm.state)),
            "stored" => Value::Number(self.stored_bytes as f64),
            "expires" => Value::duration(self.expires_at.map(|at| at.since(data.now))),
            "age" => Value::duration(Some(data.now.since(self.created_at))),
            _ => Value::Absent,
        }
    }

    fn copied(&self) -> String {
        self.id.to_string()
    }

    fn compare(&self, other: &Self) -> Ordering {
        let [ours, theirs] =
            [self, other].map(|snapshot| (!snapshot.namespace.is_default(), &snapshot.namespace));
        let by_vm = ours.cmp(&theirs).then_with(|| natural(self.vm.as_str(), other.vm.as_str()));
        by_vm.then_with(|| self.vm_id.cmp(&other.vm_id)).then(other.created_at.cmp(&self.created_at))
    }
}

/// A sleeping VM's latest snapshot lasts as long as the VM, and none outlasts it.
fn expiry(snapshot: &Snapshot, paint: &Paint) -> Line<'static> {
    let vm = paint.data.vms.get(&snapshot.vm_id);
    match vm.filter(|vm| vm.deletes_at.is_some() || (snapshot.latest && vm.state == VmState::Hibernated)) {
        Some(vm) => vms::expiry(vm, paint),
        None => {
            snapshot.expires_at.map(|at| format!("{:>7}", paint.countdown(at)).into()).unwrap_or_default()
        }
    }
}

fn lineage(snapshot: &Snapshot, data: &Data) -> String {
    let vm = data.vms.get(&snapshot.vm_id);
    let gone = vm.filter(|vm| vm.deletes_at.is_some()).map(|vm| vm.state.to_string());
    let parent = vm.and_then(|vm| vm.parent.as_ref()).map(|parent| format!("fork of {parent}"));
    [gone, snapshot.latest.then(|| "latest".to_owned()), parent]
        .into_iter()
        .flatten()
        .collect::<Vec<_>>()
        .join(", ")
}
