//! Serves the connections that guests open: to the proxy, to forwarded ports, and to the host itself.
//!
//! Each connection keeps its stream for as long as it holds anything of the host's, and a guest has only so
//! many streams. That bounds what one guest can take.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::authority::Authority;
use super::control::{Calls, GuestVerbs};
use super::dialer::Dialer;
use super::egress::Egress;
use super::log::ConnectionLog;
use super::pace::Pace;
use super::proxy;
use crate::fleet::per_vm::PerVm;
use crate::fleet::request::{Request, SleepReason};
use crate::fleet::shared::Shared;
use crate::guest::{Guest, Incoming, Service, Stream};
use crate::model::{LoggedConnection, VmId};

const ACCEPT_STEP: Duration = Duration::from_millis(2);
const ACCEPT_BURST: u32 = 512;

pub struct Tunnels {
    shared: Arc<Shared>,
    egress: PerVm<Egress>,
    logs: PerVm<ConnectionLog>,
    pub guest_verbs: GuestVerbs,
}

impl Tunnels {
    pub fn new(shared: Arc<Shared>) -> Self {
        Self { shared, egress: PerVm::default(), logs: PerVm::default(), guest_verbs: GuestVerbs::default() }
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

    /// The certificate that guests are to trust. Without it they still run, and only ended TLS fails.
    pub fn authority_certificate(&self) -> Option<String> {
        let settings = self.shared.settings();
        let file = match &settings.config.network.authority {
            Some(file) => settings.beside_config(file),
            None => settings.home.join("authority.pem"),
        };
        let authority = Authority::open(&file).inspect_err(|error| tracing::warn!("{error}"));
        Some(authority.ok()?.certificate)
    }

    /// Cuts the connections of every VM that the configuration no longer allows.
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
            command: None,
        };
        let mut pace = Pace::new(ACCEPT_STEP, ACCEPT_BURST);
        let calls = Arc::new(Mutex::new(Calls::default()));
        while let Ok(Incoming { service, gated_command, stream }) = guest.accept().await {
            let dialer = Dialer { command: gated_command, ..dialer.clone() };
            let (tunnels, calls) = (self.clone(), calls.clone());
            tokio::spawn(async move {
                tokio::select! {
                    () = tunnels.serve_connection(&dialer, &calls, service, stream) => {}
                    _ = dialer.guest.closed() => {}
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
        dialer: &Dialer,
        calls: &Mutex<Calls>,
        service: Service,
        mut stream: Stream,
    ) {
        match service {
            Service::Proxy => drop(proxy::serve(dialer, stream).await),
            Service::Forward(port) => dialer.forward(port, stream).await,
            Service::Connect { host, port } => dialer.connect_for_guest(&host, port, stream).await,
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
