//! SOCKS5 (RFC 1928): CONNECT, without authentication.

use std::io;
use std::net::IpAddr;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};

use super::boundary::{Boundary, Duplex};
use crate::model::{Destination, ErrorKind, Host};

pub const VERSION: u8 = 5;
const NO_AUTHENTICATION: u8 = 0;
const NO_ACCEPTABLE_METHOD: u8 = 0xff;
const CONNECT: u8 = 1;
const IPV4: u8 = 1;
const NAME: u8 = 3;
const IPV6: u8 = 4;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Reply {
    Succeeded = 0,
    NotAllowed = 2,
    HostUnreachable = 4,
    CommandNotSupported = 7,
    AddressNotSupported = 8,
}

pub async fn serve(boundary: &Boundary, mut stream: impl Duplex) -> io::Result<()> {
    stream.read_u8().await?;
    if !read_counted(&mut stream).await?.contains(&NO_AUTHENTICATION) {
        return stream.write_all(&[VERSION, NO_ACCEPTABLE_METHOD]).await;
    }
    stream.write_all(&[VERSION, NO_AUTHENTICATION]).await?;
    let passage = match read_request(&mut stream).await? {
        Ok(to) => boundary.open(to).await.map_err(|error| match error.kind {
            ErrorKind::Forbidden => Reply::NotAllowed,
            _ => Reply::HostUnreachable,
        }),
        Err(reply) => Err(reply),
    };
    let reply = passage.as_ref().err().copied().unwrap_or(Reply::Succeeded);
    stream.write_all(&[VERSION, reply as u8, 0, IPV4, 0, 0, 0, 0, 0, 0]).await?;
    if let Ok(passage) = passage {
        passage.carry(stream).await;
    }
    Ok(())
}

async fn read_counted(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; stream.read_u8().await?.into()];
    stream.read_exact(&mut bytes).await?;
    Ok(bytes)
}

async fn read_request(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Result<Destination, Reply>> {
    let [version, command, _, kind] = stream.read_u32().await?.to_be_bytes();
    let host = match kind {
        IPV4 => Some(Host::Address(IpAddr::from(stream.read_u32().await?.to_be_bytes()))),
        IPV6 => Some(Host::Address(IpAddr::from(stream.read_u128().await?.to_be_bytes()).to_canonical())),
        NAME => String::from_utf8_lossy(&read_counted(stream).await?).parse().ok(),
        _ => return Ok(Err(Reply::AddressNotSupported)),
    };
    let port = stream.read_u16().await?;
    Ok(match host {
        _ if (version, command) != (VERSION, CONNECT) => Err(Reply::CommandNotSupported),
        Some(host) if port > 0 => Ok(Destination { host, port }),
        _ => Err(Reply::AddressNotSupported),
    })
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use proptest::prelude::*;

    use super::*;
    use crate::model::mutation::{edits, mutate};

    const REQUESTS: &[&[u8]] = &[
        b"\x05\x01\0\x01\x7f\0\0\x01\0\x50",
        b"\x05\x01\0\x03\x0cexample.test\x01\xbb",
        b"\x05\x01\0\x04\0\0\0\0\0\0\0\0\0\0\xff\xff\x7f\0\0\x01\0\x50",
    ];

    proptest! {
        #![proptest_config(crate::model::seeded(2000))]

        #[test]
        fn a_mutated_request_is_refused_or_names_a_host_in_its_one_spelling(
            (sound, edits) in (prop::sample::select(REQUESTS), edits()),
        ) {
            let request = mutate(sound, &edits);
            if let Ok(Ok(to)) = read_request(&mut &request[..]).now_or_never().unwrap() {
                prop_assert!(request.starts_with(&[VERSION, CONNECT]) && to.port > 0);
                prop_assert_eq!(to.host.to_string().parse(), Ok(to.host));
            }
        }
    }
}
