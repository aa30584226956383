//! Lays out what `present` says about one request, so that its alarms and effects fit on the first screen.

use ratatui::style::Style;
use ratatui::text::{Line, Span};

use super::sheet::Sheet;
use crate::model::{Action, ActionState, text};
use crate::present::{self, Item, LONGEST_LABEL, Time, Tone};
use crate::tui::command::{Command, Motion};
use crate::tui::paint::{Paint, fit};
use crate::tui::tables::actions;

/// A command of more rows than this is cut short above the alarms, and shown in full below the effects.
const COMMAND_ROWS: usize = 2;

/// All that approving it would allow, and the gist of the evidence. Whatever is cut short to fit the first
/// `room` rows is repeated in full after them.
pub fn brief(sheet: &mut Sheet, action: &Action, room: usize) {
    let brief = present::brief(action);
    heading(sheet, action);
    let mut blocks = vec![Block::new(sheet, &brief.command, |sheet, command| sheet.command(&command.text))];
    blocks.extend(brief.alarms.iter().map(|alarm| Block::new(sheet, alarm, self::alarm)));
    blocks.extend(brief.effects.iter().map(|effect| Block::new(sheet, effect, item)));
    share_rows(&mut blocks, room.saturating_sub(sheet.lines.len()));
    for block in &blocks {
        sheet.lines.extend(block.start(sheet.width));
    }
    blocks.retain(|block| block.shown < block.rows.len());
    if !blocks.is_empty() {
        sheet.heading("In full");
    }
    sheet.lines.extend(blocks.into_iter().flat_map(|block| block.rows));
    sheet.gap();
    brief.terms.iter().chain(&brief.context).for_each(|fact| item(sheet, fact));
}

/// The brief, and then what came of the request.
pub fn overview(sheet: &mut Sheet, action: &Action, room: usize) {
    brief(sheet, action, room);
    for section in present::history(action) {
        sheet.heading(&capitalised(section.title));
        section.items.iter().for_each(|fact| item(sheet, fact));
    }
}

/// The keys that scroll a request, for a panel's border.
pub fn scroll_hint(paint: &Paint) -> Line<'static> {
    let [down, up] =
        [Motion::PageDown, Motion::PageUp].map(|motion| paint.key(Command::ScrollRequest(motion)));
    Line::from_iter(paint.hint(&format!(" {down} {up}"), "scroll"))
}

pub fn capitalised(words: &str) -> String {
    let mut characters = words.chars();
    characters.next().map(|first| first.to_ascii_uppercase()).into_iter().chain(characters).collect()
}

pub fn label(paint: &Paint, label: &str) -> Span<'static> {
    Span::styled(format!("{:LONGEST_LABEL$} ", capitalised(label)), paint.theme.dim)
}

/// The VM and the state, which share a row if they fit.
fn heading(sheet: &mut Sheet, action: &Action) {
    let paint = sheet.paint;
    let verb = if action.state == ActionState::Delayed { "runs" } else { "lapses" };
    let due = actions::deadline(action).map(|at| format!(", {verb} in {}", paint.countdown(at)));
    let mut state =
        Line::from(vec![actions::risk(action.risk, paint), "  ".into(), actions::standing(action, paint)]);
    state.extend(due.map(Span::from));
    let name = format!("{}  ", action.vm_name());
    sheet.hanging(label(paint, "VM"), &name, paint.theme.text.bold());
    match sheet.lines.last_mut() {
        Some(line) if line.width() + state.width() <= sheet.width => line.extend(state),
        _ => sheet.lines.push(Line::from_iter([label(paint, "state")].into_iter().chain(state))),
    }
}

/// An item's rows, and how many of them the first screen has room for.
struct Block {
    tone: Tone,
    rows: Vec<Line<'static>>,
    shown: usize,
}

impl Block {
    fn new(like: &Sheet, item: &Item, lay_out: fn(&mut Sheet, &Item)) -> Self {
        let mut sheet = Sheet { paint: like.paint, width: like.width, lines: Vec::new() };
        lay_out(&mut sheet, item);
        Self { tone: item.tone, rows: sheet.lines, shown: 1 }
    }

    /// The rows that are shown. They end in an ellipsis if there are more.
    fn start(&self, width: usize) -> Vec<Line<'static>> {
        let mut rows = Vec::from_iter(self.rows.iter().take(self.shown).cloned());
        if let (Some(next), Some(last)) = (self.rows.get(self.shown), rows.last_mut()) {
            // The next row's text fills this one up, and the padding makes sure that `fit` marks the cut.
            last.extend(next.spans.last().cloned());
            last.push_span(" ".repeat(width));
            *last = fit(std::mem::take(last), width);
        }
        rows
    }
}

/// Each block has one row. What room is left goes to the dangerous ones first, a row at a time.
fn share_rows(blocks: &mut [Block], room: usize) {
    let mut spare = room.saturating_sub(blocks.len());
    for tones in [&[Tone::Danger][..], &[Tone::Command, Tone::Warning, Tone::Plain, Tone::Good]] {
        while spare > 0 {
            let wants_a_row = |block: &&mut Block| {
                let most = if block.tone == Tone::Command { COMMAND_ROWS } else { usize::MAX };
                tones.contains(&block.tone) && block.shown < block.rows.len().min(most)
            };
            let Some(block) = blocks.iter_mut().filter(wants_a_row).min_by_key(|block| block.shown) else {
                break;
            };
            block.shown += 1;
            spare -= 1;
        }
    }
}

fn style(paint: &Paint, tone: Tone) -> Style {
    match tone {
        Tone::Plain | Tone::Command => paint.theme.text,
        Tone::Good => paint.theme.good,
        Tone::Warning => paint.theme.warning,
        Tone::Danger => paint.theme.danger.bold(),
    }
}

fn worded(paint: &Paint, item: &Item) -> String {
    item.text_with_time(|time| match time {
        Time::Age(at) => paint.ago(at),
        Time::Date(at) => at.to_string(),
    })
}

fn alarm(sheet: &mut Sheet, alarm: &Item) {
    let paint = sheet.paint;
    let style = style(paint, alarm.tone).bold();
    let label = Span::styled(format!("{}! ", label(paint, alarm.label).content), style);
    sheet.hanging(label, &worded(paint, alarm), style);
}

fn item(sheet: &mut Sheet, item: &Item) {
    /// This bounds the work of a frame. A command is never cut.
    const LONGEST_TEXT: usize = 64 << 10;
    let paint = sheet.paint;
    if item.tone == Tone::Command {
        sheet.lines.push(label(paint, item.label).into());
        return sheet.command(&item.text);
    }
    let text = worded(paint, item);
    sheet.hanging(label(paint, item.label), &text::shorten(&text, LONGEST_TEXT), style(paint, item.tone));
}
