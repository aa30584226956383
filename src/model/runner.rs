//! The terms on which a runner has a VM: its time-out, whether it is paused, and how its egress is narrowed.
//!
//! E2B's API calls such a VM a sandbox. The terms are part of the VM's record, so they follow it to another host.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::units::{Limit, Size};
use super::{Destination, EgressRule, Error, ListenAddress, Name, Result, Timestamp, VmId, text, word_enum};

const MOST_FILTER_ENTRIES: usize = 1024;
/// Each of them may have signed a URL, which names no token, so each costs a check.
const MOST_HOLDERS: usize = 16;

word_enum! {
    #[derive(Default)]
    OnTimeout {
        #[default]
        Kill = "kill",
        Pause = "pause",
        /// It is paused, and boots afresh from its files when it is resumed.
        PauseFiles = "pause-files",
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct RunnerTerms {
    /// Whether runners may use it. They may not if an operator made it.
    pub is_open_to_runners: bool,
    /// The image or the snapshot that it was made from, as the client named it.
    pub template: String,
    pub metadata: BTreeMap<String, String>,
    /// When it was made or last resumed.
    pub started_at: Timestamp,
    /// When its time-out comes, if it has one. It has none while it is paused.
    pub ends_at: Option<Timestamp>,
    /// The latest time-out that was asked for, which it gets again when use resumes it.
    pub timeout_seconds: u32,
    pub on_timeout: OnTimeout,
    /// Whether its client has paused it. A VM that only sleeps between calls is not paused.
    pub is_paused: bool,
    /// Whether it boots afresh from its files when it is resumed.
    pub boots_afresh: bool,
    /// How long it is kept once it is paused. Its VM has this retention only then, since it also sleeps between calls.
    pub paused_retention: Option<Limit>,
    pub resumes_on_use: bool,
    /// Whether a request to one of its ports always needs a token.
    pub has_private_ports: bool,
    pub egress: EgressFilter,
    /// The tokens that were last given an access token for it.
    pub holders: Vec<Name>,
    /// Set if it is never run, and only stands for a snapshot that sandboxes are made from.
    pub snapshot: Option<TemplateSnapshot>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TemplateSnapshot {
    /// The sandbox that it was taken of.
    pub of: VmId,
    pub name: Option<String>,
}

impl RunnerTerms {
    /// The terms of a VM that a runner makes through Torpor's own API. It has no time-out.
    pub fn unlimited(image: &Name, now: Timestamp) -> Self {
        Self {
            is_open_to_runners: true,
            has_private_ports: true,
            template: image.to_string(),
            started_at: now,
            ..Self::default()
        }
    }

    pub fn add_holder(&mut self, holder: &Name) {
        if !self.holders.contains(holder) {
            self.holders.insert(0, holder.clone());
            self.holders.truncate(MOST_HOLDERS);
        }
    }
}

/// Narrows what a VM's egress rules allow. It can never open anything that they do not.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct EgressFilter {
    /// What passes even though `deny` or `denies_all` covers it.
    pub allow: Vec<EgressRule>,
    pub deny: Vec<EgressRule>,
    pub denies_all: bool,
}

impl EgressFilter {
    /// Each entry is a name, `*.DOMAIN`, an address or a CIDR block. To deny `0.0.0.0/0` is to deny everything.
    pub fn parse(allow: &[String], deny: &[String]) -> Result<Self> {
        if allow.len() + deny.len() > MOST_FILTER_ENTRIES {
            return Err(Error::invalid(format!("a sandbox has at most {MOST_FILTER_ENTRIES} network rules")));
        }
        let rules =
            |entries: &[String]| entries.iter().map(|entry| parse_entry(entry)).collect::<Result<_>>();
        let denies_all = deny.iter().any(|entry| entry.trim() == "0.0.0.0/0");
        Ok(Self { allow: rules(allow)?, deny: rules(deny)?, denies_all })
    }

    /// `address` is what `to` resolved to, once that is known.
    pub fn passes(&self, to: &Destination, address: Option<IpAddr>) -> bool {
        let resolved = address.map(|address| Destination::from(SocketAddr::new(address, to.port)));
        let covers =
            |rule: &EgressRule| rule.covers(to) || resolved.as_ref().is_some_and(|to| rule.covers(to));
        if self.allow.iter().any(covers) {
            return true;
        }
        // A name may still resolve to an address that is allowed.
        if address.is_none() && to.host.is_name() && self.allow.iter().any(EgressRule::is_for_addresses) {
            return true;
        }
        !self.denies_all && !self.deny.iter().any(covers)
    }
}

fn parse_entry(entry: &str) -> Result<EgressRule> {
    let entry = entry.trim();
    let is_ipv6 = entry.contains(':') && (entry.parse::<IpAddr>().is_ok() || entry.parse::<IpNet>().is_ok());
    let rule = if is_ipv6 { format!("[{entry}]:*") } else { format!("{entry}:*") };
    rule.parse().map_err(|_| {
        Error::invalid(format!("{} is not a host name, an address or a CIDR block", text::quote(entry)))
    })
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct E2bConfig {
    /// Where to serve E2B's API. If it is absent, no port is opened.
    pub listen: Option<ListenAddress>,
    /// A certificate and a key in place of those of `[access]`.
    pub tls_cert: Option<std::path::PathBuf>,
    pub tls_key: Option<std::path::PathBuf>,
    /// A guest's port is at `PORT-ID.DOMAIN`. By default that is `localhost` with the listener's port.
    pub domain: Option<String>,
    /// Whether guests' ports answer without a token. By default they do only if the listener is on loopback.
    pub public_ports: Option<bool>,
    /// The memory of a sandbox whose client names no size.
    pub memory: Size,
    /// Each sandbox is handed those of these credentials that its namespace may have.
    pub credentials: Vec<Name>,
}

impl Default for E2bConfig {
    fn default() -> Self {
        Self {
            listen: None,
            tls_cert: None,
            tls_key: None,
            domain: None,
            public_ports: None,
            memory: Size(512 * super::units::MIB),
            credentials: Vec::new(),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn filter(allow: &[&str], deny: &[&str]) -> EgressFilter {
        let owned = |entries: &[&str]| Vec::from_iter(entries.iter().map(|entry| entry.to_string()));
        EgressFilter::parse(&owned(allow), &owned(deny)).unwrap()
    }

    fn passes(filter: &EgressFilter, to: &str, address: Option<&str>) -> bool {
        filter.passes(&to.parse().unwrap(), address.map(|address| address.parse().unwrap()))
    }

    #[test]
    fn denying_everything_covers_names_and_both_families_but_not_what_is_allowed() {
        let only_one = filter(&["*.example.com"], &["0.0.0.0/0"]);
        assert!(passes(&only_one, "api.example.com:443", None));
        for to in ["example.org:443", "192.0.2.1:80", "[2001:db8::1]:80"] {
            assert!(!passes(&only_one, to, None), "{to}");
        }
    }

    #[test]
    fn a_name_is_judged_by_the_address_that_it_resolves_to() {
        let denied = filter(&[], &["192.0.2.0/24", "2001:db8::/32"]);
        assert!(passes(&denied, "example.org:443", None));
        assert!(!passes(&denied, "example.org:443", Some("192.0.2.7")));
        assert!(!passes(&denied, "example.org:443", Some("2001:db8::7")));
        assert!(passes(&denied, "example.org:443", Some("198.51.100.7")));

        let allowed = filter(&["192.0.2.7"], &["0.0.0.0/0"]);
        assert!(passes(&allowed, "example.org:443", None));
        assert!(passes(&allowed, "example.org:443", Some("192.0.2.7")));
        assert!(!passes(&allowed, "example.org:443", Some("192.0.2.8")));
    }

    proptest! {
        #![proptest_config(crate::model::seeded(512))]

        #[test]
        fn an_entry_is_refused_or_survives_the_catalog(entry in "[a-f0-9*.:/\\[\\] -]{0,20}") {
            if let Ok(filter) = EgressFilter::parse(&[entry], &[]) {
                let stored = serde_json::to_string(&filter).unwrap();
                prop_assert_eq!(serde_json::from_str::<EgressFilter>(&stored).unwrap(), filter);
            }
        }
    }
}
