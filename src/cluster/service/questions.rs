//! What nodes ask each other.

use serde::{Deserialize, Serialize};

use crate::api::e2b::Wanted;
use crate::fleet::WakeNeeds;
use crate::model::{ActionId, Name};

/// On the port of Torpor's API, and only for those who have the nodes' key.
pub const PATH: &str = "/cluster/v1/question";

#[derive(Serialize, Deserialize)]
pub enum Question {
    /// Answered with `()`.
    Ping,
    /// Answered with an `Option<Found>`.
    Locate(Subject),
    /// Answered with an `Option<u64>`, of which the highest counts.
    Search(Wanted),
    /// Answered with an `Option<u32>`.
    HighestForkNumber { namespace: Name, prefix: Name },
    /// Answered with a `Result<()>`.
    CanWake(WakeNeeds),
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Subject {
    /// A VM as a client writes it: its name, its id, or the beginning of that.
    Vm(String),
    Action(ActionId),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Found {
    pub claim: Claim,
    pub namespace: Name,
    pub name: Name,
}

/// How sure a node is that a request should go to it. Of all the nodes' claims, the strongest counts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Claim {
    /// It has only a VM whose id begins like that, or one that was removed.
    Weak,
    /// It has the VM, but another node may have taken that over.
    InDoubt,
    /// The VM is leaving or arriving, so the request should wait.
    Moving,
    Owner,
}
