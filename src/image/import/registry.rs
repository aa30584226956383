//! Pulls from a registry, with the credentials that `docker login` left. Layers stream straight in.

use std::io::{self, Read};
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use bytes::Bytes;
use docker_credential::{CredentialRetrievalError, DockerCredential};
use futures_util::StreamExt;
use oci_client::client::{ClientConfig, ClientProtocol, SizedStream};
use oci_client::errors::{OciDistributionError, OciErrorCode};
use oci_client::secrets::RegistryAuth;
use oci_client::{Client, Reference, manifest};
use tokio::runtime::Runtime;

use super::Job;
use super::checksum::Checksum;
use super::oci::{self, Store, Unpacked};
use crate::host::packages::{Package, install_hint};
use crate::host::{files, socket};
use crate::model::units::MIB;
use crate::model::{Context, Error, ErrorKind, Result, text};

const TIMEOUT: Duration = Duration::from_secs(60);
const MANIFEST_TYPES: [&str; 4] = [
    manifest::OCI_IMAGE_INDEX_MEDIA_TYPE,
    manifest::OCI_IMAGE_MEDIA_TYPE,
    manifest::IMAGE_MANIFEST_LIST_MEDIA_TYPE,
    manifest::IMAGE_MANIFEST_MEDIA_TYPE,
];

pub fn parse(reference: &str) -> Result<Reference> {
    reference.parse().map_err(|error| {
        Error::invalid(format!("it is no file or directory, and no registry reference ({error})"))
            .hint("a path, or a reference like debian:12 or registry.example.com/team/agent:1.4")
    })
}

pub fn pull<'a>(reference: &Reference, job: &'a Job<'a>) -> Result<Unpacked<'a>> {
    let host = reference.resolve_registry();
    (job.progress)(&format!("asking {host}"));
    // A public image needs no credentials, so a broken credential helper is no reason to stop.
    let auth = credentials(reference).unwrap_or_else(|error| {
        (job.warn)(&format!("going on without credentials for {host}: {error}"));
        RegistryAuth::Anonymous
    });
    let mut config = ClientConfig {
        connect_timeout: Some(TIMEOUT),
        read_timeout: Some(TIMEOUT),
        user_agent: concat!("torpor/", env!("CARGO_PKG_VERSION")),
        ..ClientConfig::default()
    };
    if is_loopback(host) {
        config.protocol = ClientProtocol::HttpsExcept(vec![host.into()]);
        // The environment's proxy would see the password. Naming one that nothing uses turns it off.
        config.http_proxy = Some(format!("http://{host}"));
        config.no_proxy = Some("*,127.0.0.0/8,::1".into());
    }
    socket::install_tls_provider();
    let client = Client::try_from(config)
        .map_err(|error| Error::failed(causes(&error)).hint(install_hint(Package::CaCertificates)))?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let registry = Registry { client, auth, reference, runtime };
    let document = oci::parse(&registry.fetch_manifest(reference)?, "its manifest")?;
    oci::unpack(&registry, document, job)
}

fn is_loopback(registry: &str) -> bool {
    let host = registry.rsplit_once(':').map_or(registry, |(host, _port)| host);
    host == "localhost"
        || host.trim_matches(['[', ']']).parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

fn credentials(reference: &Reference) -> Result<RegistryAuth> {
    let directory = std::env::var_os("DOCKER_CONFIG").filter(|value| !value.is_empty()).map(PathBuf::from);
    let directory = directory.or_else(|| Some(std::env::home_dir()?.join(".docker")));
    let Some(path) = directory.map(|directory| directory.join("config.json")).filter(|path| path.exists())
    else {
        return Ok(RegistryAuth::Anonymous);
    };
    let config = files::read_limited(&path, MIB)?;
    let config = text::decode(&config).with_context(|| format!("cannot use {}", path.display()))?;
    // Docker files its own registry under this name.
    let server = match reference.resolve_registry() {
        "index.docker.io" => "https://index.docker.io/v1/",
        other => other,
    };
    let cause = match docker_credential::get_credential_from_reader(config.as_bytes(), server) {
        Ok(DockerCredential::UsernamePassword(user, password)) => {
            return Ok(RegistryAuth::Basic(user, password));
        }
        Ok(DockerCredential::IdentityToken(_)) => {
            "it holds an identity token, and Torpor needs a password".into()
        }
        Err(CredentialRetrievalError::NoCredentialConfigured) => return Ok(RegistryAuth::Anonymous),
        // Docker's protocol for credential helpers has no other way than these words to say that there
        // are none.
        Err(CredentialRetrievalError::HelperFailure { stdout, .. })
            if stdout.contains("credentials not found") =>
        {
            return Ok(RegistryAuth::Anonymous);
        }
        // What a helper wrote may hold the secret.
        Err(CredentialRetrievalError::HelperFailure { helper, .. }) => format!("the helper {helper} failed"),
        Err(other) => other.to_string(),
    };
    Err(Error::failed(cause)).with_context(|| format!("cannot use {}", path.display()))
}

/// Joins an error with all its causes, because the last one is what a person can act on.
fn causes(error: &dyn std::error::Error) -> String {
    let chain = std::iter::successors(Some(error), |error| error.source());
    text::shorten(&chain.map(ToString::to_string).collect::<Vec<_>>().join(": "), 400).into_owned()
}

struct Registry<'a> {
    client: Client,
    auth: RegistryAuth,
    reference: &'a Reference,
    runtime: Runtime,
}

impl Registry<'_> {
    fn fetch_manifest(&self, reference: &Reference) -> Result<Vec<u8>> {
        let pulled =
            self.runtime.block_on(self.client.pull_manifest_raw(reference, &self.auth, &MANIFEST_TYPES));
        oci::read_document(&pulled.map_err(|error| self.explain(error))?.0[..])
    }

    fn explain(&self, error: OciDistributionError) -> Error {
        use OciDistributionError::{
            AuthenticationFailure, DigestError, RegistryError, RequestError, UnauthorizedError,
        };
        let host = self.reference.registry();
        let has_code = |codes: &[OciErrorCode]| match &error {
            RegistryError { envelope, .. } => {
                envelope.errors.iter().any(|reported| codes.contains(&reported.code))
            }
            _ => false,
        };
        if has_code(&[OciErrorCode::ManifestUnknown, OciErrorCode::NameUnknown]) {
            Error::not_found(format!("{host} has no such image or tag"))
        } else if has_code(&[OciErrorCode::Denied, OciErrorCode::Unauthorized])
            || matches!(error, UnauthorizedError { .. } | AuthenticationFailure(_))
        {
            let cause = match self.auth {
                RegistryAuth::Anonymous => "wants credentials for it, or has no such image",
                _ => "refused the credentials for it",
            };
            Error::new(ErrorKind::Forbidden, format!("{host} {cause}")).hint(format!("docker login {host}"))
        } else {
            match error {
                DigestError(error) => {
                    Error::damaged(format!("{host} sent something with the wrong digest: {error}"))
                }
                // A redirect's URL may carry a token.
                RequestError(error) => {
                    Error::unavailable(format!("cannot get it from {host}: {}", causes(&error.without_url())))
                }
                other => Error::unavailable(format!("cannot get it from {host}: {}", causes(&other))),
            }
        }
    }
}

impl Store for Registry<'_> {
    fn blob(&self, digest: &Checksum) -> Result<Box<dyn Read + '_>> {
        let digest = digest.to_string();
        let opened = self.runtime.block_on(self.client.pull_blob_stream(self.reference, digest.as_str()));
        let stream = opened.map_err(|error| self.explain(error))?;
        Ok(Box::new(Download { runtime: &self.runtime, stream, unread: Bytes::new(), failure: None }))
    }

    fn manifest(&self, digest: &Checksum) -> Result<Vec<u8>> {
        self.fetch_manifest(&self.reference.clone_with_digest(digest.to_string()))
    }
}

struct Download<'a> {
    runtime: &'a Runtime,
    stream: SizedStream,
    unread: Bytes,
    /// The first failure is kept, so that a broken connection is never taken for the end of the blob.
    failure: Option<String>,
}

impl Read for Download<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.unread.is_empty() {
            if let Some(failure) = &self.failure {
                return Err(io::Error::other(format!("the download failed: {failure}")));
            }
            match self.runtime.block_on(self.stream.next()) {
                Some(Ok(bytes)) => self.unread = bytes,
                Some(Err(error)) => self.failure = Some(causes(&error)),
                None => return Ok(0),
            }
        }
        let part = self.unread.split_to(self.unread.len().min(buffer.len()));
        buffer[..part.len()].copy_from_slice(&part);
        Ok(part.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_loopback_is_spoken_to_in_the_clear() {
        assert!(["localhost", "localhost:5000", "127.0.0.1:5000", "[::1]:5000"].into_iter().all(is_loopback));
        assert!(
            !["localhost.example.com", "127.0.0.1.example.com:5000", "10.0.0.1"].into_iter().any(is_loopback)
        );
    }
}
