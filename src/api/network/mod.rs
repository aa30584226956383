//! The TCP ports on which Torpor's API and E2B's are served, and the certificates that they show.

mod certificate;
mod listener;

use std::net::SocketAddr;
use std::sync::Arc;

use arc_swap::ArcSwap;
use tokio::net::TcpListener;

use self::certificate::Certificate;
pub use self::certificate::SelfSigned;
pub use self::listener::{Listener, NetworkPeer};
use crate::host::facts;
use crate::host::settings::Settings;
use crate::model::{Addresses, Context, ListenAddress, Listening, Result};

/// A port that is listened on. A reload replaces its certificate.
pub struct Port {
    pub address: SocketAddr,
    certificate: ArcSwap<Certificate>,
}

#[derive(Default)]
pub struct Ports {
    api: Option<Arc<Port>>,
    e2b: Option<Arc<Port>>,
}

pub struct Listeners {
    pub api: Option<Listener>,
    pub e2b: Option<Listener>,
}

impl Listeners {
    /// Opens the ports that the configuration asks for.
    pub async fn open(settings: &Settings) -> Result<Self> {
        let api = listen(settings.config.access.listen, || Certificate::for_api(settings)).await;
        let e2b = listen(settings.config.e2b.listen, || Certificate::for_e2b(settings)).await;
        Ok(Self { api: api.context("cannot use access.listen")?, e2b: e2b.context("cannot use e2b.listen")? })
    }

    pub fn ports(&self) -> Ports {
        let port = |listener: &Option<Listener>| listener.as_ref().map(|listener| listener.port.clone());
        Ports { api: port(&self.api), e2b: port(&self.e2b) }
    }
}

async fn listen(
    address: Option<ListenAddress>,
    certificate: impl FnOnce() -> Result<Certificate>,
) -> Result<Option<Listener>> {
    let Some(ListenAddress(address)) = address else { return Ok(None) };
    let certificate = ArcSwap::from_pointee(certificate()?);
    let socket = TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))?;
    Ok(Some(Listener { port: Arc::new(Port { address: socket.local_addr()?, certificate }), socket }))
}

impl Ports {
    pub fn describe(&self, settings: &Settings) -> Addresses {
        let describe = |port: &Arc<Port>| Listening {
            address: port.address,
            fingerprint: port.certificate.load().fingerprint.clone(),
        };
        Addresses {
            url: settings.config.access.announced_url(&facts::host_name()).to_string(),
            api: self.api.as_ref().map(describe),
            e2b: self.e2b.as_ref().map(describe),
        }
    }

    /// Reads the certificates again, for the connections from now on. A failure changes neither.
    pub fn reload(&self, settings: &Settings) -> Result<()> {
        let mut renewed = Vec::new();
        if let Some(port) = &self.api {
            renewed.push((port, Certificate::for_api(settings)?));
        }
        if let Some(port) = &self.e2b {
            renewed.push((port, Certificate::for_e2b(settings)?));
        }
        for (port, certificate) in renewed {
            port.certificate.store(Arc::new(certificate));
        }
        Ok(())
    }
}
