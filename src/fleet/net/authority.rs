//! The certificate authority that guests trust, and whose certificates the host shows when it ends their TLS.

use std::io::{ErrorKind, Write};
use std::path::Path;

use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, KeyPair, KeyUsagePurpose};

use crate::host::files;
use crate::model::{Context, Error, Result};

const CERTIFICATE_START: &str = "-----BEGIN CERTIFICATE-----";
const LARGEST_FILE: u64 = 64 << 10;

pub struct Authority {
    /// In PEM, as guests are given it.
    pub certificate: String,
}

impl Authority {
    /// Reads the file, which holds the key and then the certificate. It is made if there is none.
    pub fn open(file: &Path) -> Result<Self> {
        let open = || {
            if !file.try_exists()? {
                create(file)?;
            }
            let bytes = files::read_limited(file, LARGEST_FILE)?;
            let pem = crate::model::text::decode(&bytes)?;
            let start =
                pem.find(CERTIFICATE_START).ok_or_else(|| Error::invalid("it holds no certificate"))?;
            Ok::<_, Error>(Self { certificate: pem[start..].into() })
        };
        open().with_context(|| format!("cannot use the certificate authority {}", file.display()))
    }
}

fn parameters() -> CertificateParams {
    let mut parameters = CertificateParams::default();
    parameters.distinguished_name.push(DnType::CommonName, "Torpor");
    parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    parameters
}

/// If another host makes the same file at the same moment, the first one's stays.
fn create(file: &Path) -> Result<()> {
    let key = KeyPair::generate().map_err(failure)?;
    let certificate = parameters().self_signed(&key).map_err(failure)?;
    let directory = file.parent().unwrap_or(file);
    let mut staged = tempfile::NamedTempFile::new_in(directory)?;
    write!(staged, "{}{}", key.serialize_pem(), certificate.pem())?;
    staged.as_file().sync_all()?;
    match staged.persist_noclobber(file) {
        Err(refused) if refused.error.kind() != ErrorKind::AlreadyExists => Err(refused.error.into()),
        _ => files::sync(directory),
    }
}

fn failure(error: rcgen::Error) -> Error {
    Error::failed(error.to_string())
}
