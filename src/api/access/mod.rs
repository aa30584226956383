//! Finds out who is calling: the holder of a token, or else the Unix user at the other end of the socket.

mod peer;
mod rate;
mod tokens;

use std::collections::HashMap;
use std::sync::Arc;

use axum::http::{HeaderMap, header};
use parking_lot::Mutex;
pub use peer::{Listener, Peer, group_id};
use rate::Rates;
use tokens::Tokens;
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
    /// The home's owner and root, with their names, which saves their requests a look-up.
    keepers: [(u32, String); 2],
    terms: Mutex<Terms>,
    /// Each other user who has called.
    visitors: Mutex<HashMap<Visitor, Identity>>,
}

/// A uid and its groups.
type Visitor = (u32, Arc<[u32]>);

/// What the configuration says.
struct Terms {
    /// Each with the ids of its groups.
    grants: Vec<(GrantConfig, Vec<u32>)>,
    rates: Rates,
}

#[derive(Clone)]
pub struct Identity {
    pub caller: Caller,
    /// Set when the token that it came from is revoked, or its user's roles change.
    pub revoked: Option<CancellationToken>,
}

impl Terms {
    fn new(AccessConfig { grant, requests_per_second, .. }: &AccessConfig) -> Self {
        // A group that has gone gives nobody anything, and must not keep the fleet from starting.
        let id = |group: &String| group_id(group).inspect_err(|error| tracing::warn!("{error}")).ok();
        Self {
            grants: grant.iter().map(|it| (it.clone(), it.groups.iter().filter_map(id).collect())).collect(),
            rates: Rates::new(*requests_per_second),
        }
    }

    fn grants_of(&self, name: &str, uid: u32, groups: &[u32]) -> Vec<Grant> {
        let held = self
            .grants
            .iter()
            .filter(|(it, ids)| names(it, name, uid) || ids.iter().any(|id| groups.contains(id)));
        held.map(|(it, _)| Grant { role: it.role, namespaces: it.namespaces.clone() }).collect()
    }
}

fn names(grant: &GrantConfig, name: &str, uid: u32) -> bool {
    grant.users.iter().any(|it| it == name || it.parse() == Ok(uid))
}

impl Access {
    pub fn open(fleet: Arc<Fleet>) -> Result<Self> {
        Ok(Self {
            keepers: [rustix::process::geteuid().as_raw(), 0].map(|uid| (uid, facts::user_name(uid))),
            terms: Mutex::new(Terms::new(&fleet.settings().config.access)),
            visitors: Mutex::default(),
            tokens: Tokens::open(fleet)?,
        })
    }

    /// Ends the streams and shells of each user whose roles it changes.
    pub fn reconfigure(&self, config: &AccessConfig) {
        let new = Terms::new(config);
        let mut terms = self.terms.lock();
        *terms = new;
        self.visitors.lock().retain(|(uid, groups), Identity { caller, revoked }| {
            let is_unchanged = terms.grants_of(&caller.name, *uid, groups) == caller.grants;
            revoked.iter().filter(|_| !is_unchanged).for_each(CancellationToken::cancel);
            is_unchanged
        });
    }

    /// Also counts the request against its caller's rate.
    pub fn identify(&self, peer: &Peer, headers: &HeaderMap) -> Result<Identity> {
        let mut identity = match headers.get(header::AUTHORIZATION) {
            Some(value) => {
                let bearer = value.to_str().ok().and_then(|it| it.split_once(' '));
                let secret = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
                secret.and_then(|(_, secret)| self.tokens.identify(secret.trim())).ok_or_else(|| {
                    Error::new(ErrorKind::Unauthenticated, "the token is not known here, or was revoked")
                        .hint("check TORPOR_TOKEN, or ask an operator to run torpor token create")
                })?
            }
            None => self.user(peer),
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
        let is_keeper = identity.revoked.is_none();
        if !is_keeper || role.is_some() {
            self.terms.lock().rates.admit(&identity.caller.name, std::time::Instant::now())?;
        }
        if identity.caller.grants.is_empty() {
            let message = format!("{} has no role on this orchestrator", identity.caller.name);
            return Err(Error::new(ErrorKind::Forbidden, message)
                .hint("set TORPOR_TOKEN, or ask an operator for an [[access.grant]]"));
        }
        Ok(identity)
    }

    fn user(&self, &Peer { uid, ref groups, .. }: &Peer) -> Identity {
        let keeper = self.keepers.iter().find(|it| it.0 == uid);
        let name = keeper.map_or_else(|| facts::user_name(uid), |it| it.1.clone());
        let terms = self.terms.lock();
        if keeper.is_some() && !terms.grants.iter().any(|(grant, _)| names(grant, &name, uid)) {
            return Identity { caller: Caller::everywhere(name, Role::Operator), revoked: None };
        }
        let caller = Caller { grants: terms.grants_of(&name, uid, groups), name };
        if keeper.is_some() {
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
