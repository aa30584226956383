//! How the host itself reaches a server: it looks the name up, and connects directly or through an upstream proxy.

use std::net::{IpAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::Semaphore;

use crate::host;
use crate::model::config::{NetworkConfig, UpstreamProxy};
use crate::model::{Context, Destination, Error, Host, Result, may_ask_for, text};

const MOST_LOOKUPS: usize = 4;
const MOST_ADDRESSES: usize = 8;
/// The head start of each address over the next, as in RFC 8305.
const ADDRESS_DELAY: Duration = Duration::from_millis(250);
const LONGEST_PROXY_REPLY: usize = 16 << 10;

/// The address of a host that needs no look-up.
pub fn known_address(config: &NetworkConfig, host: &Host) -> Option<IpAddr> {
    match host {
        Host::Address(address) => Some(*address),
        Host::Name(_) => config.hosts.get(host).map(IpAddr::to_canonical),
    }
}

/// Looks up a few names at a time, since each takes a thread of the pool that snapshots use too.
pub struct Resolver(Arc<Semaphore>);

impl Default for Resolver {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(MOST_LOOKUPS)))
    }
}

impl Resolver {
    pub async fn resolve(&self, config: &NetworkConfig, host: &Host) -> Result<Vec<IpAddr>> {
        if let Some(address) = known_address(config, host) {
            return Ok(vec![address]);
        }
        let name = host.to_string();
        let turn = self.0.clone().acquire_owned().await;
        host::blocking(move || {
            let _turn = turn;
            let found = (name.as_str(), 0).to_socket_addrs();
            let found =
                found.map_err(|error| Error::unavailable(format!("cannot resolve {name}: {error}")))?;
            Ok(found.map(|address| address.ip().to_canonical()).collect())
        })
        .await
    }
}

/// The proxy that leads to a destination, if one does. A proxy on another machine cannot reach this one's loopback.
pub fn proxy_for<'a>(config: &'a NetworkConfig, to: &Destination) -> Option<&'a UpstreamProxy> {
    let is_loopback = |host: &Host| {
        host.bare() == "localhost" || known_address(config, host).is_some_and(|address| address.is_loopback())
    };
    let proxy = config.upstream_proxy.as_ref()?;
    let is_direct =
        may_ask_for(&config.direct, to) || (is_loopback(&to.host) && !is_loopback(&proxy.at.host));
    if is_direct { None } else { Some(proxy) }
}

/// Connects to whichever address answers first.
pub async fn connect(to: &Destination, addresses: &[IpAddr]) -> Result<(IpAddr, TcpStream)> {
    let mut attempts = FuturesUnordered::new();
    for (place, &address) in (0..).zip(addresses.iter().take(MOST_ADDRESSES)) {
        attempts.push(async move {
            if place > 0 {
                tokio::time::sleep(ADDRESS_DELAY * place).await;
            }
            TcpStream::connect((address, to.port)).await.map(|socket| (address, socket))
        });
    }
    let mut failure = "it has no address".to_owned();
    while let Some(attempt) = attempts.next().await {
        match attempt {
            Ok(connected) => return Ok(connected),
            Err(error) => failure = error.to_string(),
        }
    }
    Err(Error::unavailable(format!("cannot connect to {to}: {failure}")))
}

pub async fn connect_to_proxy(
    config: &NetworkConfig,
    resolver: &Resolver,
    proxy: &UpstreamProxy,
) -> Result<TcpStream> {
    let connected = async { connect(&proxy.at, &resolver.resolve(config, &proxy.at.host).await?).await };
    Ok(connected.await.context("cannot reach the upstream proxy")?.1)
}

/// Asks the proxy at the other end of `socket` for a tunnel.
pub async fn open_tunnel(socket: &mut TcpStream, proxy: &UpstreamProxy, to: &Destination) -> Result<()> {
    let mut request = format!("CONNECT {to} HTTP/1.1\r\nHost: {to}\r\n").into_bytes();
    if let Some(authorization) = &proxy.authorization {
        request.extend([b"Proxy-Authorization: ", authorization.as_bytes(), b"\r\n"].concat());
    }
    request.extend(b"\r\n");
    let broken = |error| Error::unavailable(format!("the upstream proxy did not answer for {to}: {error}"));
    socket.write_all(&request).await.map_err(broken)?;
    // The server's first bytes may follow at once, so this reads no further than the end of the proxy's reply.
    let mut reply = Vec::new();
    while !reply.ends_with(b"\n\r\n") && !reply.ends_with(b"\n\n") && reply.len() < LONGEST_PROXY_REPLY {
        reply.push(socket.read_u8().await.map_err(broken)?);
    }
    let mut headers = [httparse::EMPTY_HEADER; 100];
    let mut response = httparse::Response::new(&mut headers);
    match (response.parse(&reply), response.code) {
        (Ok(httparse::Status::Complete(_)), Some(200..300)) => Ok(()),
        (_, Some(code)) => {
            let reason = text::shorten(response.reason.unwrap_or_default(), 100);
            Err(Error::unavailable(format!("the upstream proxy answered {code} {reason} for {to}")))
        }
        (_, None) => Err(Error::unavailable("the upstream proxy does not speak HTTP")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::config::parse_toml;

    #[test]
    fn the_proxy_leads_everywhere_but_to_direct_hosts_and_to_a_loopback_that_is_not_its_own() {
        let is_proxied = |proxy: &str, to: &str| {
            let keys = format!(
                "upstream_proxy = '{proxy}'\ndirect = ['*.internal:*']\nhosts = {{ 'db.test' = '::1' }}"
            );
            proxy_for(&parse_toml(keys.as_bytes()).unwrap(), &to.parse().unwrap()).is_some()
        };
        let all = ["pypi.org:443", "git.internal:22", "127.0.0.1:80", "db.test:5432"];
        assert_eq!(all.map(|to| is_proxied("http://proxy.test:3128", to)), [true, false, false, false]);
        assert_eq!(all.map(|to| is_proxied("http://localhost:3128", to)), [true, false, true, true]);
    }

    #[test]
    fn a_proxys_login_is_decoded_and_no_error_shows_it() {
        let read = |url: &str| UpstreamProxy::try_from(url.to_owned());
        assert_eq!(read("http://a:p%40ss@proxy.test").unwrap().authorization.unwrap(), "Basic YTpwQHNz");
        assert!(!read("socks5://a:hush@proxy.test:1080").unwrap_err().report().contains("hush"));
    }
}
