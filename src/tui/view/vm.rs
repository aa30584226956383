//! The sections of text on a VM's page.

use ratatui::text::Span;

use super::sheet::Sheet;
use super::{details, wake};
use crate::model::text::count;
use crate::model::trouble::{self, TroubleKind};
use crate::model::units::{self, Idle, Size, Span as Length};
use crate::model::{Capability, NEARLY_FULL_PERCENT, Permission, Timestamp, Vm, VmState, text};
use crate::tui::command::Command;
use crate::tui::stats::latency;
use crate::tui::tables::vms;

const CONNECTIONS_SHOWN: usize = 20;

/// Why the VM needs attention, and the keys that help.
pub fn troubles(sheet: &mut Sheet, vm: &Vm) {
    let paint = sheet.paint;
    let key = |command| paint.key(command);
    if vm.held {
        let notice = format!("It is held: cut off and asleep until {} releases it.", key(Command::Release));
        sheet.hanging(Span::styled("✗ ", paint.theme.danger), &notice, paint.theme.danger);
    }
    causes(sheet, vm, !paint.state.read_only && paint.state.may(Permission::Operate, Some(&vm.namespace)));
}

pub fn causes(sheet: &mut Sheet, vm: &Vm, with_keys: bool) {
    let paint = sheet.paint;
    let key = |command| paint.key(command);
    for trouble in trouble::troubles(vm, paint.state.now) {
        let remedy = match trouble.kind {
            _ if !with_keys => String::new(),
            TroubleKind::Failed if !vm.backend.has(Capability::Reboot) && vm.snapshot.is_none() => {
                String::new()
            }
            TroubleKind::Failed if !vm.backend.has(Capability::Reboot) => {
                format!(" {} rolls it back.", key(Command::Rollback))
            }
            TroubleKind::Failed => format!(
                " {} boots its disk, and {} rolls it back.",
                key(Command::Reboot),
                key(Command::Rollback)
            ),
            TroubleKind::Blocked => {
                format!(" {} checks again and {} overrides.", key(Command::Recheck), key(Command::Unblock))
            }
            TroubleKind::Cpu | TroubleKind::Memory => {
                format!(" {} lists its processes.", key(Command::Processes))
            }
            TroubleKind::Expiring if vm.state == VmState::Expired => {
                format!(" {} recovers it.", key(Command::Recover))
            }
            TroubleKind::Expiring => format!(" {} keeps it longer.", key(Command::Retain)),
            TroubleKind::Crashed => format!(" {} shows its output.", key(Command::GuestLog)),
            TroubleKind::Disk | TroubleKind::Oom | TroubleKind::Warning => String::new(),
        };
        let style = vms::trouble_style(trouble.kind, paint);
        let sign = if trouble.kind <= TroubleKind::Crashed { "✗ " } else { "! " };
        sheet.hanging(Span::styled(sign, style), &format!("{}{remedy}", trouble.cause), style);
    }
}

/// What the guest reports, told apart from what its VMM takes of the host.
pub fn health(sheet: &mut Sheet, vm: &Vm) {
    let (paint, theme) = (sheet.paint, sheet.paint.theme);
    sheet.heading("Health");
    if let Some(health) = &vm.health {
        let levels = [
            ("Memory", health.memory_used_bytes, health.memory_bytes, health.memory_percent()),
            ("Disk", health.disk_used_bytes, health.disk_bytes, health.disk_percent()),
        ];
        for (label, used, size, percent) in levels {
            let style = if percent >= NEARLY_FULL_PERCENT { theme.danger } else { theme.good };
            let figures = format!(" {percent:3.0}%  {} of {}", Size(used), Size(size));
            sheet.styled(label, paint.bar(percent / 100.0, 16, style).into_iter().chain([figures.into()]));
        }
        sheet.optional("Pressure", health.pressure);
        sheet.field("OOM kills", health.oom_kills);
        sheet.optional("As of", vm.pid.is_none().then(|| paint.moment(health.at)));
    } else if vm.parent.is_some() && vm.last_wake.is_none() {
        sheet.text("It has not run since it was forked.", theme.dim);
    } else {
        sheet.text("Its guest has reported nothing. One with an older agent does after a reboot.", theme.dim);
    }
    sheet.optional("Command", vm.main.map(|main| main.describe(|at| paint.ago(at))));
    match (vm.memory_bytes, vm.released_bytes) {
        (0, 0) => {}
        (0, released) => sheet.field("Host", format!("no memory; sleeping released {}", Size(released))),
        (used, _) if vm.standby_pid.is_some() => {
            sheet.field("Host", format!("{} of memory, for its standby", Size(used)))
        }
        (used, _) => sheet.field("Host", format!("{} of memory, with its VMM", Size(used))),
    }
}

pub fn facts(sheet: &mut Sheet, vm: &Vm) {
    let paint = sheet.paint;
    let tier = vms::tier(vm, paint);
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
    sheet.optional(
        "Lacks",
        Some(Vec::from_iter(vm.backend.lacks().iter().map(|lacked| lacked.as_str())).join(", "))
            .filter(|lacked| !lacked.is_empty()),
    );
    sheet.optional(
        "Node",
        vm.node.as_ref().map(|node| format!("{node}{}", if vm.failover { ", with failover" } else { "" })),
    );
    sheet.field("Image", &vm.image);
    sheet.optional("Fork of", vm.parent.as_ref());
    sheet.optional("Runs", vm.run.as_ref().map(|line| text::shorten(line, 400)));
    sheet.optional("Restart", Some(vm.restart).filter(|restart| !restart.is_never()));
    sheet.list("Mounts", &vm.mounts);
    sheet.list("Variables", &vm.variables);
    sheet.list("Secrets", &vm.credentials);
    sheet.optional("Labels", Some(vms::labels(vm)).filter(|labels| !labels.is_empty()));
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

pub fn sleep(sheet: &mut Sheet, vm: &Vm) {
    let paint = sheet.paint;
    sheet.heading("Sleep");
    let sleeps_at = vm.sleeps_at.filter(|_| vm.state == VmState::Running);
    let next = sleeps_at.map(|at| format!("; next in {}", paint.countdown(at))).unwrap_or_default();
    match vm.idle {
        Idle::Never => sheet.field("Sleeps", "only when told to"),
        Idle::Auto => sheet.field("Sleeps", format!("as the policy decides{next}")),
        idle => sheet.field("Sleeps", format!("after {idle} with nothing to do{next}")),
    }
    sheet.list(
        "Sandbox",
        vm.runner.iter().flat_map(|terms| {
            crate::present::runner_terms(terms, |at| format!("in {}", paint.countdown(at)))
        }),
    );
    sheet.optional("Decided", vm.idle_decision.as_ref());
    sheet.optional(
        "Standby",
        vm.standby_pid.map(|pid| format!("a paused VMM, pid {pid}, makes its next wake hot")),
    );
    sheet.optional("No standby", vm.no_standby_reason.as_ref().filter(|_| vm.idle_decision.is_none()));
    sheet.list("Kept up by", &vm.kept_awake_by);
    sheet.optional("Woken by", vm.woken_by.map(|cause| format!("a {cause}")));
    sheet.optional("Slept", vm.slept_at.filter(|_| vm.state != VmState::Running).map(|at| paint.moment(at)));
    let usual = vm.usual_absence_seconds.map(std::time::Duration::from_secs);
    sheet.optional("Usually", usual.map(|usual| format!("away for {}", units::countdown(usual))));
    sheet.optional("Wakes", vm.wakes_at.map(|at| format!("{at} (in {}), as it asked", paint.countdown(at))));
}

pub fn network(sheet: &mut Sheet, vm: &Vm) {
    let (paint, theme) = (sheet.paint, sheet.paint.theme);
    sheet.heading("Network");
    let probe = |is_probe| if is_probe { " (wakes nothing)" } else { "" };
    sheet.list(
        "Ports",
        vm.ports.iter().map(|port| format!("{} to {}{}", port.socket(), port.guest_port, probe(port.probe))),
    );
    sheet.list(
        "Forwards",
        vm.forwards.iter().map(|forward| format!("{} to {}", forward.guest_port, forward.to)),
    );
    let shared = vm.namespace_egress.iter().map(|rule| format!("{rule} (namespace)"));
    match Vec::from_iter(vm.egress.iter().map(ToString::to_string).chain(shared)) {
        rules if rules.is_empty() => sheet.field("Egress", "none allowed"),
        rules => sheet.list("Egress", rules),
    }
    for (index, refused) in vm.refused.iter().rev().enumerate() {
        let (times, age) = (count(refused.count as usize, "time"), paint.ago(refused.last_at));
        let refusal = format!("{}:{}, {times}, {age}: {}", refused.host, refused.port, refused.reason);
        sheet.tinted(if index == 0 { "Refused" } else { "" }, &refusal, theme.warning);
    }
    if !vm.refused.is_empty()
        && !paint.state.read_only
        && paint.state.may(Permission::Operate, Some(&vm.namespace))
    {
        sheet.styled("", paint.hint(&paint.key(Command::Allow), "allows the latest"));
    }
}

pub fn connections(sheet: &mut Sheet) {
    let paint = sheet.paint;
    let connections = &paint.data.inspection.connections;
    if connections.is_empty() {
        sheet.text("It has asked for none since the orchestrator started.", paint.theme.dim);
    }
    for connection in connections.iter().rev().take(CONNECTIONS_SHOWN) {
        let style = if connection.reason.is_some() { paint.theme.warning } else { paint.theme.text };
        let line = format!("{}:{}: {}", connection.host, connection.port, connection.summary());
        sheet.tinted(&paint.ago(connection.at), &line, style);
    }
    if let more @ 1.. = connections.len().saturating_sub(CONNECTIONS_SHOWN) {
        sheet.field("", format!("and {more} earlier, which torpor show --json lists"));
    }
}

pub fn last_wake(sheet: &mut Sheet, vm: &Vm) {
    let paint = sheet.paint;
    let Some(restore) = &vm.last_wake else { return sheet.text("It has not woken yet.", paint.theme.dim) };
    sheet.field(
        "Took",
        format!("{}, {}, {}", latency(restore.latency_ms), restore.temperature, paint.ago(restore.at)),
    );
    sheet.field("Under", wake::conditions(restore).join(", "));
    wake::checks(sheet, restore);
    sheet.gap();
    sheet.lines.extend(wake::phase_lines(paint, restore, sheet.width));
}

pub fn history(sheet: &mut Sheet, vm: &Vm) {
    details::history(sheet, false);
    // A fork's birth is in its parent's history.
    if let Some(parent) = &vm.parent {
        details::dated(sheet, vm.created_at, &format!("forked from {parent}"), sheet.paint.theme.text);
    }
}
