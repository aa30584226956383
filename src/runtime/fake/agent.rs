//! Plays a guest's agent over the wire protocol. It has no hooks, and every command exits with status 0.

use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::task::JoinSet;

use super::steps::{Step, Steps};
use crate::guest::wire::{self, Decoder, Hello, Item, Reply, Request, kind};

/// Answers until the host hangs up. Each request has its own task, so one that is held up delays no other.
pub async fn serve(mut socket: UnixStream, steps: Steps) -> std::io::Result<()> {
    let mut decoder = Decoder::default();
    let mut answers = JoinSet::<Vec<u8>>::new();
    let mut buffer = vec![0; 64 << 10];
    loop {
        tokio::select! {
            Some(answer) = answers.join_next() => socket.write_all(&answer?).await?,
            count = socket.read(&mut buffer) => match count? {
                0 => return Ok(()),
                count => decoder.push(&buffer[..count]),
            },
        }
        while let Some(item) = decoder.pop() {
            match item {
                Item::Marker(nonce) => {
                    let mut greeting = Vec::new();
                    wire::put_greeting(
                        &mut greeting,
                        &nonce,
                        &Hello { version: wire::VERSION, ..Hello::default() },
                    );
                    socket.write_all(&greeting).await?;
                }
                Item::Frame(frame) if frame.kind == kind::REQUEST => {
                    answers.spawn(answer(frame.id, serde_json::from_slice(frame.payload)?, steps.clone()));
                }
                _ => {}
            }
        }
    }
}

/// The frames that answer one request.
async fn answer(id: u32, request: Request, steps: Steps) -> Vec<u8> {
    let reply = match request {
        Request::Wake(_) => {
            let outcome = steps.run(Step::WakeChecks, async { Ok(()) }).await;
            let check = json!({
                "name": "clock",
                "ok": outcome.is_ok(),
                "detail": outcome.err().map_or("passed".into(), |error| error.message),
            });
            serde_json::from_value(json!({ "woke": { "checks": [check], "hooks": {} } })).unwrap()
        }
        Request::Uptime => Reply::Uptime(0),
        Request::Spawn(_) => Reply::Started(id.into()),
        Request::Commands => Reply::Commands(Vec::new()),
        Request::Activity => Reply::Activity(Default::default()),
        Request::Hooks(_) => Reply::Hooks(Default::default()),
        Request::Attach { .. } => Reply::NotFound("there is no such command".into()),
        Request::Dial { .. } => Reply::Failed("nothing listens in a fake guest".into()),
        _ => Reply::Done,
    };
    let mut frames = Vec::new();
    wire::put_frame(&mut frames, kind::REPLY, id, &wire::json(&reply));
    if matches!(reply, Reply::Started(_)) {
        wire::put_frame(&mut frames, kind::CLOSE, id, &0u32.to_le_bytes());
    }
    frames
}
