//! A sandbox's network rules. They only ever narrow what its namespace's egress rules allow.

use std::collections::BTreeMap;

use axum::body::Body;
use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Call, DONE, Id};
use crate::api::e2b::failure::{Answer, Failure, read_json};
use crate::model::{EgressFilter, EgressRule};

const NOT_SERVED: [(&str, &str); 5] = [
    ("rules", "configure [credentials] with inject, or [[request]] rules in the policy"),
    ("egressProxy", "configure network.upstream_proxy"),
    ("dnsServers", "the host resolves names, and takes static ones from network.hosts"),
    ("maskRequestHost", "have the guest's server accept the sandbox's host name"),
    ("httpsPorts", "have the guest's server speak plain HTTP"),
];

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NetworkRules {
    allow_out: Option<Vec<String>>,
    deny_out: Option<Vec<String>>,
    pub allow_public_traffic: Option<bool>,
    #[serde(rename = "allow_internet_access")]
    pub allow_internet_access: Option<bool>,
    #[serde(flatten)]
    others: BTreeMap<String, Value>,
}

impl NetworkRules {
    pub fn filter(&self) -> Answer<EgressFilter> {
        for (field, instead) in NOT_SERVED {
            if self.others.get(field).is_some_and(is_set) {
                return Err(Failure::not_served(&format!("network.{field}"), instead));
            }
        }
        let (allow, deny) = (self.allow_out.as_deref(), self.deny_out.as_deref());
        let mut filter = EgressFilter::parse(allow.unwrap_or_default(), deny.unwrap_or_default())?;
        filter.denies_all |= self.allow_internet_access == Some(false);
        Ok(filter)
    }
}

pub fn is_set(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::Array(items) => !items.is_empty(),
        Value::Object(fields) => !fields.is_empty(),
        _ => true,
    }
}

pub fn describe(filter: &EgressFilter, is_public: bool) -> Value {
    let entries = |rules: &[EgressRule]| {
        Vec::from_iter(
            rules.iter().map(|rule| rule.to_string().trim_end_matches(":*").replace(['[', ']'], "")),
        )
    };
    json!({ "allowPublicTraffic": is_public, "allowOut": entries(&filter.allow), "denyOut": entries(&filter.deny) })
}

pub async fn update(call: Call, Id(id): Id, body: Body) -> Answer<StatusCode> {
    call.find(&id)?;
    let filter = read_json::<NetworkRules>(body).await?.filter()?;
    let allowed = filter.allow.iter().map(|rule| format!("network.allow={rule}"));
    let denied = filter.deny.iter().map(|rule| format!("network.deny={rule}"));
    let arguments = allowed.chain(denied).chain([format!("network.denies_all={}", filter.denies_all)]);
    let mut locked = call.lock(&id, "set", Vec::from_iter(arguments)).await?;
    locked.sandbox.terms.egress = filter;
    call.server.sandboxes.save(&locked.sandbox).await.map(|()| DONE)
}
