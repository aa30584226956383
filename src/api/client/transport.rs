//! How a client's requests reach an orchestrator: through a Unix socket, over TCP, or through `ssh`.

use std::path::Path;
use std::time::Duration;

use reqwest::ClientBuilder;
use reqwest::header::HeaderMap;

use super::pinning;
use super::ssh_relay::SshRelay;
use crate::host::contexts;
use crate::host::socket::{self, ShortPath};
use crate::model::{Error, ErrorKind, Remote, RemoteUrl, Result};

pub const CONNECT_PATIENCE: Duration = Duration::from_secs(10);
/// With these, a link that has gone silent is noticed in about ten seconds.
const KEEPALIVE_AFTER: Duration = Duration::from_secs(4);
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(2);
const KEEPALIVE_PROBES: u32 = 3;
/// Far less than the server keeps an idle connection, so that no request meets one as it closes.
const KEPT_IDLE: Duration = Duration::from_secs(30);
/// The kernel then drops what it could not deliver, so that no approval arrives long after it seemed to fail.
const DELIVERY_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq)]
pub enum Sending {
    Requests,
    /// Bytes that may have to wait, such as a command's stdin.
    Streams,
}

#[derive(Debug)]
pub enum Transport {
    Socket(ShortPath),
    Tcp(Remote),
    Ssh(Remote, SshRelay),
}

impl Transport {
    pub fn socket(path: &Path) -> Result<Self> {
        ShortPath::new(path).map(Self::Socket)
    }

    pub fn remote(remote: &Remote) -> Result<Self> {
        Ok(match &remote.entry.url {
            RemoteUrl::Ssh { user, host, port } => {
                Self::Ssh(remote.clone(), SshRelay::start(user.as_deref(), host, *port)?)
            }
            RemoteUrl::Https { .. } | RemoteUrl::Http { .. } => Self::Tcp(remote.clone()),
        })
    }

    /// What comes before the path in a request's URL.
    pub fn origin(&self) -> String {
        match self {
            Self::Tcp(remote) => remote.entry.url.to_string(),
            Self::Socket(_) | Self::Ssh(..) => "http://torpor".into(),
        }
    }

    pub fn http_client(&self, headers: &HeaderMap, sending: Sending) -> Result<reqwest::Client> {
        // A request that is sent again could approve twice, and a redirect could take it to another host.
        let builder =
            self.builder(sending)?.retry(reqwest::retry::never()).redirect(reqwest::redirect::Policy::none());
        builder.default_headers(headers.clone()).build().map_err(super::unreachable)
    }

    fn builder(&self, sending: Sending) -> Result<ClientBuilder> {
        socket::install_tls_provider();
        let builder = reqwest::Client::builder().no_proxy().pool_idle_timeout(KEPT_IDLE);
        let remote = match self {
            // A kept connection may be to an orchestrator that has since ended; a new one costs microseconds.
            Self::Socket(socket) => return Ok(socket.http_client().pool_max_idle_per_host(0)),
            Self::Ssh(_, relay) => return Ok(builder.unix_socket(relay.socket()).tls_certs_only([])),
            Self::Tcp(remote) => remote,
        };
        let builder = builder
            .connect_timeout(CONNECT_PATIENCE)
            .tcp_keepalive(KEEPALIVE_AFTER)
            .tcp_keepalive_interval(KEEPALIVE_INTERVAL)
            .tcp_keepalive_retries(KEEPALIVE_PROBES)
            .tcp_user_timeout((sending == Sending::Requests).then_some(DELIVERY_PATIENCE))
            .http1_only();
        Ok(match (&remote.entry.url, &remote.entry.fingerprint) {
            (RemoteUrl::Http { .. }, _) => builder.tls_certs_only([]),
            (_, Some(fingerprint)) => {
                builder.tls_backend_preconfigured(pinning::accepting_only(fingerprint)?)
            }
            (_, None) => match contexts::own_roots()? {
                Some(roots) => builder.tls_certs_only(roots),
                None => builder,
            },
        })
    }

    /// Words the failure of a request that got no answer.
    pub fn explain(&self, error: &reqwest::Error, changes_something: bool) -> Error {
        let cause = socket::root_cause(error);
        let (remote, cause) = match self {
            Self::Socket(_) => return super::gone(&cause),
            Self::Tcp(remote) => (remote, cause),
            Self::Ssh(remote, relay) => (remote, relay.last_complaint().unwrap_or(cause)),
        };
        let Remote { name, entry, .. } = remote;
        if pinning::is_mismatch(error) {
            return Error::new(
                ErrorKind::Forbidden,
                format!("{name} shows another certificate than the pinned one"),
            )
            .safe("nothing was sent to it")
            .hint(format!(
                "if the host has a new one: torpor context add {name} {} --replace --fingerprint NEW",
                entry.url
            ));
        }
        let unreached = Error::unavailable(format!("cannot reach {name}: {cause}"));
        if changes_something && !error.is_connect() {
            return unreached.safe("the request is not sent again, and may or may not have arrived");
        }
        unreached.hint(format!("checking {}", entry.url))
    }
}
