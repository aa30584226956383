//! The frames that carry a command's stdin and output over an upgraded HTTP connection.
//!
//! Each is a big-endian `u32` length, then that many bytes: one of kind and the rest of payload.

use bytes::{BufMut, Bytes, BytesMut};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::codec::{Framed, LengthDelimitedCodec};

use crate::model::{Error, Output};

pub const PROTOCOL: &str = "torpor-command/1";
pub const COMMAND_ID_HEADER: &str = "torpor-command-id";
/// The most that one frame carries.
pub const MAX_PAYLOAD: usize = 1 << 20;

const STDIN: u8 = 0;
const STDOUT: u8 = 1;
const STDERR: u8 = 2;
const EXIT: u8 = 3;
const LOST: u8 = 4;

pub fn framed<T: AsyncRead + AsyncWrite>(connection: T) -> Framed<T, LengthDelimitedCodec> {
    LengthDelimitedCodec::builder().max_frame_length(MAX_PAYLOAD + 1).new_framed(connection)
}

fn frame(kind: u8, payload: &[u8]) -> Bytes {
    let mut frame = BytesMut::with_capacity(payload.len() + 1);
    frame.put_u8(kind);
    frame.put_slice(payload);
    frame.freeze()
}

/// An empty payload closes stdin.
pub fn encode_stdin(payload: &[u8]) -> Bytes {
    frame(STDIN, payload)
}

pub fn decode_stdin(frame: Bytes) -> Option<Bytes> {
    if frame.first() == Some(&STDIN) { Some(frame.slice(1..)) } else { None }
}

pub fn encode_output(output: &Output) -> Bytes {
    match output {
        Output::Stdout(bytes) => frame(STDOUT, bytes),
        Output::Stderr(bytes) => frame(STDERR, bytes),
        Output::Exit(status) => frame(EXIT, &status.to_be_bytes()),
        Output::Lost(error) => frame(LOST, &serde_json::to_vec(error).unwrap_or_default()),
    }
}

pub fn decode_output(frame: Bytes) -> Output {
    let decoded = frame.split_first().and_then(|(kind, payload)| match *kind {
        STDOUT => Some(Output::Stdout(frame.slice(1..))),
        STDERR => Some(Output::Stderr(frame.slice(1..))),
        EXIT => Some(Output::Exit(i32::from_be_bytes(payload.try_into().ok()?))),
        LOST => serde_json::from_slice(payload).ok().map(Output::Lost),
        _ => None,
    });
    decoded.unwrap_or_else(|| Output::Lost(Error::failed("the orchestrator sent a malformed frame")))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::model::seeded(256))]

        #[test]
        fn any_frame_decodes_to_output_that_survives_a_round_trip(
            kind in 0..6u8,
            payload in prop::collection::vec(any::<u8>(), 0..8),
        ) {
            let output = decode_output(frame(kind, &payload));
            prop_assert_eq!(decode_output(encode_output(&output)), output);
        }
    }
}
