//! The certificate that a port shows: the configured one, or one that Torpor makes and keeps in the home.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rcgen::{CertificateParams, DnType, ExtendedKeyUsagePurpose, KeyPair};
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::host::settings::Settings;
use crate::host::{facts, files, socket};
use crate::model::units::MIB;
use crate::model::{Error, Fingerprint, Host, RemoteUrl, Result, text};

const OWN_CERTIFICATE: &str = "listener.crt";
const OWN_KEY: &str = "listener.key";

pub struct Certificate {
    pub tls: Arc<ServerConfig>,
    pub fingerprint: Fingerprint,
}

impl Certificate {
    pub fn for_api(settings: &Settings) -> Result<Self> {
        let access = &settings.config.access;
        if let Some(configured) = Self::configured(settings, "access", &access.tls_cert, &access.tls_key)? {
            return Ok(configured);
        }
        let (chain, key) = (settings.home.join(OWN_CERTIFICATE), settings.home.join(OWN_KEY));
        if !chain.exists() {
            SelfSigned::new(settings, &[])?.keep_in(&settings.home)?;
        }
        Self::read(&chain, &key)
    }

    pub fn for_e2b(settings: &Settings) -> Result<Self> {
        let e2b = &settings.config.e2b;
        Self::configured(settings, "e2b", &e2b.tls_cert, &e2b.tls_key)?
            .map_or_else(|| Self::for_api(settings), Ok)
    }

    fn configured(
        settings: &Settings,
        section: &str,
        chain: &Option<PathBuf>,
        key: &Option<PathBuf>,
    ) -> Result<Option<Self>> {
        match (chain, key) {
            (Some(chain), Some(key)) => {
                Self::read(&settings.beside_config(chain), &settings.beside_config(key)).map(Some)
            }
            (None, None) => Ok(None),
            _ => Err(Error::failed(format!("[{section}] needs both tls_cert and tls_key, or neither"))),
        }
    }

    fn read(chain_file: &Path, key_file: &Path) -> Result<Self> {
        let read = |file: &Path| Ok::<_, Error>(text::decode(&files::read_limited(file, MIB)?)?.into_owned());
        let lacks =
            |file: &Path, what: &str| Error::failed(format!("{} holds no {what} in PEM", file.display()));
        let chain: Vec<_> = CertificateDer::pem_slice_iter(read(chain_file)?.as_bytes()).flatten().collect();
        let fingerprint = Fingerprint::of(chain.first().ok_or_else(|| lacks(chain_file, "certificate"))?);
        let key = PrivateKeyDer::from_pem_slice(read(key_file)?.as_bytes());
        let key = key.map_err(|_| lacks(key_file, "unencrypted private key"))?;
        let tls = ServerConfig::builder_with_provider(Arc::new(socket::tls_provider()))
            .with_safe_default_protocol_versions()
            .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key));
        let mut tls = tls.map_err(|error| {
            Error::failed(format!("cannot use {} with {}: {error}", chain_file.display(), key_file.display()))
        })?;
        // A command's streams need an upgraded connection, which HTTP/2 does not have.
        tls.alpn_protocols = vec![b"http/1.1".to_vec(), b"http/1.0".to_vec()];
        Ok(Self { tls: Arc::new(tls), fingerprint })
    }
}

/// A certificate of Torpor's own making, and its key. Both are in PEM.
pub struct SelfSigned {
    pub certificate: String,
    pub key: String,
}

impl SelfSigned {
    pub fn new(settings: &Settings, more_names: &[String]) -> Result<Self> {
        let failure = |error: rcgen::Error| Error::failed(format!("cannot make a certificate: {error}"));
        let mut parameters =
            CertificateParams::new([&names(settings), more_names].concat()).map_err(failure)?;
        parameters.distinguished_name.push(DnType::CommonName, "Torpor listener");
        parameters.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let key = KeyPair::generate().map_err(failure)?;
        let certificate = parameters.self_signed(&key).map_err(failure)?;
        Ok(Self { certificate: certificate.pem(), key: key.serialize_pem() })
    }

    /// The key is written first, so a crash in between leaves a pair that is made again.
    pub fn keep_in(&self, home: &Path) -> Result<()> {
        files::write_atomically(&home.join(OWN_KEY), self.key.as_bytes())?;
        files::write_atomically(&home.join(OWN_CERTIFICATE), self.certificate.as_bytes())
    }
}

/// Torpor's own clients pin the certificate. These names are for those that trust it as a root instead.
fn names(settings: &Settings) -> Vec<String> {
    let (access, e2b) = (&settings.config.access, &settings.config.e2b);
    let mut hosts = vec![facts::host_name(), "localhost".into(), "127.0.0.1".into(), "::1".into()];
    let listened_on = [access.listen, e2b.listen].into_iter().flatten().map(|listen| listen.0.ip());
    hosts.extend(listened_on.filter(|address| !address.is_unspecified()).map(|address| address.to_string()));
    if let Some(RemoteUrl::Https { host, .. }) = &access.url {
        hosts.push(host.bare());
    }
    let mut names = Vec::from_iter(hosts.iter().filter_map(|host| Some(host.parse::<Host>().ok()?.bare())));
    if let Some(domain) = e2b.domain.as_ref().and_then(|domain| domain.split(':').next()) {
        names.extend([domain.to_owned(), format!("*.{domain}")]);
    }
    names.sort();
    names.dedup();
    names
}
