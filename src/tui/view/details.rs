//! The pages about one snapshot, audit entry or event, and the lines of a history.

use ratatui::style::Style;
use ratatui::text::Span;

use super::sheet::Sheet;
use crate::model::text::count;
use crate::model::units::Size;
use crate::model::{AuditEntry, Snapshot, TimelineEntry, Timestamp, text};
use crate::tui::list::Item;
use crate::tui::paint::day_and_clock;
use crate::tui::stats::latency;
use crate::tui::tables::{actions, events, wakes};

pub fn dated(sheet: &mut Sheet, at: Timestamp, what: &str, style: Style) {
    sheet.hanging(Span::styled(format!("{}  ", day_and_clock(at)), sheet.paint.theme.dim), what, style);
}

/// The part of the timeline that was read for the open page, newest first.
pub fn history(sheet: &mut Sheet, names_vms: bool) {
    let paint = sheet.paint;
    let Some(entries) = &paint.data.page_history else { return sheet.text("Reading…", paint.theme.dim) };
    for entry in entries.iter().rev() {
        let vm = entry
            .vm_name()
            .map(|name| name.to_string())
            .filter(|name| names_vms && !entry.message.contains(name));
        let vm = vm.map(|name| format!("{name}: ")).unwrap_or_default();
        let by = entry.by.as_ref().map(|by| format!(" (by {by})")).unwrap_or_default();
        dated(sheet, entry.at, &format!("{vm}{}{by}", entry.message), events::style(entry.kind, paint));
    }
}

pub fn event(sheet: &mut Sheet, entry: &TimelineEntry) {
    sheet.text(&entry.message, events::style(entry.kind, sheet.paint));
    sheet.gap();
    sheet.field("Type", entry.kind);
    sheet.field("At", sheet.paint.moment(entry.at));
    sheet.field("By", entry.by.as_deref().unwrap_or("nobody: Torpor or the guest did it"));
    sheet.optional("VM", entry.vm_name());
    sheet.optional("Id", entry.vm_id.as_ref());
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
