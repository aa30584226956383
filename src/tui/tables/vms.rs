//! The fleet's table.

use std::cmp::Ordering;

use ratatui::style::Style;
use ratatui::text::{Line, Span};

use super::{size, wakes};
use crate::model::units::{Idle, Limit};
use crate::model::{Timestamp, Vm, VmId, VmState};
use crate::tui::data::Data;
use crate::tui::list::{Column, Item, SortKey, Width, natural};
use crate::tui::paint::Paint;

/// The parts of a countdown left at which it gets one mark, and two.
const NEAR: f64 = 0.2;
const VERY_NEAR: f64 = 0.05;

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
            title: "TIER",
            width: Width::Left(7),
            priority: 4,
            cell: |vm, paint| vm.tier.map(|tier| wakes::tier(tier, paint).into()).unwrap_or_default(),
            key: |vm, _| SortKey::maybe(vm.tier.map(|tier| tier as u64)),
        },
        Column {
            title: "CPU",
            width: Width::Right(4),
            priority: 2,
            cell: |vm, _| vm.cpu_percent.map(|cpu| format!("{cpu:.0}%").into()).unwrap_or_default(),
            key: |vm, _| SortKey::Number((vm.cpu_percent.unwrap_or(0.0) * 100.0) as u64),
        },
        Column {
            title: "MEMORY",
            width: Width::Right(8),
            priority: 7,
            cell: |vm, _| size(vm.memory_bytes),
            key: |vm, _| SortKey::Number(vm.memory_bytes),
        },
        Column {
            title: "STORED",
            width: Width::Right(8),
            priority: 3,
            cell: |vm, _| size(vm.stored_bytes),
            key: |vm, _| SortKey::Number(vm.stored_bytes),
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
            width: Width::Left(15),
            priority: 7,
            cell: expiry,
            key: |vm, _| SortKey::maybe(vm.expires_at.filter(|_| vm.pinned.is_none()).map(Timestamp::millis)),
        },
        Column {
            title: "LAST WAKE",
            width: Width::Left(13),
            priority: 5,
            cell: |vm, paint| vm.last_wake.as_ref().map(|it| wakes::brief(it, paint)).unwrap_or_default(),
            key: |vm, _| SortKey::maybe(vm.last_wake.as_ref().map(|it| (it.latency_ms * 1000.0) as u64)),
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

    fn all(data: &Data) -> impl Iterator<Item = &Self> {
        data.vms.values()
    }

    fn find<'a>(data: &'a Data, id: &VmId) -> Option<&'a Self> {
        data.vms.get(id)
    }

    fn id(&self) -> &VmId {
        &self.id
    }

    fn label(&self) -> String {
        self.full_name().to_string()
    }

    fn fields(&self, data: &Data) -> Vec<(&'static str, String)> {
        vec![
            ("name", self.label()),
            ("state", format!("{} {}", self.state, data.state_word(self))),
            ("namespace", self.namespace.to_string()),
            ("label", labels(self)),
            ("tier", self.tier.map(|it| it.to_string()).unwrap_or_default()),
            ("image", self.image.to_string()),
        ]
    }

    fn compare(&self, other: &Self) -> Ordering {
        let [ours, theirs] = [self, other].map(|vm| (!vm.namespace.is_default(), &vm.namespace));
        ours.cmp(&theirs).then_with(|| natural(self.name.as_str(), other.name.as_str()))
    }

    fn parent(&self) -> Option<&VmId> {
        self.parent_id.as_ref()
    }

    fn is_listed(&self, filter: &str) -> bool {
        self.state != VmState::Removed || filter.split_whitespace().any(|term| term == "state:removed")
    }
}

pub fn labels(vm: &Vm) -> String {
    vm.labels.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(" ")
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
    let has_crashed = vm.main.is_some_and(|main| main.has_crashed());
    let warned = if vm.warnings.is_empty() && vm.refused.is_empty() && !has_crashed { "" } else { "!" };
    Span::styled(format!("{symbol} {word}{warned}"), style)
}

fn notes(vm: &Vm, paint: &Paint) -> Line<'static> {
    let refused = vm.refused.last().map(|it| paint.glimpse(&format!("refused {}:{}  ", it.host, it.port)));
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
            Line::styled(format!("{:>7}{mark}", paint.countdown(at)), style)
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
            line.extend(paint.bar(fraction, 5, bar));
            line + Span::styled(mark, style)
        }
        (_, None, Limit::Never) if vm.state == VmState::Hibernated => Line::styled("  never", theme.dim),
        _ => Line::default(),
    }
}
