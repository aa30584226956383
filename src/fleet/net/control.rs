//! The verbs that a guest can ask of its host with `torpor-guest VERB ...`.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::sync::Semaphore;

use crate::guest::Stream;
use crate::host::pace::Pace;
use crate::model::units::Size;
use crate::model::{Error, ErrorKind, Result, VmId, text};

const LARGEST_REQUEST: u64 = 256 << 10;
const MOST_AT_ONCE: usize = 32;
const CALL_STEP: Duration = Duration::from_millis(100);
const CALL_BURST: u32 = 20;

/// A call as the guest sent it. None of it can be trusted.
#[derive(Debug, Clone, Deserialize)]
pub struct GuestRequest {
    /// It starts with the verb.
    pub argv: Vec<String>,
    #[serde(default)]
    pub cwd: String,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub struct GuestReply {
    pub stdout: String,
    pub stderr: String,
    pub status: i32,
    /// The call that the guest makes next, and repeats whenever the channel is reset.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub again: Vec<String>,
    /// The VM goes to sleep once the guest has this reply. The caller returns at the wake.
    #[serde(skip)]
    pub then_sleep: bool,
}

impl GuestReply {
    pub fn line(line: impl std::fmt::Display) -> Self {
        Self { stdout: format!("{line}\n"), ..Self::default() }
    }
}

impl From<Error> for GuestReply {
    fn from(error: Error) -> Self {
        let status = if error.kind == ErrorKind::Invalid { 2 } else { 1 };
        Self { stderr: error.report() + "\n", status, ..Self::default() }
    }
}

type Handler = Arc<dyn Fn(VmId, GuestRequest) -> BoxFuture<'static, GuestReply> + Send + Sync>;

#[derive(Default)]
pub struct GuestVerbs(Mutex<BTreeMap<&'static str, (&'static str, Handler)>>);

/// Limits how quickly and how much one session may call.
pub(super) struct Calls {
    pace: Pace,
    open: Arc<Semaphore>,
}

impl Default for Calls {
    fn default() -> Self {
        Self { pace: Pace::new(CALL_STEP, CALL_BURST), open: Arc::new(Semaphore::new(MOST_AT_ONCE)) }
    }
}

impl GuestVerbs {
    /// `usage` starts with the verb's name. The handler's future is dropped if the caller hangs up or its VM
    /// sleeps, and waiting in it does not keep the VM awake.
    pub fn add<Answer: Future<Output = GuestReply> + Send + 'static>(
        &self,
        name: &'static str,
        usage: &'static str,
        handler: impl Fn(VmId, GuestRequest) -> Answer + Send + Sync + 'static,
    ) {
        let handler: Handler = Arc::new(move |id, request| Box::pin(handler(id, request)));
        self.0.lock().insert(name, (usage, handler));
    }

    /// Answers one call from a guest, and says whether the VM is to sleep now.
    pub(super) async fn answer(&self, id: &VmId, calls: &Mutex<Calls>, stream: &mut Stream) -> bool {
        let (wait, place) = {
            let mut calls = calls.lock();
            (calls.pace.reserve(Instant::now()), calls.open.clone().try_acquire_owned())
        };
        tokio::time::sleep(wait).await;
        let request = match &place {
            Ok(_) => read_request(stream).await,
            Err(_) => Err(Error::exhausted(format!("{MOST_AT_ONCE} requests of this VM are already open"))
                .safe("nothing was done")),
        };
        let reply = match request {
            Ok(request) => tokio::select! {
                biased;
                reply = self.run(id.clone(), request) => reply,
                _ = stream.read_u8() => return false,
            },
            Err(error) => error.into(),
        };
        let mut line = serde_json::to_vec(&reply).unwrap_or_default();
        line.push(b'\n');
        stream.write_all(&line).await.is_ok() && reply.then_sleep
    }

    async fn run(&self, id: VmId, request: GuestRequest) -> GuestReply {
        let verbs = self.0.lock().clone();
        let is_help = |word: &str| matches!(word, "--help" | "-h");
        let list = verbs.values().map(|(usage, _)| format!("  torpor-guest {usage}\n"));
        let list = format!("Requests to the host:\n{}", list.collect::<String>());
        let name = request.argv.first().map_or("help", String::as_str);
        match verbs.get(name) {
            Some((usage, _)) if request.argv.get(1).is_some_and(|word| is_help(word)) => {
                GuestReply::line(format_args!("torpor-guest {usage}"))
            }
            Some((_, handler)) => handler(id, request).await,
            None if name == "help" || is_help(name) => GuestReply { stdout: list, ..GuestReply::default() },
            None => {
                let reply =
                    GuestReply::from(Error::invalid(format!("there is no verb {}", text::quote(name))));
                GuestReply { stderr: reply.stderr + &list, ..reply }
            }
        }
    }
}

async fn read_request(stream: &mut Stream) -> Result<GuestRequest> {
    let mut line = Vec::new();
    BufReader::new(stream.take(LARGEST_REQUEST)).read_until(b'\n', &mut line).await?;
    if line.last() != Some(&b'\n') {
        return Err(Error::invalid(format!(
            "the request is cut off, or larger than {}",
            Size(LARGEST_REQUEST)
        )));
    }
    serde_json::from_slice(&line).map_err(|_| Error::invalid("the request is malformed"))
}
