//! The certificate authority that guests trust, and whose certificates the host shows when it ends their TLS.
//!
//! Its file holds the key and then the certificate. It is read at each use, so a new one needs no restart.

use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::host::settings::Settings;
use crate::host::{self, files};
use crate::model::{Context, Error, Host, Result, text};

const NAME: &str = "Torpor authority";
const CERTIFICATE_START: &str = "-----BEGIN CERTIFICATE-----";
const CERTIFICATE_END: &str = "-----END CERTIFICATE-----";
const LARGEST_FILE: u64 = 64 << 10;

/// A certificate for one host, with its own key.
pub struct Identity {
    pub certificate: CertificateDer<'static>,
    pub key: PrivateKeyDer<'static>,
}

/// The authority's certificate in PEM, as guests are given it.
pub fn certificate(settings: &Settings) -> Result<String> {
    with_file(settings, |pem| {
        let after_start = pem.split_once(CERTIFICATE_START).map(|(_, rest)| rest);
        let (encoded, _) =
            after_start.and_then(|rest| rest.split_once(CERTIFICATE_END)).ok_or_else(foreign)?;
        Ok(format!("{CERTIFICATE_START}{}{CERTIFICATE_END}\n", encoded.replace('\r', "")))
    })
}

pub fn issue(settings: &Settings, host: &Host) -> Result<Identity> {
    with_file(settings, |pem| {
        let mut parameters = CertificateParams::new([host.bare()]).map_err(failure)?;
        parameters.distinguished_name.push(DnType::CommonName, "Torpor host");
        parameters.serial_number = Some(host::random::<16>().to_vec().into());
        parameters.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        // Python insists on this from version 3.13.
        parameters.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate().map_err(failure)?;
        let certificate = parameters.signed_by(&key, &issuer(pem)?).map_err(failure)?;
        Ok(Identity { certificate: certificate.into(), key: key.into() })
    })
}

fn path(settings: &Settings) -> PathBuf {
    match &settings.config.network.authority {
        Some(file) => settings.beside_config(file),
        None => settings.home.join("authority.pem"),
    }
}

/// Makes the file if there is none.
fn with_file<T>(settings: &Settings, work: impl FnOnce(&str) -> Result<T>) -> Result<T> {
    let file = path(settings);
    let read_and_work = || {
        if !file.try_exists()? {
            create(&file)?;
        }
        work(&text::decode(&files::read_limited(&file, LARGEST_FILE)?)?)
    };
    read_and_work().with_context(|| format!("cannot use the certificate authority {}", file.display()))
}

/// What is signed names its issuer by `own_parameters`, so the certificate must have been made from those.
fn issuer(pem: &str) -> Result<Issuer<'static, KeyPair>> {
    let key = PrivateKeyDer::from_pem_slice(pem.as_bytes()).map_err(|_| foreign())?;
    let key = KeyPair::try_from(&key).map_err(|_| foreign())?;
    let certificate = CertificateDer::from_pem_slice(pem.as_bytes()).map_err(|_| foreign())?;
    let holds = |part: &[u8]| memchr::memmem::find(&certificate, part).is_some();
    if !holds(key.public_key_raw()) || !holds(NAME.as_bytes()) {
        return Err(foreign());
    }
    Ok(Issuer::new(own_parameters(), key))
}

fn own_parameters() -> CertificateParams {
    let mut parameters = CertificateParams::default();
    parameters.distinguished_name.push(DnType::CommonName, NAME);
    parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    parameters
}

/// If another host makes the same file at the same moment, the first one's stays.
fn create(file: &Path) -> Result<()> {
    let key = KeyPair::generate().map_err(failure)?;
    let certificate = own_parameters().self_signed(&key).map_err(failure)?;
    let directory = file.parent().unwrap_or(file);
    let mut staged = tempfile::NamedTempFile::new_in(directory)?;
    write!(staged, "{}{}", key.serialize_pem(), certificate.pem())?;
    staged.as_file().sync_all()?;
    match staged.persist_noclobber(file) {
        Err(refused) if refused.error.kind() != ErrorKind::AlreadyExists => Err(refused.error.into()),
        _ => files::sync(directory),
    }
}

fn foreign() -> Error {
    Error::failed("it is not a key and a certificate that Torpor made")
        .hint("a copy of another host's authority.pem, or a path where there is no file yet")
}

fn failure(error: rcgen::Error) -> Error {
    Error::failed(error.to_string())
}
