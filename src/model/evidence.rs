//! What an approver is shown. Every text here is raw: escape it before showing it.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{HttpRequest, SnapshotId, Timestamp, word_enum};

/// The evidence for an action. It exists only once `snapshot` has been restored, in the fork that the dry
/// run used.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Evidence {
    pub gathered_at: Timestamp,
    pub snapshot: SnapshotId,
    /// How long the test restore took.
    pub restored_ms: f64,
    pub dry_run: DryRun,
    /// The code that the command or its compensation names, and all that their dry runs ran or loaded.
    /// The approval is bound to each.
    pub scripts: Vec<Script>,
    /// Data files that the dry run only read. The approval is not bound to them.
    #[serde(default)]
    pub files_read: Vec<String>,
    /// How many more data files it read than are listed.
    #[serde(default)]
    pub more_files_read: u64,
    /// Each says in a sentence what the dry run could not observe, and so what the approval does not cover.
    #[serde(default)]
    pub unobserved: Vec<String>,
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
    /// The first requests that it made to hosts with a request rule. None was sent.
    #[serde(default)]
    pub requests: Vec<HttpRequest>,
    /// How many bytes of its output were redacted.
    #[serde(default)]
    pub hidden_bytes: u64,
}

word_enum! {
    #[derive(Default)]
    ScriptKind {
        /// Text that is run, sourced or imported.
        #[default]
        Script = "script",
        /// The action's stdin, or the content of a file that it writes. It has no path in the guest.
        Input = "input",
        /// A compiled program or library, which has no text to show.
        Binary = "binary",
        /// Text that belongs to an installed package. It is left out, and can be fetched by its path.
        Library = "library",
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Script {
    pub path: String,
    #[serde(default)]
    pub kind: ScriptKind,
    /// Whether a dry run ran or loaded it. If not, the command only names it.
    #[serde(default)]
    pub ran: bool,
    /// The file's BLAKE3 digest. Absent if there is no such file.
    pub digest: Option<String>,
    /// The file's text. It is exact for a decider while the action can still run, and otherwise redacted.
    pub text: Option<String>,
    /// How many bytes of `text` were redacted.
    #[serde(default)]
    pub hidden_bytes: u64,
    /// Says what is missing from `text` and why, if an approver would expect to read it.
    #[serde(default)]
    pub missing: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct FileChanges {
    /// The changed files, in path order.
    pub files: Vec<FileChange>,
    /// How many more changed than are listed.
    pub unlisted: u64,
    /// Set, with the reason, if files may have changed that are neither listed nor counted.
    pub incomplete: Option<String>,
    /// The changes that are not listed one by one, summed by directory.
    #[serde(default)]
    pub directories: Vec<DirectoryChanges>,
    /// Set if only the files under this directory were compared.
    #[serde(default)]
    pub within: Option<String>,
    /// How many bytes of the paths and diffs were redacted.
    #[serde(default)]
    pub hidden_bytes: u64,
    /// For a real run: the paths that its dry run changed and it did not.
    #[serde(default)]
    pub only_predicted: Vec<String>,
}

/// Changes of one kind somewhere under a directory, apart from those that are listed one by one.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct DirectoryChanges {
    /// An absolute path that ends in a slash.
    pub path: String,
    pub change: FileChangeKind,
    pub count: u64,
    /// How many of them had their mode or owner changed.
    #[serde(default)]
    pub permissions: u64,
    /// For a real run: whether its dry run did not predict them.
    #[serde(default)]
    pub unpredicted: bool,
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
    /// Says what is missing from `diff` and why.
    #[serde(default)]
    pub missing: Option<String>,
    /// What a SQLite database lost, such as "the table users, with 90 rows" or "12 of 90 rows of users".
    #[serde(default)]
    pub losses: Vec<String>,
    /// How its mode or owner changed, such as "mode 644 to 755".
    #[serde(default)]
    pub permissions: Option<String>,
    /// For a real run: whether its dry run did not predict this change.
    #[serde(default)]
    pub unpredicted: bool,
}
