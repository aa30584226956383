//! Reads what a request's head names, and rewrites what holds for one connection only.

use std::collections::BTreeMap;

use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::http::request::Parts;
use hyper::http::uri::Authority;

use crate::model::{Destination, Error, Result};

/// Many servers take these, and the parameter `_method`, in the place of a request's method.
const METHOD_OVERRIDES: [&str; 3] = ["x-http-method-override", "x-http-method", "x-method-override"];
/// With the overrides, these are shown to an approver and bound.
const BOUND: [&str; 3] = ["content-type", "content-encoding", "idempotency-key"];

/// What the request's target and its `Host` header name. A server may go by either.
pub fn named_hosts(head: &Parts, usual_port: u16) -> Result<Vec<Destination>> {
    let malformed = || Error::invalid("the request needs one Host header, with a host and an optional port");
    let mut authorities = Vec::from_iter(head.uri.authority().cloned());
    match Vec::from_iter(head.headers.get_all(header::HOST)).as_slice() {
        [] => {}
        [host] => authorities.push(Authority::try_from(host.as_bytes()).map_err(|_| malformed())?),
        _ => return Err(malformed()),
    }
    let named = |authority: Authority| {
        if authority.as_str().contains('@') {
            return Err(malformed());
        }
        Ok(Destination { host: authority.host().parse()?, port: authority.port_u16().unwrap_or(usual_port) })
    };
    authorities.into_iter().map(named).collect()
}

/// Each method that a server may take the request for.
pub fn methods(head: &Parts) -> Vec<String> {
    let overrides = METHOD_OVERRIDES.iter().flat_map(|name| head.headers.get_all(*name));
    let parameters = form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes());
    let mut methods = vec![head.method.to_string()];
    methods.extend(overrides.flat_map(|value| items(value.as_bytes())));
    methods.extend(parameters.filter(|(name, _)| name == "_method").map(|(_, method)| method.into_owned()));
    methods
}

fn items(list: &[u8]) -> Vec<String> {
    String::from_utf8_lossy(list).split(',').map(|item| item.trim().to_lowercase()).collect()
}

/// The headers that an approval is bound to.
pub fn bound(headers: &HeaderMap) -> BTreeMap<String, String> {
    let present = BOUND.iter().chain(&METHOD_OVERRIDES).filter(|name| headers.contains_key(**name));
    let joined = |name: &str| {
        let values = headers.get_all(name).iter().map(|value| value.as_bytes().escape_ascii().to_string());
        Vec::from_iter(values).join(", ").replace("\\\"", "\"")
    };
    present.map(|name| (name.to_string(), joined(name))).collect()
}

/// The protocol that a request asks to change to, if the host lets it. After a change to HTTP/2 or TLS, further
/// requests would pass unread. A host with a request rule takes only WebSockets.
pub fn allowed_upgrade(headers: &HeaderMap, is_ruled: bool) -> Option<HeaderValue> {
    let protocol = headers.get(header::UPGRADE)?;
    let hides_requests = |name: &String| ["h2", "http", "tls"].iter().any(|start| name.starts_with(start));
    let names = items(protocol.as_bytes());
    let is_allowed = if is_ruled { names == ["websocket"] } else { !names.iter().any(hides_requests) };
    is_allowed.then(|| protocol.clone())
}

/// Drops the headers that hold for one connection, and asks for `upgrade` on the next.
pub fn for_next_hop(headers: &mut HeaderMap, upgrade: Option<HeaderValue>) {
    // A message with both lengths could be split differently by the next reader.
    if headers.contains_key(header::TRANSFER_ENCODING) {
        headers.remove(header::CONTENT_LENGTH);
    }
    for name in ["connection", "keep-alive", "upgrade", "http2-settings", "expect"] {
        headers.remove(name);
    }
    if let Some(protocol) = upgrade {
        headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
        headers.insert(header::UPGRADE, protocol);
    }
}

/// Asks the server for a reply that the host can read.
pub fn ask_for_no_compression(headers: &mut HeaderMap) {
    headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
    for name in ["te", "grpc-accept-encoding", "sec-websocket-extensions"] {
        if headers.get(name).is_some_and(|value| value != "trailers") {
            headers.remove(name);
        }
    }
}

#[cfg(test)]
mod tests {
    use hyper::Request;

    use super::*;

    fn head(target: &str, headers: &[(&str, &str)]) -> Parts {
        let request = headers
            .iter()
            .fold(Request::post(target), |request, (name, value)| request.header(*name, *value));
        request.body(()).unwrap().into_parts().0
    }

    #[test]
    fn both_the_target_and_the_header_name_hosts_and_an_unclear_header_is_refused() {
        let named = named_hosts(&head("http://a.test:81/", &[("host", "PAY.test.")]), 80).unwrap();
        assert_eq!(Vec::from_iter(named.iter().map(Destination::to_string)), ["a.test:81", "pay.test:80"]);
        for hosts in
            [&["a.test", "pay.test"][..], &["pay.test@a.test"], &["a.test,pay.test"], &["a.test pay.test"]]
        {
            let headers = Vec::from_iter(hosts.iter().map(|host| ("host", *host)));
            assert!(named_hosts(&head("/", &headers), 80).is_err(), "{hosts:?}");
        }
    }

    #[test]
    fn every_way_to_override_a_method_counts() {
        let head = head("/a?x=1&%5Fmethod=PUT", &[("X-HTTP-Method-Override", "get, DELETE")]);
        assert_eq!(methods(&head), ["POST", "get", "delete", "PUT"]);
        assert_eq!(bound(&head.headers).len(), 1);
    }

    #[test]
    fn no_upgrade_hides_further_requests() {
        let allowed = |protocol, is_ruled| {
            allowed_upgrade(&head("/", &[("upgrade", protocol)]).headers, is_ruled).is_some()
        };
        let protocols = ["WebSocket", "SPDY/3.1", "h2c", "websocket, h2c", "TLS/1.2"];
        assert_eq!(protocols.map(|protocol| allowed(protocol, false)), [true, true, false, false, false]);
        assert_eq!(protocols.map(|protocol| allowed(protocol, true)), [true, false, false, false, false]);
    }
}
