//! Answers the questions of other nodes, and this node's own.

use std::collections::HashSet;
use std::sync::OnceLock;
use std::time::Duration;

use axum::Json;
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use parking_lot::Mutex;

use super::questions::{Claim, Found, Question, Subject};
use crate::api::e2b::Lookup;
use crate::api::server::{Services, read_json};
use crate::fleet::Handover;
use crate::model::{Error, FullName, Intent, Result, Vm, VmId, VmRef, VmState};

/// Less than the asker waits, so that it does not take this node to be down.
const ARCHIVE_PATIENCE: Duration = Duration::from_secs(3);

pub struct Answerer {
    services: Services,
    pub handover: Handover,
    pub(super) sandboxes: OnceLock<Lookup>,
    /// The VMs that a drain is moving away.
    moving: Mutex<HashSet<VmId>>,
}

/// Until this is dropped, requests through the Service wait, and so do not wake the VM in the middle of its move.
pub struct Move<'a> {
    answerer: &'a Answerer,
    id: VmId,
}

impl Drop for Move<'_> {
    fn drop(&mut self) {
        self.answerer.moving.lock().remove(&self.id);
    }
}

impl Answerer {
    pub(super) fn new(services: Services) -> Self {
        Self {
            handover: services.fleet.handover(),
            services,
            sandboxes: OnceLock::new(),
            moving: Mutex::default(),
        }
    }

    pub fn begin_move(&self, id: &VmId) -> Move<'_> {
        self.moving.lock().insert(id.clone());
        Move { answerer: self, id: id.clone() }
    }

    pub fn is_moving(&self, id: &VmId) -> bool {
        self.moving.lock().contains(id)
    }

    pub(super) async fn answer(&self, request: Request) -> Result<Response> {
        Ok(match read_json(request.into_body()).await? {
            Question::Ping => Json(()).into_response(),
            Question::Locate(subject) => Json(self.find(&subject)).into_response(),
            Question::Search(wanted) => {
                Json(self.sandboxes.get().and_then(|lookup| lookup.search(&wanted))).into_response()
            }
            Question::HighestForkNumber { namespace, prefix } => {
                Json(self.handover.highest_fork_number(&FullName { namespace, name: prefix })).into_response()
            }
            Question::CanWake(needs) => {
                let reached = tokio::time::timeout(ARCHIVE_PATIENCE, self.handover.check_archive()).await;
                let reached =
                    reached.unwrap_or_else(|_| Err(Error::unavailable("the archive does not answer it")));
                let verdict = reached.and_then(|()| self.handover.check_can_wake(needs));
                Json(verdict).into_response()
            }
        })
    }

    pub(super) fn find(&self, subject: &Subject) -> Option<Found> {
        let found = |vm: Vm, claim| Found { claim, namespace: vm.namespace, name: vm.name };
        let reference = match subject {
            Subject::Vm(written) => written.parse().ok()?,
            Subject::Action(id) => VmRef::Id(self.services.gate.vm_of(id).ok()?),
        };
        if let Some(vm) = self.handover.find(&reference) {
            return self.claim_to(&vm).map(|claim| found(vm, claim));
        }
        match (subject, reference) {
            // An action's record outlives its VM.
            (Subject::Action(id), _) => {
                let namespace = self.services.gate.namespace_of(id).ok()?;
                Some(Found { claim: Claim::Weak, namespace, name: Default::default() })
            }
            (Subject::Vm(_), VmRef::Name(name)) => {
                let id = self.services.fleet.expand_id(&name, Intent::Look, |_| true).ok()??;
                let vm = self.handover.find(&id.into()).filter(|vm| vm.adopted_by.is_none())?;
                Some(found(vm, Claim::Weak))
            }
            (Subject::Vm(_), VmRef::Id(_)) => None,
        }
    }

    fn claim_to(&self, vm: &Vm) -> Option<Claim> {
        if self.is_moving(&vm.id) || vm.state == VmState::Creating {
            Some(Claim::Moving)
        } else if vm.adopted_by.is_some() {
            None
        } else if vm.state == VmState::Removed {
            Some(Claim::Weak)
        } else if self.handover.is_in_doubt(&vm.id) {
            Some(Claim::InDoubt)
        } else {
            Some(Claim::Owner)
        }
    }
}
