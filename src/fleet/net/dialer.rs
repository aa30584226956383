//! The one place that decides whether a guest may connect to a destination, and records each refusal.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::SetOnce;
use tokio_util::sync::CancellationToken;

use super::egress::Egress;
use super::log::ConnectionLog;
use super::review::Reviewer;
use super::upstream;
use crate::fleet::idle::IdleTracker;
use crate::fleet::shared::Shared;
use crate::guest::Guest;
use crate::host;
use crate::model::*;

const REFUSALS_KEPT: usize = 32;
/// A flood of refusals reaches the clients as one event in each such time.
const ANNOUNCE_DELAY: Duration = Duration::from_millis(500);
/// How long a connection waits for a person. Its request stays in the queue after that.
const APPROVAL_PATIENCE: Duration = Duration::from_secs(600);
const FILTERED: &str = "the network rules that its runner set deny it";
const LOOKUP_PATIENCE: Duration = Duration::from_secs(30);
/// Behind an upstream proxy, the host may have no resolver that knows public names.
const LOOKUP_PATIENCE_BEHIND_PROXY: Duration = Duration::from_secs(2);

/// Judges the connections that one guest asks for.
#[derive(Clone)]
pub(super) struct Dialer {
    pub shared: Arc<Shared>,
    pub id: VmId,
    pub guest: Guest,
    pub egress: Arc<Egress>,
    pub idle: Arc<IdleTracker>,
    pub log: Arc<ConnectionLog>,
    /// Guests run before the gate has opened, and their connections wait for it.
    pub reviewer: Arc<SetOnce<Arc<dyn Reviewer>>>,
    /// The gated command that is asking, if it is one.
    pub command: Option<u64>,
    /// What approvers have allowed to the connection that this copy serves.
    pub approved: Vec<Approved>,
}

#[derive(Clone)]
pub(super) struct Approved {
    rule: EgressRule,
    ended: CancellationToken,
}

impl Dialer {
    /// The rules in force. A VM that is held, fenced or gone has no network at all.
    pub fn rules(&self) -> Option<Vec<EgressRule>> {
        let record = self.shared.registry.record(&self.id).ok()?;
        if record.schedule.held || self.egress.is_shut() || self.shared.is_fenced(&record) {
            return None;
        }
        let settings = self.shared.settings();
        let of_namespace = settings.config.egress.get(&record.namespace).map_or(&[][..], Vec::as_slice);
        let mut rules = record.network.rules(of_namespace);
        if let Some(command) = self.command {
            rules.extend(self.egress.granted_to(command).rules);
        }
        let standing = self.approved.iter().filter(|approved| !approved.ended.is_cancelled());
        rules.extend(standing.map(|approved| approved.rule.clone()));
        Some(rules)
    }

    /// Whether the rules in force allow a destination at this address. Without one, an upstream proxy resolves it.
    pub fn may_reach(&self, to: &Destination, address: Option<IpAddr>) -> bool {
        if !self.passes_filter(to, address) {
            return false;
        }
        let rules = self.rules().unwrap_or_default();
        let Some(address) = address else { return may_ask_for(&rules, to) };
        // An operator chose a static name's address, so it needs no rule of its own.
        let is_static = self.shared.settings().config.network.hosts.contains_key(&to.host);
        may_dial(&rules, to, address) || (is_static && is_named(&rules, to))
    }

    /// Whether the VM's runner, if it has one, has left the destination open.
    fn passes_filter(&self, to: &Destination, address: Option<IpAddr>) -> bool {
        let Ok(record) = self.shared.registry.record(&self.id) else { return false };
        record.runner.as_ref().is_none_or(|terms| terms.egress.passes(to, address))
    }

    /// Returns the addresses that may be dialled, so that a second answer from DNS changes nothing. There may be
    /// none if an upstream proxy leads there. An error of the kind `Forbidden` is a refusal.
    pub async fn check(&mut self, to: &Destination) -> Result<Vec<IpAddr>> {
        if let Some(command) = self.command {
            self.egress.wait_for_grant(command).await;
        }
        if self.rules().is_none() {
            return Err(self.refuse(to, "the VM is held".into(), to));
        }
        if !self.passes_filter(to, None) {
            return Err(self.refuse(to, FILTERED.into(), to));
        }
        if !self.may_reach(to, None) {
            self.ask_or_refuse(to, "no egress rule allows it".into(), to).await?;
        }
        let mut addresses = self.resolve(to).await.inspect_err(|error| {
            self.log.never_opened(to, ConnectionOutcome::Failed, &error.message);
        })?;
        // With no address, an upstream proxy resolves the name, and could reach what the filter denies.
        let is_filtered = match addresses.as_slice() {
            [] => !self.passes_filter(to, Some(std::net::Ipv4Addr::UNSPECIFIED.into())),
            known => !known.iter().any(|address| self.passes_filter(to, Some(*address))),
        };
        if is_filtered {
            return Err(self.refuse(to, FILTERED.into(), to));
        }
        if let Some(&first) = addresses.first()
            && !addresses.iter().any(|address| self.may_reach(to, Some(*address)))
        {
            let reason = format!("it resolves to {first}, which is not public and needs a rule of its own");
            self.ask_or_refuse(to, reason, &SocketAddr::new(first, to.port).into()).await?;
        }
        addresses.retain(|address| self.may_reach(to, Some(*address)));
        Ok(addresses)
    }

    async fn resolve(&self, to: &Destination) -> Result<Vec<IpAddr>> {
        let _awaits_reply = self.idle.open_flow();
        let settings = self.shared.settings();
        let config = &settings.config.network;
        let lookup = self.egress.resolver.resolve(config, &to.host);
        if upstream::proxy_for(config, to).is_some() {
            let found = tokio::time::timeout(LOOKUP_PATIENCE_BEHIND_PROXY, lookup).await;
            return Ok(found.ok().and_then(Result::ok).unwrap_or_default());
        }
        let late = |_| Error::unavailable(format!("the look-up of {} took too long", to.host));
        tokio::time::timeout(LOOKUP_PATIENCE, lookup).await.map_err(late)?
    }

    /// `lacking` is the destination that a rule would have to allow.
    async fn ask_or_refuse(&mut self, to: &Destination, reason: String, lacking: &Destination) -> Result<()> {
        let record = self.shared.registry.record(&self.id)?;
        if record.network.isolated || !self.shared.settings().config.network.ask.contains(&record.namespace) {
            return Err(self.refuse(to, reason, lacking));
        }
        let _awaits_reply = self.idle.open_flow();
        let asked = self.reviewer.wait().await.ask_to_connect(&self.id, lacking);
        match tokio::time::timeout(APPROVAL_PATIENCE, asked).await {
            Ok(Ok(ended)) => {
                self.approved.push(Approved { rule: lacking.clone().into(), ended });
                Ok(())
            }
            Ok(Err(error)) => Err(self.refuse(to, format!("{reason}, and {error}"), lacking)),
            Err(_) => Err(self.refuse(to, format!("{reason}, and nobody has answered yet"), lacking)),
        }
    }

    pub fn name(&self) -> String {
        self.shared.registry.record(&self.id).map(|record| record.full_name().to_string()).unwrap_or_default()
    }

    /// Records a refusal, and warns of the first for each destination.
    fn refuse(&self, to: &Destination, reason: String, lacking: &Destination) -> Error {
        self.log.never_opened(to, ConnectionOutcome::Refused, &reason);
        let name = self.name();
        let rule = EgressRule::from(lacking.clone());
        let hint =
            text::shell_line(&["torpor", "set", &name, "--allow", &rule.to_string()].map(String::from));
        let message = format!("{name} may not connect to {to}: {reason}");
        let refusal = RefusedEgress {
            host: to.host.to_string(),
            port: to.port,
            reason,
            rule,
            count: 1,
            last_at: host::now(),
        };
        let registry = &self.shared.registry;
        let count = registry.update_quietly(&self.id, |transient| remember(&mut transient.refused, refusal));
        if count == Some(1) {
            self.warn_of(EventType::Refusal, message.clone());
        }
        if self.egress.begin_announcing() {
            let dialer = self.clone();
            tokio::spawn(async move {
                tokio::time::sleep(ANNOUNCE_DELAY).await;
                dialer.egress.end_announcing();
                dialer.shared.registry.announce(&dialer.id);
            });
        }
        Error::new(ErrorKind::Forbidden, message).hint(format!("on the host, {hint}"))
    }

    /// A guest cannot flood the log with these.
    pub fn warn(&self, message: String) {
        self.warn_of(EventType::Warning, message);
    }

    fn warn_of(&self, kind: EventType, message: String) {
        if self.egress.may_warn() {
            self.shared.warn_of(Some(&self.id), kind, message);
        }
    }
}

/// Puts a refusal last in the list, and returns how often that destination has been refused.
fn remember(refused: &mut Vec<RefusedEgress>, mut refusal: RefusedEgress) -> u64 {
    let is_same = |earlier: &RefusedEgress| earlier.host == refusal.host && earlier.port == refusal.port;
    if let Some(position) = refused.iter().position(is_same) {
        refusal.count += refused.remove(position).count;
    } else if refused.len() == REFUSALS_KEPT {
        refused.remove(0);
    }
    let count = refusal.count;
    refused.push(refusal);
    count
}
