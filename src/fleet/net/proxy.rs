//! The guest's proxy: plain HTTP, CONNECT and SOCKS5 on one port. Every request is checked by itself.

use std::io;
use std::num::NonZeroU16;

use axum::body::Body;
use hyper::body::Incoming;
use hyper::header::{self, HeaderValue};
use hyper::upgrade::OnUpgrade;
use hyper::{Method, Request, Response, Uri};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, BufReader};

use super::boundary::{Boundary, Client, Passage};
use super::socks;
use crate::guest::Stream;
use crate::model::{Destination, Error, Result};

/// A CONNECT that has been allowed, and whose answer is on its way.
type Tunnel = Mutex<Option<(OnUpgrade, Passage)>>;

pub async fn serve(boundary: &Boundary, stream: Stream) -> io::Result<()> {
    let mut stream = BufReader::new(stream);
    if stream.fill_buf().await?.first() == Some(&socks::VERSION) {
        return socks::serve(boundary, stream).await;
    }
    let tunnel = Tunnel::default();
    let client = Client::plain(stream, boundary.guest());
    client.serve(|request| answer(boundary, request, &client, &tunnel)).await;
    drop(client);
    if let Some((upgrade, passage)) = tunnel.into_inner() {
        passage.carry(TokioIo::new(upgrade.await.map_err(io::Error::other)?)).await;
    }
    Ok(())
}

async fn answer(
    boundary: &Boundary,
    mut request: Request<Incoming>,
    client: &Client,
    tunnel: &Tunnel,
) -> Result<Response<Body>> {
    let to = destination(request.method(), request.uri())?;
    if request.method() == Method::CONNECT {
        let passage = boundary.open(to).await?;
        *tunnel.lock() = Some((hyper::upgrade::on(&mut request), passage));
        return Ok(Response::new(Body::empty()));
    }
    let request = for_origin_server(request, &to);
    boundary.exchange(to, request, client).await
}

fn destination(method: &Method, uri: &Uri) -> Result<Destination> {
    // The library reads a port that is no number as none at all.
    let after_host = uri
        .authority()
        .and_then(|authority| authority.as_str().rsplit(['@', ']']).next())
        .unwrap_or_default();
    let written = after_host.split_once(':').map(|(_, port)| port).filter(|port| !port.is_empty());
    let port =
        written.map(|port| port.parse::<NonZeroU16>().map_err(|_| Error::invalid("that is not a port")));
    let port = match (uri.scheme_str(), port.transpose()?.map(u16::from)) {
        (None, Some(port)) if method == Method::CONNECT => port,
        (Some("http"), port) if method != Method::CONNECT => port.unwrap_or(80),
        (Some("https"), _) => return Err(Error::invalid("this proxy carries HTTPS only through CONNECT")),
        _ => {
            return Err(Error::invalid("this is Torpor's proxy: it takes an http:// URL, CONNECT or SOCKS5"));
        }
    };
    Ok(Destination { host: uri.host().unwrap_or_default().parse()?, port })
}

/// `Host` is made to name what was checked, so that a shared server cannot be asked for another site.
fn for_origin_server<B>(mut request: Request<B>, to: &Destination) -> Request<B> {
    // A URL may have a query and no path, which a request line may not.
    let query = request.uri().query().map(|query| format!("?{query}")).unwrap_or_default();
    *request.uri_mut() = format!("{}{query}", request.uri().path()).parse().unwrap_or_default();
    let host = if to.port == 80 { to.host.to_string() } else { to.to_string() };
    let headers = request.headers_mut();
    headers.insert(header::HOST, HeaderValue::try_from(host).unwrap_or(HeaderValue::from_static("")));
    headers.remove(header::PROXY_AUTHORIZATION);
    headers.remove("proxy-connection");
    request
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::model::mutation::{edits, mutate};

    const TARGETS: &[&str] = &[
        "http://example.test:8080/a?b",
        "http://user:word@example.test?b",
        "http://[::1]:80/",
        "example.test:443",
    ];

    proptest! {
        #![proptest_config(crate::model::seeded(4000))]

        #[test]
        fn a_mutated_request_is_refused_or_asks_only_the_host_and_port_that_it_names(
            (sound, edits) in (prop::sample::select(TARGETS), edits()),
        ) {
            let method = if sound.contains('/') { Method::GET } else { Method::CONNECT };
            let Ok(uri) = Uri::try_from(mutate(sound.as_bytes(), &edits)) else { return Ok(()) };
            let Ok(to) = destination(&method, &uri) else { return Ok(()) };
            let after_host = uri.authority().unwrap().as_str().rsplit(['@', ']']).next().unwrap();
            let port = after_host.split_once(':').map(|(_, port)| port).filter(|port| !port.is_empty()).unwrap_or("80");
            prop_assert!(to.port > 0 && port.parse() == Ok(to.port), "{uri} leads to {to}");

            let request = Request::get(&uri).header(header::HOST, "elsewhere").body(()).unwrap();
            let request = for_origin_server(request, &to);
            let host = request.headers()[header::HOST].to_str().unwrap();
            prop_assert_eq!(destination(&Method::GET, &format!("http://{host}/").parse().unwrap()), Ok(to));
            prop_assert_eq!((request.uri().authority(), request.uri().query()), (None, uri.query()), "{}", uri);
        }
    }
}
