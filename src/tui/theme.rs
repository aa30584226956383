//! Colours: the theme files, and what becomes of them on a terminal that can show less.

use std::collections::BTreeMap;
use std::path::Path;

use ratatui::style::{Color, Style};
use serde::Deserialize;

use crate::host::files;
use crate::model::config::parse_toml;
use crate::model::units::MIB;
use crate::model::{Context, Error, Result, text};

pub const BUILT_IN: [(&str, &str); 4] = [
    ("dark", include_str!("../../themes/dark.toml")),
    ("light", include_str!("../../themes/light.toml")),
    ("high-contrast", include_str!("../../themes/high-contrast.toml")),
    ("colour-blind", include_str!("../../themes/colour-blind.toml")),
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Palette {
    None,
    Basic,
    Indexed,
    Full,
}

/// What the terminal can show.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Abilities {
    pub palette: Palette,
    pub unicode: bool,
}

impl Abilities {
    pub fn detect(variable: impl Fn(&str) -> Option<String>) -> Self {
        let set =
            |name: &str| variable(name).filter(|value| !value.is_empty()).map(|value| value.to_lowercase());
        let term = set("TERM").unwrap_or_default();
        let palette = match set("COLORTERM").as_deref() {
            _ if set("NO_COLOR").is_some() || term.starts_with("vt") => Palette::None,
            Some("truecolor" | "24bit") => Palette::Full,
            _ if term.contains("256") || term.contains("direct") => Palette::Indexed,
            _ => Palette::Basic,
        };
        let locale = ["LC_ALL", "LC_CTYPE", "LANG"].into_iter().find_map(set).unwrap_or_default();
        Self { palette, unicode: locale.contains("utf-8") || locale.contains("utf8") }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Role {
    Background,
    Text,
    Dim,
    Border,
    Selection,
    Accent,
    Good,
    Warning,
    Danger,
    Asleep,
    Warm,
    Cold,
}

#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
struct Ink(Color);

impl TryFrom<String> for Ink {
    type Error = String;

    fn try_from(color: String) -> Result<Self, String> {
        let fault =
            || format!("{} is not a colour such as \"#82aaff\" or \"light-blue\"", text::quote(&color));
        color.trim().parse().map(Self).map_err(|_| fault())
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct ThemeFile {
    /// The built-in theme that supplies what this file leaves out.
    base: Option<String>,
    colors: BTreeMap<Role, Ink>,
    basic: BTreeMap<Role, Ink>,
}

#[derive(Debug, Clone)]
pub struct Theme {
    pub name: String,
    pub abilities: Abilities,
    /// The text colour on the background.
    pub base: Style,
    pub text: Style,
    pub dim: Style,
    pub border: Style,
    pub selection: Style,
    pub accent: Style,
    pub good: Style,
    pub warning: Style,
    pub danger: Style,
    pub asleep: Style,
    pub warm: Style,
    pub cold: Style,
}

impl Theme {
    /// `choice` is a built-in theme's name, or a path from `directory`.
    pub fn load(choice: &str, directory: &Path, abilities: Abilities) -> Result<Self> {
        let path = directory.join(choice);
        match Self::built_in(choice, abilities) {
            Err(_) if path.is_file() || choice.contains(['/', '.']) => files::read_limited(&path, MIB)
                .and_then(|bytes| Self::parse(choice, &bytes, abilities))
                .with_context(|| format!("cannot use the theme {}", path.display())),
            theme => theme,
        }
    }

    pub fn built_in(name: &str, abilities: Abilities) -> Result<Self> {
        Ok(Self::new(name, &built_in_file(name)?, abilities))
    }

    fn parse(name: &str, bytes: &[u8], abilities: Abilities) -> Result<Self> {
        let own: ThemeFile = parse_toml(bytes)?;
        let mut file = built_in_file(own.base.as_deref().unwrap_or("dark"))?;
        let is_basic = |ink: &Ink| !matches!(ink.0, Color::Rgb(..) | Color::Indexed(16..));
        file.basic.extend(own.colors.iter().filter(|(_, ink)| is_basic(ink)));
        file.basic.extend(own.basic);
        file.colors.extend(own.colors);
        Ok(Self::new(name, &file, abilities))
    }

    fn new(name: &str, file: &ThemeFile, abilities: Abilities) -> Self {
        let color = |role| match abilities.palette {
            Palette::None => None,
            Palette::Basic => file.basic.get(&role).map(|ink| ink.0),
            Palette::Indexed => file.colors.get(&role).map(|ink| nearest_indexed(ink.0)),
            Palette::Full => file.colors.get(&role).map(|ink| ink.0),
        };
        let ink = |role| Style { fg: color(role), ..Style::new() };
        let base = Style { bg: color(Role::Background), ..ink(Role::Text) };
        Self {
            name: name.to_owned(),
            abilities,
            base,
            text: ink(Role::Text),
            dim: ink(Role::Dim),
            border: ink(Role::Border),
            selection: color(Role::Selection).map_or(base.reversed(), |color| Style::new().bg(color)),
            accent: ink(Role::Accent),
            good: ink(Role::Good),
            warning: ink(Role::Warning),
            danger: ink(Role::Danger),
            asleep: ink(Role::Asleep),
            warm: ink(Role::Warm),
            cold: ink(Role::Cold),
        }
    }
}

fn built_in_file(name: &str) -> Result<ThemeFile> {
    let wanted = name.to_lowercase().replace("color-", "colour-");
    match BUILT_IN.iter().find(|(name, _)| *name == wanted) {
        Some((_, source)) => parse_toml(source.as_bytes()),
        None => Err(Error::invalid(format!("there is no theme {}", text::quote(name)))
            .hint(format!("{}, or the path of a theme file", BUILT_IN.map(|(name, _)| name).join(", ")))),
    }
}

/// The closest of xterm's colour cube and grey ramp. The first sixteen differ between terminals.
fn nearest_indexed(color: Color) -> Color {
    let Color::Rgb(red, green, blue) = color else { return color };
    let distance = |index: &u8| {
        let level = |step: u8| if step == 0 { 0 } else { 55 + 40 * step };
        let candidate = match *index - 16 {
            cube @ ..216 => [cube / 36, cube / 6 % 6, cube % 6].map(level),
            grey => [8 + 10 * (grey - 216); 3],
        };
        candidate.iter().zip([red, green, blue]).map(|(a, b)| u32::from(a.abs_diff(b)).pow(2)).sum::<u32>()
    };
    (16..=255).min_by_key(distance).map_or(color, Color::Indexed)
}

#[cfg(test)]
mod tests {
    use super::*;

    const FULL: Abilities = Abilities { palette: Palette::Full, unicode: true };

    fn contrast(a: Option<Color>, b: Option<Color>) -> f64 {
        let luminance = |color| {
            let Some(Color::Rgb(red, green, blue)) = color else { panic!("{color:?} is not exact") };
            let linear = |channel: u8| ((f64::from(channel) / 255.0 + 0.055) / 1.055).powf(2.4);
            0.2126 * linear(red) + 0.7152 * linear(green) + 0.0722 * linear(blue) + 0.05
        };
        luminance(a).max(luminance(b)) / luminance(a).min(luminance(b))
    }

    #[test]
    fn every_theme_is_readable_on_its_own_background_and_in_the_selected_row() {
        for (name, _) in BUILT_IN {
            let it = Theme::built_in(name, FULL).unwrap();
            let least = if name == "high-contrast" { 7.0 } else { 4.3 };
            for ink in
                [it.text, it.dim, it.accent, it.good, it.warning, it.danger, it.asleep, it.warm, it.cold]
            {
                for behind in [it.base.bg, it.selection.bg] {
                    assert!(contrast(ink.fg, behind) >= least, "{name}: {ink:?} on {behind:?}");
                }
            }
        }
    }

    #[test]
    fn a_theme_file_changes_only_what_it_names() {
        let theme = Theme::parse("mine", b"base = 'light'\r\n[colors]\r\naccent = '#010203'", FULL).unwrap();
        assert_eq!(theme.accent.fg, Some(Color::Rgb(1, 2, 3)));
        assert_eq!(theme.base, Theme::built_in("light", FULL).unwrap().base);
    }

    #[test]
    fn a_bad_theme_file_names_its_line_and_its_fault() {
        let error = Theme::parse("mine", b"[colors]\nacent = 'red'", FULL).unwrap_err();
        assert_eq!(error.hint.as_deref(), Some("`accent`"));
        let error = Theme::parse("mine", "[colors]\naccent = '#é1234'".as_bytes(), FULL).unwrap_err();
        assert!(error.message.starts_with("line 2: \"#é1234\" is not a colour"), "{error}");
    }

    #[test]
    fn the_environment_says_what_the_terminal_can_show() {
        let detect = |pairs: &[(&str, &str)]| {
            let found = Abilities::detect(|name| {
                pairs.iter().find(|(variable, _)| *variable == name).map(|(_, value)| value.to_string())
            });
            (found.palette, found.unicode)
        };
        assert_eq!(detect(&[("COLORTERM", "truecolor"), ("LANG", "C.UTF-8")]), (Palette::Full, true));
        assert_eq!(detect(&[("COLORTERM", "truecolor"), ("NO_COLOR", "1")]), (Palette::None, false));
        assert_eq!(detect(&[("TERM", "tmux-256color"), ("NO_COLOR", "")]), (Palette::Indexed, false));
        assert_eq!(
            detect(&[("TERM", "linux"), ("LANG", "C.UTF-8"), ("LC_ALL", "C")]),
            (Palette::Basic, false)
        );
    }
}
