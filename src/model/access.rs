//! Who is asking, what their roles let them do where, and how much a namespace may hold.

use std::num::NonZeroU32;
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::units::{Size, Span};
use super::{Error, Host, ListenAddress, Name, RemoteUrl, Result, Timestamp, Vm, word_enum};

word_enum! {
    Role {
        Viewer = "viewer",
        Agent = "agent",
        Approver = "approver",
        Operator = "operator",
        Runner = "runner",
    }
}

word_enum! {
    /// The permission that a route requires of its caller.
    Permission {
        /// Learn only that an orchestrator answers.
        Connect = "connect",
        /// Read state, and change nothing.
        View = "view",
        /// Create, fork, snapshot, race, hibernate, wake, and ask the gate.
        Work = "work",
        /// Make VMs, and run anything in those that runners made.
        Run = "run",
        /// Withdraw an action, or stop it.
        Cancel = "cancel",
        /// Approve or deny.
        Decide = "decide",
        /// Everything else, including all that bypasses the gate.
        Operate = "operate",
    }
}

impl Role {
    pub fn gives(self, permission: Permission) -> bool {
        match permission {
            Permission::Connect | Permission::View => true,
            Permission::Work => matches!(self, Self::Agent | Self::Operator),
            Permission::Run => matches!(self, Self::Runner | Self::Operator),
            Permission::Cancel => matches!(self, Self::Agent | Self::Approver | Self::Operator),
            Permission::Decide => matches!(self, Self::Approver | Self::Operator),
            Permission::Operate => self == Self::Operator,
        }
    }
}

impl Permission {
    pub fn roles(self) -> impl Iterator<Item = Role> {
        Role::ALL.iter().copied().filter(move |role| role.gives(self))
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Grant {
    pub role: Role,
    /// The namespaces in which the role applies. If absent, it applies in all.
    pub namespaces: Option<Vec<Name>>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Caller {
    /// The name under which records show this caller's requests and decisions.
    pub name: String,
    pub grants: Vec<Grant>,
}

impl Caller {
    /// A caller who holds one role in every namespace.
    pub fn everywhere(name: String, role: Role) -> Self {
        Self { name, grants: vec![Grant { role, namespaces: None }] }
    }

    pub fn may(&self, permission: Permission, namespace: &Name) -> bool {
        self.grants_that_give(permission)
            .any(|grant| grant.namespaces.as_ref().is_none_or(|names| names.contains(namespace)))
    }

    pub fn may_everywhere(&self, permission: Permission) -> bool {
        self.grants_that_give(permission).any(|grant| grant.namespaces.is_none())
    }

    pub fn may_somewhere(&self, permission: Permission) -> bool {
        self.grants_that_give(permission).next().is_some()
    }

    /// Whether it may run anything in this VM without the gate.
    pub fn may_run_in(&self, vm: &Vm) -> bool {
        let is_open = vm.runner.as_ref().is_some_and(|terms| terms.is_open_to_runners);
        self.may(Permission::Operate, &vm.namespace) || (is_open && self.may(Permission::Run, &vm.namespace))
    }

    /// Whether what it makes in this namespace is a runner's.
    pub fn is_runner_in(&self, namespace: &Name) -> bool {
        self.may(Permission::Run, namespace) && !self.may(Permission::Operate, namespace)
    }

    pub fn sees(&self, namespace: &Name) -> bool {
        self.may(Permission::View, namespace)
    }

    pub fn sees_everything(&self) -> bool {
        self.may_everywhere(Permission::View)
    }

    /// The namespaces that it sees, unless it sees all.
    pub fn visible_namespaces(&self) -> Option<Vec<Name>> {
        let mut visible = Vec::new();
        for grant in &self.grants {
            visible.extend(grant.namespaces.clone()?);
        }
        Some(visible)
    }

    fn grants_that_give(&self, permission: Permission) -> impl Iterator<Item = &Grant> {
        self.grants.iter().filter(move |grant| grant.role.gives(permission))
    }
}

/// What is kept of a bearer token, apart from its hash.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Token {
    /// The token's holder acts under this name.
    pub name: Name,
    #[serde(flatten)]
    pub grant: Grant,
    pub created_by: String,
    pub created_at: Timestamp,
    /// Absent if it lasts until it is revoked.
    #[serde(default)]
    pub expires_at: Option<Timestamp>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TokenRequest {
    pub name: Name,
    pub role: Role,
    /// The namespaces in which the role applies. If absent, it applies in all.
    pub namespaces: Option<Vec<Name>>,
    /// How long it lasts. If absent, it lasts until it is revoked.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expires_in: Option<Span>,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct NewToken {
    #[serde(flatten)]
    pub details: Token,
    /// The secret, which is never shown again.
    pub token: String,
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AccessConfig {
    /// A second socket, outside the private home, for other users.
    pub socket: Option<PathBuf>,
    /// The group that may connect to it; by default the orchestrator's own.
    pub socket_group: Option<String>,
    /// Where to serve the API to other machines. If it is absent, no port is opened.
    pub listen: Option<ListenAddress>,
    /// The listener's certificate chain and key, in PEM. Without them, Torpor makes a pair.
    pub tls_cert: Option<PathBuf>,
    pub tls_key: Option<PathBuf>,
    /// How other machines reach this one, if that is not by its host name.
    pub url: Option<RemoteUrl>,
    /// The limit for each caller, except the home's owner and root.
    pub requests_per_second: NonZeroU32,
    pub grant: Vec<GrantConfig>,
}

impl Default for AccessConfig {
    fn default() -> Self {
        let requests_per_second = const { NonZeroU32::new(200).unwrap() };
        Self {
            socket: None,
            socket_group: None,
            listen: None,
            tls_cert: None,
            tls_key: None,
            url: None,
            requests_per_second,
            grant: Vec::new(),
        }
    }
}

impl AccessConfig {
    /// The URL that webhooks give for this host.
    pub fn announced_url(&self, host_name: &str) -> RemoteUrl {
        let host = host_name.parse().unwrap_or_else(|_| Host::Name("localhost".into()));
        match (&self.url, self.listen.map(|listen| listen.0)) {
            (Some(url), _) => url.clone(),
            (None, Some(address)) if address.ip().is_unspecified() => {
                RemoteUrl::Https { host, port: address.port() }
            }
            (None, Some(address)) if !address.ip().is_loopback() => {
                RemoteUrl::Https { host: Host::Address(address.ip()), port: address.port() }
            }
            (None, _) => RemoteUrl::Ssh { user: None, host, port: None },
        }
    }
}

/// One `[[access.grant]]` of the configuration. Users and groups are names, or ids in quotes.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct GrantConfig {
    #[serde(default)]
    pub users: Vec<String>,
    #[serde(default)]
    pub groups: Vec<String>,
    pub role: Role,
    pub namespaces: Option<Vec<Name>>,
}

/// The limits of one namespace. An absent value means no limit.
#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Quota {
    pub vms: Option<usize>,
    /// The limit on the memory sizes of its awake VMs together.
    pub memory: Option<Size>,
    /// The limit on the size of its snapshots in the chunk store.
    pub storage: Option<Size>,
}

/// A key of `[quotas]`: a namespace, or `*` for every namespace that has no entry.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub enum QuotaKey {
    Namespace(Name),
    Others,
}

impl TryFrom<String> for QuotaKey {
    type Error = Error;

    fn try_from(key: String) -> Result<Self> {
        if key == "*" { Ok(Self::Others) } else { key.parse().map(Self::Namespace) }
    }
}
