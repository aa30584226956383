//! The routes for commands and files in one sandbox. Each request needs that sandbox's access token, or a URL
//! that was signed with it.

mod connect;
mod filesystem;
mod following;
mod processes;
mod transfers;

use axum::Router;
use axum::extract::{FromRequestParts, Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderMap, Method, StatusCode};
use axum::middleware::{Next, from_fn_with_state, map_response};
use axum::response::Response;
use axum::routing::{get, post};
use base64::prelude::{BASE64_STANDARD, Engine};

use self::transfers::FileQuery;
use super::Server;
use super::auth::{self, ACCESS_TOKEN_HEADER, Client, Purpose, Signed};
use super::failure::{Answer, Failure, read_query};
use super::ports::Address;
use crate::api::access::Holder;
use crate::fleet::Connection;
use crate::gate::Operation;
use crate::guest::PathTool;
use crate::guest::wire::{PathOperation, PathRequest};
use crate::model::idle::WakeCause;
use crate::model::{Error, Result, Vm, VmId};

#[rustfmt::skip]
pub fn routes(server: &Server) -> Router<Server> {
    let guard = from_fn_with_state(server.clone(), guard);
    let calls = Router::new()
        .route("/process.Process/Start", post(processes::start))
        .route("/process.Process/Connect", post(processes::connect))
        .route("/process.Process/List", post(processes::list))
        .route("/process.Process/Update", post(processes::resize))
        .route("/process.Process/SendInput", post(processes::send_input))
        .route("/process.Process/StreamInput", post(processes::stream_input))
        .route("/process.Process/CloseStdin", post(processes::close_stdin))
        .route("/process.Process/SendSignal", post(processes::send_signal))
        .route("/filesystem.Filesystem/Stat", post(filesystem::stat))
        .route("/filesystem.Filesystem/MakeDir", post(filesystem::make_directory))
        .route("/filesystem.Filesystem/Move", post(filesystem::rename))
        .route("/filesystem.Filesystem/ListDir", post(filesystem::list))
        .route("/filesystem.Filesystem/Remove", post(filesystem::remove))
        .route("/filesystem.Filesystem/WatchDir", post(filesystem::watch))
        .route("/filesystem.Filesystem/CreateWatcher", post(filesystem::start_watcher))
        .route("/filesystem.Filesystem/GetWatcherEvents", post(filesystem::watcher_events))
        .route("/filesystem.Filesystem/RemoveWatcher", post(filesystem::stop_watcher))
        .route_layer(guard.clone())
        .route_layer(map_response(connect::reword_failure));
    Router::new()
        .route("/health", get(async || StatusCode::NO_CONTENT))
        .route("/files", get(transfers::download).post(transfers::upload))
        .route_layer(guard)
        .merge(calls)
}

/// It resumes a paused sandbox that resumes on use, and leaves a VM that only sleeps asleep.
async fn guard(State(server): State<Server>, mut request: Request, next: Next) -> Answer<Response> {
    let identified = identify(&server, &request);
    let holder = identified.as_ref().map(|(_, holder)| holder.clone()).map_err(Error::clone);
    let client = Client::admit(&server, auth::peer_of(&request)?, holder)?;
    let (id, _) = identified?;
    let user = user_of(request.headers())?;
    let visit = async {
        let vm = server.sandboxes.for_use(&id).await?.vm;
        request.extensions_mut().insert(Visit { server: server.clone(), client: client.clone(), vm, user });
        Ok::<_, Failure>(next.run(request).await)
    };
    client.run(async { axum::response::IntoResponse::into_response(visit.await) }).await
}

pub fn identify(server: &Server, request: &Request) -> Result<(VmId, Holder)> {
    let addressed = Address::of(request.headers()).map(|address| address.sandbox);
    if let Some(token) = auth::header(request.headers(), ACCESS_TOKEN_HEADER) {
        let id = addressed.ok_or_else(|| auth::unauthenticated("the request names no sandbox"))?;
        return auth::check_sandbox_token(server, token, Purpose::Access, &id).map(|holder| (id, holder));
    }
    let query = read_query::<FileQuery>(request.uri()).ok().filter(|_| request.uri().path() == "/files");
    let Some(FileQuery { path, username, signature: Some(signature), signature_expiration }) = query else {
        return Err(auth::unauthenticated("the request has no access token"));
    };
    // A signature is checked against every sandbox.
    if !request.extensions().get().is_some_and(|peer| server.access.failures.is_within_limit(peer)) {
        return Err(auth::unauthenticated("the signature was not checked"));
    }
    let signed = Signed {
        path: path.as_deref().unwrap_or_default(),
        operation: if request.method() == Method::POST { "write" } else { "read" },
        user: username.as_deref().unwrap_or_default(),
        expires_at: signature_expiration,
    };
    match signed.signer(server, &signature)? {
        (id, _) if addressed.is_some_and(|addressed| addressed != id) => {
            Err(auth::unauthenticated("the signature is another sandbox's"))
        }
        signer => Ok(signer),
    }
}

/// `Authorization: Basic` only names the user in the guest, and has no password.
fn user_of(headers: &HeaderMap) -> Answer<Option<String>> {
    let Some(encoded) = auth::header(headers, "authorization").and_then(|value| value.strip_prefix("Basic "))
    else {
        return Ok(None);
    };
    let login = String::from_utf8(BASE64_STANDARD.decode(encoded).map_err(Failure::malformed)?)
        .map_err(Failure::malformed)?;
    Ok(login.split(':').next().filter(|user| !user.is_empty()).map(String::from))
}

/// A request that has been let into a sandbox.
#[derive(Clone)]
pub struct Visit {
    server: Server,
    client: Client,
    vm: Vm,
    /// Who it acts as in the guest, if not the usual user.
    user: Option<String>,
}

impl FromRequestParts<Server> for Visit {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, _: &Server) -> Answer<Self> {
        Ok(parts.extensions.remove().ok_or_else(|| Error::failed("the caller is not known"))?)
    }
}

impl Visit {
    /// Hold it only until a command has started, because the VM cannot sleep meanwhile.
    async fn connect(&self) -> Answer<Connection> {
        self.server.sandboxes.connect(&self.vm.id, WakeCause::Command).await
    }

    async fn path_tool(&self, operation: PathOperation) -> Answer<PathTool> {
        let request = PathRequest { user: self.user.clone(), operation };
        Ok(PathTool::start(&self.connect().await?.guest, &request).await?)
    }

    fn audit(&self, mut operation: Operation) {
        operation.arguments.extend(self.user.iter().map(|user| format!("user={user}")));
        self.client.audit(&self.server, &self.vm, operation);
    }
}
