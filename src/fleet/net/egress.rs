//! The one place where a guest's connection is allowed, dialled, and cut when it is no longer allowed.

use std::collections::{BTreeMap, VecDeque};
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::{Semaphore, watch};

use super::pace::Pace;
use super::relay::{Asker, relay, reset_on_close};
use crate::fleet::Fleet;
use crate::fleet::vigil::{Flow, Vigil};
use crate::guest::{Guest, Stream};
use crate::host;
use crate::model::*;

const REFUSALS_KEPT: usize = 32;
const WARNING_STEP: Duration = Duration::from_secs(10);
const WARNING_BURST: u32 = 10;
/// A flood of refusals reaches the clients as one event in each such time.
const ANNOUNCE_DELAY: Duration = Duration::from_millis(500);
/// A lookup takes a thread of the pool that snapshots use too.
const MOST_LOOKUPS: usize = 4;
const MOST_ADDRESSES: usize = 8;
const CONNECT_PATIENCE: Duration = Duration::from_secs(30);
/// The head start of each address over the next, as in RFC 8305.
const ADDRESS_DELAY: Duration = Duration::from_millis(250);

/// What is known of one VM's egress only while the orchestrator runs.
pub struct Egress {
    /// Open connections are judged again whenever this is touched.
    exceptions: watch::Sender<Exceptions>,
    refusals: Mutex<Refusals>,
    lookups: Arc<Semaphore>,
}

#[derive(Default)]
struct Exceptions {
    /// Each with its command, once that is known.
    grants: BTreeMap<u64, (Option<u64>, Vec<EgressRule>)>,
    grants_made: u64,
    /// Holds that wait for their turn on the VM's task.
    holds: u32,
}

struct Refusals {
    /// The latest last.
    list: VecDeque<RefusedEgress>,
    warnings: Pace,
    is_announcing: bool,
}

impl Default for Egress {
    fn default() -> Self {
        let warnings = Pace::new(WARNING_STEP, WARNING_BURST);
        Self {
            exceptions: watch::Sender::default(),
            refusals: Mutex::new(Refusals { list: VecDeque::new(), warnings, is_announcing: false }),
            lookups: Arc::new(Semaphore::new(MOST_LOOKUPS)),
        }
    }
}

impl Egress {
    pub fn refused(&self) -> Vec<RefusedEgress> {
        self.refusals.lock().list.iter().cloned().collect()
    }

    /// Cuts the connections that the VM's record no longer allows, and forgets refusals that `added` answers.
    pub fn rules_changed(&self, added: &[EgressRule]) {
        self.refusals.lock().list.retain(|refused| !added.contains(&refused.rule));
        self.exceptions.send_modify(|_| {});
    }

    /// Returns when a hold has been asked for, even if it still waits for its turn.
    pub async fn hold_begins(&self) {
        let _ = self.exceptions.subscribe().wait_for(|it| it.holds > 0).await;
    }

    /// Allows nothing while `work` runs.
    pub async fn shut_during<T>(&self, work: impl Future<Output = T>) -> T {
        self.exceptions.send_modify(|it| it.holds += 1);
        let outcome = work.await;
        self.exceptions.send_modify(|it| it.holds -= 1);
        outcome
    }
}

/// Further rules for one gated command. Dropping it cuts the connections that needed them.
pub struct EgressGrant {
    egress: Arc<Egress>,
    number: u64,
}

impl EgressGrant {
    pub fn bind(&self, command: u64) {
        self.egress.exceptions.send_modify(|it| {
            it.grants.entry(self.number).and_modify(|grant| grant.0 = Some(command));
        });
    }
}

impl Drop for EgressGrant {
    fn drop(&mut self) {
        self.egress.exceptions.send_modify(|it| drop(it.grants.remove(&self.number)));
    }
}

impl Fleet {
    /// Take it before the command is spawned, and `bind` it to the command's id straight after. In between,
    /// the connections of gated commands wait, so none is refused for coming early.
    pub fn grant_egress(&self, id: &VmId, rules: Vec<EgressRule>) -> EgressGrant {
        let egress = self.roster.lock().entries.get(id).map(|it| it.egress.clone()).unwrap_or_default();
        let mut number = 0;
        egress.exceptions.send_modify(|it| {
            it.grants_made += 1;
            number = it.grants_made;
            it.grants.insert(number, (None, rules));
        });
        EgressGrant { egress, number }
    }

    pub(in crate::fleet) fn namespace_egress(&self, namespace: &Name) -> &[EgressRule] {
        self.settings.config.egress.get(namespace).map_or(&[], Vec::as_slice)
    }
}

/// Where a connection comes from.
#[derive(Clone)]
pub(super) struct Origin {
    pub fleet: Arc<Fleet>,
    pub id: VmId,
    pub guest: Guest,
    pub egress: Arc<Egress>,
    pub vigil: Arc<Vigil>,
    /// The gated command that opened it.
    pub command: Option<u64>,
}

/// A connection that was allowed.
pub(super) struct Outbound {
    origin: Origin,
    to: Destination,
    address: IpAddr,
    socket: TcpStream,
    flow: Flow,
}

impl Origin {
    /// The rules in force, or none at all for a VM that is held or gone.
    fn rules(&self) -> Option<Vec<EgressRule>> {
        let mut rules = {
            let roster = self.fleet.roster.lock();
            let record = &roster.entries.get(&self.id).filter(|it| !it.record.schedule.held)?.record;
            record.network.rules(self.fleet.namespace_egress(&record.namespace))
        };
        let exceptions = self.egress.exceptions.borrow();
        let own = exceptions.grants.values().filter(|grant| grant.0.is_some() && grant.0 == self.command);
        rules.extend(own.flat_map(|grant| grant.1.iter().cloned()));
        (exceptions.holds == 0).then_some(rules)
    }

    /// An error of the kind `Forbidden` is a refusal.
    pub async fn connect(&self, to: Destination) -> Result<Outbound> {
        if self.command.is_some() {
            let is_settled = |it: &Exceptions| {
                it.grants.values().any(|grant| grant.0 == self.command)
                    || it.grants.values().all(|grant| grant.0.is_some())
            };
            let _ = self.egress.exceptions.subscribe().wait_for(is_settled).await;
        }
        match self.rules() {
            Some(rules) if may_ask_for(&rules, &to) => {}
            Some(_) => return Err(self.refuse(&to, "no egress rule allows it".into(), to.clone())),
            None => return Err(self.refuse(&to, "the VM is held".into(), to.clone())),
        }
        let flow = self.vigil.open_flow(&self.fleet);
        let dialled = tokio::time::timeout(CONNECT_PATIENCE, self.dial(&to)).await;
        let (address, socket) =
            dialled.unwrap_or_else(|_| Err(Error::unavailable(format!("{to} did not answer"))))?;
        Ok(Outbound { origin: self.clone(), to, address, socket, flow })
    }

    /// Dials only addresses that have been checked, so a second answer from DNS changes nothing.
    async fn dial(&self, to: &Destination) -> Result<(IpAddr, TcpStream)> {
        let addresses = self.resolve(to).await?;
        let rules = self.rules().unwrap_or_default();
        let allowed = addresses.iter().filter(|address| may_dial(&rules, to, **address)).take(MOST_ADDRESSES);
        let mut attempts = FuturesUnordered::new();
        for (place, &address) in (0..).zip(allowed) {
            attempts.push(async move {
                if place > 0 {
                    tokio::time::sleep(ADDRESS_DELAY * place).await;
                }
                TcpStream::connect((address, to.port)).await.map(|socket| (address, socket))
            });
        }
        if let Some(&address) = addresses.first().filter(|_| attempts.is_empty()) {
            let reason = format!("it resolves to {address}, which is not public and needs a rule of its own");
            return Err(self.refuse(to, reason, SocketAddr::new(address, to.port).into()));
        }
        let mut failure = "it has no address".to_owned();
        while let Some(attempt) = attempts.next().await {
            match attempt {
                Ok(connected) => return Ok(connected),
                Err(error) => failure = error.to_string(),
            }
        }
        Err(Error::unavailable(format!("cannot connect to {to}: {failure}")))
    }

    async fn resolve(&self, to: &Destination) -> Result<Vec<IpAddr>> {
        let name = match &to.host {
            Host::Address(address) => return Ok(vec![*address]),
            Host::Name(name) => name.clone(),
        };
        let turn = self.egress.lookups.clone().acquire_owned().await;
        host::blocking(move || {
            let _turn = turn;
            let found = (name.as_str(), 0).to_socket_addrs();
            let found =
                found.map_err(|error| Error::unavailable(format!("cannot resolve {name}: {error}")))?;
            Ok(found.map(|address| address.ip().to_canonical()).collect())
        })
        .await
    }

    fn refuse(&self, to: &Destination, reason: String, lacking: Destination) -> Error {
        let name = self.fleet.roster.lock().entries.get(&self.id).map(|it| it.record.full_name().to_string());
        let (name, host, rule) = (name.unwrap_or_default(), to.host.to_string(), EgressRule::from(lacking));
        let hint =
            text::shell_line(&["torpor", "set", &name, "--allow", &rule.to_string()].map(String::from));
        let message = format!("{name} may not connect to {to}: {reason}");

        let mut refusals = self.egress.refusals.lock();
        let earlier = refusals.list.iter().position(|it| it.host == host && it.port == to.port);
        let count = earlier.and_then(|at| refusals.list.remove(at)).map_or(1, |it| it.count + 1);
        if refusals.list.len() == REFUSALS_KEPT {
            refusals.list.pop_front();
        }
        refusals.list.push_back(RefusedEgress {
            host,
            port: to.port,
            reason,
            rule,
            count,
            last_at: host::now(),
        });
        let warns = count == 1 && refusals.warnings.allows(Instant::now());
        let announces = !std::mem::replace(&mut refusals.is_announcing, true);
        drop(refusals);

        if warns {
            self.fleet.warn(Some(&self.id), message.clone());
        }
        if announces {
            let Self { fleet, id, egress, .. } = self.clone();
            tokio::spawn(async move {
                tokio::time::sleep(ANNOUNCE_DELAY).await;
                egress.refusals.lock().is_announcing = false;
                fleet.announce(&mut fleet.roster.lock(), &id);
            });
        }
        Error::new(ErrorKind::Forbidden, message).hint(format!("on the host, {hint}"))
    }

    pub async fn forward(&self, guest_port: u16, stream: Stream) {
        let to = self.fleet.roster.lock().entries.get(&self.id).and_then(|entry| {
            let forwards = &entry.record.network.forwards;
            Some(forwards.iter().find(|it| it.guest_port == guest_port)?.to.clone())
        });
        if let Some(to) = to
            && let Ok(outbound) = self.connect(to).await
        {
            outbound.carry(stream, Asker::Guest).await;
        }
    }
}

impl Outbound {
    /// Carries the connection until it ends or is no longer allowed.
    pub async fn carry(self, inside: impl AsyncRead + AsyncWrite, asker: Asker) {
        let Self { origin, to, address, mut socket, flow } = self;
        let mut changes = origin.egress.exceptions.subscribe();
        let forbidden = async {
            while origin.rules().is_some_and(|rules| may_dial(&rules, &to, address)) {
                let _ = changes.changed().await;
            }
        };
        // This future is dropped when the VM sleeps, and also at the ordinary end of an HTTP exchange.
        reset_on_close(&socket, asker != Asker::GuestOnce);
        let ended_well = tokio::select! {
            biased;
            () = forbidden => false,
            relayed = relay(origin.guest.clone(), inside, &mut socket, asker, Some(&flow)) => relayed.is_ok(),
        };
        reset_on_close(&socket, !ended_well);
    }
}
