//! Calls that start, follow, feed and signal a sandbox's processes. Each process is a job of Torpor's agent.

use std::collections::BTreeMap;

use axum::Json;
use axum::body::Body;
use axum::http::HeaderMap;
use axum::response::Response;
use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::StreamExt;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;

use super::connect::{self, Timing};
use super::{Visit, following};
use crate::api::e2b::auth;
use crate::api::e2b::failure::{Answer, Failure, read_json};
use crate::fleet::Connection;
use crate::gate::Operation;
use crate::guest::wire::{JobHandle, JobSelector};
use crate::guest::{JobOutput, Stream};
use crate::model::{CommandSpec, Control, Error, ErrorKind, WindowSize};

const LONGEST_ARGUMENT: usize = 128 << 10;
/// How long a stream of input may carry nothing.
const INPUT_PATIENCE: std::time::Duration = std::time::Duration::from_secs(3600);

/// The message that a call with nothing to tell answers with.
type Empty = Json<Value>;

fn done() -> Empty {
    Json(json!({}))
}

#[derive(Deserialize)]
struct Start {
    process: Program,
    pty: Option<Pty>,
    tag: Option<String>,
    stdin: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Program {
    cmd: String,
    args: Vec<String>,
    envs: BTreeMap<String, String>,
    cwd: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Pty {
    size: PtySize,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct PtySize {
    cols: u16,
    rows: u16,
}

impl From<Pty> for WindowSize {
    fn from(Pty { size }: Pty) -> Self {
        Self { rows: size.rows, columns: size.cols }
    }
}

/// As with E2B, a process is killed when the time-out of the call that started it passes.
pub async fn start(visit: Visit, headers: HeaderMap, body: Body) -> Answer<Response> {
    let timing = Timing::of(&headers);
    let Start { process, pty, tag, stdin } = connect::only_message(body).await?;
    if process.args.iter().any(|argument| argument.len() >= LONGEST_ARGUMENT) {
        return Err(Failure::invalid(
            "the command is longer than the 128 KiB that Linux allows; write it to a file",
        ));
    }
    let spec = CommandSpec {
        argv: [process.cmd].into_iter().chain(process.args).collect(),
        env: process.envs,
        cwd: process.cwd.filter(|cwd| !cwd.is_empty()),
        user: visit.user.clone(),
        pty: pty.map(WindowSize::from),
        timeout_ms: timing.limit.map(|limit| limit.as_millis() as u64),
        force: false,
    };
    let arguments = spec
        .env
        .keys()
        .map(|name| format!("env={name}"))
        .chain(spec.cwd.iter().map(|cwd| format!("cwd={cwd}")));
    visit.audit(Operation { command: spec.argv.clone(), ..auth::operation("exec", arguments) });
    let output = visit.connect().await?.guest.jobs().start(spec, tag, stdin.unwrap_or(true)).await?;
    Ok(stream(visit, timing, output))
}

fn stream(visit: Visit, timing: Timing, output: JobOutput) -> Response {
    timing.stream(following::events(visit, output), json!({ "event": { "keepalive": {} } }))
}

#[derive(Deserialize)]
struct Selected {
    process: JobSelector,
}

/// It gives the output that no client has had yet, also of a process that has ended meanwhile.
pub async fn connect(visit: Visit, headers: HeaderMap, body: Body) -> Answer<Response> {
    let timing = Timing::of(&headers);
    let Selected { process } = connect::only_message(body).await?;
    let connection = visit.connect().await?;
    let job = connection.guest.jobs().find(process).await?;
    visit.audit(auth::operation("attach", [format!("command={}", job.command)]));
    let output = connection.guest.jobs().follow(job.command, None).await?;
    Ok(stream(visit, timing, output))
}

pub async fn list(visit: Visit) -> Answer<Json<Value>> {
    let jobs = visit.connect().await?.guest.jobs().list().await?.into_iter().map(|job| {
        let config =
            json!({ "cmd": job.argv.first(), "args": job.argv.get(1..), "envs": job.env, "cwd": job.cwd });
        json!({ "pid": job.pid, "tag": job.tag, "config": config })
    });
    Ok(Json(json!({ "processes": Vec::from_iter(jobs) })))
}

async fn find_running(visit: &Visit, process: JobSelector) -> Answer<(Connection, JobHandle)> {
    let connection = visit.connect().await?;
    let job = connection.guest.jobs().find(process).await?;
    if !job.is_running {
        return Err(Error::not_found(format!("the process {} has ended", job.pid)).into());
    }
    Ok((connection, job))
}

#[derive(Deserialize)]
struct Update {
    process: JobSelector,
    pty: Option<Pty>,
}

pub async fn resize(visit: Visit, body: Body) -> Answer<Empty> {
    let Update { process, pty } = read_json(body).await?;
    let (connection, job) = find_running(&visit, process).await?;
    if let Some(pty) = pty {
        connection.guest.control(job.command, Control::Resize(pty.into())).await?;
    }
    Ok(done())
}

#[derive(Deserialize)]
struct SendSignal {
    process: JobSelector,
    #[serde(default)]
    signal: Value,
}

pub async fn send_signal(visit: Visit, body: Body) -> Answer<Empty> {
    let SendSignal { process, signal } = read_json(body).await?;
    let signal = match (signal.as_str(), signal.as_i64()) {
        (Some("SIGNAL_SIGKILL"), _) | (_, Some(9)) => libc::SIGKILL,
        (Some("SIGNAL_SIGTERM"), _) | (_, Some(15)) => libc::SIGTERM,
        _ => return Err(Failure::invalid("the signal is neither SIGNAL_SIGTERM nor SIGNAL_SIGKILL")),
    };
    let (connection, job) = find_running(&visit, process).await?;
    visit.audit(auth::operation("signal", [format!("command={}", job.command), format!("signal={signal}")]));
    connection.guest.control(job.command, Control::Signal(signal)).await?;
    Ok(done())
}

/// Each is in Base64.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Input {
    stdin: Option<String>,
    pty: Option<String>,
}

async fn open_feed(visit: &Visit, process: JobSelector) -> Answer<(Stream, JobHandle)> {
    let (connection, job) = find_running(visit, process).await?;
    let feed = connection.guest.jobs().feed(job.command).await;
    let feed = feed.map_err(|error| match error.kind {
        // The agent refuses a process that takes no input.
        ErrorKind::Failed => {
            Error::conflict(format!("cannot send input to the process {}: {error}", job.pid))
        }
        _ => error,
    });
    Ok((feed?, job))
}

async fn write(feed: &mut Stream, input: Input) -> Answer<()> {
    let bytes =
        BASE64_STANDARD.decode(input.stdin.or(input.pty).unwrap_or_default()).map_err(Failure::malformed)?;
    let written = feed.write_all(&bytes).await;
    Ok(written.map_err(|_| {
        Error::conflict("the process ended, or its VM slept, before it had taken all its input")
    })?)
}

#[derive(Deserialize)]
struct SendInput {
    process: JobSelector,
    #[serde(default)]
    input: Input,
}

pub async fn send_input(visit: Visit, body: Body) -> Answer<Empty> {
    let SendInput { process, input } = read_json(body).await?;
    let (mut feed, _) = open_feed(&visit, process).await?;
    write(&mut feed, input).await.map(|()| done())
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum InputEvent {
    Start {
        process: JobSelector,
    },
    Data {
        #[serde(default)]
        input: Input,
    },
    Keepalive {},
}

pub async fn stream_input(visit: Visit, body: Body) -> Answer<Response> {
    let mut events = connect::messages::<InputEvent>(body);
    let mut feed = None;
    let stalled = |_| Failure::invalid("the stream of input has stalled");
    while let Some(event) = tokio::time::timeout(INPUT_PATIENCE, events.next()).await.map_err(stalled)? {
        match (event?, &mut feed) {
            (InputEvent::Start { process }, _) => feed = Some(open_feed(&visit, process).await?.0),
            (InputEvent::Data { input }, Some(feed)) => write(feed, input).await?,
            (InputEvent::Data { .. }, None) => {
                return Err(Failure::invalid("input came before its process was named"));
            }
            (InputEvent::Keepalive {}, _) => {}
        }
    }
    Ok(connect::empty_stream_answer())
}

pub async fn close_stdin(visit: Visit, body: Body) -> Answer<Empty> {
    let Selected { process } = read_json(body).await?;
    let (mut feed, job) = open_feed(&visit, process).await?;
    if job.has_pty {
        return Err(Failure::invalid("a terminal has no stdin to close; send it Ctrl-D"));
    }
    feed.shutdown().await.map_err(Error::from)?;
    Ok(done())
}
