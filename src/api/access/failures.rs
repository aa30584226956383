//! Limits and audits the requests from the network that come without a valid token.
//!
//! A valid token is always accepted. It cannot be guessed, and one broken client must not lock out the others
//! that share its address.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::api::network::NetworkPeer;
use crate::gate::Gate;
use crate::host::pace::Pace;
use crate::model::{Error, ErrorKind};

const FAILURE_STEP: Duration = Duration::from_secs(2);
const FAILURE_BURST: u32 = 10;
/// Over all sources, so that strangers cannot fill the audit log.
const AUDIT_STEP: Duration = Duration::from_secs(10);
const AUDIT_BURST: u32 = 60;
const MOST_SOURCES: usize = 4096;

pub struct Failures(Mutex<State>);

struct State {
    by_source: HashMap<IpAddr, Pace>,
    audit: Pace,
    /// How many failures there have been since the last one that was audited.
    unaudited: u64,
}

impl Default for Failures {
    fn default() -> Self {
        let audit = Pace::new(AUDIT_STEP, AUDIT_BURST);
        Self(Mutex::new(State { by_source: HashMap::new(), audit, unaudited: 0 }))
    }
}

impl Failures {
    /// For a check that costs too much to be made for everyone.
    pub fn is_within_limit(&self, peer: &NetworkPeer) -> bool {
        self.0.lock().by_source.get(&peer.source()).is_none_or(|pace| pace.has_turn(Instant::now()))
    }

    /// Returns the error to answer with.
    pub fn record(&self, gate: &Gate, peer: &NetworkPeer, error: Error) -> Error {
        let now = Instant::now();
        let mut state = self.0.lock();
        if state.by_source.len() >= MOST_SOURCES {
            state.by_source.clear();
        }
        let pace =
            state.by_source.entry(peer.source()).or_insert_with(|| Pace::new(FAILURE_STEP, FAILURE_BURST));
        let is_within_limit = pace.allows(now);
        if is_within_limit && state.audit.allows(now) {
            let detail = match std::mem::take(&mut state.unaudited) {
                0 => error.message.clone(),
                count => format!("{error}; {count} earlier failures were left out of this log"),
            };
            drop(state);
            gate.audit_failed_login(&peer.address.to_string(), &detail);
        } else {
            state.unaudited += 1;
        }
        if is_within_limit {
            return error;
        }
        Error {
            kind: ErrorKind::Throttled,
            ..error.context("too many attempts from this address have failed")
        }
    }
}
