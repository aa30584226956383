//! A terminal's screen as SVG, still or moving. Lines and blocks are shapes, so that they join up in any font.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::time::{Duration, Instant};

use vt100::{Cell, Color, Screen};

const WIDTH: u32 = 9;
const HEIGHT: u32 = 20;
const MARGIN: u32 = 10;
const FRAME_INTERVAL: Duration = Duration::from_millis(330);

/// One thing on a screen. They sort in the order in which they are drawn.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Mark {
    Paper { style: String, outline: String },
    Shape { style: String, outline: String },
    Words { style: String, element: String },
}

/// The colours of the ink and of the paper.
fn colors(cell: &Cell) -> (String, String) {
    let hex = |color, default: &str| match color {
        Color::Rgb(red, green, blue) => format!("#{red:02x}{green:02x}{blue:02x}"),
        _ => default.to_owned(),
    };
    let (ink, paper) = (hex(cell.fgcolor(), "#cccccc"), hex(cell.bgcolor(), "#000000"));
    if cell.inverse() { (paper, ink) } else { (ink, paper) }
}

fn symbol(cell: &Cell) -> char {
    cell.contents().chars().next().unwrap_or(' ')
}

/// Draws `count` of a symbol side by side, from the cell that starts at `x`, `y`.
fn shape(symbol: char, count: u32, x: u32, y: u32, ink: &str) -> Option<Mark> {
    let (middle, length) = (y + HEIGHT / 2, count * WIDTH);
    let each = |outline: &dyn Fn(u32, u32) -> String| -> String {
        (0..count).map(|index| x + index * WIDTH).map(|left| outline(left, left + WIDTH / 2)).collect()
    };
    let corner = |to_x: u32, from_y: u32| {
        each(&|left, centre| format!("M{centre} {from_y}Q{centre} {middle} {} {middle}", left + to_x))
    };
    let line = |style: &str, outline| Mark::Shape {
        style: format!(r#"fill="none" stroke="{ink}"{style}"#),
        outline,
    };
    let block = |style: &str, height: u32| Mark::Shape {
        style: format!(r#"fill="{ink}"{style}"#),
        outline: format!("M{x} {}h{length}v-{height}h-{length}z", y + HEIGHT),
    };
    let across = format!("M{x} {middle}h{length}");
    Some(match symbol {
        '─' => line("", across),
        '━' => line(r#" stroke-width="3""#, across),
        '╌' | '┄' => line(r#" stroke-dasharray="2.5 2""#, across),
        '│' => line("", each(&|_, centre| format!("M{centre} {y}v{HEIGHT}"))),
        '├' => line("", each(&|_, centre| format!("M{centre} {y}v{HEIGHT}M{centre} {middle}h5"))),
        '└' => line("", each(&|_, centre| format!("M{centre} {y}V{middle}h5"))),
        '╭' => line("", corner(WIDTH, y + HEIGHT)),
        '╮' => line("", corner(0, y + HEIGHT)),
        '╰' => line("", corner(WIDTH, y)),
        '╯' => line("", corner(0, y)),
        '▁'..='█' => block("", HEIGHT * (symbol as u32 - '▀' as u32) / 8),
        '░' => block(r#" opacity=".3""#, HEIGHT),
        _ => return None,
    })
}

fn marks(screen: &Screen) -> BTreeSet<Mark> {
    let (rows, columns) = (screen.size().0.get(), screen.size().1.get());
    let (background, mut marks) = (background(screen), BTreeSet::new());
    for row in 0..rows {
        let y = MARGIN + u32::from(row) * HEIGHT;
        let cells: Vec<(u32, &Cell)> = (0..columns)
            .map(|column| (MARGIN + u32::from(column) * WIDTH, screen.cell(row, column).unwrap()))
            .collect();
        for run in cells.chunk_by(|a, b| colors(a.1).1 == colors(b.1).1) {
            let (paper, length) = (colors(run[0].1).1, run.len() as u32 * WIDTH);
            let outline = format!("M{} {y}h{length}v{HEIGHT}h-{length}z", run[0].0);
            marks.extend(
                (paper != background).then(|| Mark::Paper { style: format!(r#"fill="{paper}""#), outline }),
            );
        }
        for run in cells.chunk_by(|a, b| colors(a.1).0 == colors(b.1).0 && a.1.bold() == b.1.bold()) {
            let ink = colors(run[0].1).0;
            let alike = run.chunk_by(|a, b| symbol(a.1) == symbol(b.1));
            marks.extend(alike.filter_map(|it| shape(symbol(it[0].1), it.len() as u32, it[0].0, y, &ink)));
            // Another font may draw what is not ASCII, so each such sign is placed by itself.
            let is_plain = |it: &(u32, &Cell)| symbol(it.1).is_ascii();
            let is_gap = |a: &(u32, &Cell), b: &(u32, &Cell)| symbol(a.1) == ' ' && symbol(b.1) == ' ';
            for phrase in run.chunk_by(|a, b| is_plain(a) && is_plain(b) && !is_gap(a, b)) {
                let whole: String = phrase.iter().map(|it| symbol(it.1)).collect();
                if whole.trim().is_empty() || shape(symbol(phrase[0].1), 1, 0, 0, "").is_some() {
                    continue;
                }
                let x = phrase[whole.len() - whole.trim_start().len()].0;
                let length = whole.trim().chars().count() as u32 * WIDTH;
                let text = whole.trim().replace('&', "&amp;").replace('<', "&lt;");
                let weight = if run[0].1.bold() { r#" font-weight="bold""# } else { "" };
                let element = format!(r#"<text x="{x}" y="{}" textLength="{length}">{text}</text>"#, y + 15);
                marks.insert(Mark::Words { style: format!(r#"fill="{ink}"{weight}"#), element });
            }
        }
    }
    marks
}

fn background(screen: &Screen) -> String {
    colors(screen.cell(0, 0).unwrap()).1
}

/// Takes marks in their order.
fn draw<'a>(marks: impl IntoIterator<Item = &'a Mark>) -> String {
    let parts = marks.into_iter().map(|mark| match mark {
        Mark::Paper { style, outline } | Mark::Shape { style, outline } => (false, style, outline.as_str()),
        Mark::Words { style, element } => (true, style, element.as_str()),
    });
    let element = |alike: &[(bool, &String, &str)]| {
        let (style, content) = (alike[0].1, String::from_iter(alike.iter().map(|it| it.2)));
        if alike[0].0 {
            format!("<g {style}>{content}</g>\n")
        } else {
            format!("<path {style} d=\"{content}\"/>\n")
        }
    };
    Vec::from_iter(parts).chunk_by(|a, b| (a.0, a.1) == (b.0, b.1)).map(element).collect()
}

/// All that comes before the marks.
fn opening(screen: &Screen) -> String {
    let (rows, columns) = (screen.size().0.get(), screen.size().1.get());
    let (width, height) = (u32::from(columns) * WIDTH + 2 * MARGIN, u32::from(rows) * HEIGHT + 2 * MARGIN);
    format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}"
 font-family="DejaVu Sans Mono, Menlo, Consolas, monospace" font-size="15">
<title>Torpor's console</title>
<rect width="100%" height="100%" rx="8" fill="{}"/>
"#,
        background(screen)
    )
}

pub fn svg(screen: &Screen) -> String {
    format!("{}{}</svg>\n", opening(screen), draw(&marks(screen)))
}

/// A recording at its true speed. Each mark is stored once, with the frames that show it.
#[derive(Default)]
pub struct Film {
    opening: String,
    frames: Vec<Instant>,
    marks: BTreeMap<Mark, Vec<usize>>,
    /// The frame that a viewer without animation sees.
    poster: usize,
}

impl Film {
    pub fn watch(&mut self, screen: &Screen) {
        if !screen.alternate_screen()
            || self.frames.last().is_some_and(|last| last.elapsed() < FRAME_INTERVAL)
        {
            return;
        }
        self.opening = opening(screen);
        marks(screen)
            .into_iter()
            .for_each(|mark| self.marks.entry(mark).or_default().push(self.frames.len()));
        self.frames.push(Instant::now());
    }

    pub fn keep_as_poster(&mut self) {
        self.poster = self.frames.len() - 1;
    }

    pub fn svg(&self) -> String {
        let mut together: BTreeMap<(bool, &[usize]), Vec<&Mark>> = BTreeMap::new();
        for (mark, frames) in &self.marks {
            together.entry((!matches!(mark, Mark::Paper { .. }), frames)).or_default().push(mark);
        }
        let (start, mut svg) = (self.frames[0], self.opening.clone());
        let length = self.frames[self.frames.len() - 1] - start + FRAME_INTERVAL;
        let word = |is_shown| if is_shown { "visible" } else { "hidden" };
        for ((_, frames), marks) in together {
            let shows = |frame: usize| frames.binary_search(&frame).is_ok();
            let turns =
                (0..self.frames.len()).filter(|&frame| frame == 0 || shows(frame) != shows(frame - 1));
            let turn = |frame: usize| {
                let time = (self.frames[frame] - start).div_duration_f64(length);
                (word(shows(frame)), if frame == 0 { "0".into() } else { format!("{time:.4}") })
            };
            let (values, times): (Vec<&str>, Vec<String>) = turns.map(turn).unzip();
            let (values, times, seconds) = (values.join(";"), times.join(";"), length.as_secs_f64());
            let timing = format!(
                r#"values="{values}" keyTimes="{times}" dur="{seconds:.1}s" repeatCount="indefinite""#
            );
            let animation = format!(r#"<animate attributeName="visibility" calcMode="discrete" {timing}/>"#);
            write!(svg, "<g visibility=\"{}\">{animation}\n{}</g>", word(shows(self.poster)), draw(marks))
                .unwrap();
        }
        svg + "</svg>\n"
    }
}
