//! The record of one wake: how long the user waited, where the time went, and under what conditions.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Accelerator, Backend, FullName, Name, Tier, Timestamp, VmId, word_enum};

word_enum! {
    Temperature {
        /// The VM was on standby, so a paused process only had to be resumed.
        Hot = "hot",
        /// As the request arrived, the memory file was flat and in the page cache.
        Warm = "warm",
        Cold = "cold",
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Restore {
    pub vm_id: VmId,
    pub name: Name,
    pub namespace: Name,
    pub at: Timestamp,
    /// The time from the request's arrival until the guest passed its checks.
    pub latency_ms: f64,
    pub temperature: Temperature,
    pub phases: Phases,
    /// The part of the phase `checks` that went to recording durably that the VM runs.
    #[serde(default)]
    pub commit_ms: f64,
    pub conditions: Conditions,
    pub checks: Vec<Check>,
    /// The failed check that holds the VM's work back.
    #[serde(default)]
    pub blocked: Option<String>,
    /// The VM was awake already, so nothing was restored or recorded and the latency is zero.
    #[serde(default)]
    pub already_running: bool,
    /// After a rollback, what it did not undo.
    #[serde(default)]
    pub warnings: Vec<String>,
}

impl Restore {
    pub fn full_name(&self) -> FullName {
        FullName { namespace: self.namespace.clone(), name: self.name.clone() }
    }
}

/// The milliseconds spent in each phase of a wake. They add up to the latency.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Phases {
    /// Waiting behind other requests.
    pub queue: f64,
    /// Starting the VMM.
    pub spawn: f64,
    /// Making the memory and disk files ready.
    pub memory: f64,
    /// Loading the machine state.
    pub load: f64,
    /// Waiting for the agent's answer.
    pub guest: f64,
    pub checks: f64,
}

impl Phases {
    /// Each phase with its name, in the order in which they happen.
    pub fn named(&self) -> [(&'static str, f64); 6] {
        let Self { queue, spawn, memory, load, guest, checks } = *self;
        [
            ("queue", queue),
            ("memory", memory),
            ("spawn", spawn),
            ("load", load),
            ("guest", guest),
            ("checks", checks),
        ]
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Conditions {
    pub tier: Tier,
    /// The part of the memory file's data that was in the page cache, from 0 to 1. For a hot wake, it
    /// was read when the VM went on standby.
    pub cached_fraction: f64,
    /// The guest's memory size.
    pub memory_bytes: u64,
    pub backend: Backend,
    pub accelerator: Accelerator,
    /// Restores under way, itself included: as this one began or as it ended, whichever were more.
    pub concurrent_restores: u32,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Check {
    pub name: String,
    pub ok: bool,
    pub detail: String,
    /// How long it took. An older agent does not time its own checks.
    #[serde(default)]
    pub duration_ms: Option<f64>,
}
