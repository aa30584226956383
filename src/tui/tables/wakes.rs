//! The table of restores, newest first, and how hot, warm and cold look wherever they appear.

use std::cmp::Ordering;

use ratatui::style::Style;
use ratatui::text::{Line, Span};

use super::{size, words};
use crate::model::filter::{Key, Kind, Value};
use crate::model::{Restore, Temperature, Tier};
use crate::tui::data::{Data, Wake, full_name};
use crate::tui::list::{Column, Item, SortKey, Width};
use crate::tui::paint::Paint;
use crate::tui::stats::{is_crowded, latency};

impl Item for Wake {
    type Id = u64;

    const COLUMNS: &[Column<Self>] = &[
        super::label_column("VM", 8),
        Column {
            title: "LATENCY",
            width: Width::Left(13),
            priority: 8,
            cell: |wake, paint| brief(&wake.restore, paint),
            key: |wake, _| SortKey::largest((wake.restore.latency_ms * 1000.0) as u64),
        },
        Column {
            title: "WHEN",
            width: Width::Right(8),
            priority: 7,
            cell: |wake, paint| Line::styled(paint.ago(wake.restore.at), paint.theme.dim),
            key: |wake, _| SortKey::largest(wake.restore.at.millis()),
        },
        Column {
            title: "AT ONCE",
            width: Width::Right(7),
            priority: 3,
            cell: |wake, _| wake.restore.conditions.concurrent_restores.to_string().into(),
            key: |wake, _| SortKey::largest(u64::from(wake.restore.conditions.concurrent_restores)),
        },
        Column {
            title: "GUEST",
            width: Width::Right(8),
            priority: 2,
            cell: |wake, _| size(wake.restore.conditions.memory_bytes),
            key: |wake, _| SortKey::size(wake.restore.conditions.memory_bytes),
        },
    ];

    const KEYS: &[Key] = &[
        Key::new(&["name", "vm"], Kind::Searched),
        Key::new(&["ns", "namespace"], Kind::Whole),
        Key::new(&["temperature"], Kind::Word(|| words(Temperature::ALL, Temperature::as_str))),
        Key::new(&["latency", "wake"], Kind::Duration),
        Key::new(&["at-once"], Kind::Number),
        Key::new(&["age"], Kind::Duration),
    ];

    fn all(data: &Data) -> impl Iterator<Item = &Self> {
        data.all_wakes()
    }

    fn find<'a>(data: &'a Data, number: &u64) -> Option<&'a Self> {
        let latest =
            data.wakes.front().and_then(|first| data.wakes.get(number.checked_sub(first.number)? as usize));
        latest.or_else(|| data.earlier_wakes.iter().find(|wake| wake.number == *number))
    }

    fn id(&self) -> &u64 {
        &self.number
    }

    fn label(&self) -> String {
        full_name(&self.restore.namespace, &self.restore.name)
    }

    fn value(&self, key: &str, data: &Data) -> Value {
        match key {
            "name" => Value::text(self.label()),
            "ns" => Value::text(&self.restore.namespace),
            "temperature" => Value::text(self.restore.temperature),
            "latency" => Value::Number(self.restore.latency_ms / 1000.0),
            "at-once" => Value::Number(self.restore.conditions.concurrent_restores.into()),
            "age" => Value::duration(Some(data.now.since(self.restore.at))),
            _ => Value::Absent,
        }
    }

    fn compare(&self, other: &Self) -> Ordering {
        other.restore.at.cmp(&self.restore.at).then(other.number.cmp(&self.number))
    }
}

/// They differ in shape as well as in colour.
pub fn look(temperature: Temperature, paint: &Paint) -> (&'static str, Style) {
    match temperature {
        Temperature::Hot => ("◆", paint.theme.good),
        Temperature::Warm => ("●", paint.theme.warm),
        Temperature::Cold => ("▲", paint.theme.cold),
    }
}

/// The mark of one wake on the graph. It is hollow if others competed with it.
pub fn mark(restore: &Restore, paint: &Paint) -> Span<'static> {
    let (solid, style) = look(restore.temperature, paint);
    let hollow = match restore.temperature {
        Temperature::Hot => "◇",
        Temperature::Warm => "○",
        Temperature::Cold => "△",
    };
    Span::styled(if is_crowded(restore) { hollow } else { solid }, style)
}

pub fn tier(tier: Tier, paint: &Paint) -> Span<'static> {
    Span::styled(tier.as_str(), if tier == Tier::Warm { paint.theme.warm } else { paint.theme.cold })
}

/// `84 ms warm ✓`, with `!` for a failed check.
pub fn brief(restore: &Restore, paint: &Paint) -> Line<'static> {
    let checks = if restore.checks.iter().all(|check| check.ok) {
        Span::styled(" ✓", paint.theme.good)
    } else {
        Span::styled(" !", paint.theme.danger.bold())
    };
    let temperature = Span::styled(format!("{:4}", restore.temperature), look(restore.temperature, paint).1);
    Line::from(vec![format!("{:>6} ", latency(restore.latency_ms)).into(), temperature, checks])
}
