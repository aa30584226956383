//! A terminal's screen as SVG. Lines and blocks are drawn as shapes, so that they join up in any font.

use std::collections::BTreeMap;
use std::fmt::Write;

use vt100::{Cell, Color, Screen};

const WIDTH: f32 = 9.0;
const HEIGHT: f32 = 19.0;
const MARGIN: f32 = 10.0;

/// The colours of the ink and of the paper.
fn colors(cell: &Cell) -> (String, String) {
    let hex = |color, default: &str| match color {
        Color::Rgb(red, green, blue) => format!("#{red:02x}{green:02x}{blue:02x}"),
        _ => default.to_owned(),
    };
    let (ink, paper) = (hex(cell.fgcolor(), "#cccccc"), hex(cell.bgcolor(), "#000000"));
    if cell.inverse() { (paper, ink) } else { (ink, paper) }
}

/// The attributes of a path that draws a symbol whose cell starts at `x`, `y`, and its outline.
fn shape(symbol: char, x: f32, y: f32, ink: &str) -> Option<(String, String)> {
    let (middle, centre) = (y + HEIGHT / 2.0, x + WIDTH / 2.0);
    let (across, down) = (format!("M{x} {middle}h{WIDTH}"), format!("M{centre} {y}v{HEIGHT}"));
    let corner = |to_x: f32, from_y: f32| format!("M{centre} {from_y}Q{centre} {middle} {to_x} {middle}");
    let line = |style: &str, path: String| Some((format!(r#"fill="none" stroke="{ink}"{style}"#), path));
    let block = |style: &str, height: f32| {
        Some((format!(r#"fill="{ink}"{style}"#), format!("M{x} {}h{WIDTH}v-{height}h-{WIDTH}z", y + HEIGHT)))
    };
    match symbol {
        '─' => line("", across),
        '━' => line(r#" stroke-width="3""#, across),
        '╌' | '┄' => line(r#" stroke-dasharray="2.5 2""#, across),
        '│' => line("", down),
        '├' => line("", format!("{down}M{centre} {middle}H{}", x + WIDTH)),
        '└' => line("", format!("M{centre} {y}V{middle}H{}", x + WIDTH)),
        '╭' => line("", corner(x + WIDTH, y + HEIGHT)),
        '╮' => line("", corner(x, y + HEIGHT)),
        '╰' => line("", corner(x + WIDTH, y)),
        '╯' => line("", corner(x, y)),
        '▁'..='█' => block("", HEIGHT * (symbol as u32 - '▀' as u32) as f32 / 8.0),
        '░' => block(r#" opacity=".3""#, HEIGHT),
        _ => None,
    }
}

pub fn svg(screen: &Screen) -> String {
    let (rows, columns) = (screen.size().0.get(), screen.size().1.get());
    let background = colors(screen.cell(0, 0).unwrap()).1;
    let (mut papers, mut shapes, mut words) = (BTreeMap::new(), BTreeMap::new(), String::new());
    for row in 0..rows {
        let y = MARGIN + f32::from(row) * HEIGHT;
        let cells: Vec<(f32, &Cell)> = (0..columns)
            .map(|column| (MARGIN + f32::from(column) * WIDTH, screen.cell(row, column).unwrap()))
            .collect();
        for run in cells.chunk_by(|a, b| colors(a.1) == colors(b.1) && a.1.bold() == b.1.bold()) {
            let (ink, paper) = colors(run[0].1);
            if paper != background {
                let length = run.len() as f32 * WIDTH;
                let path: &mut String = papers.entry(format!(r#"fill="{paper}""#)).or_default();
                write!(path, "M{} {y}h{length}v{HEIGHT}h-{length}z", run[0].0).unwrap();
            }
            for &(x, cell) in run {
                let Some(symbol) = cell.contents().chars().next().filter(|it| *it != ' ') else { continue };
                if let Some((style, outline)) = shape(symbol, x, y, &ink) {
                    shapes.entry(style).or_insert_with(String::new).push_str(&outline);
                }
            }
            let is_letter = |cell: &Cell| {
                cell.contents()
                    .chars()
                    .next()
                    .is_some_and(|it| it != ' ' && shape(it, 0.0, 0.0, "").is_none())
            };
            for word in run.split(|it| !is_letter(it.1)).filter(|word| !word.is_empty()) {
                let text: String = word.iter().map(|it| it.1.contents()).collect();
                let text = text.replace('&', "&amp;").replace('<', "&lt;");
                let weight = if word[0].1.bold() { r#" font-weight="bold""# } else { "" };
                let (x, baseline, length) = (word[0].0, y + 14.5, word.len() as f32 * WIDTH);
                let place = format!(r#"x="{x}" y="{baseline}" textLength="{length}""#);
                writeln!(words, r#"<text {place} fill="{ink}"{weight}>{text}</text>"#).unwrap();
            }
        }
    }
    let paths: String = papers
        .iter()
        .chain(&shapes)
        .map(|(style, outline)| format!("<path {style} d=\"{outline}\"/>\n"))
        .collect();
    let (width, height) =
        (f32::from(columns) * WIDTH + 2.0 * MARGIN, f32::from(rows) * HEIGHT + 2.0 * MARGIN);
    format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}"
 font-family="DejaVu Sans Mono, Menlo, Consolas, monospace" font-size="15">
<title>Torpor's console</title>
<rect width="100%" height="100%" rx="8" fill="{background}"/>
{paths}{words}</svg>
"#
    )
}
