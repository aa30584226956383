//! Bearer tokens. The catalog keeps only their hashes.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use super::Identity;
use crate::fleet::Fleet;
use crate::host::{self, digest::Digest};
use crate::model::{Caller, Error, Grant, Name, NewToken, Result, Token, TokenRequest};
use crate::store::TOKENS_SETTING;

const MOST_TOKENS: usize = 10_000;
const MOST_NAMESPACES: usize = 256;

#[derive(Clone, Serialize, Deserialize)]
struct Held {
    token: Token,
    #[serde(skip)]
    revoked: CancellationToken,
}

pub struct Tokens {
    fleet: Arc<Fleet>,
    /// A secret is 256 random bits, so a fast hash protects it, and the time of a look-up gives nothing away.
    by_hash: Mutex<HashMap<Digest, Held>>,
}

impl Tokens {
    pub fn open(fleet: Arc<Fleet>) -> Result<Self> {
        Ok(Self {
            by_hash: Mutex::new(fleet.store.catalog.setting(TOKENS_SETTING)?.unwrap_or_default()),
            fleet,
        })
    }

    pub fn identify(&self, secret: &str) -> Option<Identity> {
        let Held { token, revoked } = self.by_hash.lock().get(&Digest::of(secret.as_bytes()))?.clone();
        let caller = Caller { name: token.name.to_string(), grants: vec![token.grant] };
        Some(Identity { caller, revoked: Some(revoked) })
    }

    /// Lists the tokens, ordered by name.
    pub fn list(&self) -> Vec<Token> {
        let mut tokens: Vec<Token> = self.by_hash.lock().values().map(|held| held.token.clone()).collect();
        tokens.sort_by(|a, b| a.name.cmp(&b.name));
        tokens
    }

    pub fn create(
        &self,
        TokenRequest { name, role, namespaces }: TokenRequest,
        by: String,
    ) -> Result<NewToken> {
        if namespaces.as_ref().is_some_and(|names| !(1..=MOST_NAMESPACES).contains(&names.len())) {
            return Err(Error::invalid(format!(
                "a token is for all namespaces, or for 1 to {MOST_NAMESPACES}"
            )));
        }
        let secret = format!("torpor_{}", Digest(host::random()));
        let token =
            Token { name, grant: Grant { role, namespaces }, created_by: by, created_at: host::now() };
        self.change(|tokens| {
            let name = &token.name;
            if tokens.values().any(|held| held.token.name == *name) {
                return Err(Error::conflict(format!("a token named {name} already exists"))
                    .hint(format!("another name, or torpor token revoke {name}")));
            } else if tokens.len() >= MOST_TOKENS {
                return Err(Error::exhausted(format!("there are {MOST_TOKENS} tokens")).hint("revoke some"));
            }
            let held = Held { token: token.clone(), revoked: CancellationToken::new() };
            Ok(tokens.insert(Digest::of(secret.as_bytes()), held))
        })?;
        tracing::info!("{} created the token {} with the role {role}", token.created_by, token.name);
        Ok(NewToken { details: token, token: secret })
    }

    pub fn revoke(&self, name: &Name, by: &str) -> Result<Token> {
        let (_, held) = self.change(|tokens| {
            let removed = tokens.extract_if(|_, held| held.token.name == *name).next();
            removed
                .ok_or_else(|| Error::not_found(format!("there is no token {name}")).hint("torpor token ls"))
        })?;
        held.revoked.cancel();
        tracing::info!("{by} revoked the token {name}");
        Ok(held.token)
    }

    /// Takes effect only once it is durable.
    fn change<T>(&self, change: impl FnOnce(&mut HashMap<Digest, Held>) -> Result<T>) -> Result<T> {
        let mut tokens = self.by_hash.lock();
        let mut changed = tokens.clone();
        let result = change(&mut changed)?;
        self.fleet.store.catalog.commit(|transaction| transaction.put_setting(TOKENS_SETTING, &changed))?;
        *tokens = changed;
        Ok(result)
    }
}
