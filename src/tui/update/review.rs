//! Keys on the review page.

use super::{Step, refuse, targets};
use crate::model::{ActionId, Error, Result, text};
use crate::tui::command::{Command, Direction, Motion};
use crate::tui::dialog::{Approving, Dialog, Field, Scroll};
use crate::tui::review::{Outline, Place, Review, Search};
use crate::tui::state::{Page, State};

/// Opens the review page of the selected request, or else of the most urgent.
pub fn open_selected(state: &mut State) -> Step {
    let urgent = state.data.summary.pending.first();
    let id = targets::action(state).map(|action| &action.id).or(urgent).cloned();
    open(state, &id.ok_or_else(|| Error::conflict("no request is selected"))?, None)
}

/// If it is opened from the approval dialog, closing it returns there.
pub fn open(state: &mut State, id: &ActionId, approving: Option<Approving>) -> Step {
    let Some(action) = state.data.actions.get(id) else { return refuse("that request is no longer known") };
    if state.review().is_none_or(|review| review.action != *id) {
        state.open(Page::Review(Box::new(Review::of(action))));
    }
    if let Some((Page::Review(review), _)) = &mut state.page
        && approving.is_some()
    {
        review.approving = approving;
    }
    Ok(Vec::new())
}

/// Takes the approval dialog that waits behind the page.
pub fn take_approving(state: &mut State) -> Option<Approving> {
    match &mut state.page {
        Some((Page::Review(review), _)) => review.approving.take(),
        _ => None,
    }
}

/// Whether a command means something of its own on the review page.
pub fn handles(command: Command) -> bool {
    use Command::*;
    matches!(command, Move(_) | ScrollRequest(_) | Details | Mark | Filter | Back | File(_) | Match(_))
}

pub fn run(state: &mut State, command: Command, argument: Option<&str>) -> Step {
    match (command, argument) {
        (Command::Back, _) => close(state),
        (Command::Filter, Some(wanted)) => return search(state, wanted),
        (Command::Filter, None) => state.dialog = Some(Dialog::Search(Field::default())),
        _ => navigate(state, command)?,
    }
    Ok(Vec::new())
}

pub fn search(state: &mut State, wanted: &str) -> Step {
    let Some((Page::Review(review), _)) = &mut state.page else { return Ok(Vec::new()) };
    review.search = (!wanted.is_empty()).then(|| Search::new(wanted));
    if review.search.is_some() {
        navigate(state, Command::Match(Direction::Next))?;
    }
    Ok(Vec::new())
}

/// Ends the search if there is one, and otherwise closes the page.
fn close(state: &mut State) {
    if let Some((Page::Review(review), _)) = &mut state.page
        && review.search.take().is_some()
    {
        return;
    }
    state.dialog = take_approving(state).map(Dialog::Approve);
    state.page = None;
}

fn navigate(state: &mut State, command: Command) -> Result<()> {
    let Some((Page::Review(review), overview)) = &mut state.page else { return Ok(()) };
    let Some(action) = state.data.actions.get(&review.action) else {
        return refuse("that request is no longer known");
    };
    // The outline borrows the fetched text, and the review must stay free to change meanwhile.
    let fetched = review.fetched.take();
    let outline = Outline::new(action, fetched.as_ref());
    let mut outcome = Ok(());
    match command {
        Command::Move(motion @ (Motion::Up | Motion::Down)) => move_in_list(review, &outline, motion),
        Command::Move(motion) | Command::ScrollRequest(motion) => scroll(review, &outline, overview, motion),
        Command::Mark => scroll(review, &outline, overview, Motion::PageDown),
        Command::Details => fold(review, &outline),
        Command::File(direction) => outcome = go_to_file(review, &outline, direction),
        Command::Match(direction) => outcome = go_to_match(review, &outline, direction),
        _ => {}
    }
    review.fetched = fetched;
    outcome
}

fn move_in_list(review: &mut Review, outline: &Outline, motion: Motion) {
    let rows = outline.rows(&review.folds);
    let position = rows.iter().position(|row| row.place == review.selected).unwrap_or(0);
    review.select(rows[motion.apply(position, 1, rows.len() - 1)].place);
}

/// A group or a folder has no text to scroll, so there the motion moves through the list.
fn scroll(review: &mut Review, outline: &Outline, overview: &mut Scroll, motion: Motion) {
    match outline.document(review.selected) {
        Some(document) => review.pager.go(document.text, motion),
        None if review.selected == Place::Overview => overview.go(motion),
        None => move_in_list(review, outline, motion),
    }
}

/// Folds or opens the selected group or folder. On a document, it folds what holds the document.
fn fold(review: &mut Review, outline: &Outline) {
    let place = outline.ancestors(review.selected).pop().unwrap_or(review.selected);
    let row = outline.rows(&review.folds).into_iter().find(|row| row.place == place);
    if let Some(is_folded) = row.and_then(|row| row.is_folded) {
        review.folds.insert(place, !is_folded);
        review.select(place);
    }
}

fn reveal(review: &mut Review, outline: &Outline, place: Place) {
    review.folds.extend(outline.ancestors(place).into_iter().map(|ancestor| (ancestor, false)));
    review.select(place);
}

fn go_to_file(review: &mut Review, outline: &Outline, direction: Direction) -> Result<()> {
    let before = outline.documents_before(review.selected);
    let wanted = match direction {
        Direction::Next => Some(before + usize::from(outline.document(review.selected).is_some())),
        Direction::Previous => before.checked_sub(1),
    };
    match wanted.map(|number| outline.documents().nth(number)) {
        None => review.select(Place::Overview),
        Some(Some((place, _))) => reveal(review, outline, place),
        Some(None) => return refuse("there is no further file"),
    }
    Ok(())
}

fn go_to_match(review: &mut Review, outline: &Outline, direction: Direction) -> Result<()> {
    let Some(search) = &mut review.search else { return refuse("nothing is being searched for") };
    let top = outline.document(review.selected).map_or(0, |document| review.pager.top(document.text));
    search.advance(outline, review.selected, top, direction == Direction::Next);
    let Some(hit) = search.hit else {
        return refuse(format!("no script, diff or output holds {}", text::quote(&search.text)));
    };
    reveal(review, outline, hit.place);
    match hit.offset {
        Some(offset) => review.pager.reveal(offset),
        None => review.pager.rewind(),
    }
    Ok(())
}
