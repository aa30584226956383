//! What an approver is shown. Every text here is redacted but raw: escape it before showing it.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{SnapshotId, Timestamp, word_enum};

/// The evidence for an action. It exists only once `snapshot` has been restored, in the fork that the dry
/// run used.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Evidence {
    pub gathered_at: Timestamp,
    pub snapshot: SnapshotId,
    /// How long the test restore took.
    pub restored_ms: f64,
    pub dry_run: DryRun,
    /// Files that the command or its compensation names as code.
    pub scripts: Vec<Script>,
    /// What changed in the VM since the previous evidence, and so voided the earlier approval.
    pub drift: Option<FileChanges>,
}

word_enum! {
    DryRunOutcome {
        Passed = "passed",
        Failed = "failed",
        /// It needed what a dry run is denied, so its result says nothing of the real run.
        NotTestable = "not_testable",
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct DryRun {
    pub outcome: DryRunOutcome,
    /// The outcome in a few plain words, such as "not testable: it needs the network".
    pub summary: String,
    /// The command that the policy ran in the real one's place.
    pub preview: Option<String>,
    pub exit_code: Option<i32>,
    /// The end of the dry run's output.
    pub stdout: String,
    pub stderr: String,
    pub dropped_bytes: u64,
    pub changes: FileChanges,
    /// Each `host:port` that the dry run tried to reach. All were refused.
    pub connections: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Script {
    pub path: String,
    /// The file's BLAKE3 digest. Absent if there is no such file.
    pub digest: Option<String>,
    /// The start of the file, if it is text.
    pub text: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct FileChanges {
    /// The changed files, in path order.
    pub files: Vec<FileChange>,
    /// How many more changed than are listed.
    pub unlisted: u64,
    /// Set, with the reason, if files may have changed that are neither listed nor counted.
    pub incomplete: Option<String>,
}

word_enum! {
    FileChangeKind {
        Added = "added",
        Modified = "modified",
        Deleted = "deleted",
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct FileChange {
    /// An absolute path. That of a directory ends in a slash.
    pub path: String,
    pub change: FileChangeKind,
    /// A short description, such as "8 KiB to 12 KiB" or "mode 644 to 755". It may be empty.
    pub detail: String,
    /// Unified hunks: of the text, or of the schema and row counts of a SQLite database.
    pub diff: Option<String>,
}
