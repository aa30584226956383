//! The table of restores, newest first, and how warm and cold look wherever they appear.

use std::cmp::Ordering;

use ratatui::style::Style;
use ratatui::text::{Line, Span};

use super::size;
use crate::model::{Restore, Temperature, Tier};
use crate::tui::data::{Data, Wake, full_name};
use crate::tui::list::{Column, Item, SortKey, Width};
use crate::tui::paint::Paint;
use crate::tui::stats::latency;

impl Item for Wake {
    type Id = u64;

    const COLUMNS: &[Column<Self>] = &[
        super::label_column("VM", 8),
        Column {
            title: "LATENCY",
            width: Width::Left(13),
            priority: 8,
            cell: |it, paint| brief(&it.restore, paint),
            key: |it, _| SortKey::Number((it.restore.latency_ms * 1000.0) as u64),
        },
        Column {
            title: "WHEN",
            width: Width::Right(8),
            priority: 7,
            cell: |it, paint| Line::styled(paint.ago(it.restore.at), paint.theme.dim),
            key: |it, _| SortKey::Number(it.restore.at.millis()),
        },
        Column {
            title: "AT ONCE",
            width: Width::Right(7),
            priority: 3,
            cell: |it, _| it.restore.conditions.concurrent_restores.to_string().into(),
            key: |it, _| SortKey::Number(it.restore.conditions.concurrent_restores.into()),
        },
        Column {
            title: "GUEST",
            width: Width::Right(8),
            priority: 2,
            cell: |it, _| size(it.restore.conditions.memory_bytes),
            key: |it, _| SortKey::Number(it.restore.conditions.memory_bytes),
        },
    ];

    fn all(data: &Data) -> impl Iterator<Item = &Self> {
        data.wakes.iter()
    }

    fn find<'a>(data: &'a Data, number: &u64) -> Option<&'a Self> {
        data.wakes.get(number.checked_sub(data.wakes.front()?.number)? as usize)
    }

    fn id(&self) -> &u64 {
        &self.number
    }

    fn label(&self) -> String {
        full_name(&self.restore.namespace, &self.restore.name)
    }

    fn fields(&self, _: &Data) -> Vec<(&'static str, String)> {
        vec![
            ("name", self.label()),
            ("namespace", self.restore.namespace.to_string()),
            ("temperature", self.restore.temperature.to_string()),
        ]
    }

    fn compare(&self, other: &Self) -> Ordering {
        other.number.cmp(&self.number)
    }
}

/// The two differ in shape as well as in colour.
pub fn look(temperature: Temperature, paint: &Paint) -> (&'static str, Style) {
    match temperature {
        Temperature::Hot => ("◆", paint.theme.warm),
        Temperature::Warm => ("●", paint.theme.warm),
        Temperature::Cold => ("▲", paint.theme.cold),
    }
}

pub fn tier(tier: Tier, paint: &Paint) -> Span<'static> {
    Span::styled(tier.as_str(), if tier == Tier::Warm { paint.theme.warm } else { paint.theme.cold })
}

/// `84 ms warm ✓`, with `!` for a failed check.
pub fn brief(restore: &Restore, paint: &Paint) -> Line<'static> {
    let checks = match restore.checks.iter().all(|check| check.ok) {
        true => Span::styled(" ✓", paint.theme.good),
        false => Span::styled(" !", paint.theme.danger.bold()),
    };
    let temperature = Span::styled(restore.temperature.as_str(), look(restore.temperature, paint).1);
    Line::from(vec![format!("{:>6} ", latency(restore.latency_ms)).into(), temperature, checks])
}
