//! Takes in news from the feed that is on screen.

use super::Step;
use crate::model::{Result, Script};
use crate::tui::message::{Feed, News};
use crate::tui::state::{Page, State};

pub fn take(state: &mut State, feed: Feed, news: Result<News>) -> Step {
    // It may have been on its way as the screen changed.
    if state.feed().as_ref() != Some(&feed) {
        return Ok(Vec::new());
    }
    state.feed_fault = None;
    match news {
        Err(error) => state.feed_fault = Some((feed, error)),
        Ok(News::GuestLog(log)) => {
            if let Some((Page::GuestLog(_, text), _)) = &mut state.page {
                *text = Some(log);
            }
        }
        Ok(News::Connections(connections)) => {
            if let Feed::Connections(vm) = feed {
                state.data.connections = Some((vm, connections));
            }
        }
        Ok(News::Script(script)) => {
            if let (Some((Page::Review(review), _)), Feed::Script { path, .. }) = (&mut state.page, feed) {
                review.fetched = Some(Script { path, ..script });
            }
        }
        Ok(News::Audit(entries)) => {
            state.data.audit = entries;
            state.audit.invalidate();
        }
    }
    Ok(Vec::new())
}
