//! A command in a guest, in the same form on every hop between the user and the agent.

use std::collections::BTreeMap;

use bytes::Bytes;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

use super::Error;

/// Where the agent's own binary is in every guest.
pub const AGENT_PATH: &str = "/.torpor/torpor-guest";

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CommandSpec {
    pub argv: Vec<String>,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    /// By default the image's working directory, or else `/workspace`.
    pub cwd: Option<String>,
    /// Run on a pseudo-terminal of this size; all output then arrives as stdout.
    pub pty: Option<WindowSize>,
    /// Kill it after this much time awake; it then exits with 124.
    pub timeout_ms: Option<u64>,
    /// Run it even in a VM that failed a wake check.
    #[serde(default)]
    pub force: bool,
}

/// A command as its guest lists it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct CommandEntry {
    pub id: u64,
    /// Cut short when it is long.
    pub argv: Vec<String>,
    pub started_at: super::Timestamp,
    /// Absent while it runs.
    pub exit_code: Option<i32>,
    pub attached: bool,
    /// The VM's own command.
    pub main: bool,
    /// An approved action.
    pub gated: bool,
    pub pty: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Detached {
    pub id: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct WindowSize {
    pub rows: u16,
    pub columns: u16,
}

/// Travels apart from stdin, so that it overtakes input that the command is not reading.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Control {
    /// Sent to the command's process group.
    Signal(i32),
    Resize(WindowSize),
}

#[derive(Debug, Clone, PartialEq)]
pub enum Output {
    Stdout(Bytes),
    Stderr(Bytes),
    /// As a shell reports it: 128 plus the number for a signal, 127 for a missing program. Nothing follows.
    Exit(i32),
    /// The way to the command closed, and the command may live on. Nothing follows.
    Lost(Error),
}

/// The ends of a running command. The channels are bounded, so a slow reader slows the command down.
#[derive(Debug)]
pub struct Command {
    /// Unique within the guest.
    pub id: u64,
    /// Dropping this closes the command's stdin.
    pub stdin: mpsc::Sender<Bytes>,
    pub control: mpsc::Sender<Control>,
    /// Dropping this detaches: the command goes on, but one on a pty is hung up.
    pub output: mpsc::Receiver<Output>,
}
