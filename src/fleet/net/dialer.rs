//! The one place where a guest's connection is allowed, dialled, and cut when it is no longer allowed.

use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_util::io::{InspectReader, InspectWriter};

use super::egress::Egress;
use super::log::ConnectionLog;
use super::relay::{Asker, relay, reset_on_close};
use crate::fleet::idle::{Flow, IdleTracker};
use crate::fleet::shared::Shared;
use crate::guest::{Guest, Stream, wire};
use crate::host;
use crate::model::*;

const REFUSALS_KEPT: usize = 32;
/// A flood of refusals reaches the clients as one event in each such time.
const ANNOUNCE_DELAY: Duration = Duration::from_millis(500);
const MOST_ADDRESSES: usize = 8;
const CONNECT_PATIENCE: Duration = Duration::from_secs(30);
/// The head start of each address over the next, as in RFC 8305.
const ADDRESS_DELAY: Duration = Duration::from_millis(250);

/// Makes the connections that one guest asks for.
#[derive(Clone)]
pub(super) struct Dialer {
    pub shared: Arc<Shared>,
    pub id: VmId,
    pub guest: Guest,
    pub egress: Arc<Egress>,
    pub idle: Arc<IdleTracker>,
    pub log: Arc<ConnectionLog>,
    /// The gated command that is asking, if it is one.
    pub command: Option<u64>,
}

/// A connection that was allowed.
pub(super) struct Outbound {
    dialer: Dialer,
    to: Destination,
    address: IpAddr,
    socket: TcpStream,
    flow: Flow,
}

impl Dialer {
    /// The rules in force. A VM that is held or gone has no network at all.
    fn rules(&self) -> Option<Vec<EgressRule>> {
        let record = self.shared.registry.record(&self.id).ok()?;
        if record.schedule.held || self.egress.is_shut() {
            return None;
        }
        let settings = self.shared.settings();
        let of_namespace = settings.config.egress.get(&record.namespace).map_or(&[][..], Vec::as_slice);
        let mut rules = record.network.rules(of_namespace);
        if let Some(command) = self.command {
            rules.extend(self.egress.granted_to(command));
        }
        Some(rules)
    }

    fn may_dial(&self, rules: &[EgressRule], to: &Destination, address: IpAddr) -> bool {
        let is_static = self.shared.settings().config.network.hosts.contains_key(&to.host);
        may_dial(rules, to, address) || (is_static && may_ask_for(rules, to))
    }

    /// An error of the kind `Forbidden` is a refusal.
    pub async fn connect(&self, to: Destination) -> Result<Outbound> {
        if let Some(command) = self.command {
            self.egress.wait_for_grant(command).await;
        }
        match self.rules() {
            Some(rules) if may_ask_for(&rules, &to) => {}
            Some(_) => return Err(self.refuse(&to, "no egress rule allows it".into(), to.clone())),
            None => return Err(self.refuse(&to, "the VM is held".into(), to.clone())),
        }
        let flow = self.idle.open_flow();
        let dialled = tokio::time::timeout(CONNECT_PATIENCE, self.dial(&to)).await;
        let (address, socket) =
            dialled.unwrap_or_else(|_| Err(Error::unavailable(format!("{to} did not answer"))))?;
        Ok(Outbound { dialer: self.clone(), to, address, socket, flow })
    }

    /// Dials only addresses that have been checked, so a second answer from DNS changes nothing.
    async fn dial(&self, to: &Destination) -> Result<(IpAddr, TcpStream)> {
        let addresses = self.resolve(to).await?;
        let rules = self.rules().unwrap_or_default();
        let allowed =
            addresses.iter().filter(|address| self.may_dial(&rules, to, **address)).take(MOST_ADDRESSES);
        let mut attempts = FuturesUnordered::new();
        for (place, &address) in (0..).zip(allowed) {
            attempts.push(async move {
                if place > 0 {
                    tokio::time::sleep(ADDRESS_DELAY * place).await;
                }
                TcpStream::connect((address, to.port)).await.map(|socket| (address, socket))
            });
        }
        if let Some(&address) = addresses.first()
            && attempts.is_empty()
        {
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
        if let Some(address) = self.shared.settings().config.network.hosts.get(&to.host) {
            return Ok(vec![*address]);
        }
        let name = match &to.host {
            Host::Address(address) => return Ok(vec![*address]),
            Host::Name(name) => name.clone(),
        };
        let turn = self.egress.turn_to_look_up().await;
        host::blocking(move || {
            let _turn = turn;
            let found = (name.as_str(), 0).to_socket_addrs();
            let found =
                found.map_err(|error| Error::unavailable(format!("cannot resolve {name}: {error}")))?;
            Ok(found.map(|address| address.ip().to_canonical()).collect())
        })
        .await
    }

    /// Records a refusal. `lacking` is the destination that a rule would have to allow.
    fn refuse(&self, to: &Destination, reason: String, lacking: Destination) -> Error {
        let registry = &self.shared.registry;
        let name = registry.record(&self.id).map(|record| record.full_name().to_string()).unwrap_or_default();
        let rule = EgressRule::from(lacking);
        let hint =
            text::shell_line(&["torpor", "set", &name, "--allow", &rule.to_string()].map(String::from));
        let message = format!("{name} may not connect to {to}: {reason}");
        self.log.never_opened(to, ConnectionOutcome::Refused, &reason);
        let refusal = RefusedEgress {
            host: to.host.to_string(),
            port: to.port,
            reason,
            rule,
            count: 1,
            last_at: host::now(),
        };

        let count = registry.update_quietly(&self.id, |transient| remember(&mut transient.refused, refusal));
        if count == Some(1) && self.egress.may_warn() {
            self.shared.bus.warn(Some(&self.id), message.clone());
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

    /// Carries a connection that the guest's agent captured.
    pub async fn connect_for_guest(&self, host: &str, port: u16, mut stream: Stream) {
        let connected = async { self.connect(Destination { host: host.parse()?, port }).await }.await;
        let answer = match &connected {
            Ok(_) => wire::CONNECTED,
            Err(error) if error.kind == ErrorKind::Unavailable => wire::UNREACHABLE,
            Err(_) => wire::REFUSED,
        };
        if stream.write_u8(answer).await.is_ok()
            && let Ok(outbound) = connected
        {
            outbound.carry(stream, Asker::Guest).await;
        }
    }

    /// Carries a connection to one of the guest's forwarded ports.
    pub async fn forward(&self, guest_port: u16, stream: Stream) {
        let Ok(record) = self.shared.registry.record(&self.id) else { return };
        if let Some(forward) = record.network.forwards.iter().find(|forward| forward.guest_port == guest_port)
            && let Ok(outbound) = self.connect(forward.to.clone()).await
        {
            outbound.carry(stream, Asker::Guest).await;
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

impl Outbound {
    /// Carries the connection until it ends or is no longer allowed.
    pub async fn carry(self, inside: impl AsyncRead + AsyncWrite, asker: Asker) {
        let Self { dialer, to, address, mut socket, flow } = self;
        let entry = dialer.log.open(&to);
        let inside = InspectReader::new(inside, |bytes| entry.count_sent(bytes.len()));
        let inside = InspectWriter::new(inside, |bytes| entry.count_received(bytes.len()));
        let mut changes = dialer.egress.watch_rules();
        let forbidden = async {
            while dialer.rules().is_some_and(|rules| dialer.may_dial(&rules, &to, address)) {
                let _ = changes.changed().await;
            }
        };
        // This future is dropped when the VM sleeps, and also at the ordinary end of an HTTP exchange.
        reset_on_close(&socket, asker != Asker::GuestOnce);
        let ended_well = tokio::select! {
            biased;
            () = forbidden => false,
            relayed = relay(dialer.guest.clone(), inside, &mut socket, asker, Some(&flow)) => relayed.is_ok(),
        };
        reset_on_close(&socket, !ended_well);
    }
}
