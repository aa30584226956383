//! All that is known of one VM, request or snapshot, section by section.

use std::cmp::Reverse;

use ratatui::text::Span;

use super::latency::{conditions, phase_lines};
use super::memory_chart::Timeline;
use super::sheet::{LABEL_WIDTH, Sheet};
use crate::model::units::{Size, Span as Length};
use crate::model::{Action, Snapshot, Timestamp, Vm, text};
use crate::tui::list::Item;
use crate::tui::stats::{count, latency};
use crate::tui::tables::{actions, vms, wakes};

const LONGEST_HISTORY: usize = 100;
const VM_SECTIONS: &[fn(&mut Sheet, &Vm)] = &[warnings, facts, memory, last_wake, history];

pub fn vm(sheet: &mut Sheet, vm: &Vm) {
    VM_SECTIONS.iter().for_each(|section| section(sheet, vm));
}

fn warnings(sheet: &mut Sheet, vm: &Vm) {
    let theme = sheet.paint.theme;
    if let Some(reason) = &vm.reason {
        sheet.hanging(Span::styled("✗ ", theme.danger), reason, theme.danger);
    }
    for warning in &vm.warnings {
        sheet.hanging(Span::styled("! ", theme.warning), warning, theme.warning);
    }
    sheet.gap();
}

fn facts(sheet: &mut Sheet, vm: &Vm) {
    let paint = sheet.paint;
    let tier = vm.tier.map(|tier| wakes::tier(tier, paint));
    sheet.styled("State", [vms::state(vm, paint), " ".into()].into_iter().chain(tier));
    sheet.field(
        "Id",
        format!("{}{}", vm.id, vm.pid.map(|pid| format!(", VMM pid {pid}")).unwrap_or_default()),
    );
    let size = format!("{} memory, {} disk", Size(vm.memory_limit_bytes), Size(vm.disk_bytes));
    sheet.field(
        "Machine",
        format!("{}, {size}, on {}/{}", count(vm.cpus.into(), "CPU"), vm.backend, vm.accelerator),
    );
    sheet.field("Image", &vm.image);
    sheet.optional("Fork of", vm.parent.as_ref());
    sheet.optional("Labels", Some(vms::labels(vm)).filter(|it| !it.is_empty()));
    sheet.field("Stored", Size(vm.stored_bytes));
    sheet.field(
        "Retention",
        format!("{}{}", vm.retain, if vm.renew { ", renewed before it ends" } else { "" }),
    );
    sheet.optional("Pinned", vm.pinned.as_ref());
    let due = |at: Timestamp| format!("{at} (in {})", paint.countdown(at));
    sheet.optional(
        "Expires",
        vm.expires_at.filter(|_| vm.deletes_at.is_none() && vm.pinned.is_none()).map(due),
    );
    sheet.optional("Deleted", vm.deletes_at.map(due));
}

fn memory(sheet: &mut Sheet, vm: &Vm) {
    let paint = sheet.paint;
    sheet.heading("Memory");
    match (vm.memory_bytes, vm.released_bytes) {
        (0, 0) => sheet.field("Now", "none"),
        (0, released) => sheet.field("Now", format!("none; sleeping released {}", Size(released))),
        (used, _) => sheet.field("Now", Size(used)),
    }
    let Some(timeline) = Timeline::new(paint, sheet.width.saturating_sub(LABEL_WIDTH).min(100)) else {
        return;
    };
    if let (bars, peak @ 1..) = timeline.of_vm(paint, &vm.id) {
        sheet.field("Peak", format!("{} in these {}; gaps are sleep", Size(peak), Length(timeline.length)));
        sheet.styled("", [Span::styled(bars, paint.theme.accent)]);
    }
}

fn last_wake(sheet: &mut Sheet, vm: &Vm) {
    let (Some(wake), paint) = (&vm.last_wake, sheet.paint) else { return };
    sheet.heading("Last wake");
    sheet
        .field("Took", format!("{}, {}, {}", latency(wake.latency_ms), wake.temperature, paint.ago(wake.at)));
    sheet.field("Under", conditions(wake).join(", "));
    for check in &wake.checks {
        let (sign, style) =
            if check.ok { ('✓', paint.theme.good) } else { ('✗', paint.theme.danger.bold()) };
        let name = paint.safe(&text::shorten(&check.name, 24));
        sheet.hanging(Span::styled(format!("{sign} {name:8} "), style), &check.detail, paint.theme.text);
    }
    sheet.gap();
    sheet.lines.extend(phase_lines(paint, wake, sheet.width));
}

fn history(sheet: &mut Sheet, vm: &Vm) {
    let data = sheet.paint.data;
    let born = vm.parent.as_ref().map_or("created".into(), |parent| format!("forked from {parent}"));
    let mut entries = vec![(vm.created_at, born)];
    let restores = data.wakes.iter().map(|it| &it.restore).filter(|it| it.vm_id == vm.id);
    entries
        .extend(restores.map(|it| (it.at, format!("woke {} in {}", it.temperature, latency(it.latency_ms)))));
    let snapshots = data.snapshots.values().filter(|it| it.vm_id == vm.id);
    entries.extend(
        snapshots
            .map(|it| (it.created_at, format!("{}: {}, wrote {}", it.cause, it.id, Size(it.written_bytes)))),
    );
    let requests = data.actions.values().filter(|it| it.vm_id == vm.id);
    entries
        .extend(requests.map(|it| {
            (it.created_at, format!("request, {}: {}", it.state, text::shorten(&it.command, 100)))
        }));
    entries.sort_by(|a, b| (Reverse(a.0), &a.1).cmp(&(Reverse(b.0), &b.1)));
    sheet.heading("History");
    for (at, what) in entries.into_iter().take(LONGEST_HISTORY) {
        sheet.hanging(Span::styled(format!("{at}  "), sheet.paint.theme.dim), &what, sheet.paint.theme.text);
    }
}

/// What an answer rests on: who wants to run what, where, and why.
pub fn request(sheet: &mut Sheet, action: &Action) {
    let paint = sheet.paint;
    sheet.field("VM", action.label());
    sheet.styled("Risk", [actions::risk(action.risk, paint)]);
    let lapses = actions::lapses_at(action).map(|at| format!(", lapses in {}", paint.countdown(at)).into());
    sheet.styled("State", std::iter::once(actions::state(action.state, paint)).chain(lapses));
    sheet.gap();
    sheet.command(&action.command);
    sheet.gap();
    sheet.optional("Reason", action.reason.as_ref());
    sheet.field("Asked by", format!("{}, {}", action.requested_by, paint.ago(action.created_at)));
    sheet.optional("Snapshot", action.snapshot.as_ref().map(|id| format!("{id}, to roll back to")));
}

pub fn action(sheet: &mut Sheet, action: &Action) {
    request(sheet, action);
    sheet.optional("Decided by", action.decided_by.as_ref());
    sheet.optional("Detail", action.detail.as_ref());
    sheet.optional("Ended", action.ended_at.map(|at| sheet.paint.moment(at)));
    sheet.optional("Exit code", action.exit_code);
    for (title, printed) in [("Output", &action.stdout), ("Errors", &action.stderr)] {
        if !printed.is_empty() {
            sheet.heading(title);
            sheet.output(printed);
        }
    }
}

pub fn snapshot(sheet: &mut Sheet, snapshot: &Snapshot) {
    let (paint, needs) = (sheet.paint, &snapshot.needs);
    sheet.field(
        "VM",
        format!("{}{}", snapshot.label(), if snapshot.latest { " (its latest snapshot)" } else { "" }),
    );
    sheet.optional("Fork of", paint.data.vms.get(&snapshot.vm_id).and_then(|vm| vm.parent.as_ref()));
    sheet.field("Taken", paint.moment(snapshot.created_at));
    sheet.field("Cause", snapshot.cause);
    sheet.field("Depth", snapshot.depth);
    sheet.styled("Tier", [wakes::tier(snapshot.tier, paint)]);
    sheet.field(
        "Stored",
        format!("{}; taking it wrote {}", Size(snapshot.stored_bytes), Size(snapshot.written_bytes)),
    );
    sheet.field("Paused", latency(snapshot.paused_ms));
    sheet.optional("Expires", snapshot.expires_at.map(|at| format!("{at} (in {})", paint.countdown(at))));
    sheet.heading("It needs");
    sheet.field("VMM", format!("{}/{} {}", needs.backend, needs.accelerator, needs.vmm_version));
    sheet.field(
        "Machine",
        format!("{}, {} memory", count(needs.cpus.into(), "CPU"), Size(needs.memory_bytes)),
    );
    sheet.field("Processor", format!("{} {}", needs.cpu_vendor, needs.cpu_model));
    sheet.field("Kernels", format!("guest {}, host {}", needs.guest_kernel, needs.host_kernel));
    sheet.field("Base image", &needs.base_image);
}
