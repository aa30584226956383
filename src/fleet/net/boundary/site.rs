//! Which request rules and which keys bear on one connection.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use futures_util::future::join_all;
use hyper::header::{HeaderName, HeaderValue};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::aliases::Aliases;
use super::tls::Roots;
use crate::fleet::credentials::{Key, RecentSecrets, Recipient, keys_for};
use crate::fleet::net::dialer::Dialer;
use crate::fleet::net::review::Reviewer;
use crate::fleet::net::upstream;
use crate::fleet::record::VmRecord;
use crate::guest::Secret;
use crate::host::settings::Settings;
use crate::model::*;

const MOST_REHEARSED: usize = 16;
/// How many bodies of held requests one VM may have in memory at once.
const BODIES_AT_ONCE: usize = 4;

/// What the connections of all VMs share.
#[derive(Default)]
pub struct FleetState {
    pub(super) roots: Roots,
    aliases: Aliases,
}

/// What the connections of one VM share.
pub struct VmState {
    secrets: RecentSecrets,
    rehearsed: Mutex<Vec<HttpRequest>>,
    bodies: Arc<Semaphore>,
}

impl Default for VmState {
    fn default() -> Self {
        Self {
            secrets: RecentSecrets::default(),
            rehearsed: Mutex::default(),
            bodies: Arc::new(Semaphore::new(BODIES_AT_ONCE)),
        }
    }
}

impl VmState {
    pub fn rehearsed_requests(&self) -> Vec<HttpRequest> {
        self.rehearsed.lock().clone()
    }

    pub(super) fn rehearse(&self, request: HttpRequest) {
        let mut rehearsed = self.rehearsed.lock();
        if rehearsed.len() < MOST_REHEARSED {
            rehearsed.push(request);
        }
    }

    pub(super) async fn turn_to_read_body(&self) -> Result<OwnedSemaphorePermit> {
        self.bodies.clone().acquire_owned().await.map_err(|error| Error::failed(error.to_string()))
    }
}

/// A secret, and the header that carries it.
pub struct FetchedKey {
    pub secret: Secret,
    pub header: HeaderName,
    pub value: HeaderValue,
}

/// A connection's destination, as the rules and the credentials see it.
pub struct Site {
    pub dialer: Dialer,
    pub to: Destination,
    pub fleet: Arc<FleetState>,
    pub vm: Arc<VmState>,
    /// The VM as it was when the connection was opened.
    pub record: Arc<VmRecord>,
    pub reviewer: Arc<dyn Reviewer>,
    pub addresses: Vec<IpAddr>,
}

impl Site {
    pub fn ruled_hosts(&self) -> Vec<EgressRule> {
        self.reviewer.ruled_hosts()
    }

    /// Every host that the server at the other end may be: the one that the guest named, the ruled hosts that share
    /// its address, and that address. Sites share addresses, so a name that an egress rule spells out is taken for
    /// itself alone.
    pub async fn identities(&self, ruled: &[EgressRule]) -> Vec<Destination> {
        let Self { to, addresses, .. } = self;
        let mut identities = vec![to.clone()];
        if ruled.is_empty() {
            return identities;
        }
        let is_name = matches!(to.host, Host::Name(_));
        if is_name && may_ask_for(ruled, to) {
            self.fleet.aliases.learn(&to.host, addresses);
        } else if !addresses.is_empty() && (!is_name || self.is_allowed_only_as_any_host()) {
            let mut names = self.names_at_its_addresses(ruled).await;
            names.sort();
            identities.extend(names.into_iter().map(|host| Destination { host, port: to.port }));
        }
        identities
            .extend(addresses.iter().map(|address| Destination::from(SocketAddr::new(*address, to.port))));
        identities
    }

    /// The guest could then have chosen the name for its address.
    fn is_allowed_only_as_any_host(&self) -> bool {
        let rules = self.dialer.rules().unwrap_or_default();
        may_ask_for(&rules, &self.to) && !is_named(&rules, &self.to)
    }

    async fn names_at_its_addresses(&self, ruled: &[EgressRule]) -> Vec<Host> {
        let settings = self.dialer.shared.settings();
        let config = &settings.config.network;
        let aliases = &self.fleet.aliases;
        let names =
            ruled.iter().filter(|rule| rule.covers_port(self.to.port)).filter_map(EgressRule::only_host);
        let mut names =
            Vec::from_iter(names.filter(|name| upstream::known_address(config, name).is_none()).cloned());
        names.sort();
        names.dedup();
        let are_known =
            join_all(Vec::from_iter(names.iter().map(|name| aliases.refresh(config, name)))).await;
        // A name that the host cannot resolve may be at any public address.
        let is_bare_and_public = matches!(self.to.host, Host::Address(address) if is_public(address));
        let unknown =
            names.into_iter().zip(are_known).filter(|(_, is_known)| !is_known && is_bare_and_public);
        let mut names = Vec::from_iter(unknown.map(|(name, _)| name));
        let static_names =
            config.hosts.iter().filter(|(_, address)| self.addresses.contains(&address.to_canonical()));
        names.extend(aliases.names_at(&self.addresses));
        names.extend(static_names.map(|(name, _)| name.clone()));
        names
    }

    /// The credentials of the VM, and of the gated command that connected.
    fn keys<'a>(&self, settings: &'a Settings, vm: &'a VmRecord) -> Vec<Key<'a>> {
        let Self { dialer, to, .. } = self;
        let recipient = Recipient { namespace: &vm.namespace, vm: Some(&vm.name) };
        let mut keys = keys_for(settings, recipient, &vm.workload.credentials, to);
        if let Some(command) = dialer.command {
            // They come last, so an action's key takes the place of its VM's in the same header.
            let granted = dialer.egress.granted_to(command).credentials;
            keys.extend(keys_for(settings, Recipient { vm: None, ..recipient }, &granted, to));
        }
        keys
    }

    /// Its name and its credentials can change while a connection is open.
    fn present_record(&self) -> Result<Arc<VmRecord>> {
        self.dialer.shared.registry.record(&self.dialer.id)
    }

    pub fn has_keys(&self) -> bool {
        self.present_record().is_ok_and(|vm| !self.keys(&self.dialer.shared.settings(), &vm).is_empty())
    }

    pub async fn fetch_keys(&self) -> Result<Vec<FetchedKey>> {
        let shared = &self.dialer.shared;
        let settings = shared.settings();
        let mut fetched = Vec::new();
        let vm = self.present_record()?;
        for key in self.keys(&settings, &vm) {
            let secret = self.vm.secrets.fetch(&settings, &key).await?;
            shared.handed_out.remember([&secret]);
            let value = key.injection.header_value(&secret.0);
            let value = value.map_err(|error| {
                Error::failed(format!("cannot inject the credential {}: {error}", key.name))
            })?;
            fetched.push(FetchedKey { secret, header: key.injection.header.clone(), value });
        }
        Ok(fetched)
    }
}

/// The first of these hosts that has a request rule.
pub fn first_ruled<'a>(ruled: &[EgressRule], hosts: &'a [Destination]) -> Option<&'a Destination> {
    hosts.iter().find(|host| may_ask_for(ruled, host))
}
