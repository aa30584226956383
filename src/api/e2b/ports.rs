//! Passes HTTP requests, and WebSockets, on to a guest's own ports.

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use hyper_util::rt::TokioIo;
use tokio_util::io::InspectReader;
use tokio_util::sync::CancellationToken;

use super::Server;
use super::auth::{self, ACCESS_TOKEN_HEADER, API_KEY_HEADER, Client, Purpose, TRAFFIC_TOKEN_HEADER};
use super::failure::{Answer, Failure};
use crate::api::access::Holder;
use crate::model::idle::WakeCause;
use crate::model::{PROXY_PORT, Result, RunnerTerms, VmId};

/// Requests for this port are for commands and files, and Torpor answers them itself.
const AGENT_PORT: u16 = 49983;
const SANDBOX_HEADER: &str = "e2b-sandbox-id";
const PORT_HEADER: &str = "e2b-sandbox-port";

/// The sandbox and the port that a request names: in its headers, or in a host name of the form `PORT-ID.DOMAIN`.
#[derive(Debug, Clone, PartialEq)]
pub struct Address {
    pub sandbox: VmId,
    port: u16,
}

impl Address {
    pub fn of(headers: &HeaderMap) -> Option<Self> {
        let in_host = || {
            let (port, sandbox) = auth::header(headers, "host")?.split(['.', ':']).next()?.split_once('-')?;
            Some(Self { sandbox: VmId::parse(&sandbox.to_lowercase())?, port: port.parse().ok()? })
        };
        in_host().or_else(|| {
            let port =
                auth::header(headers, PORT_HEADER).map_or(Some(AGENT_PORT), |port| port.parse().ok())?;
            Some(Self { sandbox: VmId::parse(auth::header(headers, SANDBOX_HEADER)?)?, port })
        })
    }
}

pub fn is_public(server: &Server, terms: &RunnerTerms) -> bool {
    let is_allowed =
        server.fleet.settings().config.e2b.public_ports.unwrap_or(server.address.ip().is_loopback());
    is_allowed && !terms.has_private_ports
}

/// Leaves every request that is not for a guest's port to the routes.
pub async fn divert(State(server): State<Server>, request: Request, next: Next) -> Answer<Response> {
    let Some(address) = Address::of(request.headers()).filter(|address| address.port != AGENT_PORT) else {
        return Ok(next.run(request).await);
    };
    let peer = auth::peer_of(&request)?.clone();
    if server.sandboxes.get(&address.sandbox).is_some_and(|sandbox| is_public(&server, &sandbox.terms)) {
        peer.admit();
        return forward(&server, &address, request, CancellationToken::new()).await;
    }
    let client = Client::admit(&server, &peer, identify(&server, request.headers(), &address.sandbox))?;
    let forwarded = forward(&server, &address, request, client.holder.revoked.clone());
    client.run(async { forwarded.await.into_response() }).await
}

pub fn identify(server: &Server, headers: &HeaderMap, sandbox: &VmId) -> Result<Holder> {
    for (name, purpose) in [(TRAFFIC_TOKEN_HEADER, Purpose::Traffic), (ACCESS_TOKEN_HEADER, Purpose::Access)]
    {
        if let Some(token) = auth::header(headers, name) {
            return auth::check_sandbox_token(server, token, purpose, sandbox);
        }
    }
    Err(auth::unauthenticated("no sandbox with public ports has that id")
        .hint(format!("send its traffic access token as {TRAFFIC_TOKEN_HEADER}")))
}

/// An upgraded connection lasts until `revoked` is set.
async fn forward(
    server: &Server,
    address: &Address,
    mut request: Request,
    revoked: CancellationToken,
) -> Answer<Response> {
    let Address { sandbox, port } = address;
    let vm = server.sandboxes.for_use(sandbox).await?.vm;
    // These lead out of the guest again, under its egress rules and with its injected keys.
    if *port == PROXY_PORT || vm.forwards.iter().any(|forward| forward.guest_port == *port) {
        return Err(Failure::new(
            StatusCode::FORBIDDEN,
            format!("the port {port} is Torpor's own, and not the guest's"),
        ));
    }
    let awake = server.fleet.keep_awake(sandbox, format!("a request to its port {port}"));
    let connection = server.sandboxes.connect(sandbox, WakeCause::Connection).await?;
    let dialled = connection.guest.dial(*port).await;
    drop(connection);
    // The SDKs look for the words "port is not open".
    let stream =
        dialled.map_err(|_| bad_gateway(format!("the sandbox runs, but its port is not open: {port}")))?;
    // The stream owns the claim, so that the VM stays awake until the last byte has passed.
    let stream = InspectReader::new(stream, move |_| {
        let _held = &awake;
    });
    let broken =
        |error: hyper::Error| bad_gateway(format!("the server on port {port} gave no answer: {error}"));
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await.map_err(broken)?;
    tokio::spawn(connection.with_upgrades());

    // The guest is not trusted with Torpor's tokens, but its server may have keys of its own under these names.
    for name in [API_KEY_HEADER, ACCESS_TOKEN_HEADER, TRAFFIC_TOKEN_HEADER] {
        let mut values = request.headers().get_all(name).iter().filter_map(|value| value.to_str().ok());
        if values.any(auth::has_form_of_token) {
            request.headers_mut().remove(name);
        }
    }
    let from_client = hyper::upgrade::on(&mut request);
    let mut response = sender.send_request(request).await.map_err(broken)?;
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        let from_guest = hyper::upgrade::on(&mut response);
        tokio::spawn(revoked.run_until_cancelled_owned(async move {
            let (Ok(client), Ok(guest)) = tokio::join!(from_client, from_guest) else { return };
            let _ = tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(guest)).await;
        }));
    } else {
        // These speak of the connection to the guest, and not of the client's.
        response.headers_mut().remove(header::CONNECTION);
        response.headers_mut().remove("keep-alive");
        *response.version_mut() = axum::http::Version::HTTP_11;
    }
    Ok(response.map(Body::new))
}

fn bad_gateway(message: String) -> Failure {
    Failure::new(StatusCode::BAD_GATEWAY, message)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn address_of(pairs: &[(&'static str, &str)]) -> Option<(String, u16)> {
        let headers =
            pairs.iter().filter_map(|(name, value)| Some((name.parse().ok()?, value.parse().ok()?)));
        Address::of(&headers.collect()).map(|address| (address.sandbox.to_string(), address.port))
    }

    #[test]
    fn a_host_name_comes_before_the_headers() {
        let (id, other) = ("vm-0123456789ab", "vm-ba9876543210");
        let host = format!("8000-{}.localhost:7421", id.to_uppercase());
        assert_eq!(address_of(&[("host", &host), (SANDBOX_HEADER, other)]), Some((id.into(), 8000)));
        assert_eq!(
            address_of(&[("host", "my-host:7421"), (SANDBOX_HEADER, other)]),
            Some((other.into(), AGENT_PORT))
        );
        assert_eq!(address_of(&[(SANDBOX_HEADER, other), (PORT_HEADER, "70000")]), None);
    }

    proptest! {
        #![proptest_config(crate::model::seeded(512))]

        #[test]
        fn only_a_whole_id_in_the_first_label_names_a_sandbox(host in "[0-9]{0,6}-?(vm-)?[0-9a-f]{11,13}[.:a-]{0,4}") {
            if let Some((sandbox, port)) = address_of(&[("host", &host)]) {
                let label = host.split(['.', ':']).next().unwrap();
                prop_assert!(label.ends_with(&format!("{port}-{sandbox}")), "{}", label);
            }
        }
    }
}
