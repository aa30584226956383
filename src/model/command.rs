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
    /// Who runs it, as `USER` or `USER:GROUP`, each a name or a number. By default the image's user.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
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
    /// The command line, cut short if it is long.
    pub argv: Vec<String>,
    pub started_at: super::Timestamp,
    /// Absent while the command runs.
    pub exit_code: Option<i32>,
    pub attached: bool,
    /// Whether it is the VM's own command.
    pub main: bool,
    /// Whether it is an approved action.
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

/// A message to a running command. It travels apart from stdin, so it overtakes input that the command is
/// not reading.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Control {
    /// A signal for the command's process group.
    Signal(i32),
    Resize(WindowSize),
}

#[derive(Debug, Clone, PartialEq)]
pub enum Output {
    Stdout(Bytes),
    Stderr(Bytes),
    /// The exit status as a shell reports it: 128 plus the number for a signal, and 127 for a missing
    /// program. Nothing follows.
    Exit(i32),
    /// The connection to the command closed, and the command may still be running. Nothing follows.
    Lost(Error),
}

/// The channels to and from a running command. They are bounded, so a slow reader slows the command down.
#[derive(Debug)]
pub struct Command {
    /// An id that is unique within the guest.
    pub id: u64,
    /// Dropping this closes the command's stdin.
    pub stdin: mpsc::Sender<Bytes>,
    pub control: mpsc::Sender<Control>,
    /// Dropping this detaches: the command goes on, but one on a pty is hung up.
    pub output: mpsc::Receiver<Output>,
}
