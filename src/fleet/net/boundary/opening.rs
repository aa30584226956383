//! Tells from the first bytes that a client sends what its connection carries.

use rustls::server::Acceptor;

use super::tls::{HTTP_1, HTTP_2};
use crate::host::socket::TLS_HANDSHAKE;
use crate::model::Host;

/// After this many bytes, `recognise` always has an answer.
pub const LONGEST_OPENING: usize = 16 << 10;
const TLS_ALERT: u8 = 0x15;
const TLS_CLIENT_HELLO: u8 = 1;
const TOKEN_PUNCTUATION: &[u8] = b"!#$%&'*+-.^_`|~";
const LONGEST_METHOD: usize = 32;

#[derive(Debug, Clone, PartialEq)]
pub enum Opening {
    Tls {
        name: Option<Host>,
        /// False if the client offers only other protocols.
        may_be_http: bool,
    },
    Http1,
    Http2,
    Other,
    /// It starts as TLS or HTTP does, and the name that a server would read in it cannot be told.
    Unreadable,
}

impl Opening {
    pub fn tls_name(&self) -> Option<&Host> {
        if let Self::Tls { name, .. } = self { name.as_ref() } else { None }
    }
}

/// Returns nothing if more bytes are needed.
pub fn recognise(bytes: &[u8]) -> Option<Opening> {
    let is_full = bytes.len() >= LONGEST_OPENING;
    match bytes {
        [TLS_HANDSHAKE, 3, ..] => return recognise_tls(bytes).or(is_full.then_some(Opening::Unreadable)),
        // Some servers take a hello in a record of another version, or after an alert.
        [TLS_HANDSHAKE, ..16, _, _, _, TLS_CLIENT_HELLO, ..] | [TLS_ALERT, ..16, _, 0, 2, ..] => {
            return Some(Opening::Unreadable);
        }
        [TLS_HANDSHAKE | TLS_ALERT, rest @ ..] if rest.len() < 5 => return None,
        _ => {}
    }
    // Servers skip blank lines before a request, and forgive much else. So whatever a lenient one might
    // take for HTTP counts as HTTP, and is then parsed strictly.
    let text = bytes.trim_ascii_start();
    let Some(first) = text.first() else { return is_full.then_some(Opening::Unreadable) };
    let end_of_line = memchr::memchr(b'\n', text);
    let is_binary = text[..end_of_line.unwrap_or(text.len())].contains(&0);
    if is_binary || !(first.is_ascii_alphanumeric() || TOKEN_PUNCTUATION.contains(first)) {
        return Some(Opening::Other);
    }
    match end_of_line.map(|end| &text[..end]) {
        Some(b"PRI * HTTP/2.0\r") => Some(Opening::Http2),
        Some(line) if line.windows(5).any(|word| word.eq_ignore_ascii_case(b"HTTP/")) => Some(Opening::Http1),
        Some(_) => Some(Opening::Other),
        None if !is_full => None,
        None if text.len() > LONGEST_METHOD && text[..LONGEST_METHOD].iter().all(u8::is_ascii_graphic) => {
            Some(Opening::Other)
        }
        None => Some(Opening::Http1),
    }
}

fn recognise_tls(mut bytes: &[u8]) -> Option<Opening> {
    let mut acceptor = Acceptor::default();
    while !bytes.is_empty() {
        let Ok(1..) = acceptor.read_tls(&mut bytes) else { return Some(Opening::Unreadable) };
        let Ok(accepted) = acceptor.accept() else { return Some(Opening::Unreadable) };
        let Some(accepted) = accepted else { continue };
        let hello = accepted.client_hello();
        let Ok(name) = hello.server_name().map(str::parse).transpose() else {
            return Some(Opening::Unreadable);
        };
        let is_http = |protocol: &[u8]| protocol == HTTP_2 || HTTP_1.contains(&protocol);
        let may_be_http = hello.alpn().is_none_or(|mut offered| offered.any(is_http));
        return Some(Opening::Tls { name, may_be_http });
    }
    None
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use proptest::prelude::*;

    use super::*;
    use crate::model::mutation::{edits, mutate};

    fn hello(name: &str, protocol: &str) -> Vec<u8> {
        let provider = Arc::new(crate::host::socket::tls_provider());
        let builder =
            rustls::ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
        let mut config =
            builder.unwrap().with_root_certificates(rustls::RootCertStore::empty()).with_no_client_auth();
        config.alpn_protocols = vec![protocol.into()];
        let mut client =
            rustls::ClientConnection::new(Arc::new(config), name.to_owned().try_into().unwrap()).unwrap();
        let mut bytes = Vec::new();
        client.write_tls(&mut bytes).unwrap();
        bytes
    }

    /// The same hello in records of ten bytes each.
    fn fragmented(hello: &[u8]) -> Vec<u8> {
        hello[5..].chunks(10).flat_map(|part| [&hello[..3], &[0, part.len() as u8], part].concat()).collect()
    }

    fn tls(name: &str, may_be_http: bool) -> Opening {
        Opening::Tls { name: name.parse().ok(), may_be_http }
    }

    #[test]
    fn an_opening_is_recognised_however_it_is_split() {
        let cases: [(&[u8], Opening); 14] = [
            (&hello("Pay.Test", "h2"), tls("pay.test", true)),
            (&fragmented(&hello("pay.test", "http/1.1")), tls("pay.test", true)),
            (&hello("127.0.0.1", "postgresql"), tls("", false)),
            (b"POST /v1/refunds HTTP/1.1\r\n", Opening::Http1),
            (b"\r\n \npost\t/a  http/1.9\n", Opening::Http1),
            (b"1 / HTTP/1.1\r\n", Opening::Http1),
            (b"\x15\x03\x03\0\x02\x01\x5a", Opening::Unreadable),
            (b"\x16\x02\0\x01\0\x01", Opening::Unreadable),
            (b"A\x01\0\0", Opening::Other),
            (b"PRI * HTTP/2.0\r\n", Opening::Http2),
            (b"SSH-2.0-OpenSSH_9.2\r\n", Opening::Other),
            (b"*1\r\n$4\r\nPING\r\n", Opening::Other),
            (b"\0\0\0\x08\x04\xd2\x16\x2f", Opening::Other),
            (b"\x16\x03\x01\0\x04\x02\0\0\0", Opening::Unreadable),
        ];
        for (bytes, expected) in cases {
            let first_answer = (0..=bytes.len()).find_map(|length| recognise(&bytes[..length]));
            assert_eq!(first_answer, Some(expected), "{}", bytes.escape_ascii());
        }
    }

    #[test]
    fn padding_does_not_make_a_request_pass_for_another_protocol() {
        let long_path = format!("POST /{}", "a".repeat(LONGEST_OPENING));
        let late_start = format!("{}PO", "\n".repeat(LONGEST_OPENING - 2));
        assert_eq!(recognise(long_path.as_bytes()), Some(Opening::Http1));
        assert_eq!(recognise(late_start.as_bytes()), Some(Opening::Http1));
        assert_eq!(recognise(&[b'\n'; LONGEST_OPENING]), Some(Opening::Unreadable));
        assert_eq!(recognise(&[b'a'; LONGEST_OPENING]), Some(Opening::Other));
    }

    proptest! {
        #![proptest_config(crate::model::seeded(1000))]

        #[test]
        fn a_mutated_hello_is_never_relayed_as_another_protocol_and_always_has_an_answer_at_the_limit(edits in edits()) {
            let mut bytes = mutate(&hello("pay.test", "h2"), &edits);
            let is_tls = bytes.starts_with(&[TLS_HANDSHAKE, 3]);
            bytes.resize(LONGEST_OPENING, 0);
            let opening = recognise(&bytes).unwrap();
            let is_taken_for_tls = matches!(opening, Opening::Tls { .. } | Opening::Unreadable);
            prop_assert!(!is_tls || is_taken_for_tls);
        }
    }
}
