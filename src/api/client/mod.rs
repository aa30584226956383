//! The typed client of the HTTP API. Each call returns when its work is done.

mod actions;
mod pinning;
mod ssh_relay;
mod transport;

use std::path::Path;
use std::sync::{Arc, OnceLock};

use bytes::{Bytes, BytesMut};
use futures_util::{SinkExt, StreamExt};
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};
use reqwest::{RequestBuilder, Response, header};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::mpsc;

pub use self::pinning::{accepting_only, examine_certificate};
use self::transport::{Sending, Transport};
use super::access::ROLE_HEADER;
use super::{LARGEST_ACTION_BODY, LARGEST_BODY, SSH_PROTOCOL, TOKEN_VARIABLE, WARNING_HEADER, stream};

use crate::model::*;

#[derive(Debug, Clone)]
pub struct Client {
    http: reqwest::Client,
    transport: Arc<Transport>,
    /// Those that every request has.
    headers: HeaderMap,
    uses_token_variable: bool,
    warning: Arc<Warning>,
}

/// The first warning that came with any answer, and who is to be told of it.
#[derive(Debug, Default)]
struct Warning {
    text: OnceLock<String>,
    listener: OnceLock<fn(&str)>,
}

impl Client {
    /// Connects on first use, and again whenever the orchestrator has been replaced.
    /// It calls with the token in `TORPOR_TOKEN`, if that is set.
    pub fn new(socket: &Path) -> Result<Self> {
        Self::with_token(Transport::socket(socket)?, token_of_environment(), None)
    }

    /// A client for another machine.
    pub fn remote(remote: &Remote) -> Result<Self> {
        let given = if remote.takes_token_variable { token_of_environment() } else { None };
        Self::with_token(Transport::remote(remote)?, given, remote.entry.token.as_deref().map(bearer))
    }

    /// The token from `TORPOR_TOKEN` takes the place of a context's.
    fn with_token(
        transport: Transport,
        given: Option<HeaderValue>,
        kept: Option<HeaderValue>,
    ) -> Result<Self> {
        let uses_token_variable = given.is_some();
        let headers = HeaderMap::from_iter(given.or(kept).map(|token| (header::AUTHORIZATION, token)));
        let http = transport.http_client(&headers, Sending::Requests)?;
        Ok(Self {
            http,
            transport: Arc::new(transport),
            headers,
            uses_token_variable,
            warning: Arc::default(),
        })
    }

    /// Without `TORPOR_TOKEN`, it gives up every right but the agent role's.
    pub fn for_agent(&self) -> Result<Self> {
        let mut agent = self.clone();
        if !self.uses_token_variable {
            agent.headers.insert(HeaderName::from_static(ROLE_HEADER), HeaderValue::from_static("agent"));
            agent.http = self.transport.http_client(&agent.headers, Sending::Requests)?;
        }
        Ok(agent)
    }

    /// Starts a request that goes on to send a stream, which the other end may leave unread for long.
    fn post_stream(&self, path: &str) -> Result<RequestBuilder> {
        let http = match &*self.transport {
            Transport::Tcp(_) => self.transport.http_client(&self.headers, Sending::Streams)?,
            Transport::Socket(_) | Transport::Ssh(..) => self.http.clone(),
        };
        Ok(http.post(self.url(path)))
    }

    /// Has the next connection through `ssh` start the other machine's orchestrator if none runs there.
    pub fn allow_start(&self) {
        if let Transport::Ssh(_, relay) = &*self.transport {
            relay.allow_start();
        }
    }

    pub async fn addresses(&self) -> Result<Addresses> {
        self.get("addresses").await
    }

    pub async fn images(&self) -> Result<ImageList> {
        self.get("images").await
    }

    /// `archive` is empty if the request names a registry's image.
    pub async fn import_image(&self, request: &ImageImport, archive: reqwest::Body) -> Result<ImportedImage> {
        self.json(self.post_stream("images")?.query(request).body(archive)).await
    }

    pub async fn share_image(&self, image: &FullName, request: &ShareRequest) -> Result<ImageInfo> {
        self.post(&format!("images/{}/share", segment(image)), request).await
    }

    pub async fn remove_image(&self, image: &FullName) -> Result<RemovedImage> {
        self.json(self.http.delete(self.url(&format!("images/{}", segment(image))))).await
    }

    /// Who the orchestrator takes this client for.
    pub async fn caller(&self) -> Result<Caller> {
        self.get("caller").await
    }

    pub async fn tokens(&self) -> Result<Vec<Token>> {
        self.get("tokens").await
    }

    pub async fn create_token(&self, request: &TokenRequest) -> Result<NewToken> {
        self.post("tokens", request).await
    }

    pub async fn revoke_token(&self, name: &Name) -> Result<Token> {
        self.json(self.http.delete(self.url(&format!("tokens/{name}")))).await
    }

    /// Whether an orchestrator answers.
    pub async fn is_up(&self) -> bool {
        self.ping().await.is_ok()
    }

    /// Fails with the reason why no orchestrator answers.
    pub async fn ping(&self) -> Result<()> {
        let response = self.send(self.http.get(self.url("health"))).await?;
        // A connection is used again only once its answer has been read.
        response.bytes().await.map(drop).map_err(unreachable)
    }

    /// What the orchestrator has warned of, such as that its catalog awaits repair.
    pub fn warning(&self) -> Option<&str> {
        self.warning.text.get().map(String::as_str)
    }

    /// Calls `listener` once, with a warning that has come or is yet to come.
    pub fn on_warning(&self, listener: fn(&str)) {
        if self.warning.listener.set(listener).is_ok() {
            self.warning().into_iter().for_each(listener);
        }
    }

    pub async fn status(&self) -> Result<Status> {
        self.get("status").await
    }

    /// Hibernates every VM, and returns those that it put to sleep as the orchestrator ends.
    pub async fn stop(&self) -> Result<Vec<Vm>> {
        self.post("stop", &()).await
    }

    /// Reports the usage of one namespace, or of all that the caller sees.
    pub async fn usage(&self, namespace: Option<&Name>) -> Result<UsageReport> {
        self.get(&namespace.map_or("usage".into(), |namespace| format!("usage?namespace={namespace}"))).await
    }

    pub async fn reload(&self) -> Result<Reloaded> {
        self.post("reload", &()).await
    }

    /// Opens the event stream, which starts with an overview.
    pub async fn events(&self) -> Result<Events> {
        Ok(Events::new(self.send(self.http.get(self.url("events"))).await?))
    }

    /// Opens the event stream without an overview, so it carries only what happens from now on.
    pub async fn changes(&self) -> Result<Events> {
        Ok(Events::new(self.send(self.http.get(self.url("events?overview=false"))).await?))
    }

    /// Lists VMs, ordered by namespace and name.
    pub async fn vms(&self, include_removed: bool) -> Result<Vec<Vm>> {
        self.get(&format!("vms?removed={include_removed}")).await
    }

    pub async fn vm(&self, vm: &VmRef) -> Result<Vm> {
        self.get(&vm_path(vm, "")).await
    }

    pub async fn create(&self, request: &CreateRequest) -> Result<Vm> {
        self.post("vms", request).await
    }

    /// Removes a VM, and returns it as it last was.
    pub async fn remove(&self, vm: &VmRef, request: &RemoveRequest) -> Result<Vm> {
        self.json(self.http.delete(self.url(&vm_path(vm, ""))).query(request)).await
    }

    /// Takes up to `MAX_PURGES_AT_ONCE` VMs, and gives their outcomes in the same order.
    pub async fn purge(&self, vms: &[VmRef]) -> Result<Vec<Result<Vm>>> {
        let request = PurgeRequest { vms: vms.iter().map(VmRef::to_string).collect() };
        let outcomes: Vec<PurgeOutcome> = self.post("purge", &request).await?;
        let outcomes = outcomes.into_iter().map(|outcome| match outcome {
            PurgeOutcome::Vm(vm) => Ok(*vm),
            PurgeOutcome::Error(error) => Err(error),
        });
        Ok(outcomes.collect())
    }

    pub async fn hibernate(&self, vm: &VmRef, request: &HibernateRequest) -> Result<Vm> {
        self.post(&vm_path(vm, "/hibernate"), request).await
    }

    pub async fn restore(&self, vm: &VmRef, request: &RestoreRequest) -> Result<Restore> {
        self.post(&vm_path(vm, "/restore"), request).await
    }

    pub async fn fork(&self, vm: &VmRef, request: &ForkRequest) -> Result<Vec<Vm>> {
        self.post(&vm_path(vm, "/fork"), request).await
    }

    pub async fn retain(&self, vm: &VmRef, request: &RetainRequest) -> Result<Vm> {
        self.post(&vm_path(vm, "/retain"), request).await
    }

    pub async fn set(&self, vm: &VmRef, request: &SetRequest) -> Result<Vm> {
        self.post(&vm_path(vm, "/set"), request).await
    }

    pub async fn rename(&self, vm: &VmRef, request: &RenameRequest) -> Result<Vm> {
        self.post(&vm_path(vm, "/rename"), request).await
    }

    pub async fn hold(&self, vm: &VmRef) -> Result<Vm> {
        self.post(&vm_path(vm, "/hold"), &()).await
    }

    pub async fn release(&self, vm: &VmRef) -> Result<Vm> {
        self.post(&vm_path(vm, "/release"), &()).await
    }

    pub async fn recover(&self, vm: &VmRef, request: &RecoverRequest) -> Result<Vm> {
        self.post(&vm_path(vm, "/recover"), request).await
    }

    pub async fn reboot(&self, vm: &VmRef, request: &RebootRequest) -> Result<Vm> {
        self.post(&vm_path(vm, "/reboot"), request).await
    }

    pub async fn commit_image(&self, vm: &VmRef, request: &CommitRequest) -> Result<ImageInfo> {
        self.post(&vm_path(vm, "/commit"), request).await
    }

    /// The end of the guest's console, raw: escape it before showing it. It wakes nothing.
    pub async fn logs(&self, vm: &VmRef) -> Result<String> {
        self.send(self.http.get(self.url(&vm_path(vm, "/logs")))).await?.text().await.map_err(unreachable)
    }

    /// The busiest first. It fails for a VM that does not run, and wakes nothing.
    pub async fn processes(&self, vm: &VmRef) -> Result<Vec<GuestProcess>> {
        self.get(&vm_path(vm, "/processes")).await
    }

    pub async fn kill(&self, vm: &VmRef, request: &KillRequest) -> Result<()> {
        self.post(&vm_path(vm, "/kill"), request).await
    }

    pub async fn timeline(&self, query: &TimelineQuery) -> Result<Vec<TimelineEntry>> {
        self.json(self.http.get(self.url("timeline")).query(query)).await
    }

    /// The graphs of one VM, or of the host.
    pub async fn graphs(&self, vm: Option<&VmRef>, span: units::Span) -> Result<Graphs> {
        let path = vm.map_or("graphs".into(), |vm| vm_path(vm, "/graphs"));
        self.json(self.http.get(self.url(&path)).query(&GraphQuery { span: Some(span) })).await
    }

    pub async fn disk(&self) -> Result<DiskReport> {
        self.get("disk").await
    }

    pub async fn snapshot(&self, vm: &VmRef) -> Result<Snapshot> {
        self.post(&vm_path(vm, "/snapshots"), &()).await
    }

    /// Lists snapshots, oldest first.
    pub async fn snapshots(&self, vm: Option<&VmRef>) -> Result<Vec<Snapshot>> {
        self.get(&vm.map_or("snapshots".into(), |vm| vm_path(vm, "/snapshots"))).await
    }

    pub async fn archived(&self) -> Result<Vec<ArchivedVm>> {
        self.get("archive").await
    }

    pub async fn adopt(&self, request: &AdoptRequest) -> Result<Vm> {
        self.post("adopt", request).await
    }

    pub async fn prune(&self, request: &PruneRequest) -> Result<PruneReport> {
        self.post("prune", request).await
    }

    pub async fn verify(&self) -> Result<VerifyReport> {
        self.post("verify", &()).await
    }

    /// Starts a command, waking the VM if it sleeps.
    pub async fn exec(&self, vm: &VmRef, spec: &CommandSpec) -> Result<Command> {
        self.open_command(vm, self.post_stream(&vm_path(vm, "/commands"))?.json(spec)).await
    }

    /// Starts a command that needs nobody attached.
    pub async fn exec_detached(&self, vm: &VmRef, spec: &CommandSpec) -> Result<Detached> {
        self.post(&vm_path(vm, "/commands/detached"), spec).await
    }

    /// Lists a VM's commands, oldest first. It wakes the VM if it sleeps.
    pub async fn commands(&self, vm: &VmRef) -> Result<Vec<CommandEntry>> {
        self.get(&vm_path(vm, "/commands")).await
    }

    pub async fn attach(&self, vm: &VmRef, id: u64) -> Result<Command> {
        self.open_command(vm, self.post_stream(&vm_path(vm, &format!("/commands/{id}/attach")))?).await
    }

    /// Like `logs`, and then all that is added. It neither wakes the VM nor keeps it awake.
    pub async fn follow_logs(&self, vm: &VmRef) -> Result<Log> {
        self.send(self.http.get(self.url(&vm_path(vm, "/logs/follow")))).await.map(Log)
    }

    /// Runs the wake checks again. The answer's `blocked` says whether one still fails.
    pub async fn recheck(&self, vm: &VmRef) -> Result<Restore> {
        self.post(&vm_path(vm, "/recheck"), &()).await
    }

    /// Overrides a failed wake check.
    pub async fn unblock(&self, vm: &VmRef) -> Result<Vm> {
        self.post(&vm_path(vm, "/unblock"), &()).await
    }

    /// Dropping the call ends the race and removes its forks.
    pub async fn race(&self, vm: &VmRef, request: &RaceRequest) -> Result<Race> {
        self.post(&vm_path(vm, "/race"), request).await
    }

    /// A connection to an SSH server in the guest, which accepts the request's key. It wakes the VM.
    pub async fn ssh(&self, vm: &VmRef, request: &SshRequest) -> Result<reqwest::Upgraded> {
        let request = self.post_stream(&vm_path(vm, "/ssh"))?.json(request);
        let request = request.header(header::CONNECTION, "upgrade").header(header::UPGRADE, SSH_PROTOCOL);
        self.send(request).await?.upgrade().await.map_err(unreachable)
    }

    async fn open_command(&self, vm: &VmRef, request: RequestBuilder) -> Result<Command> {
        let request = request.header(header::CONNECTION, "upgrade").header(header::UPGRADE, stream::PROTOCOL);
        let response = self.send(request).await?;
        let id = response
            .headers()
            .get(stream::COMMAND_ID_HEADER)
            .and_then(|value| value.to_str().ok()?.parse().ok());
        let id: u64 = id.ok_or_else(|| Error::failed("the orchestrator did not name the command"))?;
        let (mut to_server, mut from_server) =
            stream::framed(response.upgrade().await.map_err(unreachable)?).split();
        let (stdin, mut typed) = mpsc::channel::<Bytes>(4);
        let (control, mut controls) = mpsc::channel::<Control>(16);
        let (printed, output) = mpsc::channel::<Output>(4);

        let client = self.clone();
        let control_path = vm_path(vm, &format!("/commands/{id}/control"));
        tokio::spawn(async move {
            let send_stdin = async {
                while let Some(bytes) = typed.recv().await {
                    for piece in bytes.chunks(stream::MAX_PAYLOAD) {
                        let _ = to_server.send(stream::encode_stdin(piece)).await;
                    }
                }
                let _ = to_server.send(stream::encode_stdin(&[])).await;
                std::future::pending::<()>().await;
            };
            let receive = async {
                loop {
                    let next = match from_server.next().await {
                        Some(Ok(frame)) => stream::decode_output(frame.freeze()),
                        _ => Output::Lost(gone("the connection closed")),
                    };
                    let is_last = matches!(next, Output::Exit(_) | Output::Lost(_));
                    if printed.send(next).await.is_err() || is_last {
                        return;
                    }
                }
            };
            tokio::select! { () = send_stdin => {}, () = receive => {}, () = printed.closed() => {} }
        });
        tokio::spawn(async move {
            while let Some(control) = controls.recv().await {
                // A command that has just ended takes no signal, and its exit is on its way.
                let _ = client.post::<()>(&control_path, &control).await;
            }
        });
        Ok(Command { id, stdin, control, output })
    }

    fn url(&self, path: &str) -> String {
        format!("{}/v1/{path}", self.transport.origin())
    }

    async fn send(&self, request: RequestBuilder) -> Result<Response> {
        #[derive(serde::Deserialize)]
        struct Failure {
            error: Error,
        }
        let (http, request) = request.build_split();
        let request = request.map_err(unreachable)?;
        // The orchestrator would hang up half-way through it, before its refusal could be read.
        let limit =
            if request.url().path().ends_with("/actions") { LARGEST_ACTION_BODY } else { LARGEST_BODY };
        if request.body().and_then(|body| body.as_bytes()).is_some_and(|body| body.len() > limit) {
            return Err(Error::invalid(format!("the request is larger than {}", units::Size(limit as u64))));
        }
        let changes_something = request.method() != reqwest::Method::GET;
        let response =
            http.execute(request).await.map_err(|error| self.transport.explain(&error, changes_something))?;
        if let Some(warning) = response.headers().get(WARNING_HEADER)
            && self.warning.text.set(String::from_utf8_lossy(warning.as_bytes()).into_owned()).is_ok()
            && let Some(listener) = self.warning.listener.get()
        {
            self.warning().into_iter().for_each(listener);
        }
        let status = response.status();
        if status.is_success() || status.is_informational() {
            return Ok(response);
        }
        let failure = response.json::<Failure>().await;
        Err(failure.map_or_else(
            |_| {
                Error::failed(format!("the answer {status} is not one of Torpor's API"))
                    .hint("checking the port")
            },
            |failure| failure.error,
        ))
    }

    async fn json<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T> {
        let body = self.send(request).await?.bytes().await.map_err(unreachable)?;
        serde_json::from_slice(&body).context("cannot read the orchestrator's answer")
    }

    async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        self.json(self.http.get(self.url(path))).await
    }

    async fn post<T: DeserializeOwned>(&self, path: &str, body: &impl Serialize) -> Result<T> {
        self.json(self.http.post(self.url(path)).json(body)).await
    }
}

/// A guest's console as it grows, raw.
#[derive(Debug)]
pub struct Log(Response);

impl Log {
    /// `None` once the VM is removed or the orchestrator has stopped.
    pub async fn next(&mut self) -> Result<Option<Bytes>> {
        self.0.chunk().await.map_err(unreachable)
    }
}

/// The event stream.
#[derive(Debug)]
pub struct Events(Lines);

impl Events {
    pub fn new(response: Response) -> Self {
        Self(Lines::new(response))
    }

    /// Fails when the orchestrator goes away. Cancel-safe.
    pub async fn next(&mut self) -> Result<Event> {
        self.0.next().await?.ok_or_else(|| gone("it has stopped"))
    }
}

/// An answer that has one JSON object on each line.
#[derive(Debug)]
pub struct Lines {
    response: Response,
    buffer: BytesMut,
    /// How much of `buffer` is known to hold no line end.
    searched: usize,
}

impl Lines {
    fn new(response: Response) -> Self {
        Self { response, buffer: BytesMut::new(), searched: 0 }
    }

    /// Returns nothing at the answer's end. Cancel-safe.
    pub async fn next<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        loop {
            while let Some(end) = self.buffer[self.searched..].iter().position(|&byte| byte == b'\n') {
                let line = self.buffer.split_to(std::mem::take(&mut self.searched) + end + 1);
                // A newer orchestrator may send kinds of line that this client does not know.
                if let Ok(object) = serde_json::from_slice(&line) {
                    return Ok(Some(object));
                }
            }
            self.searched = self.buffer.len();
            let Some(chunk) = self.response.chunk().await.map_err(unreachable)? else { return Ok(None) };
            self.buffer.extend_from_slice(&chunk);
        }
    }
}

fn token_of_environment() -> Option<HeaderValue> {
    let token = std::env::var_os(TOKEN_VARIABLE)?;
    Some(bearer(&text::decode(token.as_encoded_bytes()).unwrap_or_default()))
}

/// An empty or garbled token is sent as a wrong one, so that it never falls back to the user's own rights.
fn bearer(token: &str) -> HeaderValue {
    let value = HeaderValue::try_from(format!("Bearer {}", token.trim()));
    let mut value = value.unwrap_or(HeaderValue::from_static("Bearer"));
    value.set_sensitive(true);
    value
}

fn segment(name: &impl ToString) -> String {
    name.to_string().replace('/', "%2F")
}

fn vm_path(vm: &VmRef, rest: &str) -> String {
    format!("vms/{}{rest}", segment(vm))
}

fn unreachable(error: reqwest::Error) -> Error {
    gone(&crate::host::socket::root_cause(&error))
}

fn gone(why: &str) -> Error {
    Error::unavailable(format!("cannot reach the orchestrator: {why}"))
        .safe("VMs outlive it, and the next one finishes or undoes what was under way")
        .hint("torpor ls")
}
