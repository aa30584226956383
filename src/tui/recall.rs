//! The history of a prompt.

use std::collections::VecDeque;

use super::command::Direction;
use super::data::push_bounded;

const KEPT_PROMPT_LINES: usize = 100;

/// The lines that were entered at a prompt, oldest first.
#[derive(Debug, Default)]
pub struct Recall {
    lines: VecDeque<String>,
    /// The line that is being shown.
    position: Option<usize>,
}

impl Recall {
    pub fn remember(&mut self, line: &str) {
        self.lines.retain(|known| known != line);
        if !line.is_empty() {
            push_bounded(&mut self.lines, line.to_owned(), KEPT_PROMPT_LINES);
        }
        self.position = None;
    }

    pub fn is_recalling(&self) -> bool {
        self.position.is_some()
    }

    pub fn stop(&mut self) {
        self.position = None;
    }

    /// The line before or after the one shown, which is empty after the last. Nothing if there is none to go to.
    pub fn step(&mut self, direction: Direction) -> Option<&str> {
        self.position = match direction {
            Direction::Previous => Some(self.position.unwrap_or(self.lines.len()).checked_sub(1)?),
            Direction::Next => Some(self.position? + 1).filter(|next| *next < self.lines.len()),
        };
        Some(self.position.map_or("", |position| &self.lines[position]))
    }
}
