//! The ids of actions and snapshots as people type them: whole, or by a unique beginning.
//!
//! The orchestrator expands the ids of VMs itself, because it must first rule out that they are names.

use std::str::FromStr;

use crate::api::Client;
use crate::model::{ActionFilter, ActionId, Error, Result, SnapshotId, only_match, text};

#[derive(Debug, Clone)]
pub struct ActionArgument(String);

impl FromStr for ActionArgument {
    type Err = Error;

    fn from_str(id: &str) -> Result<Self> {
        ActionId::beginning(id.trim()).map(Self).ok_or_else(|| {
            Error::invalid(format!("{} is not an action's id", text::quote(id))).hint("torpor actions")
        })
    }
}

impl ActionArgument {
    pub async fn id(&self, client: &Client) -> Result<ActionId> {
        if let Some(whole) = ActionId::parse(&self.0) {
            return Ok(whole);
        }
        let actions = client.actions(&ActionFilter { brief: true, ..ActionFilter::default() }).await?;
        let matches =
            actions.into_iter().map(|action| action.id).filter(|id| id.as_str().starts_with(&self.0));
        only_match(&self.0, "action", matches.collect())?.ok_or_else(|| {
            Error::not_found(format!("no action's id begins with {}", self.0)).hint("torpor actions")
        })
    }
}

#[derive(Debug, Clone)]
pub struct SnapshotArgument(String);

impl FromStr for SnapshotArgument {
    type Err = Error;

    fn from_str(id: &str) -> Result<Self> {
        SnapshotId::beginning(id.trim()).map(Self).ok_or_else(|| {
            Error::invalid(format!("{} is not a snapshot's id", text::quote(id))).hint("torpor snapshots")
        })
    }
}

impl SnapshotArgument {
    pub async fn id(&self, client: &Client) -> Result<SnapshotId> {
        if let Some(whole) = SnapshotId::parse(&self.0) {
            return Ok(whole);
        }
        let ids = client.snapshots(None).await?.into_iter().map(|snapshot| snapshot.id);
        only_match(&self.0, "snapshot", ids.filter(|id| id.as_str().starts_with(&self.0)).collect())?
            .ok_or_else(|| {
                Error::not_found(format!("no snapshot's id begins with {}", self.0)).hint("torpor snapshots")
            })
    }
}

/// The id of a `--snapshot` that may not have been given.
pub async fn optional_snapshot(
    client: &Client,
    argument: Option<SnapshotArgument>,
) -> Result<Option<SnapshotId>> {
    match argument {
        Some(argument) => argument.id(client).await.map(Some),
        None => Ok(None),
    }
}
