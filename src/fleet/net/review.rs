//! What the network asks of the gate, which lies above the fleet and so cannot be called by name.

use async_trait::async_trait;
use axum::body::Body;
use bytes::Bytes;
use futures_util::future::BoxFuture;
use hyper::Response;
use tokio_util::sync::CancellationToken;

use crate::model::{Destination, EgressRule, HttpRequest, RequestRating, RequestTarget, Result, VmId};

#[async_trait]
pub trait Reviewer: Send + Sync {
    /// The hosts that have a request rule.
    fn ruled_hosts(&self) -> Vec<EgressRule>;

    /// Returns nothing for a request that needs no approval.
    fn rate(&self, target: &RequestTarget) -> Option<RequestRating>;

    /// Waits for a decision, and returns the server's reply. An error of the kind `Forbidden` is a denial.
    /// Dropping the future means that the client has gone.
    async fn hold(&self, vm: &VmId, request: HeldRequest, client: &dyn HeldClient) -> Result<Response<Body>>;

    /// Waits for a decision on a connection that no rule allows. The token is cancelled when the permission ends.
    async fn ask_to_connect(&self, vm: &VmId, to: &Destination) -> Result<CancellationToken>;
}

pub struct HeldRequest {
    pub shown: HttpRequest,
    pub body: Bytes,
    pub rating: RequestRating,
    /// Dropped once the body is stored, so that a further one may be read into memory.
    pub turn: tokio::sync::OwnedSemaphorePermit,
}

/// The program in the guest that waits for the reply to a held request.
#[async_trait]
pub trait HeldClient: Send + Sync {
    async fn is_present(&self) -> bool;

    /// Connects to the server, and sends nothing yet.
    async fn prepare(&self, body: Bytes) -> Result<Delivery>;
}

/// Sends a request when it is first polled.
pub type Delivery = BoxFuture<'static, Result<Response<Body>>>;
