//! Finds out who is calling: the holder of a token, or else the Unix user at the other end of the socket.

mod failures;
mod peer;
mod rate;
mod tokens;

use std::collections::HashMap;
use std::sync::Arc;

use axum::http::{HeaderMap, header};
use failures::Failures;
use parking_lot::Mutex;
pub use peer::{Listener, Peer, group_id};
use rate::Rates;
use tokens::Tokens;
pub use tokens::{Holder, SharedTokens};
use tokio_util::sync::CancellationToken;

use crate::fleet::Fleet;
use crate::host::facts;
use crate::model::{
    AccessConfig, Caller, Error, ErrorKind, Grant, GrantConfig, Permission, Result, Role, text,
};

/// With the value `agent`, a caller gives up all but the agent role, where it has that or more.
pub const ROLE_HEADER: &str = "torpor-role";

pub struct Access {
    pub tokens: Tokens,
    pub failures: Failures,
    /// The home's owner and root, with their names, which saves their requests a look-up.
    privileged_users: [(u32, String); 2],
    rules: Mutex<AccessRules>,
    /// The identity of every other user who has called.
    visitors: Mutex<HashMap<Visitor, Identity>>,
}

/// A uid and its groups.
type Visitor = (u32, Arc<[u32]>);

/// The grants and the rate limit that the configuration sets.
struct AccessRules {
    /// Each grant is paired with the ids of its groups.
    grants: Vec<(GrantConfig, Vec<u32>)>,
    rates: Rates,
}

#[derive(Clone)]
pub struct Identity {
    pub caller: Caller,
    /// Set when the token that it came from is revoked, or its user's roles change.
    pub revoked: Option<CancellationToken>,
}

impl AccessRules {
    fn new(AccessConfig { grant, requests_per_second, .. }: &AccessConfig) -> Self {
        // A group that has gone gives nobody anything, and must not keep the fleet from starting.
        let id = |group: &String| group_id(group).inspect_err(|error| tracing::warn!("{error}")).ok();
        Self {
            grants: grant
                .iter()
                .map(|entry| (entry.clone(), entry.groups.iter().filter_map(id).collect()))
                .collect(),
            rates: Rates::new(*requests_per_second),
        }
    }

    fn grants_of(&self, name: &str, uid: u32, groups: &[u32]) -> Vec<Grant> {
        let held = self
            .grants
            .iter()
            .filter(|(grant, ids)| names_user(grant, name, uid) || ids.iter().any(|id| groups.contains(id)));
        held.map(|(grant, _)| Grant { role: grant.role, namespaces: grant.namespaces.clone() }).collect()
    }
}

fn names_user(grant: &GrantConfig, name: &str, uid: u32) -> bool {
    grant.users.iter().any(|user| user == name || user.parse() == Ok(uid))
}

impl Access {
    pub fn open(fleet: Arc<Fleet>) -> Result<Self> {
        Ok(Self {
            privileged_users: [rustix::process::geteuid().as_raw(), 0]
                .map(|uid| (uid, facts::user_name(uid))),
            rules: Mutex::new(AccessRules::new(&fleet.settings().config.access)),
            visitors: Mutex::default(),
            failures: Failures::default(),
            tokens: Tokens::open(fleet)?,
        })
    }

    /// Ends the streams and shells of each user whose roles it changes.
    pub fn reconfigure(&self, config: &AccessConfig) {
        let new = AccessRules::new(config);
        let mut rules = self.rules.lock();
        *rules = new;
        self.visitors.lock().retain(|(uid, groups), Identity { caller, revoked }| {
            let is_unchanged = rules.grants_of(&caller.name, *uid, groups) == caller.grants;
            if !is_unchanged && let Some(revoked) = revoked {
                revoked.cancel();
            }
            is_unchanged
        });
    }

    /// Who sent the token in a request's `Authorization` header.
    pub fn bearer(&self, headers: &HeaderMap) -> Result<Holder> {
        let Some(value) = headers.get(header::AUTHORIZATION) else {
            return Err(Error::new(ErrorKind::Unauthenticated, "the request has no token")
                .hint("set TORPOR_TOKEN, or add the context again with it set"));
        };
        let bearer = value.to_str().ok().and_then(|text| text.split_once(' '));
        let secret = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        let holder = self.tokens.identify(secret.map_or("", |(_, secret)| secret.trim()));
        holder
            .map_err(|error| error.hint("check TORPOR_TOKEN, or ask an operator to run torpor token create"))
    }

    /// Counts a request against its caller's rate.
    pub fn count_request(&self, caller: &Caller) -> Result<()> {
        self.rules.lock().rates.admit(&caller.name, std::time::Instant::now())
    }

    /// Also counts the request against its caller's rate. A request from the network has no `peer`.
    pub fn identify(&self, peer: Option<&Peer>, headers: &HeaderMap) -> Result<Identity> {
        let mut identity = match peer {
            Some(peer) if !headers.contains_key(header::AUTHORIZATION) => self.user(peer),
            _ => {
                let Holder { caller, revoked, .. } = self.bearer(headers)?;
                Identity { caller, revoked: Some(revoked) }
            }
        };
        let role = headers.get(ROLE_HEADER);
        match role {
            Some(role) if role == "agent" => identity.caller = as_agent(identity.caller),
            Some(role) => {
                let role = text::quote(&String::from_utf8_lossy(role.as_bytes()));
                return Err(Error::invalid(format!("the header {ROLE_HEADER} takes \"agent\", not {role}")));
            }
            None => {}
        }
        let is_privileged = identity.revoked.is_none();
        if !is_privileged || role.is_some() {
            self.count_request(&identity.caller)?;
        }
        if identity.caller.grants.is_empty() {
            let message = format!("{} has no role on this orchestrator", identity.caller.name);
            return Err(Error::new(ErrorKind::Forbidden, message)
                .hint("set TORPOR_TOKEN, or ask an operator for an [[access.grant]]"));
        }
        Ok(identity)
    }

    fn user(&self, &Peer { uid, ref groups, .. }: &Peer) -> Identity {
        let privileged = self.privileged_users.iter().find(|(known_uid, _)| *known_uid == uid);
        let name = privileged.map_or_else(|| facts::user_name(uid), |(_, name)| name.clone());
        let rules = self.rules.lock();
        if privileged.is_some() && !rules.grants.iter().any(|(grant, _)| names_user(grant, &name, uid)) {
            return Identity { caller: Caller::everywhere(name, Role::Operator), revoked: None };
        }
        let caller = Caller { grants: rules.grants_of(&name, uid, groups), name };
        if privileged.is_some() {
            return Identity { caller, revoked: None };
        }
        let mut visitors = self.visitors.lock();
        let first = || Identity { caller: caller.clone(), revoked: Some(CancellationToken::new()) };
        let revoked = visitors.entry((uid, groups.clone())).or_insert_with(first).revoked.clone();
        Identity { caller, revoked }
    }
}

/// It keeps its name, or a person could pass as someone else and approve their own request.
fn as_agent(caller: Caller) -> Caller {
    let grants = caller.grants.into_iter().filter(|grant| grant.role.gives(Permission::Work));
    let grants = grants.map(|grant| Grant { role: Role::Agent, ..grant }).collect();
    Caller { name: caller.name, grants }
}
