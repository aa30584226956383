//! The Secret that all nodes share: one certificate, and one set of tokens.
//!
//! Each node keeps a copy of both in its home, and so can start while the API server is down.

use std::time::Duration;

use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::api::PostParams;
use kube::runtime::watcher;
use kube::{Api, ResourceExt};
use tokio::sync::watch;

use crate::api::access::{Access, SharedTokens};
use crate::api::network::SelfSigned;
use crate::cluster::kubernetes::{Mirror, SYSTEM_NAMESPACE, call};
use crate::host::files;
use crate::host::settings::Settings;
use crate::model::{Context, Error, ErrorKind, Result};

const SECRET: &str = "torpor-cluster";
const CERTIFICATE: &str = "tls.crt";
const KEY: &str = "tls.key";
const TOKENS: &str = "tokens.json";
/// In the home. Nodes show it to each other.
const PEER_KEY_FILE: &str = "cluster.key";
const RETRY_AFTER: Duration = Duration::from_secs(2);
const WRITE_TRIES: usize = 10;
const ECHO_PATIENCE: Duration = Duration::from_secs(10);

pub struct Identity {
    api: Api<Secret>,
    /// The version of the Secret whose tokens are in force here.
    version_in_force: watch::Sender<u64>,
}

pub fn peer_key(settings: &Settings) -> Result<String> {
    Ok(String::from_utf8_lossy(&files::read_limited(&settings.home.join(PEER_KEY_FILE), 1024)?).into_owned())
}

fn field<'a>(secret: &'a Secret, name: &str) -> Option<&'a [u8]> {
    Some(&secret.data.as_ref()?.get(name)?.0)
}

fn tokens_of(secret: &Secret) -> &[u8] {
    field(secret, TOKENS).unwrap_or(b"{}")
}

fn version_of(secret: &Secret) -> u64 {
    secret.resource_version().and_then(|version| version.parse().ok()).unwrap_or_default()
}

impl Identity {
    pub fn new(client: kube::Client) -> Self {
        Self { api: Api::namespaced(client, SYSTEM_NAMESPACE), version_in_force: watch::Sender::new(0) }
    }

    /// Puts the cluster's certificate in the home. Only a node that has never had it waits for the API server.
    pub async fn install(&self, settings: &Settings) -> Result<()> {
        let pair = loop {
            let error = match self.certificate(settings).await {
                Ok(pair) => break pair,
                Err(error) => error,
            };
            tracing::warn!("cannot read the Secret {SECRET}: {error}");
            if peer_key(settings).is_ok() {
                return Ok(());
            }
            tokio::time::sleep(RETRY_AFTER).await;
        };
        pair.keep_in(&settings.home)?;
        let peer_key = blake3::Hash::from(blake3::derive_key("torpor cluster peer key", pair.key.as_bytes()));
        files::write_atomically(&settings.home.join(PEER_KEY_FILE), peer_key.to_hex().as_bytes())
    }

    /// The first node makes it.
    async fn certificate(&self, settings: &Settings) -> Result<SelfSigned> {
        let service =
            ["torpor.torpor-system", "torpor.torpor-system.svc", "torpor.torpor-system.svc.cluster.local"];
        let mut fill_in = |secret: &mut Secret| {
            if field(secret, CERTIFICATE).is_none() || field(secret, KEY).is_none() {
                let SelfSigned { certificate, key } = SelfSigned::new(settings, &service.map(String::from))?;
                let fields = [
                    (CERTIFICATE.into(), ByteString(certificate.into())),
                    (KEY.into(), ByteString(key.into())),
                ];
                secret.data.get_or_insert_default().extend(fields);
            }
            Ok(())
        };
        let secret = self.update(&mut fill_in).await?;
        let text = |name| String::from_utf8_lossy(field(&secret, name).unwrap_or_default()).into_owned();
        Ok(SelfSigned { certificate: text(CERTIFICATE), key: text(KEY) })
    }

    async fn update(&self, change: &mut (impl FnMut(&mut Secret) -> Result<()> + Send)) -> Result<Secret> {
        for _ in 0..WRITE_TRIES {
            let former = call(self.api.get(SECRET)).await?;
            let mut secret = former.clone();
            change(&mut secret)?;
            if secret == former {
                return Ok(secret);
            }
            match call(self.api.replace(SECRET, &PostParams::default(), &secret)).await {
                Err(error) if error.kind == ErrorKind::Conflict => {}
                written => return written,
            }
        }
        Err(Error::unavailable(format!("others keep changing the Secret {SECRET}")).hint("the same again"))
    }

    /// Never returns.
    pub async fn follow_tokens(&self, access: &Access) {
        let mirror = Mirror::default();
        let config = watcher::Config::default().fields(&format!("metadata.name={SECRET}"));
        let put_in_force = |()| {
            let Some(secret) = mirror.get(&()) else { return };
            if let Err(error) = tokio::task::block_in_place(|| access.tokens.replace(tokens_of(&secret))) {
                tracing::warn!("the tokens in the Secret {SECRET}: {error}");
            }
            self.version_in_force.send_replace(version_of(&secret));
        };
        mirror.follow(self.api.clone(), config, |_| (), put_in_force).await;
    }
}

#[async_trait::async_trait]
impl SharedTokens for Identity {
    async fn change(
        &self,
        change: &mut (dyn for<'a> FnMut(&'a [u8]) -> Result<Vec<u8>> + Send),
    ) -> Result<()> {
        let mut rewrite = |secret: &mut Secret| {
            let tokens = ByteString(change(tokens_of(secret))?);
            secret.data.get_or_insert_default().insert(TOKENS.into(), tokens);
            Ok(())
        };
        let written =
            version_of(&self.update(&mut rewrite).await.context("cannot change the cluster's tokens")?);
        // The change is durable, so a watch that is slow to bring it back is no reason to fail.
        let mut in_force = self.version_in_force.subscribe();
        let _ = tokio::time::timeout(ECHO_PATIENCE, in_force.wait_for(|version| *version >= written)).await;
        Ok(())
    }
}
