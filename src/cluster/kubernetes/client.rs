//! Calls to the API server, with a time limit and Torpor's kind of error.

use std::time::Duration;

use k8s_openapi::api::core::v1::Node;

use crate::host::socket;
use crate::model::{Error, ErrorKind, Result};

pub const SYSTEM_NAMESPACE: &str = "torpor-system";
const PATIENCE: Duration = Duration::from_secs(10);

/// Reads the credentials, and sends nothing yet.
pub async fn connect() -> Result<kube::Client> {
    socket::install_tls_provider();
    kube::Client::try_default().await.map_err(|error| {
        Error::failed(format!("cannot find a Kubernetes cluster: {error}"))
            .hint("run it in a pod, or set KUBECONFIG")
    })
}

pub async fn call<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T> {
    let unavailable = |why: String| Error::unavailable(format!("the Kubernetes API server: {why}"));
    match tokio::time::timeout(PATIENCE, request).await {
        Ok(Ok(answer)) => Ok(answer),
        Ok(Err(kube::Error::Api(status))) => Err(match status.code {
            404 => Error::not_found(&status.message),
            409 => Error::conflict(&status.message),
            400 | 422 => Error::invalid(&status.message),
            _ => unavailable(status.message),
        }),
        Ok(Err(error)) => Err(unavailable(socket::root_cause(&error))),
        Err(_) => Err(unavailable("it did not answer in time".into())),
    }
}

pub fn unless_gone<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(error) if error.kind == ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}

pub fn is_ready(node: &Node) -> bool {
    let mut conditions = node.status.iter().flat_map(|status| status.conditions.iter().flatten());
    conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
}
