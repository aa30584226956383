//! The nodes of the cluster, this one among them, and the connections to each.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use axum::http::{HeaderValue, Method};
use futures_util::future::join_all;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::sync::watch;

use super::questions::{self, Question};
use crate::api::accepting_only;
use crate::cluster::kubernetes::members::{Endpoint, Member};
use crate::host::socket;
use crate::model::{Error, Result};

pub const KEY_HEADER: &str = "torpor-node-key";
const CONNECT_PATIENCE: Duration = Duration::from_secs(3);
const QUESTION_PATIENCE: Duration = Duration::from_secs(5);
const PROBE_EVERY: Duration = Duration::from_millis(500);
/// With these, a node that has gone silent is noticed in about ten seconds.
const KEEPALIVE_AFTER: Duration = Duration::from_secs(4);
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(2);
const KEEPALIVE_PROBES: u32 = 3;
const KEPT_IDLE: Duration = Duration::from_secs(60);

#[derive(Debug, Clone, Copy)]
pub enum Port {
    Api,
    E2b,
}

pub struct Peer {
    pub member: Member,
    api: reqwest::Client,
    e2b: Option<reqwest::Client>,
    /// It did not answer, and no request waits for it until a probe has found it again.
    is_down: AtomicBool,
}

pub struct Peers {
    pub own: Arc<Peer>,
    key: HeaderValue,
    others: Mutex<BTreeMap<String, Arc<Peer>>>,
    changed: watch::Sender<()>,
}

fn http_client(endpoint: &Endpoint) -> Result<reqwest::Client> {
    // A request that is sent again could approve twice.
    let builder = reqwest::Client::builder()
        .no_proxy()
        .retry(reqwest::retry::never())
        .redirect(reqwest::redirect::Policy::none())
        .http1_only()
        .connect_timeout(CONNECT_PATIENCE)
        .pool_idle_timeout(KEPT_IDLE)
        .tcp_keepalive(KEEPALIVE_AFTER)
        .tcp_keepalive_interval(KEEPALIVE_INTERVAL)
        .tcp_keepalive_retries(KEEPALIVE_PROBES)
        .tcp_user_timeout(None)
        .tls_backend_preconfigured(accepting_only(&endpoint.fingerprint)?);
    builder.build().map_err(|error| Error::failed(error.to_string()))
}

impl Peer {
    fn new(member: Member) -> Result<Self> {
        let (api, e2b) = (http_client(&member.api)?, member.e2b.as_ref().map(http_client).transpose()?);
        Ok(Self { member, api, e2b, is_down: AtomicBool::new(false) })
    }

    pub fn name(&self) -> &str {
        &self.member.name
    }

    pub fn is_down(&self) -> bool {
        self.is_down.load(Ordering::Relaxed)
    }
}

impl Peers {
    pub fn new(own: Member, key: String) -> Result<Self> {
        let mut key =
            HeaderValue::try_from(key).map_err(|_| Error::damaged("the nodes' key is not one word"))?;
        key.set_sensitive(true);
        Ok(Self {
            own: Arc::new(Peer::new(own)?),
            key,
            others: Mutex::default(),
            changed: watch::Sender::default(),
        })
    }

    pub fn replace(&self, members: Vec<Member>) {
        let mut others = self.others.lock();
        let former = std::mem::take(&mut *others);
        for member in members.into_iter().filter(|member| member.name != self.own.name()) {
            let unchanged = former.get(&member.name).filter(|peer| peer.member == member).cloned();
            match unchanged.map_or_else(|| Peer::new(member).map(Arc::new), Ok) {
                Ok(peer) => drop(others.insert(peer.name().into(), peer)),
                Err(error) => tracing::warn!("cannot use a node's address: {error}"),
            }
        }
        if !former.values().map(|peer| &peer.member).eq(others.values().map(|peer| &peer.member)) {
            self.changed.send_replace(());
        }
    }

    /// Tells when a node has joined, left, gone silent or come back.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    pub fn others(&self) -> Vec<Arc<Peer>> {
        self.others.lock().values().cloned().collect()
    }

    /// This node comes first.
    pub fn all(&self) -> Vec<Arc<Peer>> {
        [vec![self.own.clone()], self.others()].concat()
    }

    pub fn is_own(&self, peer: &Peer) -> bool {
        peer.name() == self.own.name()
    }

    pub fn named(&self, name: &str) -> Result<Arc<Peer>> {
        let found = if name == self.own.name() {
            Some(self.own.clone())
        } else {
            self.others.lock().get(name).cloned()
        };
        found.ok_or_else(|| Error::unavailable(format!("the node {name} has not joined yet")))
    }

    pub fn is_key(&self, shown: &HeaderValue) -> bool {
        // These hashes are compared in constant time.
        blake3::hash(shown.as_bytes()) == blake3::hash(self.key.as_bytes())
    }

    /// `target` is a path with its query.
    pub fn request(
        &self,
        peer: &Peer,
        port: Port,
        method: Method,
        target: &str,
    ) -> Result<reqwest::RequestBuilder> {
        let (http, endpoint) = match (port, &peer.e2b, &peer.member.e2b) {
            (Port::Api, ..) => (&peer.api, &peer.member.api),
            (Port::E2b, Some(http), Some(endpoint)) => (http, endpoint),
            (Port::E2b, ..) => {
                return Err(Error::unavailable(format!("the node {} does not serve E2B's API", peer.name())));
            }
        };
        // Anything else would run into the address, and could name another host.
        if !target.starts_with('/') {
            return Err(Error::invalid("the request has no path"));
        }
        Ok(http
            .request(method, format!("https://{}{target}", endpoint.address))
            .header(KEY_HEADER, self.key.clone()))
    }

    /// Words the failure of a request to a node, and notes if that node has gone.
    pub fn explain(&self, peer: &Peer, error: &reqwest::Error) -> Error {
        if (error.is_connect() || error.is_timeout()) && !self.is_own(peer) {
            self.set_down(peer, true);
        }
        let unreached = Error::unavailable(format!(
            "the node {} does not answer: {}",
            peer.name(),
            socket::root_cause(error)
        ));
        if error.is_connect() {
            unreached
        } else {
            unreached.safe("the request is not sent again, and may or may not have arrived")
        }
    }

    fn set_down(&self, peer: &Peer, is_down: bool) {
        if peer.is_down.swap(is_down, Ordering::Relaxed) != is_down {
            tracing::info!(
                "the node {} {}",
                peer.name(),
                if is_down { "does not answer" } else { "answers again" }
            );
            self.changed.send_replace(());
        }
    }

    pub async fn ask<T: DeserializeOwned>(&self, peer: &Peer, question: &Question) -> Result<T> {
        let request = self.request(peer, Port::Api, Method::POST, questions::PATH)?;
        let answer = async {
            request.json(question).timeout(QUESTION_PATIENCE).send().await?.error_for_status()?.json().await
        };
        answer.await.map_err(|error| self.explain(peer, &error))
    }

    /// The highest answer of the nodes that give one.
    pub async fn highest<T: DeserializeOwned + Ord>(&self, question: &Question) -> Option<(Arc<Peer>, T)> {
        let ask = |peer: Arc<Peer>| async move {
            Some((peer.clone(), self.ask::<Option<T>>(&peer, question).await.ok()??))
        };
        let answers = join_all(self.all().into_iter().filter(|peer| !peer.is_down()).map(ask)).await;
        answers.into_iter().flatten().max_by(|(_, a), (_, b)| a.cmp(b))
    }

    /// Never returns.
    pub async fn probe_forever(&self) {
        loop {
            let probe = |peer: Arc<Peer>| async move {
                if self.ask::<()>(&peer, &Question::Ping).await.is_ok() {
                    self.set_down(&peer, false);
                }
            };
            join_all(self.others().into_iter().filter(|peer| peer.is_down()).map(probe)).await;
            tokio::time::sleep(PROBE_EVERY).await;
        }
    }
}
