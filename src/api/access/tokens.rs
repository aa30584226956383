//! Bearer tokens. The catalog keeps only their hashes.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use crate::fleet::Fleet;
use crate::host::{self, digest::Digest};
use crate::model::{Caller, Error, ErrorKind, Grant, Name, NewToken, Result, Role, Token, TokenRequest};
use crate::store::TOKENS_SETTING;

const MOST_TOKENS: usize = 10_000;
const MOST_NAMESPACES: usize = 256;
/// A timer stands still while the host is suspended, so the date is looked at again this often.
const EXPIRY_CHECK_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Clone, Serialize, Deserialize)]
struct Held {
    token: Token,
    #[serde(skip)]
    revoked: CancellationToken,
}

/// Whoever has a token that is valid.
#[derive(Clone)]
pub struct Holder {
    pub name: Name,
    pub caller: Caller,
    /// Set when the token is revoked or expires.
    pub revoked: CancellationToken,
    hash: Digest,
}

impl Holder {
    /// A secret for one purpose, which nobody can work out without the token or the catalog.
    pub fn derive(&self, purpose: &str) -> blake3::Hash {
        blake3::keyed_hash(&self.hash.0, purpose.as_bytes())
    }
}

impl Held {
    fn holder(&self, hash: Digest) -> Result<Holder> {
        let Token { name, grant, expires_at, .. } = &self.token;
        if let Some(at) = expires_at.filter(|at| *at <= host::now()) {
            return Err(Error::new(ErrorKind::Unauthenticated, format!("the token {name} expired at {at}")));
        }
        let caller = Caller { name: name.to_string(), grants: vec![grant.clone()] };
        Ok(Holder { name: name.clone(), caller, revoked: self.revoked.clone(), hash })
    }

    /// Ends the token's streams when it expires.
    fn watch_expiry(&self) {
        let Some(at) = self.token.expires_at else { return };
        let revoked = self.revoked.clone();
        tokio::spawn(self.revoked.clone().run_until_cancelled_owned(async move {
            while host::now() < at {
                tokio::time::sleep(at.since(host::now()).min(EXPIRY_CHECK_INTERVAL)).await;
            }
            revoked.cancel();
        }));
    }
}

fn unknown() -> Error {
    Error::new(ErrorKind::Unauthenticated, "the token is not known here, or was revoked")
}

/// Where a cluster keeps its one set of tokens, as JSON.
#[async_trait::async_trait]
pub trait SharedTokens: Send + Sync {
    /// Has `change` rewrite the set, more than once if others write meanwhile. Returns when `Tokens::replace` has it.
    async fn change(
        &self,
        change: &mut (dyn for<'a> FnMut(&'a [u8]) -> Result<Vec<u8>> + Send),
    ) -> Result<()>;
}

pub struct Tokens {
    fleet: Arc<Fleet>,
    /// With this, the catalog only has a copy, for when the cluster cannot be asked.
    shared: OnceLock<Arc<dyn SharedTokens>>,
    /// A secret is 256 random bits, so a fast hash protects it, and the time of a look-up gives nothing away.
    by_hash: Mutex<HashMap<Digest, Held>>,
}

impl Tokens {
    pub fn open(fleet: Arc<Fleet>) -> Result<Self> {
        let by_hash: HashMap<Digest, Held> = fleet.store.catalog.setting(TOKENS_SETTING)?.unwrap_or_default();
        by_hash.values().for_each(Held::watch_expiry);
        Ok(Self { by_hash: Mutex::new(by_hash), fleet, shared: OnceLock::new() })
    }

    pub fn share_through(&self, shared: Arc<dyn SharedTokens>) {
        self.shared.get_or_init(|| shared);
    }

    /// Takes on the cluster's set. Those that it lacks are revoked.
    pub fn replace(&self, json: &[u8]) -> Result<()> {
        let mut wanted: HashMap<Digest, Held> = serde_json::from_slice(json)?;
        let mut tokens = self.by_hash.lock();
        for (_, held) in tokens.extract_if(|hash, _| !wanted.contains_key(hash)) {
            held.revoked.cancel();
        }
        wanted.retain(|hash, _| !tokens.contains_key(hash));
        wanted.values().for_each(Held::watch_expiry);
        tokens.extend(wanted);
        self.fleet.store.catalog.commit(|transaction| transaction.put_setting(TOKENS_SETTING, &*tokens))
    }

    pub fn identify(&self, secret: &str) -> Result<Holder> {
        let hash = Digest::of(secret.as_bytes());
        self.by_hash.lock().get(&hash).ok_or_else(unknown)?.holder(hash)
    }

    /// For checking a secret that was derived from the token of this name.
    pub fn holder_of(&self, name: &str) -> Result<Holder> {
        let tokens = self.by_hash.lock();
        let (hash, held) =
            tokens.iter().find(|(_, held)| held.token.name.as_str() == name).ok_or_else(unknown)?;
        held.holder(*hash)
    }

    /// Lists the tokens, ordered by name.
    pub fn list(&self) -> Vec<Token> {
        let mut tokens: Vec<Token> = self.by_hash.lock().values().map(|held| held.token.clone()).collect();
        tokens.sort_by(|a, b| a.name.cmp(&b.name));
        tokens
    }

    pub async fn create(
        &self,
        TokenRequest { name, role, namespaces, expires_in }: TokenRequest,
        by: String,
    ) -> Result<NewToken> {
        if namespaces.as_ref().is_some_and(|names| !(1..=MOST_NAMESPACES).contains(&names.len())) {
            return Err(Error::invalid(format!(
                "a token is for all namespaces, or for 1 to {MOST_NAMESPACES}"
            )));
        }
        if expires_in.is_some_and(|span| span.0.is_zero()) {
            return Err(Error::invalid("a token must last for some time"));
        }
        // Some of E2B's clients refuse a key of any other form.
        let prefix = if role == Role::Runner { "e2b" } else { "torpor" };
        let secret = format!("{prefix}_{}", Digest(host::random()));
        let created_at = host::now();
        let expires_at = expires_in.map(|span| created_at + span.0);
        let token = Token { name, grant: Grant { role, namespaces }, created_by: by, created_at, expires_at };
        let held = Held { token: token.clone(), revoked: CancellationToken::new() };
        self.change(|tokens| {
            let name = &token.name;
            if tokens.values().any(|held| held.token.name == *name) {
                return Err(Error::conflict(format!("a token named {name} already exists"))
                    .hint(format!("another name, or torpor token revoke {name}")));
            } else if tokens.len() >= MOST_TOKENS {
                return Err(Error::exhausted(format!("there are {MOST_TOKENS} tokens")).hint("revoke some"));
            }
            Ok(tokens.insert(Digest::of(secret.as_bytes()), held.clone()))
        })
        .await?;
        held.watch_expiry();
        tracing::info!("{} created the token {} with the role {role}", token.created_by, token.name);
        Ok(NewToken { details: token, token: secret })
    }

    pub async fn revoke(&self, name: &Name, by: &str) -> Result<Token> {
        let (_, held) = self
            .change(|tokens| {
                let removed = tokens.extract_if(|_, held| held.token.name == *name).next();
                removed.ok_or_else(|| {
                    Error::not_found(format!("there is no token {name}")).hint("torpor token ls")
                })
            })
            .await?;
        held.revoked.cancel();
        tracing::info!("{by} revoked the token {name}");
        Ok(held.token)
    }

    /// Takes effect only once it is durable.
    async fn change<T: Send>(
        &self,
        change: impl Fn(&mut HashMap<Digest, Held>) -> Result<T> + Sync,
    ) -> Result<T> {
        if let Some(shared) = self.shared.get() {
            let mut result = None;
            let mut rewrite = |json: &[u8]| {
                let mut tokens = serde_json::from_slice(json)?;
                result = Some(change(&mut tokens)?);
                Ok(serde_json::to_vec(&tokens)?)
            };
            shared.change(&mut rewrite).await?;
            return result.ok_or_else(|| Error::failed("the tokens were not changed"));
        }
        let mut tokens = self.by_hash.lock();
        let mut changed = tokens.clone();
        let result = change(&mut changed)?;
        self.fleet.store.catalog.commit(|transaction| transaction.put_setting(TOKENS_SETTING, &changed))?;
        *tokens = changed;
        Ok(result)
    }
}
