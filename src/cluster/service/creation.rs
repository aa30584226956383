//! Sends a request for a new VM to the node that kube-scheduler chooses.

use axum::http::StatusCode;
use axum::response::Response;
use bytes::Bytes;

use super::context::Service;
use super::forward::Head;
use super::questions::{Claim, Subject};
use crate::cluster::kubernetes::Wish;
use crate::host::{self, digest::Digest};
use crate::model::{Error, ErrorKind, FullName, Name, Result};

/// How many nodes may refuse a new VM before its client hears of it.
const MOST_REFUSALS: usize = 8;

pub struct NewVm {
    pub namespace: Name,
    /// Absent if the node chooses it.
    pub name: Option<Name>,
    pub memory_bytes: u64,
}

/// It goes on if the client hangs up, so that no placeholder is left behind.
pub async fn create(service: &Service, head: Head, body: Bytes, new: NewVm) -> Result<Response> {
    let service = service.clone();
    host::finish(async move { try_nodes(&service, &head, body, new).await }).await
}

/// Fails if any node has a VM of this name.
pub async fn check_name_is_free(service: &Service, name: &FullName) -> Result<()> {
    let survey = service.locator.survey(&Subject::Vm(name.to_string())).await;
    if survey.best.is_some_and(|best| best.found.claim != Claim::Weak) {
        Err(name_is_taken(name))
    } else {
        Ok(())
    }
}

fn name_is_taken(name: &FullName) -> Error {
    Error::conflict(format!("a VM named {name} already exists"))
        .safe("it was not touched")
        .hint("another name, or torpor ls")
}

async fn try_nodes(service: &Service, head: &Head, body: Bytes, new: NewVm) -> Result<Response> {
    let name = new.name.clone().map(|name| FullName { namespace: new.namespace.clone(), name });
    check_with_kubernetes(service, &new).await?;
    let mut excluded = Vec::from_iter(
        service.peers.others().iter().filter(|peer| peer.is_down()).map(|peer| peer.name().to_owned()),
    );
    let mut first_refusal = None;
    for _ in 0..MOST_REFUSALS {
        let wish = Wish {
            vm: None,
            new_name: name.as_ref(),
            memory_bytes: new.memory_bytes,
            constraints: Default::default(),
            excluded: excluded.clone(),
            image: &service.peers.own.member.placeholder_image,
        };
        let placement = match (service.scheduler.place(wish).await, &name) {
            (Ok(placement), _) => placement,
            (Err(error), Some(name)) if error.kind == ErrorKind::Conflict => return Err(name_is_taken(name)),
            (Err(error), _) => return first_refusal.unwrap_or(Err(error)),
        };
        // The placeholder keeps others from taking the name between this check and the creation.
        let sent = async {
            if let Some(name) = &name {
                check_name_is_free(service, name).await?;
            }
            head.send(&service.peers, &*service.peers.named(&placement.node)?, body.clone().into()).await
        };
        let outcome = sent.await;
        service.scheduler.give_back(&placement.pod).await;
        let may_suit_another = match &outcome {
            // The node lacks the image, or room.
            Ok(answer) => matches!(answer.status(), StatusCode::NOT_FOUND | StatusCode::INSUFFICIENT_STORAGE),
            // A request that may have arrived says so, and is not sent again.
            Err(error) => error.kind == ErrorKind::Unavailable && error.safe.is_none(),
        };
        if !may_suit_another {
            return outcome;
        }
        excluded.push(placement.node);
        first_refusal.get_or_insert(outcome);
    }
    first_refusal.unwrap_or_else(|| Err(Error::exhausted("no node took it")))
}

/// The VM will need a MicroVM. That of a VM on a node that does not answer also shows that its name is taken.
async fn check_with_kubernetes(service: &Service, new: &NewVm) -> Result<()> {
    if let Some(name) = &new.name {
        let name = FullName { namespace: new.namespace.clone(), name: name.clone() };
        // Any other refusal only means that the MicroVM will have its VM's id for a name.
        if service
            .resources
            .check_could_create(&name)
            .await
            .is_err_and(|error| error.kind == ErrorKind::Conflict)
        {
            return Err(Error::conflict(format!("a MicroVM named {name} already exists"))
                .hint(format!("another name, or kubectl get microvms -n {} -o wide", name.namespace)));
        }
    }
    check_namespace(service, &new.namespace).await
}

/// Fails with a conflict if Kubernetes lacks the namespace.
pub async fn check_namespace(service: &Service, namespace: &Name) -> Result<()> {
    let name = format!("new-{:.12}", Digest(host::random())).parse()?;
    let checked =
        service.resources.check_could_create(&FullName { namespace: namespace.clone(), name }).await;
    checked.map_err(|error| match error.kind {
        ErrorKind::NotFound | ErrorKind::Invalid => {
            Error::conflict(format!("Kubernetes has no namespace {namespace}"))
                .hint(format!("kubectl create namespace {namespace}"))
        }
        _ => error.safe("nothing was changed"),
    })
}
