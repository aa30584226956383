//! Lists sandboxes, with filters, a page at a time.

use axum::http::Uri;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Call, describe};
use crate::api::e2b::failure::{Answer, Failure, read_query};
use crate::api::e2b::sandboxes::Sandbox;
use crate::model::{Timestamp, VmId, text};

const LARGEST_PAGE: usize = 100;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Filters {
    /// A query string of its own, whose keys and values the SDKs have percent-encoded once more.
    metadata: Option<String>,
    started_after: Option<String>,
    template: Option<String>,
}

impl Filters {
    fn apply(&self, call: &Call) -> Answer<Vec<Sandbox>> {
        let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let pairs = form_urlencoded::parse(self.metadata.as_deref().unwrap_or_default().as_bytes());
        let wanted = Vec::from_iter(pairs.map(|(key, value)| (decode(&key), decode(&value))));
        let started_after = self.started_after.as_deref().map(parse_time).transpose()?.unwrap_or_default();
        let matches = |Sandbox { terms, .. }: &Sandbox| {
            terms.snapshot.is_none()
                && terms.started_at >= started_after
                && self.template.as_ref().is_none_or(|template| *template == terms.template)
                && wanted.iter().all(|(key, value)| terms.metadata.get(key) == Some(value))
        };
        Ok(call.visible().filter(matches).collect())
    }
}

fn parse_time(written: &str) -> Answer<Timestamp> {
    Timestamp::parse(written)
        .ok_or_else(|| Failure::invalid(format!("{} is not a time in RFC 3339", text::quote(written))))
}

/// The older route, which has no pages and no paused sandboxes.
pub async fn running(call: Call, uri: Uri) -> Answer<Json<Vec<Value>>> {
    let sandboxes = read_query::<Filters>(&uri)?.apply(&call)?;
    Ok(Json(sandboxes.iter().filter(|sandbox| !sandbox.terms.is_paused).map(describe::summary).collect()))
}

pub async fn paged(call: Call, uri: Uri) -> Answer<Response> {
    // One SDK repeats the key, and another puts commas between the states.
    let pairs: Vec<(String, String)> = read_query(&uri)?;
    let states = pairs.iter().filter(|(key, _)| key == "state").flat_map(|(_, states)| states.split(','));
    let wanted = states.map(|state| match state {
        "running" => Ok(false),
        "paused" => Ok(true),
        _ => Err(Failure::invalid(format!("{} is not running or paused", text::quote(state)))),
    });
    let paused: Vec<bool> = wanted.collect::<Answer<_>>()?;
    let mut sandboxes = read_query::<Filters>(&uri)?.apply(&call)?;
    sandboxes.retain(|sandbox| paused.is_empty() || paused.contains(&sandbox.terms.is_paused));
    page(&uri, sandboxes, describe::summary)
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Paging {
    limit: Option<usize>,
    next_token: Option<String>,
    order: Option<Order>,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum Order {
    Asc,
    Desc,
}

/// Where an item stands in a list: when it started, and its id.
pub type Position = (u64, VmId);

/// Goes with a page, so that a cluster can merge the pages of its nodes.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Positions {
    pub of_items: Vec<Position>,
    pub has_more: bool,
}

impl Paging {
    pub fn of(uri: &Uri) -> Answer<Self> {
        read_query(uri)
    }

    /// One page, the latest first unless the query says otherwise. Its token is the position of its last item.
    pub fn page<T>(
        &self,
        mut items: Vec<(Position, T)>,
        mut has_more: bool,
        describe: fn(&T) -> Value,
    ) -> Answer<Response> {
        let is_ascending = self.order == Some(Order::Asc);
        if let Some(token) = &self.next_token {
            let last =
                token.split_once('.').and_then(|(millis, id)| Some((millis.parse().ok()?, VmId::parse(id)?)));
            let last = last.ok_or_else(|| Failure::invalid("the next token is not one that a list gave"))?;
            items.retain(|(position, _)| if is_ascending { *position > last } else { *position < last });
        }
        items.sort_by(|(a, _), (b, _)| if is_ascending { a.cmp(b) } else { b.cmp(a) });
        let limit = self.limit.unwrap_or(LARGEST_PAGE).clamp(1, LARGEST_PAGE);
        has_more |= items.len() > limit;
        items.truncate(limit);
        let last = if has_more { items.last() } else { None };
        let header = last.map(|((millis, id), _)| [("x-next-token", format!("{millis}.{id}"))]);
        let body = Json(Vec::from_iter(items.iter().map(|(_, item)| describe(item))));
        let of_items = items.into_iter().map(|(position, _)| position).collect();
        Ok((header, Extension(Positions { of_items, has_more }), body).into_response())
    }
}

pub fn page(uri: &Uri, items: Vec<Sandbox>, describe: fn(&Sandbox) -> Value) -> Answer<Response> {
    let with_position =
        |sandbox: Sandbox| ((sandbox.terms.started_at.millis(), sandbox.vm.id.clone()), sandbox);
    Paging::of(uri)?.page(items.into_iter().map(with_position).collect(), false, describe)
}
