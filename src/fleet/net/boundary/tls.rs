//! Ends a guest's TLS, and begins the host's own to the real server.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll};
use std::time::Duration;

use parking_lot::Mutex;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, ServerConfig};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_rustls::{TlsAcceptor, TlsConnector, client, server};

use super::authority;
use crate::host::settings::Settings;
use crate::host::{self, files};
use crate::model::units::MIB;
use crate::model::{Context, Error, Host, Result, text};

pub const HTTP_2: &[u8] = b"h2";
pub const HTTP_1: [&[u8]; 2] = [b"http/1.1", b"http/1.0"];
const HANDSHAKE_PATIENCE: Duration = Duration::from_secs(120);

/// Shows the guest a certificate for `name`.
pub async fn accept<Io: AsyncRead + AsyncWrite + Unpin>(
    settings: &Settings,
    name: &Host,
    from_guest: Io,
) -> Result<server::TlsStream<Io>> {
    let identity = authority::issue(settings, name)?;
    let builder = ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
    let builder = builder.map_err(failure)?.with_no_client_auth();
    let mut config = builder.with_single_cert(vec![identity.certificate], identity.key).map_err(failure)?;
    config.alpn_protocols = protocols(true);
    // Each connection has a configuration of its own, so none could be resumed.
    config.send_tls13_tickets = 0;
    let handshake = TlsAcceptor::from(Arc::new(config)).accept(from_guest);
    within_patience(handshake).await.context("the guest's TLS handshake failed")
}

/// The system's roots, and those of `network.ca_file`. Loading them is slow, so they are kept until that file changes.
#[derive(Default)]
pub struct Roots(Mutex<Option<LoadedRoots>>);

#[derive(Clone)]
struct LoadedRoots {
    ca_file: Vec<u8>,
    config: ClientConfig,
}

impl Roots {
    /// Fails unless the server proves that it is `name`.
    pub async fn connect<Io: AsyncRead + AsyncWrite + Unpin>(
        &self,
        settings: &Settings,
        name: &Host,
        offers_http_2: bool,
        to_server: Io,
    ) -> Result<ToServer<Io>> {
        let mut config = self.config(settings).await.context("cannot use network.ca_file")?;
        config.alpn_protocols = protocols(offers_http_2);
        let server_name =
            ServerName::try_from(name.bare()).map_err(|error| Error::invalid(error.to_string()))?;
        let handshake = TlsConnector::from(Arc::new(config)).connect(server_name, to_server);
        let stream = within_patience(handshake).await;
        stream.map(ToServer).with_context(|| format!("the host's TLS handshake with {name} failed"))
    }

    async fn config(&self, settings: &Settings) -> Result<ClientConfig> {
        let ca_file = match &settings.config.network.ca_file {
            Some(file) => files::read_limited(&settings.beside_config(file), 4 * MIB)?,
            None => Vec::new(),
        };
        if let Some(loaded) = &*self.0.lock()
            && loaded.ca_file == ca_file
        {
            return Ok(loaded.config.clone());
        }
        let loaded = host::blocking(move || Ok(LoadedRoots { config: load(&ca_file)?, ca_file })).await?;
        *self.0.lock() = Some(loaded.clone());
        Ok(loaded.config)
    }
}

/// The host's TLS connection to a server. Many servers close without saying so in TLS, which clients take for an
/// ordinary end, and so does this. HTTP itself notices a reply that stops short of its length.
pub struct ToServer<Io>(client::TlsStream<Io>);

impl<Io> ToServer<Io> {
    pub fn speaks_http_2(&self) -> bool {
        self.0.get_ref().1.alpn_protocol() == Some(HTTP_2)
    }
}

impl<Io: AsyncRead + AsyncWrite + Unpin> AsyncRead for ToServer<Io> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut task::Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        match Pin::new(&mut self.0).poll_read(context, buffer) {
            Poll::Ready(Err(error)) if error.kind() == io::ErrorKind::UnexpectedEof => Poll::Ready(Ok(())),
            other => other,
        }
    }
}

impl<Io: AsyncRead + AsyncWrite + Unpin> AsyncWrite for ToServer<Io> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut task::Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut task::Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut task::Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(context)
    }
}

fn load(ca_file: &[u8]) -> Result<ClientConfig> {
    let pem = text::decode(ca_file)?;
    let roots: Vec<_> = CertificateDer::pem_slice_iter(pem.as_bytes()).flatten().collect();
    if roots.is_empty() && !pem.is_empty() {
        return Err(Error::failed("it holds no certificate in PEM"));
    }
    let verifier =
        rustls_platform_verifier::Verifier::new_with_extra_roots(roots, provider()).map_err(failure)?;
    let builder = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
    // rustls calls every verifier but its own dangerous. This one checks in full, against the system's roots.
    let builder = builder.map_err(failure)?.dangerous().with_custom_certificate_verifier(Arc::new(verifier));
    Ok(builder.with_no_client_auth())
}

fn protocols(with_http_2: bool) -> Vec<Vec<u8>> {
    with_http_2.then_some(HTTP_2).into_iter().chain(HTTP_1).map(Vec::from).collect()
}

async fn within_patience<T>(handshake: impl Future<Output = io::Result<T>>) -> Result<T> {
    match tokio::time::timeout(HANDSHAKE_PATIENCE, handshake).await {
        Ok(outcome) => outcome.map_err(|error| Error::unavailable(error.to_string())),
        Err(_) => Err(Error::unavailable("it took too long")),
    }
}

fn provider() -> Arc<CryptoProvider> {
    Arc::new(host::socket::tls_provider())
}

fn failure(error: rustls::Error) -> Error {
    Error::failed(error.to_string())
}
