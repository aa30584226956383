//! One wake: where its time went, the conditions that it met, and what else was happening.

use std::time::Duration;

use ratatui::text::{Line, Span};

use super::details;
use super::sheet::Sheet;
use crate::model::units::Size;
use crate::model::{Restore, text};
use crate::tui::data::full_name;
use crate::tui::paint::Paint;
use crate::tui::stats::{is_crowded, latency};
use crate::tui::tables::wakes::look;

/// Returns the page's title.
pub fn page(sheet: &mut Sheet, restore: &Restore) -> String {
    let paint = sheet.paint;
    let usual = paint.data.summary.series(restore.temperature).percentile(50);
    let usual = usual.map(|millis| format!("; alone, such a wake usually takes {}", latency(millis)));
    sheet.field(
        "Took",
        format!("{}, {}{}", latency(restore.latency_ms), restore.temperature, usual.unwrap_or_default()),
    );
    sheet.field("At", paint.moment(restore.at));
    let style = if is_crowded(restore) { paint.theme.warning } else { paint.theme.text };
    sheet.tinted("Under", &conditions(restore).join(", "), style);
    let step = Duration::from_secs(paint.data.history.step_seconds.max(5));
    let before = paint.data.host_points().take_while(|point| point.at <= restore.at).last();
    if let Some(point) = before.filter(|point| restore.at.since(point.at) <= step) {
        sheet.field(
            "Host",
            format!("its VMs used {:.0}% of a CPU and {}", point.cpu_percent, Size(point.memory_bytes)),
        );
    }
    sheet.heading("Phases");
    sheet.lines.extend(phase_lines(paint, restore, sheet.width));
    sheet.heading("Meanwhile");
    details::history(sheet, true);
    sheet.heading("Checks");
    checks(sheet, restore);
    format!("Wake of {}", full_name(&restore.namespace, &restore.name))
}

/// Each wake check and hook, with its time.
pub fn checks(sheet: &mut Sheet, restore: &Restore) {
    let paint = sheet.paint;
    let name = |name: &str| paint.safe(&text::shorten(name, 24));
    let width = restore.checks.iter().map(|check| name(&check.name).chars().count()).max().unwrap_or(0);
    for check in &restore.checks {
        let (sign, style) =
            if check.ok { ('✓', paint.theme.good) } else { ('✗', paint.theme.danger.bold()) };
        let prefix = format!("{sign} {:width$} {} ", name(&check.name), cell(check.duration_ms));
        sheet.hanging(Span::styled(prefix, style), &check.detail, paint.theme.text);
    }
}

pub fn cell(millis: Option<f64>) -> String {
    format!("{:>7}", millis.map_or("-".into(), latency))
}

/// Each phase as a bar that starts where the one before it ended.
pub fn phase_lines(paint: &Paint, restore: &Restore, width: usize) -> Vec<Line<'static>> {
    let room = width.saturating_sub(16).clamp(1, 50);
    let column = |millis: f64| ((millis / restore.latency_ms * room as f64).round() as usize).min(room);
    let mut elapsed = 0.0;
    let line = |(name, millis): (&str, f64)| {
        let start = column(elapsed).min(room - 1);
        elapsed += millis;
        let bar = match column(elapsed).saturating_sub(start) {
            0 => "·".to_owned(),
            length => "━".repeat(length),
        };
        Line::from(vec![
            Span::styled(format!("{name:7}"), paint.theme.dim),
            format!("{} {:start$}", cell(Some(millis)), "").into(),
            Span::styled(bar, look(restore.temperature, paint).1),
        ])
    };
    restore.phases.named().into_iter().map(line).collect()
}

pub fn conditions(restore: &Restore) -> [String; 2] {
    let under = &restore.conditions;
    [
        format!(
            "{} tier, {:.0}% cached, {} at once",
            under.tier,
            under.cached_fraction * 100.0,
            under.concurrent_restores
        ),
        format!("{} guest on {}/{}", Size(under.memory_bytes), under.backend, under.accelerator),
    ]
}
