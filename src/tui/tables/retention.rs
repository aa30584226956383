//! The table of the VMs whose time runs out, beside how long each has stayed away before.

use std::time::Duration;

use ratatui::text::{Line, Span};

use super::{size, vms};
use crate::model::retention::Prospect;
use crate::model::{Timestamp, Vm, VmState, units};
use crate::tui::list::{Column, List, SortKey, Width};
use crate::tui::paint::Paint;

const RULER_WIDTH: usize = 24;
/// The column that the list starts sorted by.
pub const USUAL_ORDER: usize = 1;

pub fn list() -> List<Vm> {
    List::new(COLUMNS, |vm| vm.runs_out_at().is_some(), Some(USUAL_ORDER))
}

const COLUMNS: &[Column<Vm>] = &[
    super::label_column("NAME", 8),
    Column {
        title: "EXPIRES IN",
        width: Width::Left(14),
        priority: 8,
        cell: vms::expiry,
        key: |vm, _| SortKey::maybe(vm.runs_out_at().map(Timestamp::millis)),
    },
    Column {
        title: "KEPT",
        width: Width::Right(7),
        priority: 4,
        cell: |vm, _| vm.retain.to_string().into(),
        key: |vm, _| SortKey::largest(vm.retain.duration().map(|kept| kept.as_secs())),
    },
    Column {
        title: "SLEPT",
        width: Width::Right(8),
        priority: 3,
        cell: |vm, paint| vm.slept_at.map(|at| paint.ago(at).into()).unwrap_or_default(),
        key: |vm, _| SortKey::maybe(vm.slept_at.map(Timestamp::millis)),
    },
    Column {
        title: "USUALLY AWAY",
        width: Width::Right(12),
        priority: 7,
        cell: |vm, _| length(vm.usual_absence_seconds),
        key: |vm, _| SortKey::largest(vm.usual_absence_seconds),
    },
    Column {
        title: "LONGEST",
        width: Width::Right(7),
        priority: 5,
        cell: |vm, _| length(vm.longest_absence_seconds),
        key: |vm, _| SortKey::largest(vm.longest_absence_seconds),
    },
    Column {
        title: "PROSPECT",
        width: Width::Left(21),
        priority: 6,
        cell: prospect,
        key: |vm, data| SortKey::maybe(Prospect::of(vm, data.now).map(|prospect| prospect as u64)),
    },
    Column {
        title: "STORED",
        width: Width::Right(8),
        priority: 2,
        cell: |vm, _| size(vm.stored_bytes),
        key: |vm, _| SortKey::size(vm.stored_bytes),
    },
    Column {
        title: "━ SO FAR  ◆ USUAL  ▲ MOST",
        width: Width::Left(RULER_WIDTH as u16 + 1),
        priority: 1,
        cell: ruler,
        key: |vm, _| SortKey::maybe(vm.runs_out_at().map(Timestamp::millis)),
    },
];

fn length(seconds: Option<u64>) -> Line<'static> {
    seconds.map(|seconds| units::countdown(Duration::from_secs(seconds)).into()).unwrap_or_default()
}

fn prospect(vm: &Vm, paint: &Paint) -> Line<'static> {
    let theme = paint.theme;
    let Some(prospect) = Prospect::of(vm, paint.state.now) else {
        return Line::styled(vm.state.as_str(), theme.dim);
    };
    let style = match prospect {
        Prospect::Lost => theme.danger.bold(),
        Prospect::AtRisk | Prospect::Overdue => theme.warning,
        Prospect::Unknown => theme.dim,
        Prospect::Safe | Prospect::Renews => theme.good,
    };
    Line::styled(prospect.as_str(), style)
}

/// The time from a VM's sleep to its expiry, with its earlier absences marked. One past the end would be too long.
fn ruler(vm: &Vm, paint: &Paint) -> Line<'static> {
    let (VmState::Hibernated, Some(slept_at), Some(expires_at)) = (vm.state, vm.slept_at, vm.expires_at)
    else {
        return Line::default();
    };
    let kept = expires_at.since(slept_at).as_secs().max(1);
    let column = |seconds: u64| (seconds.min(kept) as f64 / kept as f64 * RULER_WIDTH as f64) as usize;
    let so_far = column(paint.state.now.since(slept_at).as_secs());
    let cell = |position: usize| {
        if vm.usual_absence_seconds.map(column) == Some(position) {
            Span::styled("◆", paint.theme.accent)
        } else if vm.longest_absence_seconds.map(column) == Some(position) {
            Span::styled("▲", paint.theme.warning)
        } else if position < so_far {
            Span::styled("━", paint.theme.asleep)
        } else {
            Span::styled(if position < RULER_WIDTH { "╌" } else { " " }, paint.theme.border)
        }
    };
    (0..=RULER_WIDTH).map(cell).collect()
}
