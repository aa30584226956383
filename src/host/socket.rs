//! Unix sockets at paths of any length.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{Mode, OFlags};

use crate::model::{Context, Error, Result};

const RETRY_AFTER: Duration = Duration::from_millis(100);

/// A short path to a socket, through its open directory. It is needed because a socket address holds only
/// 107 bytes.
#[derive(Debug)]
pub struct ShortPath {
    path: PathBuf,
    _directory: OwnedFd,
}

impl ShortPath {
    pub fn new(socket: &Path) -> Result<Self> {
        let (Some(directory), Some(name)) = (socket.parent(), socket.file_name()) else {
            return Err(Error::invalid(format!("{} cannot be a socket", socket.display())));
        };
        let opened =
            rustix::fs::open(directory, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())
                .with_context(|| format!("cannot open {}", directory.display()))?;
        let path = Path::new("/proc/self/fd").join(opened.as_raw_fd().to_string()).join(name);
        Ok(Self { path, _directory: opened })
    }

    /// The path is valid only while `self` lives.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Starts an HTTP client for this socket; keep `self` for as long as the client. Unlike
    /// reqwest's plain builder, it reads no certificates and does not panic for want of ciphers.
    pub fn http_client(&self) -> reqwest::ClientBuilder {
        install_tls_provider();
        reqwest::Client::builder().unix_socket(self.path()).no_proxy().tls_certs_only([])
    }
}

#[expect(
    deprecated,
    reason = "ring lacks post-quantum key exchange, but is far lighter to build than aws-lc"
)]
pub fn tls_provider() -> rustls::crypto::CryptoProvider {
    rustls::crypto::ring::default_provider()
}

/// The first byte of every TLS connection.
pub const TLS_HANDSHAKE: u8 = 0x16;

/// reqwest needs this before it builds any client, even one that never speaks TLS.
pub fn install_tls_provider() {
    // It fails only when one is installed already.
    let _ = tls_provider().install_default();
}

pub async fn connect(socket: &Path) -> Result<tokio::net::UnixStream> {
    let connected = tokio::net::UnixStream::connect(ShortPath::new(socket)?.path()).await;
    connected.map_err(|error| cannot_connect(socket, &error))
}

/// As `connect`, and waits while the listener's queue is full, as that of a stopped process soon is. The
/// caller sets the time limit.
pub async fn connect_when_accepted(socket: &Path) -> Result<tokio::net::UnixStream> {
    let short = ShortPath::new(socket)?;
    loop {
        match tokio::net::UnixStream::connect(short.path()).await {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => tokio::time::sleep(RETRY_AFTER).await,
            connected => return connected.map_err(|error| cannot_connect(socket, &error)),
        }
    }
}

fn cannot_connect(socket: &Path, error: &io::Error) -> Error {
    Error::unavailable(format!("cannot connect to {}: {error}", socket.display()))
}

/// The innermost cause of an HTTP error, without the layers that only repeat the URL.
pub fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    let causes = std::iter::successors(Some(error), |error| error.source());
    causes.last().map(ToString::to_string).unwrap_or_default()
}
