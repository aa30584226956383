//! Finds out who is calling: the holder of a token, or else the Unix user at the other end of the socket.

mod peer;
mod rate;
mod tokens;

use std::sync::Arc;

use axum::http::{HeaderMap, header};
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
    /// Each with the ids of its groups.
    grants: Vec<(GrantConfig, Vec<u32>)>,
    rates: Rates,
}

pub struct Identity {
    pub caller: Caller,
    /// Set when the token that it came from is revoked.
    pub revoked: Option<CancellationToken>,
}

impl Access {
    pub fn open(fleet: Arc<Fleet>) -> Result<Self> {
        let AccessConfig { grant, requests_per_second, .. } = &fleet.settings.config.access;
        // A group that has gone gives nobody anything, and must not keep the fleet from starting.
        let id = |group: &String| group_id(group).inspect_err(|error| log::warn!("{error}")).ok();
        Ok(Self {
            keepers: [rustix::process::geteuid().as_raw(), 0].map(|uid| (uid, facts::user_name(uid))),
            grants: grant.iter().map(|it| (it.clone(), it.groups.iter().filter_map(id).collect())).collect(),
            rates: Rates::new(*requests_per_second),
            tokens: Tokens::open(fleet)?,
        })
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
            None => Identity { caller: self.user(peer), revoked: None },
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
        let is_keeper = identity.revoked.is_none() && self.keepers.iter().any(|it| it.0 == peer.uid);
        if !is_keeper || role.is_some() {
            self.rates.admit(&identity.caller.name, std::time::Instant::now())?;
        }
        if identity.caller.grants.is_empty() {
            let message = format!("{} has no role on this orchestrator", identity.caller.name);
            return Err(Error::new(ErrorKind::Forbidden, message)
                .hint("set TORPOR_TOKEN, or ask an operator for an [[access.grant]]"));
        }
        Ok(identity)
    }

    fn user(&self, peer: &Peer) -> Caller {
        let keeper = self.keepers.iter().find(|it| it.0 == peer.uid);
        let name = keeper.map_or_else(|| facts::user_name(peer.uid), |it| it.1.clone());
        let names =
            |grant: &GrantConfig| grant.users.iter().any(|it| *it == name || it.parse() == Ok(peer.uid));
        if keeper.is_some() && !self.grants.iter().any(|(grant, _)| names(grant)) {
            return Caller::everywhere(name, Role::Operator);
        }
        let held =
            self.grants.iter().filter(|(it, groups)| names(it) || groups.iter().any(|it| peer.is_in(*it)));
        let grants = held.map(|(it, _)| Grant { role: it.role, namespaces: it.namespaces.clone() }).collect();
        Caller { name, grants }
    }
}

/// Its name differs, so that a record tells a person's request from their agent's.
fn as_agent(caller: Caller) -> Caller {
    let grants = caller.grants.into_iter().filter(|grant| grant.role.gives(Permission::Work));
    let grants = grants.map(|grant| Grant { role: Role::Agent, ..grant }).collect();
    Caller { name: format!("{}'s agent", caller.name), grants }
}
