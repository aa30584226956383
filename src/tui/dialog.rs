//! What can take the keyboard from a view. Each holds the ids of its targets from when it opened.

use std::cell::Cell;
use std::ops::Range;

use crossterm::event::{Event, KeyEvent};
use tui_input::backend::crossterm::to_input_request;
use tui_input::{Input, InputRequest};

use super::command::Motion;
use super::keymap::Key;
use super::message::Call;
use crate::model::{Action, ActionId, SnapshotId, Timestamp, VmId, text};

const LONGEST_INPUT: usize = 500;

#[derive(Debug)]
pub enum Dialog {
    /// The filter as it is being typed, and its fault if it has one. The list keeps the last that had none.
    Filter(Field, Option<crate::model::Error>),
    /// What to look for on the review page.
    Search(Field),
    Prompt(Prompt),
    Form(Box<Form>),
    Confirm(Confirm),
    Approve(Approving),
    Quit,
}

/// The approval dialog. It shows one request, and may have others to show after it.
#[derive(Debug)]
pub struct Approving {
    pub action: ActionId,
    pub revision: u32,
    pub scroll: Scroll,
    /// A remark that goes with this approval.
    pub note: Option<String>,
    /// The marked requests that are still to be shown.
    pub rest: Vec<ActionId>,
    /// How many requests were marked, or 1.
    pub total: usize,
    /// When the key that led here from the request before was last seen. It may still be held down.
    pub key_seen_at: Option<Timestamp>,
}

impl Approving {
    pub fn of(action: &Action) -> Self {
        Self {
            action: action.id.clone(),
            revision: action.revision,
            scroll: Scroll::default(),
            note: None,
            rest: Vec::new(),
            total: 1,
            key_seen_at: None,
        }
    }
}

#[derive(Debug, Default)]
pub struct Prompt {
    pub field: Field,
    /// Whole lines that begin with what was typed.
    pub completions: Vec<String>,
    /// The completion that Tab last put in the field.
    pub chosen: Option<usize>,
}

/// A question that only `y` answers with yes.
#[derive(Debug)]
pub struct Confirm {
    pub title: String,
    /// What `y` does, in a word.
    pub verb: &'static str,
    pub consequence: String,
    pub targets: Vec<String>,
    /// What else the operator should know first.
    pub warnings: Vec<String>,
    pub calls: Vec<Call>,
    pub scroll: Scroll,
}

#[derive(Debug)]
pub struct Form {
    pub title: String,
    /// What Enter does, in a word.
    pub verb: &'static str,
    pub about: String,
    pub fields: Vec<Field>,
    pub focus: usize,
    pub error: Option<crate::model::Error>,
    pub purpose: Purpose,
    pub scroll: Scroll,
    /// The approval dialog that this form was opened from. Esc returns to it.
    pub approving: Option<Approving>,
}

#[derive(Debug, Clone)]
pub enum Purpose {
    Create,
    Fork(Vec<Target>, Option<SnapshotId>),
    Retain(Vec<Target>),
    Recover(Target),
    Prune,
    Set(Vec<Target>),
    Race(Target),
    Deny(Vec<ActionId>),
    Amend(ActionId),
    /// A note for the approval dialog that the form returns to.
    Note(ActionId),
    /// The second step of a critical approval, for the revision that was read.
    Approve(ActionId, u32),
}

#[derive(Debug, Clone)]
pub struct Target {
    pub id: VmId,
    pub name: String,
}

/// One line of text being typed.
#[derive(Debug, Default)]
pub struct Field {
    pub label: &'static str,
    /// What leaving it empty means.
    pub placeholder: String,
    pub input: Input,
}

impl Field {
    pub fn new(label: &'static str, placeholder: impl ToString) -> Self {
        Self { label, placeholder: placeholder.to_string(), input: Input::default() }
    }

    pub fn value(&self) -> &str {
        self.input.value().trim()
    }

    pub fn set(&mut self, value: &str) {
        self.input.reset();
        self.paste(value);
    }

    pub fn edit(&mut self, key: Key) {
        match to_input_request(&Event::Key(KeyEvent::new(key.code, key.modifiers))) {
            Some(InputRequest::InsertChar(character)) => self.insert(character),
            Some(InputRequest::Yank) | None => {}
            Some(request) => drop(self.input.handle(request)),
        }
    }

    pub fn paste(&mut self, pasted: &str) {
        for character in pasted.trim_matches(['\r', '\n']).chars().take(LONGEST_INPUT) {
            self.insert(if character.is_whitespace() { ' ' } else { character });
        }
    }

    fn insert(&mut self, character: char) {
        let typed = character.to_string();
        if self.input.value().len() < LONGEST_INPUT && text::escape(&typed) == typed {
            self.input.handle(InputRequest::InsertChar(character));
        }
    }
}

/// A position in text whose length depends on the screen, so that only a frame can measure it.
#[derive(Debug, Default)]
pub struct Scroll {
    top: usize,
    /// The height and the greatest `top` of the last frame.
    measured: Cell<(usize, usize)>,
    end_was_shown: Cell<bool>,
}

impl Scroll {
    /// Stays at the end as the text grows.
    pub fn following() -> Self {
        Self { top: usize::MAX, ..Self::default() }
    }

    pub fn go(&mut self, motion: Motion) {
        let (height, last) = self.measured.get();
        self.top = match motion {
            Motion::Bottom => usize::MAX,
            _ => motion.apply(self.top, height.saturating_sub(1), last),
        };
    }

    pub fn is_following(&self) -> bool {
        self.top == usize::MAX
    }

    /// Keeps the same text in view when a line above it is dropped.
    pub fn drop_line(&mut self) {
        if !self.is_following() {
            self.top = self.top.saturating_sub(1);
        }
    }

    /// The lines to show, of `length` in all.
    pub fn window(&self, length: usize, height: usize) -> Range<usize> {
        let last = length.saturating_sub(height);
        let top = self.top.min(last);
        self.measured.set((height, last));
        self.end_was_shown.set(self.end_was_shown.get() || (top == last && height > 0));
        top..length.min(top + height)
    }

    pub fn end_was_shown(&self) -> bool {
        self.end_was_shown.get()
    }
}
