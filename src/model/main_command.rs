//! When a VM's main command is started again, and how it has fared.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Timestamp, text, word_enum};

word_enum! {
    /// Which exits of the main command are followed by another start.
    #[derive(Default)]
    Restart {
        #[default]
        Never = "never",
        OnFailure = "on-failure",
        Always = "always",
    }
}

impl Restart {
    pub fn is_never(&self) -> bool {
        *self == Self::Never
    }
}

word_enum! {
    MainState {
        Running = "running",
        /// It has exited, and waits out its back-off.
        Restarting = "restarting",
        Exited = "exited",
    }
}

/// How the main command has fared since the VM booted, or since the command was changed.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct MainStatus {
    pub state: MainState,
    pub restarts: u32,
    pub last_exit: Option<MainExit>,
}

impl MainStatus {
    /// `ago` words how long ago a time was.
    pub fn describe(&self, ago: impl FnOnce(Timestamp) -> String) -> String {
        let mut line = self.state.to_string();
        if self.restarts > 0 {
            line += &format!(", after {}", text::count(self.restarts as usize, "restart"));
        }
        if let Some(exit) = self.last_exit {
            line += &format!("; last exit with status {}, {}", exit.status, ago(exit.at));
        }
        line
    }

    /// Whether it is not running because it failed.
    pub fn has_crashed(&self) -> bool {
        self.state != MainState::Running && self.last_exit.is_some_and(|exit| exit.status != 0)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct MainExit {
    /// As a shell reports it: 128 plus the number for a signal.
    pub status: i32,
    pub at: Timestamp,
}
