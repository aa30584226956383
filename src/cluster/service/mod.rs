//! Lets any node answer a client for the whole cluster.
//!
//! The node that a client reaches asks the others who has the VM, and passes the request on unchanged, with its
//! token. So the node that has the VM checks and audits the request as a single host would. Nothing here waits for
//! the API server, but the placement of a new VM.

mod actions;
mod answerer;
mod api;
mod context;
mod creation;
mod e2b;
mod events;
mod forward;
mod gather;
mod images;
mod lists;
mod locate;
mod peers;
mod questions;

use axum::Router;
use axum::extract::{Request, State};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};

pub use self::context::Service;
use self::forward::Sender;
pub use self::questions::Question;
use crate::api::Front;
use crate::api::e2b::{Failure, Lookup};
use crate::model::Result;

impl Front for Service {
    fn before_api(&self, routes: Router) -> Router {
        Router::new().fallback_service(routes).layer(from_fn_with_state(self.clone(), before_api))
    }

    fn before_e2b(&self, routes: Router, lookup: Lookup) -> Router {
        self.answerer.sandboxes.get_or_init(|| lookup.clone());
        Router::new().fallback_service(routes).layer(from_fn_with_state((self.clone(), lookup), before_e2b))
    }
}

async fn before_api(State(service): State<Service>, mut request: Request, next: Next) -> Result<Response> {
    match forward::identify_sender(&service.peers, &mut request)? {
        Sender::Node if request.uri().path() == questions::PATH => service.answerer.answer(request).await,
        Sender::Node | Sender::Forwarder => Ok(next.run(request).await),
        Sender::Client(client) => api::route(&service, &client, request, next).await,
    }
}

async fn before_e2b(
    State((service, lookup)): State<(Service, Lookup)>,
    mut request: Request,
    next: Next,
) -> Response {
    let answer = match forward::identify_sender(&service.peers, &mut request) {
        Ok(Sender::Node | Sender::Forwarder) => Ok(e2b::with_positions(next.run(request).await)),
        Ok(Sender::Client(client)) => e2b::route(&service, &lookup, &client, request, next).await,
        Err(error) => Err(error),
    };
    answer.unwrap_or_else(|error| Failure::from(error).into_response())
}
