//! Turns another host's records of a VM into this host's.

use crate::fleet::clock::Clock;
use crate::fleet::record::VmRecord;
use crate::fleet::request::Adoption;
use crate::model::retention::Moment;
use crate::model::{Depth, Result, VmState};
use crate::store::SnapshotRecord;
use crate::store::archive::Entry;

/// The VM sleeps in its latest snapshot, with as much time left as it had.
pub fn import(entry: Entry, clock: &Clock) -> Result<Adoption> {
    let (their_moment, date) = entry.clock;
    let own_moment = clock.moment_of(date);
    let translate = |moment: Moment| moment.translated(their_moment, own_moment);
    let head = entry.head();

    let mut row = entry.vm.clone();
    row.since = if row.state == VmState::Hibernated { translate(row.since) } else { clock.now() };
    row.slept_at = row.slept_at.or(head.map(|head| head.since)).map(translate);
    row.schedule.wakes_at = row.schedule.wakes_at.map(translate);
    row.schedule.awake_until = None;
    if head.is_some_and(|head| head.depth == Depth::Full) {
        row.state = VmState::Hibernated;
    } else {
        row.state = VmState::Failed;
        row.reason = Some("its latest snapshot holds a disk and no memory".into());
    }
    if let Some(head) = head {
        row.hardware = head.origin.hardware.clone();
    }
    row.has_loose_disk = false;
    row.temporary = None;
    // An action that was caught half-way counts as unknown, and so must not go on.
    row.epoch = row.epoch.saturating_add(1);

    let translated =
        |snapshot: &SnapshotRecord| SnapshotRecord { since: translate(snapshot.since), ..snapshot.clone() };
    let snapshots = entry.snapshots.iter().map(translated).collect();
    Ok(Adoption { record: VmRecord::from_row(row)?, snapshots, entry })
}
