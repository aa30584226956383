//! The fleet's table.

use std::cmp::Ordering;

use ratatui::style::Style;
use ratatui::text::{Line, Span};

use super::{size, wakes};
use crate::model::filter::{Filter, Key, Value};
use crate::model::trouble::{self, TroubleKind};
use crate::model::units::{Idle, Limit};
use crate::model::vm_filter::{self, VmOrder};
use crate::model::{
    Health, NEARLY_FULL_PERCENT, PURPOSE_LABEL, Temperature, Timestamp, Vm, VmId, VmState, text,
};
use crate::tui::data::Data;
use crate::tui::list::{Column, Item, SortKey, Width};
use crate::tui::paint::Paint;

/// The parts of a countdown left at which it gets one mark, and two.
const NEAR: f64 = 0.2;
const VERY_NEAR: f64 = 0.05;
const NODE: &str = "NODE";

impl Item for Vm {
    type Id = VmId;

    const COLUMNS: &[Column<Self>] = &[
        super::label_column("NAME", 8),
        Column {
            title: "STATE",
            width: Width::Left(13),
            priority: 8,
            cell: |vm, paint| state(vm, paint).into(),
            key: |vm, data| SortKey::text(data.state_word(vm)),
        },
        Column {
            title: "CPU",
            width: Width::Right(4),
            priority: 8,
            cell: |vm, _| vm.cpu_percent.map(|cpu| format!("{cpu:.0}%").into()).unwrap_or_default(),
            key: |vm, _| SortKey::largest(vm.cpu_percent.map(|cpu| (cpu * 100.0) as u64)),
        },
        Column {
            title: "MEMORY",
            width: Width::Right(8),
            priority: 7,
            cell: |vm, _| size(vm.memory_bytes),
            key: |vm, _| SortKey::size(vm.memory_bytes),
        },
        Column {
            title: "MEM%",
            width: Width::Right(4),
            priority: 2,
            cell: |vm, paint| fullness(vm, Health::memory_percent, paint),
            key: |vm, _| {
                SortKey::largest(vm.health.as_ref().map(|health| (health.memory_percent() * 100.0) as u64))
            },
        },
        Column {
            title: "DISK%",
            width: Width::Right(5),
            priority: 3,
            cell: |vm, paint| fullness(vm, Health::disk_percent, paint),
            key: |vm, _| {
                SortKey::largest(vm.health.as_ref().map(|health| (health.disk_percent() * 100.0) as u64))
            },
        },
        Column {
            title: "TIER",
            width: Width::Left(7),
            priority: 4,
            cell: |vm, paint| tier(vm, paint).map(Line::from).unwrap_or_default(),
            key: |vm, _| {
                SortKey::maybe(vm.tier.map(|tier| tier as u64 + u64::from(vm.standby_pid.is_none())))
            },
        },
        Column {
            title: "STORED",
            width: Width::Right(8),
            priority: 3,
            cell: |vm, _| size(vm.stored_bytes),
            key: |vm, _| SortKey::size(vm.stored_bytes),
        },
        Column {
            title: "SLEEPS IN",
            width: Width::Left(9),
            priority: 6,
            cell: sleep,
            key: |vm, _| SortKey::maybe(vm.sleeps_at.map(Timestamp::millis)),
        },
        Column {
            title: "EXPIRES IN",
            width: Width::Left(14),
            priority: 7,
            cell: expiry,
            key: |vm, _| SortKey::maybe(vm.expires_at.filter(|_| vm.pinned.is_none()).map(Timestamp::millis)),
        },
        Column {
            title: "LAST WAKE",
            width: Width::Left(13),
            priority: 5,
            cell: |vm, paint| vm.last_wake.as_ref().map(|wake| wakes::brief(wake, paint)).unwrap_or_default(),
            key: |vm, _| {
                SortKey::largest(vm.last_wake.as_ref().map(|wake| (wake.latency_ms * 1000.0) as u64))
            },
        },
        Column {
            title: NODE,
            width: Width::Left(14),
            priority: 8,
            cell: |vm, paint| Line::from(paint.safe(vm.node.as_deref().unwrap_or_default()).to_string()),
            key: |vm, _| SortKey::text(vm.node.as_deref().unwrap_or_default()),
        },
        Column {
            title: "BACKEND",
            width: Width::Left(11),
            priority: 1,
            cell: |vm, paint| Line::styled(vm.backend.as_str(), paint.theme.dim),
            key: |vm, _| SortKey::text(vm.backend),
        },
        Column {
            title: "IMAGE",
            width: Width::Left(10),
            priority: 0,
            cell: |vm, paint| Line::styled(vm.image.to_string(), paint.theme.dim),
            key: |vm, _| SortKey::text(&vm.image),
        },
        Column {
            title: "NOTES",
            width: Width::Fill(12),
            priority: 1,
            cell: notes,
            key: |vm, _| SortKey::text(format!("{} {}", vm.refused.is_empty(), labels(vm))),
        },
    ];

    const KEYS: &[Key] = vm_filter::KEYS;

    fn all(data: &Data) -> impl Iterator<Item = &Self> {
        data.vms.values()
    }

    fn find<'a>(data: &'a Data, id: &VmId) -> Option<&'a Self> {
        data.vms.get(id)
    }

    fn has_column(title: &str, data: &Data) -> bool {
        title != NODE || data.vms.values().next().is_some_and(|vm| vm.node.is_some())
    }

    fn id(&self) -> &VmId {
        &self.id
    }

    fn label(&self) -> String {
        self.full_name().to_string()
    }

    fn value(&self, key: &str, data: &Data) -> Value {
        data.subject(self).value(key)
    }

    fn compare(&self, other: &Self) -> Ordering {
        vm_filter::by_name(self, other)
    }

    /// The request that a dry run's fork is for says that it is under way.
    fn passes(&self, filter: &Filter, data: &Data) -> bool {
        !self.is_dry_run && data.subject(self).passes(filter)
    }

    fn parent(&self) -> Option<&VmId> {
        self.parent_id.as_ref()
    }

    fn urgency(&self, data: &Data) -> Option<TroubleKind> {
        trouble::kinds(self, data.now).next()
    }

    fn urgency_changes_at(&self, data: &Data) -> Option<Timestamp> {
        trouble::next_change(self, data.now)
    }

    fn notice(&self, paint: &Paint) -> Option<Line<'static>> {
        let mut line = Line::default();
        for trouble in trouble::troubles(self, paint.state.now) {
            if let (TroubleKind::Expiring, Some(at)) = (trouble.kind, trouble::deadline(self)) {
                // This has the frame drawn again when the time that is left reads differently.
                paint.countdown(at);
            }
            let separator = if line.spans.is_empty() { "" } else { "; " };
            line.push_span(Span::styled(
                format!("{separator}{}", paint.glimpse(&trouble.brief)),
                trouble_style(trouble.kind, paint),
            ));
        }
        (!line.spans.is_empty()).then_some(line)
    }

    fn fold_row(parent: &VmId, paint: &Paint) -> Line<'static> {
        let Some(forks) = paint.data.summary.forks.get(parent) else { return Line::default() };
        let total = text::count(forks.by_state.values().sum(), "fork");
        let counts =
            Vec::from_iter(forks.by_state.iter().map(|(state, count)| format!("{count} {state}"))).join(", ");
        Line::from(vec![
            Span::styled(format!("▸ {total} of {}: ", forks.parent), paint.theme.text),
            Span::styled(counts, paint.theme.asleep),
        ])
    }

    fn compare_as(&self, other: &Self, order: VmOrder, data: &Data) -> Ordering {
        order.compare(&data.subject(self), &data.subject(other))
    }
}

pub fn trouble_style(kind: TroubleKind, paint: &Paint) -> Style {
    if kind <= TroubleKind::Crashed { paint.theme.danger } else { paint.theme.warning }
}

/// How full a guest's memory or disk is. The last values of one that does not run are dimmed.
fn fullness(vm: &Vm, percent_of: fn(&Health) -> f64, paint: &Paint) -> Line<'static> {
    let Some(percent) = vm.health.as_deref().map(percent_of) else { return Line::default() };
    let style = if percent >= NEARLY_FULL_PERCENT {
        paint.theme.danger.bold()
    } else if vm.pid.is_some() {
        paint.theme.text
    } else {
        paint.theme.dim
    };
    Line::styled(format!("{percent:.0}%"), style)
}

/// Torpor's own label reads as a remark.
pub fn labels(vm: &Vm) -> String {
    let shown = vm
        .labels
        .iter()
        .map(|(key, value)| if key == PURPOSE_LABEL { value.clone() } else { format!("{key}={value}") });
    Vec::from_iter(shown).join(" ")
}

pub fn state(vm: &Vm, paint: &Paint) -> Span<'static> {
    let (theme, word) = (paint.theme, paint.data.state_word(vm));
    let (symbol, style) = match vm.state {
        _ if word == "held" => ('■', theme.danger.bold()),
        _ if word == "blocked" => ('✗', theme.danger.bold()),
        _ if word != vm.state.as_str() => ('◆', theme.warning.bold()),
        VmState::Running => ('●', theme.good),
        VmState::Hibernated => ('○', theme.asleep),
        VmState::Creating | VmState::Hibernating | VmState::Restoring => ('◐', theme.accent),
        VmState::Expired | VmState::Removed => ('·', theme.dim),
        VmState::Failed => ('✗', theme.danger.bold()),
    };
    let is_troubled = vm
        .urgency(paint.data)
        .is_some_and(|kind| kind > TroubleKind::Blocked && kind != TroubleKind::Expiring);
    let warned = if is_troubled || !vm.warnings.is_empty() || !vm.refused.is_empty() { "!" } else { "" };
    Span::styled(format!("{symbol} {word}{warned}"), style)
}

/// How ready a sleeping VM is to wake.
pub fn tier(vm: &Vm, paint: &Paint) -> Option<Span<'static>> {
    if vm.standby_pid.is_some() {
        return Some(Span::styled("standby", wakes::look(Temperature::Hot, paint).1));
    }
    vm.tier.map(|tier| wakes::tier(tier, paint))
}

fn notes(vm: &Vm, paint: &Paint) -> Line<'static> {
    if let Some(notice) = vm.notice(paint) {
        return notice;
    }
    let refused = vm
        .refused
        .last()
        .map(|refused| paint.glimpse(&format!("refused {}:{}  ", refused.host, refused.port)));
    let labels = Span::styled(paint.glimpse(&labels(vm)), paint.theme.dim);
    Line::from(vec![Span::styled(refused.unwrap_or_default(), paint.theme.warning), labels])
}

/// The part of `whole` that is left until `at`, with the style and the mark for that.
fn nearness(at: Timestamp, whole: Limit, paint: &Paint) -> (f64, Style, &'static str) {
    let (left, theme) = (at.since(paint.state.now).as_secs_f64(), paint.theme);
    match whole.duration().map_or(1.0, |whole| left / whole.as_secs_f64().max(1.0)) {
        fraction @ ..VERY_NEAR => (fraction, theme.danger.bold(), "!!"),
        fraction @ ..NEAR => (fraction, theme.warning, "!"),
        fraction => (fraction, theme.text, ""),
    }
}

fn sleep(vm: &Vm, paint: &Paint) -> Line<'static> {
    let dim = |word: &str| Line::styled(format!("{word:>7}"), paint.theme.dim);
    match (vm.state, vm.sleeps_at, vm.wakes_at) {
        (VmState::Hibernated, _, Some(at)) if !vm.held => dim(&format!("↑ {}", paint.countdown(at))),
        (VmState::Running, ..) if !vm.kept_awake_by.is_empty() => dim("busy"),
        (VmState::Running, Some(at), _) => {
            let whole = if let Idle::After(idle) = vm.idle { Limit::After(idle) } else { Limit::Never };
            let (_, style, mark) = nearness(at, whole, paint);
            Line::styled(format!("{:>7}{mark}", paint.calm_countdown(at)), style)
        }
        (VmState::Running, ..) if vm.idle == Idle::Never => dim("never"),
        _ => Line::default(),
    }
}

pub fn expiry(vm: &Vm, paint: &Paint) -> Line<'static> {
    let theme = paint.theme;
    match (vm.deletes_at, vm.expires_at, vm.retain) {
        (Some(at), ..) => Line::styled(format!("gone in {}", paint.countdown(at)), theme.danger),
        _ if vm.pinned.is_some() => Line::styled(" pinned", theme.dim),
        (_, Some(at), retain) => {
            let (fraction, style, mark) = nearness(at, retain, paint);
            let bar = if mark.is_empty() { theme.asleep } else { style };
            let mut line = Line::from(Span::styled(format!("{:>7} ", paint.countdown(at)), style));
            line.extend(paint.bar(fraction, 4, bar));
            line + Span::styled(mark, style)
        }
        (_, None, Limit::Never) if vm.state == VmState::Hibernated => Line::styled("  never", theme.dim),
        _ => Line::default(),
    }
}
