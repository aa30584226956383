//! Who may do what on E2B's listener.
//!
//! A sandbox's access token and its traffic token are derived from the token that asked for them and from the
//! sandbox's id. So each opens one sandbox, says whose it is, and ends when that token does.

use axum::body::{Body, HttpBody};
use axum::extract::Request;
use axum::http::{HeaderMap, StatusCode};
use axum::response::Response;
use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use futures_util::{StreamExt, stream};

use super::Server;
use super::failure::{Answer, Failure};
use crate::api::access::Holder;
use crate::api::network::NetworkPeer;
use crate::gate::Operation;
use crate::host::requester::on_behalf_of;
use crate::model::{Caller, Error, ErrorKind, Name, Permission, Result, Vm, VmId};

pub const API_KEY_HEADER: &str = "x-api-key";
pub const IDEMPOTENCY_HEADER: &str = "idempotency-key";
pub const ACCESS_TOKEN_HEADER: &str = "x-access-token";
pub const TRAFFIC_TOKEN_HEADER: &str = "e2b-traffic-access-token";

#[derive(Clone, Copy)]
pub enum Purpose {
    /// Commands and files, and all that `Traffic` allows.
    Access,
    /// The guest's own ports.
    Traffic,
}

/// A caller that has been let in.
#[derive(Clone)]
pub struct Client {
    pub holder: Holder,
    /// Where its request came from, for the audit log.
    from: String,
}

pub fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name).map(|value| value.to_str().unwrap_or_default().trim())
}

/// A client makes sandboxes in the first namespace of its token.
pub fn namespace_of(caller: &Caller) -> Name {
    caller.visible_namespaces().and_then(|names| names.into_iter().next()).unwrap_or_default()
}

pub fn unauthenticated(why: &str) -> Error {
    Error::new(ErrorKind::Unauthenticated, why)
}

fn secret(holder: &Holder, purpose: Purpose, sandbox: &VmId) -> blake3::Hash {
    match purpose {
        Purpose::Access => holder.derive(&format!("access to {sandbox}")),
        Purpose::Traffic => holder.derive(&format!("traffic to {sandbox}")),
    }
}

pub fn sandbox_token(holder: &Holder, purpose: Purpose, sandbox: &VmId) -> String {
    format!("{}.{}", holder.name, secret(holder, purpose, sandbox))
}

/// Whether it could be one of Torpor's tokens or a sandbox's, valid or not.
pub fn has_form_of_token(value: &str) -> bool {
    value.trim().rsplit_once(['.', '_']).is_some_and(|(_, secret)| blake3::Hash::from_hex(secret).is_ok())
}

/// Whose access token or traffic token this is.
pub fn check_sandbox_token(server: &Server, token: &str, purpose: Purpose, sandbox: &VmId) -> Result<Holder> {
    let wrong =
        || unauthenticated("the access token is not this sandbox's, or its API key is no longer valid");
    let (name, shown) = token.rsplit_once('.').ok_or_else(wrong)?;
    let holder = server.access.tokens.holder_of(name).map_err(|_| wrong())?;
    // These hashes are compared in constant time.
    let is_right =
        blake3::Hash::from_hex(shown).is_ok_and(|shown| shown == secret(&holder, purpose, sandbox));
    if is_right { Ok(holder) } else { Err(wrong()) }
}

/// What an SDK signs for a URL that reads or writes one file.
pub struct Signed<'a> {
    pub path: &'a str,
    pub operation: &'a str,
    pub user: &'a str,
    /// In seconds since 1970.
    pub expires_at: Option<i64>,
}

impl Signed<'_> {
    fn is_signed_with(&self, access_token: &str, signature: &str) -> bool {
        let expiry = self.expires_at.map(|at| format!(":{at}")).unwrap_or_default();
        let text = format!("{}:{}:{}:{access_token}{expiry}", self.path, self.operation, self.user);
        let digest = ring::digest::digest(&ring::digest::SHA256, text.as_bytes());
        let expected = format!("v1_{}", BASE64_STANDARD_NO_PAD.encode(digest));
        blake3::hash(expected.as_bytes()) == blake3::hash(signature.as_bytes())
    }

    /// Finds the sandbox and the holder that a signature is from. With `E2B_SANDBOX_URL`, its URL names neither.
    pub fn signer(&self, server: &Server, signature: &str) -> Result<(VmId, Holder)> {
        let mut holders = std::collections::HashMap::new();
        for (id, names) in server.sandboxes.holders() {
            for name in names {
                let holder = holders
                    .entry(name)
                    .or_insert_with_key(|name| server.access.tokens.holder_of(name.as_str()));
                let Ok(holder) = holder else { continue };
                if !self.is_signed_with(&sandbox_token(holder, Purpose::Access, &id), signature) {
                    continue;
                }
                if self.expires_at.is_some_and(|at| at < (crate::host::now().millis() / 1000) as i64) {
                    return Err(unauthenticated("signature is already expired"));
                }
                return Ok((id, holder.clone()));
            }
        }
        Err(unauthenticated("the signature is not valid"))
    }
}

pub fn peer_of(request: &Request) -> Answer<&NetworkPeer> {
    Ok(request.extensions().get().ok_or_else(|| Error::failed("the caller is not known"))?)
}

impl Client {
    /// `holder` is the outcome of checking the request's token. A failure is counted and audited.
    pub fn admit(server: &Server, peer: &NetworkPeer, holder: Result<Holder>) -> Answer<Self> {
        let holder = holder.map_err(|error| server.access.failures.record(&server.gate, peer, error))?;
        // The old catalog may list a token that has been revoked since.
        server.fleet.store.health()?;
        peer.admit();
        let caller = &holder.caller;
        server.access.count_request(caller)?;
        if !caller.may_somewhere(Permission::Run) {
            let message =
                format!("E2B's API needs the role runner or operator, which {} does not have", caller.name);
            return Err(Failure::new(StatusCode::FORBIDDEN, message));
        }
        Ok(Self { holder, from: format!("{}, through E2B's API", peer.address) })
    }

    pub fn may_use(&self, vm: &Vm) -> bool {
        self.holder.caller.may_run_in(vm)
    }

    /// Records what it is about to do.
    pub fn audit(&self, server: &Server, vm: &Vm, operation: Operation) {
        let operation = Operation { vm: Some(vm.full_name()), vm_id: Some(vm.id.clone()), ..operation };
        self.audit_operation(server, &operation);
    }

    pub fn audit_operation(&self, server: &Server, operation: &Operation) {
        server.gate.audit_operation(operation, Some(self.holder.caller.name.clone()), &self.from);
    }

    /// Does a request's work in this client's name, and cuts it off if the client's token ends.
    pub async fn run(&self, work: impl Future<Output = Response>) -> Answer<Response> {
        let ended = || unauthenticated("the API key was revoked or has expired");
        let revoked = self.holder.revoked.clone();
        let work = on_behalf_of(Some(self.holder.caller.name.as_str().into()), work);
        let response = revoked.run_until_cancelled(work).await.ok_or_else(ended)?;
        if response.body().size_hint().exact().is_some() {
            return Ok(response);
        }
        Ok(response.map(|body| {
            let until_revoked = body.into_data_stream().take_until(revoked.clone().cancelled_owned());
            // An error breaks the connection, so that what was cut short does not look whole.
            let verdict =
                stream::once(async move { revoked.is_cancelled().then(|| Err(axum::Error::new(ended()))) });
            Body::from_stream(until_revoked.chain(verdict.filter_map(std::future::ready)))
        }))
    }
}

pub fn operation(verb: &str, arguments: impl IntoIterator<Item = String>) -> Operation {
    Operation { verb: verb.into(), arguments: arguments.into_iter().collect(), ..Operation::default() }
}
