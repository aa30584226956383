//! The orchestrator's log, drawn by tui-logger.
//!
//! tui-logger can neither search nor scroll by a line, and its buffer belongs to the process. So the
//! lines are kept in the state, and each frame hands it those in view through its drain.

use parking_lot::Mutex;
use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::text::{Line, Span};
use ratatui::widgets::Widget;
use tui_logger::{Drain, ExtLogRecord, LogFormatter, TuiLoggerWidget};

use super::{frame, padded, put_empty};
use crate::model::{LogLevel, LogLine, text};
use crate::tui::command::{Command, Motion};
use crate::tui::paint::{Paint, clock, wrap};
use crate::tui::theme::Theme;

/// The time, the level and the target.
const PREFIX_WIDTH: usize = 23;
const TARGET_WIDTH: usize = 7;

/// Held from filling tui-logger's buffer until it has been drawn.
static SHARED_BUFFER: Mutex<()> = Mutex::new(());

pub fn draw(paint: &Paint, area: Rect, buffer: &mut Buffer) {
    let (view, theme) = (&paint.state.log, paint.theme);
    let mut block =
        paint.panel("Logs").title(Span::styled(format!(" {} and above, UTC ", view.level), theme.dim));
    if !view.search.is_empty() {
        block = block.title(Span::styled(format!(" /{} ", paint.safe(&view.search)), theme.warning));
    }
    if !view.scroll.is_following() {
        let held = format!(" {} follows new lines ", paint.key(Command::Move(Motion::Bottom)));
        block = block.title_bottom(Line::styled(held, theme.warning).right_aligned());
    }
    let inner = padded(frame(block, area, buffer));
    let lines: Vec<&LogLine> = paint.data.logs.iter().filter(|line| view.shows(line)).collect();
    if lines.is_empty() || inner.is_empty() {
        return put_empty(paint, "No log lines to show.", inner, buffer);
    }

    // The widget draws upwards from the last line, so the first page is the lines that fill it exactly.
    let mut rows = 0;
    let first_page = lines.iter().take_while(|line| {
        rows += wrap(&paint.safe(&line.message), usize::from(inner.width).saturating_sub(PREFIX_WIDTH)).len();
        rows <= inner.height.into()
    });
    let end = view.scroll.window(lines.len(), first_page.count().max(1)).end;

    let _held = SHARED_BUFFER.lock();
    tui_logger::set_buffer_depth(inner.height.into());
    for line in &lines[end.saturating_sub(inner.height.into())..end] {
        feed(paint, line);
    }
    tui_logger::move_events();
    TuiLoggerWidget::default().formatter(Box::new(Format(theme.clone()))).render(inner, buffer);
}

fn feed(paint: &Paint, line: &LogLine) {
    let level = match line.level {
        LogLevel::Error => log::Level::Error,
        LogLevel::Warn => log::Level::Warn,
        LogLevel::Info => log::Level::Info,
        LogLevel::Debug => log::Level::Debug,
    };
    let layer = line.target.trim_start_matches("torpor::").split("::").next().unwrap_or_default();
    // The drain stamps a record with the present time, so the line's own travels as its file.
    Drain::new().log(
        &log::Record::builder()
            .level(level)
            .target(&text::shorten(&paint.glimpse(layer), TARGET_WIDTH))
            .file(Some(&clock(line.at)))
            .args(format_args!("{}", paint.safe(&line.message)))
            .build(),
    );
}

struct Format(Theme);

impl LogFormatter for Format {
    fn min_width(&self) -> u16 {
        PREFIX_WIDTH as u16 + 2
    }

    fn format(&self, width: usize, record: &ExtLogRecord) -> Vec<Line<'_>> {
        let theme = &self.0;
        let (level, message) = match record.level {
            log::Level::Error => (theme.danger.bold(), theme.danger),
            log::Level::Warn => (theme.warning.bold(), theme.warning),
            log::Level::Info => (theme.accent, theme.text),
            _ => (theme.dim, theme.dim),
        };
        let mut prefix = Some(vec![
            Span::styled(format!("{} ", record.file().unwrap_or_default()), theme.dim),
            Span::styled(format!("{:6}", record.level), level),
            Span::styled(format!("{:TARGET_WIDTH$} ", record.target()), theme.dim),
        ]);
        let line = |row: &str| {
            let prefix = prefix.take().unwrap_or_else(|| vec![" ".repeat(PREFIX_WIDTH).into()]);
            Line::from(prefix) + Span::styled(row.to_owned(), message)
        };
        wrap(record.msg(), width.saturating_sub(PREFIX_WIDTH)).into_iter().map(line).collect()
    }
}
