//! The client against a peer whose every kind of frame is damaged in turn.

use std::time::Duration;

use proptest::prelude::*;
use proptest::sample::Index;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::peer::{Peer, connect};
use crate::guest::wire::{self, Hooks, Open, Reply, Request, json, kind};
use crate::guest::{Service, Wake};
use crate::model::mutation::{edits, mutate};
use crate::model::{Output, text};

/// Takes the three calls that are waiting, and returns all that an honest agent might send next.
async fn honest_frames(peer: &mut Peer, stream: u32) -> Vec<(u8, u32, Vec<u8>)> {
    let mut frames = vec![
        (kind::DATA, stream, b"output".to_vec()),
        (kind::OPEN, 2, json(&Open { service: Service::Forward(80), gated_command: Some(7) })),
        (kind::DATA, 2, b"request".to_vec()),
    ];
    for _ in 0..3 {
        let (id, request) = peer.request().await;
        let reply = match request {
            Request::Wake(_) => Reply::Woke {
                checks: vec![wire::Check {
                    name: "clock".into(),
                    ok: true,
                    detail: "set".into(),
                    micros: Some(40),
                }],
                hooks: Hooks { names: vec![], forked: true, hostname: "agent".into() },
            },
            Request::Activity => Reply::Activity(wire::Activity { cpu_micros: 12, ..Default::default() }),
            _ => Reply::Uptime(1000),
        };
        frames.push((kind::REPLY, id, json(&reply)));
    }
    frames.extend([(kind::EOF, 2, vec![]), (kind::CLOSE, stream, 3u32.to_le_bytes().into())]);
    frames
}

proptest! {
    #![proptest_config(crate::model::seeded(1000))]

    #[test]
    fn whatever_a_guest_sends_every_call_ends_and_its_words_are_tame(
        (victim, edits, spares_framing) in (any::<Index>(), edits(), any::<bool>()),
    ) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let conversation = async {
            let (guest, mut peer) = connect().await;
            let (mut command, stream) = peer.spawn(&guest).await;
            let lie = async move {
                let frames = honest_frames(&mut peer, stream).await;
                let mut bytes = Vec::new();
                for (index, (kind, id, payload)) in frames.iter().enumerate() {
                    let is_damaged = spares_framing && index == victim.index(frames.len());
                    let payload = if is_damaged { &mutate(payload, &edits) } else { payload };
                    wire::put_frame(&mut bytes, *kind, *id, payload);
                }
                let bytes = if spares_framing { bytes } else { mutate(&bytes, &edits) };
                peer.socket.write_all(&bytes).await.unwrap();
                peer.socket.shutdown().await.unwrap();
                peer
            };
            let serve = async {
                while let Ok(mut incoming) = guest.accept().await {
                    let _ = incoming.stream.read_to_end(&mut Vec::new()).await;
                }
                while let Some(Output::Stdout(_) | Output::Stderr(_)) = command.output.recv().await {}
            };
            let wake = Wake { thaw: true, slept: Some(Duration::ZERO), ..Wake::default() };
            tokio::join!(guest.wake(&wake), guest.activity(), guest.commands(), serve, lie).0
        };
        // The limit is only there to end a test that has failed.
        let woke = runtime.block_on(async { tokio::time::timeout(Duration::from_secs(240), conversation).await });
        for check in woke.unwrap().unwrap_or_default() {
            let words = check.name + &check.outcome;
            prop_assert_eq!(text::escape(&words), &*words);
        }
    }
}
