//! Jobs: commands that a client knows by their pid, and that it feeds and follows in separate requests.
//!
//! A job starts in its user's home. Its stdin stays open until a `Feed` closes it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// The capability of an agent that runs jobs, and has the command `torpor-guest paths`.
pub const RUNS_JOBS: &str = "jobs";

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Job {
    /// A name that finds it, as its pid does.
    pub tag: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum JobSelector {
    Pid(u32),
    Tag(String),
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct JobHandle {
    /// Its id as a command.
    pub command: u64,
    pub pid: u32,
    pub is_running: bool,
    pub has_pty: bool,
    /// Where in its output the stream that this answer opens begins.
    pub offset: u64,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ListedJob {
    pub pid: u32,
    pub tag: Option<String>,
    pub argv: Vec<String>,
    /// Its own variables, without those of its VM.
    pub env: BTreeMap<String, String>,
    pub cwd: Option<String>,
}

/// Leaves out what may be secret.
impl std::fmt::Debug for ListedJob {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "ListedJob({})", self.pid)
    }
}
