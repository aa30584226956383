//! Actions that the host holds where it opens a guest's connections: HTTP requests that a rule rates high or
//! critical, and connections that no egress rule allows.
//!
//! They have the queue, the record and the state machine of any action, but no dry run and no command. The
//! `driver` keeps their time. It is a waiting client that carries an approved one out, in `requests` or
//! `connections`, because only it has the socket and the request's other headers.

mod admission;
mod connections;
pub mod driver;
mod requests;

use std::sync::Arc;

use async_trait::async_trait;
use axum::body::Body;
use hyper::Response;
use tokio::task::block_in_place;
use tokio_util::sync::CancellationToken;

use super::services::Services;
use crate::fleet::review::{HeldClient, HeldRequest, Reviewer};
use crate::model::{Destination, EgressRule, RequestRating, RequestTarget, Result, VmId};

/// The gate, as the network sees it.
pub struct GateReviewer(pub Arc<Services>);

#[async_trait]
impl Reviewer for GateReviewer {
    fn ruled_hosts(&self) -> Vec<EgressRule> {
        block_in_place(|| self.0.policy.rules()).policy.ruled_hosts()
    }

    fn rate(&self, target: &RequestTarget) -> Option<RequestRating> {
        block_in_place(|| self.0.policy.rules()).policy.rate_request(target)
    }

    async fn hold(&self, vm: &VmId, request: HeldRequest, client: &dyn HeldClient) -> Result<Response<Body>> {
        requests::hold(&self.0, vm, request, client).await
    }

    async fn ask_to_connect(&self, vm: &VmId, to: &Destination) -> Result<CancellationToken> {
        connections::ask(&self.0, vm, to).await
    }
}
