//! Trusts a host by the fingerprint of its certificate, where no authority vouches for it.

use std::io;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, SignatureScheme};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use super::transport::CONNECT_PATIENCE;
use crate::host::socket;
use crate::model::{Error, Fingerprint, Host, Result};

const MISMATCH: rustls::Error =
    rustls::Error::InvalidCertificate(CertificateError::ApplicationVerificationFailure);

/// What a host showed when it was first met.
pub struct ShownCertificate {
    pub fingerprint: Fingerprint,
    /// Whether the system's roots vouch for it, so that it needs no pin and can be renewed.
    pub is_vouched_for: bool,
}

/// Makes a TLS handshake with the host, and sends it nothing.
pub async fn examine_certificate(host: &Host, port: u16) -> Result<ShownCertificate> {
    let name = ServerName::try_from(host.bare()).map_err(|error| Error::invalid(error.to_string()))?;
    let connector = TlsConnector::from(Arc::new(config(None)?));
    let handshake =
        async { connector.connect(name.clone(), TcpStream::connect((host.bare(), port)).await?).await };
    let stream =
        tokio::time::timeout(CONNECT_PATIENCE, handshake).await.unwrap_or_else(|late| Err(late.into()));
    let stream =
        stream.map_err(|error| Error::unavailable(format!("cannot reach https://{host}:{port}: {error}")))?;
    let chain = stream.get_ref().1.peer_certificates().and_then(|chain| chain.split_first());
    let (own, intermediates) = chain.ok_or_else(|| Error::failed("the host showed no certificate"))?;
    let is_vouched_for = rustls_platform_verifier::Verifier::new(Arc::new(socket::tls_provider()))
        .and_then(|roots| roots.verify_server_cert(own, intermediates, &name, &[], UnixTime::now()))
        .is_ok();
    Ok(ShownCertificate { fingerprint: Fingerprint::of(own), is_vouched_for })
}

pub fn accepting_only(fingerprint: &Fingerprint) -> Result<ClientConfig> {
    config(Some(fingerprint.clone()))
}

/// Whether a request failed because the host showed some other certificate.
pub fn is_mismatch(error: &(dyn std::error::Error + 'static)) -> bool {
    // An I/O error does not give the error that it wraps as its source.
    let wrapped = error.downcast_ref::<io::Error>().and_then(io::Error::get_ref);
    error.downcast_ref() == Some(&MISMATCH)
        || wrapped.is_some_and(|wrapped| is_mismatch(wrapped))
        || error.source().is_some_and(is_mismatch)
}

fn config(pinned: Option<Fingerprint>) -> Result<ClientConfig> {
    let provider = socket::tls_provider();
    let verifier = Pin { pinned, algorithms: provider.signature_verification_algorithms };
    let builder =
        ClientConfig::builder_with_provider(Arc::new(provider)).with_safe_default_protocol_versions();
    let builder = builder.map_err(|error| Error::failed(error.to_string()))?;
    Ok(builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier)).with_no_client_auth())
}

/// Accepts one certificate, or any if none is pinned yet. The host must prove that it has the key either way.
#[derive(Debug)]
struct Pin {
    pinned: Option<Fingerprint>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Pin {
    fn verify_server_cert(
        &self,
        shown: &CertificateDer,
        _intermediates: &[CertificateDer],
        _name: &ServerName,
        _ocsp: &[u8],
        _now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        match &self.pinned {
            Some(pinned) if *pinned != Fingerprint::of(shown) => Err(MISMATCH),
            _ => Ok(ServerCertVerified::assertion()),
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
