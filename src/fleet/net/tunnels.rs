//! Serves the connections that guests open: to the proxy, to forwarded ports, and to the host itself.
//!
//! Each connection keeps its stream for as long as it holds anything of the host's, and a guest has only so
//! many streams. That bounds what one guest can take.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::SetOnce;

use super::boundary::{Boundary, FleetState, VmState};
use super::control::{Calls, GuestVerbs};
use super::dialer::Dialer;
use super::egress::Egress;
use super::log::ConnectionLog;
use super::proxy;
use super::review::Reviewer;
use crate::fleet::per_vm::PerVm;
use crate::fleet::request::{Request, SleepReason};
use crate::fleet::shared::Shared;
use crate::guest::{Guest, Incoming, Service, Stream, wire};
use crate::host::pace::Pace;
use crate::model::{Destination, ErrorKind, HttpRequest, LoggedConnection, VmId};

const ACCEPT_STEP: Duration = Duration::from_millis(2);
const ACCEPT_BURST: u32 = 512;

pub struct Tunnels {
    shared: Arc<Shared>,
    egress: PerVm<Egress>,
    logs: PerVm<ConnectionLog>,
    fleet_state: Arc<FleetState>,
    vm_states: PerVm<VmState>,
    reviewer: Arc<SetOnce<Arc<dyn Reviewer>>>,
    pub guest_verbs: GuestVerbs,
}

impl Tunnels {
    pub fn new(shared: Arc<Shared>) -> Self {
        Self {
            shared,
            egress: PerVm::default(),
            logs: PerVm::default(),
            fleet_state: Arc::default(),
            vm_states: PerVm::default(),
            reviewer: Arc::default(),
            guest_verbs: GuestVerbs::default(),
        }
    }

    pub fn egress(&self, id: &VmId) -> Arc<Egress> {
        self.egress.get_or_insert(id, Egress::default)
    }

    fn log(&self, id: &VmId) -> Arc<ConnectionLog> {
        self.logs.get_or_insert(id, || ConnectionLog::new(&self.shared.directory(id)))
    }

    pub fn connections(&self, id: &VmId) -> Vec<LoggedConnection> {
        self.log(id).list()
    }

    /// The requests that a dry run's fork has made to hosts with a request rule.
    pub fn rehearsed_requests(&self, id: &VmId) -> Vec<HttpRequest> {
        self.vm_states.get_or_insert(id, VmState::default).rehearsed_requests()
    }

    /// The certificate that guests are to trust. Without it they still run, and only ended TLS fails.
    pub fn authority_certificate(&self) -> Option<String> {
        let certificate = super::boundary::authority_certificate(&self.shared.settings());
        certificate.inspect_err(|error| tracing::warn!("{error}")).ok()
    }

    /// Until this is called, the connections of guests wait.
    pub fn set_reviewer(&self, reviewer: Arc<dyn Reviewer>) {
        let _already_set = self.reviewer.set(reviewer);
    }

    /// Judges every open connection again, and cuts those that are no longer allowed.
    pub fn rules_changed(&self) {
        for egress in self.egress.in_use() {
            egress.rules_changed();
        }
    }

    /// Returns when the session closes.
    pub async fn serve(self: &Arc<Self>, id: &VmId, guest: &Guest) {
        let dialer = Dialer {
            shared: self.shared.clone(),
            id: id.clone(),
            guest: guest.clone(),
            egress: self.egress(id),
            idle: self.shared.idle_tracker(id),
            log: self.log(id),
            reviewer: self.reviewer.clone(),
            command: None,
            approved: Vec::new(),
        };
        let vm_state = self.vm_states.get_or_insert(id, VmState::default);
        let mut pace = Pace::new(ACCEPT_STEP, ACCEPT_BURST);
        let calls = Arc::new(Mutex::new(Calls::default()));
        while let Ok(Incoming { service, gated_command, stream }) = guest.accept().await {
            let dialer = Dialer { command: gated_command, ..dialer.clone() };
            let boundary = Boundary { dialer, fleet: self.fleet_state.clone(), vm: vm_state.clone() };
            let (tunnels, calls) = (self.clone(), calls.clone());
            tokio::spawn(async move {
                tokio::select! {
                    () = tunnels.serve_connection(&boundary, &calls, service, stream) => {}
                    _ = boundary.dialer.guest.closed() => {}
                }
            });
            let wait = pace.reserve(Instant::now());
            if !wait.is_zero() {
                tokio::time::sleep(wait).await;
            }
        }
    }

    async fn serve_connection(
        &self,
        boundary: &Boundary,
        calls: &Mutex<Calls>,
        service: Service,
        mut stream: Stream,
    ) {
        let dialer = &boundary.dialer;
        match service {
            Service::Proxy => drop(proxy::serve(boundary, stream).await),
            Service::Forward(port) => serve_forward(boundary, port, stream).await,
            Service::Connect { host, port } => serve_captured(boundary, &host, port, stream).await,
            Service::Control => {
                if self.guest_verbs.answer(&dialer.id, calls, &mut stream).await {
                    dialer.idle.set_asked_to_sleep(true);
                    // The caller returns when its stream ends, which is at the wake if the VM can sleep
                    // now. If it cannot, its idle watcher tries later, and reports any failure.
                    let _ = self.shared.send(&dialer.id, Request::AutoSleep(SleepReason::Idle)).await;
                }
            }
        }
    }
}

/// Carries a connection to one of the guest's forwarded ports.
async fn serve_forward(boundary: &Boundary, guest_port: u16, stream: Stream) {
    let Dialer { shared, id, .. } = &boundary.dialer;
    let Ok(record) = shared.registry.record(id) else { return };
    if let Some(forward) = record.network.forwards.iter().find(|forward| forward.guest_port == guest_port)
        && let Ok(passage) = boundary.open(forward.to.clone()).await
    {
        passage.carry(stream).await;
    }
}

/// Carries a connection that the guest's agent captured, once it has told the agent whether to complete it.
async fn serve_captured(boundary: &Boundary, host: &str, port: u16, mut stream: Stream) {
    let opening = async { boundary.open(Destination { host: host.parse()?, port }).await };
    let opened = tokio::select! {
        opened = opening => opened,
        // The agent sends nothing before the answer, so this is the end of a client that gave up.
        _ = stream.read_u8() => return,
    };
    let answer = match &opened {
        Ok(_) => wire::CONNECTED,
        Err(error) if error.kind == ErrorKind::Unavailable => wire::UNREACHABLE,
        Err(_) => wire::REFUSED,
    };
    if stream.write_u8(answer).await.is_ok()
        && let Ok(passage) = opened
    {
        passage.carry(stream).await;
    }
}
