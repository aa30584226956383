//! All that is known of one VM, snapshot or audit entry, section by section.

use std::cmp::Reverse;

use ratatui::text::Span;

use super::latency::{conditions, phase_lines};
use super::memory_chart::Timeline;
use super::sheet::{LABEL_WIDTH, Sheet};
use crate::model::text::count;
use crate::model::units::{Idle, Size, Span as Length};
use crate::model::{AuditEntry, Snapshot, Timestamp, Vm, VmState, text};
use crate::tui::command::Command;
use crate::tui::list::Item;
use crate::tui::stats::latency;
use crate::tui::tables::{actions, vms, wakes};

const LONGEST_HISTORY: usize = 100;
const CONNECTIONS_SHOWN: usize = 20;
const VM_SECTIONS: &[fn(&mut Sheet, &Vm)] =
    &[warnings, facts, sleep, network, connections, memory, last_wake, history];

pub fn vm(sheet: &mut Sheet, vm: &Vm) {
    VM_SECTIONS.iter().for_each(|section| section(sheet, vm));
}

fn warnings(sheet: &mut Sheet, vm: &Vm) {
    let theme = sheet.paint.theme;
    if let Some(reason) = &vm.reason {
        sheet.hanging(Span::styled("✗ ", theme.danger), reason, theme.danger);
    }
    let key = |command| sheet.paint.key(command);
    let held = vm
        .held
        .then(|| format!("It is held: cut off and asleep until {} releases it.", key(Command::Release)));
    let blocked = vm.blocked.as_ref().map(|why| {
        format!(
            "It takes no work: {why}. {} checks again and {} overrides.",
            key(Command::Recheck),
            key(Command::Unblock)
        )
    });
    for notice in held.iter().chain(&blocked) {
        sheet.hanging(Span::styled("✗ ", theme.danger), notice, theme.danger);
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
    sheet.optional("Runs", vm.run.as_ref().map(|line| text::shorten(line, 400)));
    sheet.optional("Restart", Some(vm.restart).filter(|restart| !restart.is_never()));
    sheet.optional("Command", vm.main.map(|main| main.describe(|at| paint.ago(at))));
    sheet.list("Mounts", &vm.mounts);
    sheet.list("Variables", &vm.variables);
    sheet.list("Secrets", &vm.credentials);
    sheet.optional("Labels", Some(vms::labels(vm)).filter(|it| !it.is_empty()));
    sheet.field("Stored", Size(vm.stored_bytes));
    sheet.optional("Archived", (vm.archived_bytes > 0).then_some(Size(vm.archived_bytes)));
    let safe = vm
        .last_safe_at
        .map(|at| if vm.is_safe { "all of it".into() } else { format!("as of {}", paint.ago(at)) });
    sheet.optional("Safe copy", safe);
    sheet
        .optional("Captured", vm.checkpoint_every.duration().map(|every| format!("every {}", Length(every))));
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

fn sleep(sheet: &mut Sheet, vm: &Vm) {
    let paint = sheet.paint;
    sheet.heading("Sleep");
    let sleeps_at = vm.sleeps_at.filter(|_| vm.state == VmState::Running);
    let next = sleeps_at.map(|at| format!("; next in {}", paint.countdown(at))).unwrap_or_default();
    match vm.idle {
        Idle::Never => sheet.field("Sleeps", "only when told to"),
        idle => sheet.field("Sleeps", format!("after {idle} with nothing to do{next}")),
    }
    sheet.list("Kept up by", &vm.kept_awake_by);
    sheet.optional("Woken by", vm.woken_by.map(|cause| format!("a {cause}")));
    sheet.optional("Slept", vm.slept_at.filter(|_| vm.state != VmState::Running).map(|at| paint.moment(at)));
    sheet.optional("Wakes", vm.wakes_at.map(|at| format!("{at} (in {}), as it asked", paint.countdown(at))));
}

fn network(sheet: &mut Sheet, vm: &Vm) {
    let (paint, theme) = (sheet.paint, sheet.paint.theme);
    sheet.heading("Network");
    let probe = |is_probe| if is_probe { " (wakes nothing)" } else { "" };
    sheet.list(
        "Ports",
        vm.ports.iter().map(|it| format!("{} to {}{}", it.socket(), it.guest_port, probe(it.probe))),
    );
    sheet.list("Forwards", vm.forwards.iter().map(|it| format!("{} to {}", it.guest_port, it.to)));
    let shared = vm.namespace_egress.iter().map(|rule| format!("{rule} (namespace)"));
    match Vec::from_iter(vm.egress.iter().map(ToString::to_string).chain(shared)) {
        rules if rules.is_empty() => sheet.field("Egress", "none allowed"),
        rules => sheet.list("Egress", rules),
    }
    for (index, it) in vm.refused.iter().rev().enumerate() {
        let (times, age) = (count(it.count as usize, "time"), paint.ago(it.last_at));
        let refusal = format!("{}:{}, {times}, {age}: {}", it.host, it.port, it.reason);
        sheet.tinted(if index == 0 { "Refused" } else { "" }, &refusal, theme.warning);
    }
    if !vm.refused.is_empty() && !paint.state.read_only {
        sheet.styled("", paint.hint(&paint.key(Command::Allow), "allows the latest"));
    }
}

fn connections(sheet: &mut Sheet, vm: &Vm) {
    let paint = sheet.paint;
    let Some((_, connections)) = paint.data.connections.as_ref().filter(|(of, _)| *of == vm.id) else {
        return;
    };
    sheet.heading("Connections");
    for connection in connections.iter().rev().take(CONNECTIONS_SHOWN) {
        let style = if connection.reason.is_some() { paint.theme.warning } else { paint.theme.text };
        let line = format!("{}:{}: {}", connection.host, connection.port, connection.summary());
        sheet.tinted(&paint.ago(connection.at), &line, style);
    }
    if let more @ 1.. = connections.len().saturating_sub(CONNECTIONS_SHOWN) {
        sheet.field("", format!("and {more} earlier, which torpor show --json lists"));
    }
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

pub fn audit(sheet: &mut Sheet, entry: &AuditEntry) {
    let paint = sheet.paint;
    sheet.field("Event", entry.event);
    sheet.optional("Verb", entry.verb.as_ref());
    sheet.field("At", paint.moment(entry.at));
    sheet.field("By", entry.by.as_deref().unwrap_or("Torpor itself"));
    sheet.optional("From", entry.from.as_ref());
    sheet.optional("VM", entry.vm.as_ref().map(|_| entry.label()));
    sheet.optional("Request", entry.action.as_ref());
    entry.risk.into_iter().for_each(|risk| sheet.styled("Risk", [actions::risk(risk, paint)]));
    entry.state.into_iter().for_each(|state| sheet.styled("State", [actions::state(state, paint)]));
    sheet.optional("Exit code", entry.exit_code);
    sheet.optional("Detail", entry.detail.as_ref());
    let dropped =
        entry.dropped.as_ref().map(|last| format!("up to entry {}, whose hash was {}", last.seq, last.hash));
    sheet.optional("Dropped", dropped);
    for (label, bytes) in [("Redacted", entry.hidden_bytes), ("Cut", entry.cut_bytes)] {
        if let Some(bytes @ 1..) = bytes {
            let amount = text::count(bytes as usize, "byte");
            sheet.tinted(label, &format!("! {amount} of the command and the detail"), paint.theme.warning);
        }
    }
    sheet.gap();
    entry.command.iter().for_each(|command| sheet.command(command));
    sheet.gap();
    sheet.field("Hash", &entry.hash);
    sheet.field("Previous", &entry.previous);
}
