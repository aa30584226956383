//! Lists sandboxes, with filters, a page at a time.

use axum::Json;
use axum::http::Uri;
use axum::response::{IntoResponse, Response};
use percent_encoding::percent_decode_str;
use serde::Deserialize;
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
struct Paging {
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

/// One page, the latest first unless the query says otherwise. Its token is the position of its last item.
pub fn page(uri: &Uri, mut items: Vec<Sandbox>, describe: fn(&Sandbox) -> Value) -> Answer<Response> {
    let paging: Paging = read_query(uri)?;
    let is_ascending = paging.order == Some(Order::Asc);
    let position = |sandbox: &Sandbox| (sandbox.terms.started_at.millis(), sandbox.vm.id.clone());
    if let Some(token) = &paging.next_token {
        let last =
            token.split_once('.').and_then(|(millis, id)| Some((millis.parse().ok()?, VmId::parse(id)?)));
        let last = last.ok_or_else(|| Failure::invalid("the next token is not one that a list gave"))?;
        items.retain(|item| if is_ascending { position(item) > last } else { position(item) < last });
    }
    items.sort_by_cached_key(position);
    if !is_ascending {
        items.reverse();
    }
    let limit = paging.limit.unwrap_or(LARGEST_PAGE).clamp(1, LARGEST_PAGE);
    let has_more = items.len() > limit;
    items.truncate(limit);
    let last = if has_more { items.last().map(position) } else { None };
    let header = last.map(|(millis, id)| [("x-next-token", format!("{millis}.{id}"))]);
    Ok((header, Json(Vec::from_iter(items.iter().map(describe)))).into_response())
}
