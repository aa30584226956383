//! Which key runs which command: the table's defaults, under the configuration's changes.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use crossterm::event::{KeyCode, KeyModifiers};

use super::command::{self, Command, Spec};
use crate::model::{Context, Error, Result, text};

const NAMED_KEYS: [(&str, KeyCode); 16] = [
    ("Enter", KeyCode::Enter),
    ("Esc", KeyCode::Esc),
    ("Space", KeyCode::Char(' ')),
    ("Tab", KeyCode::Tab),
    ("BackTab", KeyCode::BackTab),
    ("Backspace", KeyCode::Backspace),
    ("Delete", KeyCode::Delete),
    ("Insert", KeyCode::Insert),
    ("Up", KeyCode::Up),
    ("Down", KeyCode::Down),
    ("Left", KeyCode::Left),
    ("Right", KeyCode::Right),
    ("Home", KeyCode::Home),
    ("End", KeyCode::End),
    ("PageUp", KeyCode::PageUp),
    ("PageDown", KeyCode::PageDown),
];

/// Shift is part of the character, never a modifier.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Key {
    pub code: KeyCode,
    pub modifiers: KeyModifiers,
}

impl Key {
    pub const fn plain(code: KeyCode) -> Self {
        Self { code, modifiers: KeyModifiers::NONE }
    }

    pub const fn control(letter: char) -> Self {
        Self { code: KeyCode::Char(letter), modifiers: KeyModifiers::CONTROL }
    }

    pub fn is(self, character: char) -> bool {
        self == Self::plain(KeyCode::Char(character))
    }

    pub fn cancels(self) -> bool {
        self.code == KeyCode::Esc || self == Self::control('c')
    }
}

impl FromStr for Key {
    type Err = Error;

    fn from_str(written: &str) -> Result<Self> {
        let code = |name: &str| {
            let named =
                NAMED_KEYS.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)).map(|(_, code)| *code);
            let function =
                || name.strip_prefix(['f', 'F'])?.parse().ok().filter(|number| (1..=12).contains(number));
            let character = || name.parse::<char>().ok().filter(|character| !character.is_control());
            named.or_else(|| function().map(KeyCode::F)).or_else(|| character().map(KeyCode::Char))
        };
        let key = match written.split_once(['-', '+']).filter(|(modifier, _)| !modifier.is_empty()) {
            None => code(written).map(Self::plain),
            Some((modifier, name)) => match (modifier.to_lowercase().as_str(), code(name)) {
                // A terminal sends these three as Tab and Enter.
                ("ctrl", Some(KeyCode::Char(c))) if c.is_ascii_alphabetic() && !"ijmIJM".contains(c) => {
                    Some(Self::control(c.to_ascii_lowercase()))
                }
                ("alt", Some(code @ KeyCode::Char(_))) => Some(Self { code, modifiers: KeyModifiers::ALT }),
                _ => None,
            },
        };
        key.ok_or_else(|| {
            Error::invalid(format!("{} is not a key that a terminal can send", text::quote(written)))
                .hint("a character, or a name such as enter, f5, ctrl-d or alt-x")
        })
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let prefix = match self.modifiers {
            KeyModifiers::CONTROL => "Ctrl-",
            KeyModifiers::ALT => "Alt-",
            _ => "",
        };
        match NAMED_KEYS.iter().find(|(_, code)| *code == self.code) {
            Some((name, _)) => write!(f, "{prefix}{name}"),
            None => write!(f, "{prefix}{}", self.code),
        }
    }
}

#[derive(Debug, Clone)]
pub struct Keymap(Vec<(Key, &'static Spec)>);

impl Keymap {
    /// `changes` maps a command's name to the keys that replace its own, apart by spaces.
    pub fn new(changes: &BTreeMap<String, String>) -> Result<Self> {
        if let Some(name) = changes.keys().find(|name| command::named(name).is_none()) {
            let nearest = text::nearest(name, command::all().map(|spec| spec.name));
            return Err(Error::invalid(format!("there is no command {}", text::quote(name)))
                .hint(nearest.unwrap_or("a name from the console's help page")));
        }
        let configured = changes.values().flat_map(|keys| keys.split_whitespace());
        let configured: Vec<Key> = configured.filter_map(|written| written.parse().ok()).collect();
        let mut bindings: Vec<(Key, &Spec)> = Vec::new();
        for spec in command::all() {
            for written in changes.get(spec.name).map_or(spec.keys, String::as_str).split_whitespace() {
                let key: Key = written.parse().context(spec.name)?;
                if spec.gives_way && !changes.contains_key(spec.name) && configured.contains(&key) {
                    continue;
                }
                match bound(&bindings, key, spec.command.is_for_search()).map(|other| other.name) {
                    None => bindings.push((key, spec)),
                    Some(other) if other == spec.name => {}
                    Some(other) => {
                        return Err(Error::invalid(format!(
                            "{key} would run both {other} and {}",
                            spec.name
                        ))
                        .hint("give one of them another key, or \"\" for none"));
                    }
                }
            }
        }
        Ok(Self(bindings))
    }

    pub fn command(&self, key: Key) -> Option<Command> {
        bound(&self.0, key, false).map(|spec| spec.command)
    }

    /// What a key does while the review page is being searched.
    pub fn command_in_search(&self, key: Key) -> Option<Command> {
        bound(&self.0, key, true).map(|spec| spec.command).or_else(|| self.command(key))
    }

    pub fn keys(&self, command: Command) -> impl Iterator<Item = Key> {
        self.0.iter().filter(move |(_, spec)| spec.command == command).map(|(key, _)| *key)
    }

    /// What to type for a command: its first key, or else its name at the prompt.
    pub fn label(&self, command: Command) -> String {
        let by_name =
            || command::all().find(|spec| spec.command == command).map(|spec| format!(":{}", spec.name));
        self.keys(command).next().map(|key| key.to_string()).or_else(by_name).unwrap_or_default()
    }
}

fn bound<'a>(bindings: &[(Key, &'a Spec)], key: Key, for_search: bool) -> Option<&'a Spec> {
    let mut specs = bindings.iter().filter(|(bound, _)| *bound == key).map(|(_, spec)| *spec);
    specs.find(|spec| spec.command.is_for_search() == for_search)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn keymap(changes: &[(&str, &str)]) -> Result<Keymap> {
        Keymap::new(&changes.iter().map(|(name, keys)| (name.to_string(), keys.to_string())).collect())
    }

    #[test]
    fn a_rebound_command_gives_up_its_old_key() {
        let keymap = keymap(&[("hibernate", "z F5"), ("restore", "Ctrl+R"), ("fork", "")]).unwrap();
        assert_eq!(keymap.command(Key::plain(KeyCode::F(5))), Some(Command::Hibernate));
        assert_eq!(keymap.command(Key::plain(KeyCode::Char('h'))), None);
        assert_eq!(
            [Command::Restore, Command::Fork].map(|command| keymap.label(command)),
            ["Ctrl-r", ":fork"]
        );
    }

    #[test]
    fn a_new_default_key_gives_way_to_one_in_the_configuration() {
        let keymap = keymap(&[("delete", "d"), ("new", "N")]).unwrap();
        assert_eq!(keymap.command(Key::plain(KeyCode::Char('d'))), Some(Command::Delete));
        assert_eq!(keymap.command_in_search(Key::plain(KeyCode::Char('N'))), Some(Command::New));
        assert_eq!(keymap.label(Command::Review), ":review");
    }

    #[test]
    fn a_clash_a_misspelt_command_and_an_impossible_key_are_refused() {
        assert_eq!(keymap(&[("delete", "j")]).unwrap_err().message, "j would run both delete and down");
        assert_eq!(keymap(&[("hibernat", "z")]).unwrap_err().hint.as_deref(), Some("hibernate"));
        assert!(
            keymap(&[("quit", "ctrl-m")]).unwrap_err().message.starts_with("quit: \"ctrl-m\" is not a key")
        );
    }
}
