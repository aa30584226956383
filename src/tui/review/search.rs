//! Finds text in the names and the texts of a request's documents. ASCII letters match in either case.

use std::ops::Range;

use super::{Outline, Place};

#[derive(Debug)]
pub struct Search {
    /// In lower case, and never empty.
    pub text: String,
    /// The match that was gone to last.
    pub hit: Option<Hit>,
    pub total: usize,
}

#[derive(Debug, Clone, Copy)]
pub struct Hit {
    pub place: Place,
    /// Where it is in the document's text. Absent if it is in the name.
    pub offset: Option<usize>,
    /// Which match it is, counted from 1.
    pub number: usize,
}

impl Search {
    pub fn new(text: &str) -> Self {
        Self { text: text.to_ascii_lowercase(), hit: None, total: 0 }
    }

    pub fn is_in(&self, name: &str) -> bool {
        name.to_ascii_lowercase().contains(&self.text)
    }

    /// Goes to the next or the previous match, and round at the ends. It starts from the last match if that
    /// is in the selected document, and otherwise from the offset `top` there.
    pub fn advance(&mut self, outline: &Outline, selected: Place, top: usize, forwards: bool) {
        let last_hit = self.hit.filter(|hit| hit.place == selected);
        let offset = last_hit.map_or((top > 0).then_some(top), |hit| hit.offset);
        let start = (outline.documents_before(selected), offset);
        let mut first = None;
        let mut last = None;
        let mut before = None;
        let mut after = None;
        self.total = 0;
        for (ordinal, (place, document)) in outline.documents().enumerate() {
            let lowered = document.text.to_ascii_lowercase();
            let in_text = lowered.match_indices(&self.text).map(|(offset, _)| Some(offset));
            for offset in self.is_in(document.name).then_some(None).into_iter().chain(in_text) {
                self.total += 1;
                let hit = Hit { place, offset, number: self.total };
                first.get_or_insert(hit);
                last = Some(hit);
                if (ordinal, offset) < start {
                    before = Some(hit);
                } else if (ordinal, offset) > start || last_hit.is_none() {
                    after.get_or_insert(hit);
                }
            }
        }
        self.hit = if forwards { after.or(first) } else { before.or(last) };
    }

    /// The matches that touch a part of a text.
    pub fn matches_near(&self, text: &str, part: Range<usize>) -> Vec<Range<usize>> {
        let start = text.floor_char_boundary(part.start.saturating_sub(self.text.len()));
        let end = text.ceil_char_boundary(part.end + self.text.len());
        let lowered = text[start..end].to_ascii_lowercase();
        let offsets = lowered.match_indices(&self.text).map(|(offset, _)| start + offset);
        offsets.map(|offset| offset..offset + self.text.len()).collect()
    }
}
