//! What is said of the requests and connections that the host holds.

use super::{Item, Time, Tone};
use crate::model::{Action, HttpRequest, text};

/// A longer body is read whole among the action's documents.
const BODY_LINES: usize = 200;
const LONGEST_LINE: usize = 2000;

/// What kind of thing the action is, in a word.
pub fn noun(action: &Action) -> &'static str {
    match (&action.request, &action.connection) {
        (Some(_), _) => "request",
        (_, Some(_)) => "connection",
        _ => "command",
    }
}

/// What came of it, why it is held, and a request's body.
pub fn effects(action: &Action) -> Vec<Item> {
    let mut items = Vec::from_iter(outcome(action));
    items.push(Item::plain("rated", &action.risk_reason));
    let Some(request) = &action.request else { return items };
    for (index, line) in request.body.lines().take(BODY_LINES).enumerate() {
        items.push(Item::plain(if index == 0 { "body" } else { "" }, text::shorten(line, LONGEST_LINE)));
    }
    items
}

/// Whether the effects leave out a part of the body that the record has.
pub fn is_cut_short(request: &HttpRequest) -> bool {
    let is_long = |line: &str| line.chars().nth(LONGEST_LINE).is_some();
    request.body.lines().nth(BODY_LINES).is_some() || request.body.lines().any(is_long)
}

fn outcome(action: &Action) -> Option<Item> {
    let item = match (&action.connection, action.http_status, action.started_at) {
        (_, _, None) if action.valid_until.is_some() => {
            Item::new("approved", "its client has gone, and has until this time to try again", Tone::Warning)
        }
        (_, _, None) => return None,
        (Some(asked), _, _) if action.valid_until.is_some() => {
            Item::new("outcome", format!("{}, which ends at this time", asked.scope()), Tone::Good)
        }
        (Some(asked), _, _) => Item::new("outcome", asked.scope(), Tone::Good),
        (None, Some(status @ ..400), _) => {
            Item::new("sent", format!("the server answered {status}"), Tone::Good)
        }
        (None, Some(status), _) => Item::new("sent", format!("the server answered {status}"), Tone::Danger),
        (None, None, _) if action.state.has_ended() => Item::new("sent", "no answer came", Tone::Warning),
        (None, None, _) => Item::plain("sent", "the server has not answered yet"),
    };
    Some(Item { time: action.valid_until.map(Time::Date), ..item })
}

/// The headers that the approval is bound to, and where the request would really go.
pub fn terms(request: &HttpRequest) -> Vec<Item> {
    let via = request.via.iter().map(|to| Item::new("sent to", to, Tone::Warning));
    let headers =
        request.headers.iter().map(|(name, value)| Item::plain("header", format!("{name}: {value}")));
    via.chain(headers).collect()
}
