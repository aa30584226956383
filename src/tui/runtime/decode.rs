//! Turns the bytes that a terminal sends into keys, clicks and pastes.
//!
//! crossterm's reader spins on a terminal that has gone, and keeps what it has read ahead, which a
//! shell opened by one key must get. So the console reads its own input, one key at a time.

use crossterm::event::{KeyCode, KeyModifiers};
use ratatui::layout::Position;

use crate::tui::keymap::Key;
use crate::tui::message::{Message, Mouse};

const ESC: u8 = 0x1b;
const BELL: u8 = 7;
const PASTE_END: &[u8] = b"\x1b[201~";
/// More than any field takes. The rest of a paste is dropped.
const LONGEST_PASTE: usize = 4096;
const LONGEST_SEQUENCE: usize = 64;
const LONGEST_ANSWER: usize = 1 << 20;

#[derive(Debug, Default)]
pub struct Decoder {
    bytes: Vec<u8>,
    /// The paste that is arriving.
    paste: Option<Vec<u8>>,
    /// The first byte is an Esc that nothing followed in its own read.
    escape_came_alone: bool,
}

enum Decoded {
    Key(Key),
    Mouse(Mouse),
    PasteStart,
    Unknown,
}

impl Decoder {
    pub fn feed(&mut self, bytes: &[u8]) {
        self.escape_came_alone = self.bytes == [ESC];
        self.bytes.extend_from_slice(bytes);
    }

    /// What has been read and not decoded.
    pub fn take_rest(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.bytes)
    }

    pub fn backlog(&self) -> usize {
        self.bytes.len()
    }

    /// Whether the start of a key waits for its rest. Call `give_up` if none comes soon.
    pub fn is_waiting(&self) -> bool {
        self.paste.is_none() && !self.bytes.is_empty()
    }

    pub fn give_up(&mut self) -> Option<Message> {
        (self.take_rest() == [ESC]).then_some(Message::Key(Key::plain(KeyCode::Esc)))
    }

    pub fn next(&mut self) -> Option<Message> {
        loop {
            if let Some(paste) = &mut self.paste {
                let end = self.bytes.windows(PASTE_END.len()).position(|window| window == PASTE_END);
                let length = end.unwrap_or(self.bytes.len().saturating_sub(PASTE_END.len()));
                paste.extend(self.bytes.drain(..length).take(LONGEST_PASTE - paste.len()));
                self.bytes.drain(..end.map(|_| PASTE_END.len())?);
                return self.paste.take().map(|paste| Message::Paste(String::from_utf8_lossy(&paste).into()));
            }
            let (decoded, length) = decode(&self.bytes, self.escape_came_alone)?;
            self.bytes.drain(..length);
            self.escape_came_alone = false;
            match decoded {
                Decoded::Key(key) => return Some(Message::Key(key)),
                Decoded::Mouse(mouse) => return Some(Message::Mouse(mouse)),
                Decoded::PasteStart => self.paste = Some(Vec::new()),
                Decoded::Unknown => {}
            }
        }
    }
}

/// The first thing in `bytes` and its length, unless it is incomplete.
fn decode(bytes: &[u8], escape_came_alone: bool) -> Option<(Decoded, usize)> {
    let plain = |code| Some((Decoded::Key(Key::plain(code)), 1));
    match *bytes {
        [] | [ESC] => None,
        [ESC, b'[' | b'O', ..] => sequence(&bytes[2..]).map(|(decoded, length)| (decoded, length + 2)),
        // A terminal's answer to a guest's query may come after its shell has ended, and is no typing.
        [ESC, b']' | b'P' | b'_' | b'^', ref rest @ ..] if !escape_came_alone => {
            let ends = |&index: &usize| rest[index] == BELL || rest[..=index].ends_with(b"\x1b\\");
            let too_long = || (rest.len() > LONGEST_ANSWER).then_some(rest.len() - 1);
            (0..rest.len()).find(ends).or_else(too_long).map(|end| (Decoded::Unknown, end + 3))
        }
        [ESC, next, ..] if next == ESC || escape_came_alone => plain(KeyCode::Esc),
        [ESC, ..] => match decode(&bytes[1..], false)? {
            (Decoded::Key(key), length) => {
                Some((Decoded::Key(Key { modifiers: key.modifiers | KeyModifiers::ALT, ..key }), length + 1))
            }
            (_, length) => Some((Decoded::Unknown, length + 1)),
        },
        [b'\r' | b'\n', ..] => plain(KeyCode::Enter),
        [b'\t', ..] => plain(KeyCode::Tab),
        [0x7f, ..] => plain(KeyCode::Backspace),
        [letter @ 1..=26, ..] => Some((Decoded::Key(Key::control(char::from(b'a' + letter - 1))), 1)),
        [..0x20, ..] => Some((Decoded::Unknown, 1)),
        _ => {
            let start = &bytes[..bytes.len().min(4)];
            match start.utf8_chunks().next()?.valid().chars().next() {
                Some(character) => {
                    Some((Decoded::Key(Key::plain(KeyCode::Char(character))), character.len_utf8()))
                }
                None => str::from_utf8(start).err()?.error_len().map(|length| (Decoded::Unknown, length)),
            }
        }
    }
}

/// What follows `ESC [` or `ESC O`.
fn sequence(bytes: &[u8]) -> Option<(Decoded, usize)> {
    // The Linux console sends F1 to F5 as `ESC [ [ A` and so on.
    if bytes.first() == Some(&b'[') {
        let key = Key::plain(KeyCode::F(bytes.get(1)?.wrapping_sub(b'@')));
        return Some((Decoded::Key(key), 2));
    }
    // A terminal without the SGR form of mouse reports sends three raw bytes, which are no typing.
    if bytes.first() == Some(&b'M') {
        let [button, column, row] = bytes[1..].first_chunk()?.map(|byte| u16::from(byte).saturating_sub(32));
        return Some((mouse(button, column, row), 4));
    }
    let Some(end) = bytes.iter().position(|byte| !(0x20..0x40).contains(byte)) else {
        return (bytes.len() > LONGEST_SEQUENCE).then_some((Decoded::Unknown, bytes.len()));
    };
    let parameters = String::from_utf8_lossy(&bytes[..end]);
    if let Some(report) = parameters.strip_prefix('<')
        && bytes[end] == b'M'
    {
        let numbers = Vec::from_iter(report.split(';').filter_map(|number| number.parse().ok()));
        let [button, column, row] = numbers[..] else { return Some((Decoded::Unknown, end + 1)) };
        return Some((mouse(button, column, row), end + 1));
    }
    let mut numbers = parameters.split(';').map(|number| number.parse::<u8>().unwrap_or(0));
    let code = match (bytes[end], numbers.next().unwrap_or(0)) {
        (b'~', 200) => return Some((Decoded::PasteStart, end + 1)),
        (b'A', _) => KeyCode::Up,
        (b'B', _) => KeyCode::Down,
        (b'C', _) => KeyCode::Right,
        (b'D', _) => KeyCode::Left,
        (b'H', _) | (b'~', 1 | 7) => KeyCode::Home,
        (b'F', _) | (b'~', 4 | 8) => KeyCode::End,
        (b'Z', _) => KeyCode::BackTab,
        (b'~', 2) => KeyCode::Insert,
        (b'~', 3) => KeyCode::Delete,
        (b'~', 5) => KeyCode::PageUp,
        (b'~', 6) => KeyCode::PageDown,
        (letter @ b'P'..=b'S', _) => KeyCode::F(letter - b'O'),
        (b'~', number @ 11..=15) => KeyCode::F(number - 10),
        (b'~', number @ 17..=21) => KeyCode::F(number - 11),
        (b'~', number @ 23..=24) => KeyCode::F(number - 12),
        (ESC, _) => return Some((Decoded::Unknown, end)),
        _ => return Some((Decoded::Unknown, end + 1)),
    };
    let modifiers = match numbers.next() {
        Some(3) => KeyModifiers::ALT,
        Some(5) => KeyModifiers::CONTROL,
        _ => KeyModifiers::NONE,
    };
    Some((Decoded::Key(Key { code, modifiers }), end + 1))
}

/// Terminals count columns and rows from 1. Other buttons, and any with a modifier, are ignored.
fn mouse(button: u16, column: u16, row: u16) -> Decoded {
    match button {
        0 => Decoded::Mouse(Mouse::Click(Position::new(column.saturating_sub(1), row.saturating_sub(1)))),
        64 => Decoded::Mouse(Mouse::WheelUp),
        65 => Decoded::Mouse(Mouse::WheelDown),
        _ => Decoded::Unknown,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn read<'a>(reads: impl IntoIterator<Item = &'a [u8]>) -> Vec<String> {
        let (mut decoder, mut messages) = (Decoder::default(), Vec::new());
        for bytes in reads {
            decoder.feed(bytes);
            messages.extend(std::iter::from_fn(|| decoder.next()));
        }
        messages.extend(decoder.give_up());
        let word = |message| match message {
            Message::Key(key) => key.to_string(),
            other => format!("{other:?}"),
        };
        messages.into_iter().map(word).collect()
    }

    #[test]
    fn keys_read_the_same_however_their_bytes_are_split() {
        let bytes = "h\x1b[A\x1bOB\x04日\x1b[15~\x1b[?1;2c\x1b[200~hr\x1b[Ay\x1b[201~\r\x1b".as_bytes();
        let keys = ["h", "Up", "Down", "Ctrl-d", "日", "F5", r#"Paste("hr\u{1b}[Ay")"#, "Enter", "Esc"];
        for size in 1..=bytes.len() {
            assert_eq!(read(bytes.chunks(size)), keys, "in reads of {size}");
        }
    }

    #[test]
    fn alt_with_a_letter_is_not_that_letter() {
        assert_eq!(read([&b"\x1bh"[..]]), ["Alt-h"]);
        assert_eq!(read([&b"\x1b"[..], b"h"]), ["Esc", "h"]);
    }

    #[test]
    fn a_terminals_answer_to_a_query_is_not_typing() {
        assert_eq!(read([&b"\x1b]11;rgb:ffff/"[..], b"ffff/ffff\x07\x1bP>|xterm\x1b\\j"]), ["j"]);
    }

    #[test]
    fn what_follows_a_key_is_left_for_a_shell() {
        let mut decoder = Decoder::default();
        decoder.feed(b"secho \x1b[A\r");
        assert!(matches!(decoder.next(), Some(Message::Key(key)) if key.is('s')));
        assert_eq!(decoder.take_rest(), b"echo \x1b[A\r");
    }

    proptest! {
        #![proptest_config(crate::model::seeded(256))]

        #[test]
        fn nothing_within_a_paste_becomes_a_key(pasted in prop::collection::vec(any::<u8>(), 0..6000), size in 1..5000usize) {
            let bytes = [b"\x1b[200~", &pasted[..], PASTE_END].concat();
            let messages = read(bytes.chunks(size));
            prop_assert!(messages.len() == 1 && messages[0].starts_with("Paste"));
        }

        #[test]
        fn noise_leaves_the_next_keys_readable(noise in "(\x1b|\\[|O|[0-9;~A]|é|\u{0}){0,12}") {
            let keys = read([noise.as_bytes(), b"zzq"]);
            prop_assert_eq!(keys.last().map(String::as_str), Some("q"));
        }
    }
}
