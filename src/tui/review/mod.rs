//! The state of the review page: which of a request's documents is open, what is folded, and the search.

mod outline;
mod pager;
mod search;

use std::collections::BTreeMap;

pub use outline::{Outline, Place, Row};
pub use pager::{Pager, Viewport};
pub use search::Search;

use super::data::Data;
use super::dialog::Approving;
use super::message::Feed;
use crate::model::{Action, ActionId, Script};
use crate::present::DocumentKind;

#[derive(Debug)]
pub struct Review {
    pub action: ActionId,
    /// The revision of the evidence that the places below refer to.
    revision: u32,
    pub selected: Place,
    /// Whether a group or a folder is folded, for those that the reader has opened or closed.
    pub folds: BTreeMap<Place, bool>,
    pub pager: Pager,
    pub search: Option<Search>,
    /// The library whose text was fetched last.
    pub fetched: Option<Script>,
    /// The approval dialog that this page was opened from, and that closing it returns to.
    pub approving: Option<Approving>,
}

impl Review {
    pub fn of(action: &Action) -> Self {
        Self {
            action: action.id.clone(),
            revision: action.revision,
            selected: Place::Overview,
            folds: BTreeMap::new(),
            pager: Pager::default(),
            search: None,
            fetched: None,
            approving: None,
        }
    }

    /// Goes back to the overview when the evidence has been replaced, so that no old text stays on screen.
    pub fn refresh(&mut self, data: &Data) {
        let Some(action) = data.actions.get(&self.action) else { return };
        if action.revision != self.revision {
            *self = Self { approving: self.approving.take(), ..Self::of(action) };
        }
    }

    pub fn select(&mut self, place: Place) {
        if place != self.selected {
            self.selected = place;
            self.pager.rewind();
        }
    }

    /// The text to fetch, if the open document is a library that has not been fetched.
    pub fn feed(&self, data: &Data) -> Option<Feed> {
        let outline = Outline::new(data.actions.get(&self.action)?, self.fetched.as_ref());
        let document = outline.document(self.selected)?;
        (document.kind == DocumentKind::Library).then(|| Feed::Script {
            action: self.action.clone(),
            revision: self.revision,
            path: document.name.to_owned(),
        })
    }
}
