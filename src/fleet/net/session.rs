//! Serves one session with a guest: accepts what it opens, and opens a new session if its channel breaks.
//!
//! Each connection keeps its stream for as long as it holds anything of the host's, and a guest has only so
//! many streams. That bounds what one guest can take.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::control::Calls;
use super::egress::Origin;
use super::pace::Pace;
use super::proxy;
use crate::fleet::Fleet;
use crate::guest::{Guest, Incoming, Service};
use crate::model::VmId;

const ACCEPT_STEP: Duration = Duration::from_millis(2);
const ACCEPT_BURST: u32 = 512;
const FIRST_RETRY: Duration = Duration::from_millis(250);
/// A session that lasts this long also ends the back-off.
const LONGEST_RETRY: Duration = Duration::from_secs(60);

impl Fleet {
    pub(in crate::fleet) async fn serve_session(self: Arc<Self>, id: VmId, guest: Guest) {
        let parts = self.roster.lock().entries.get(&id).map(|it| (it.egress.clone(), it.vigil.clone()));
        let Some((egress, vigil)) = parts else { return };
        let origin = Origin {
            fleet: self.clone(),
            id: id.clone(),
            guest: guest.clone(),
            egress,
            vigil,
            command: None,
        };
        let opened = Instant::now();
        tokio::select! {
            () = accept(&origin) => {}
            () = self.watch_idleness(&id, &guest, &origin.vigil) => {}
        }
        let is_current = || self.running_guest(&id.clone().into()).is_ok_and(|it| it.is_same(&guest));
        let mut delay = FIRST_RETRY.max(origin.vigil.retry_delay(opened.elapsed() >= LONGEST_RETRY));
        while is_current() {
            origin.vigil.set_retry_delay((delay * 2).min(LONGEST_RETRY));
            tokio::time::sleep(delay).await;
            delay = (delay * 2).min(LONGEST_RETRY);
            if is_current()
                && let Err(error) = self.call(&id.clone().into(), |vm| Box::pin(vm.reconnect())).await
            {
                log::warn!("{error}");
            }
        }
    }
}

/// Returns when the session closes.
async fn accept(origin: &Origin) {
    let (mut pace, calls) = (Pace::new(ACCEPT_STEP, ACCEPT_BURST), Arc::new(Mutex::new(Calls::default())));
    while let Ok(Incoming { service, gated_command, stream }) = origin.guest.accept().await {
        let (origin, calls) = (Origin { command: gated_command, ..origin.clone() }, calls.clone());
        tokio::spawn(async move {
            let served = async {
                match service {
                    Service::Proxy => drop(proxy::serve(&origin, stream).await),
                    Service::Forward(port) => origin.forward(port, stream).await,
                    Service::Control => origin.answer(&calls, stream).await,
                }
            };
            tokio::select! {
                () = served => {}
                _ = origin.guest.closed() => {}
            }
        });
        let wait = pace.reserve(Instant::now());
        if !wait.is_zero() {
            tokio::time::sleep(wait).await;
        }
    }
}
