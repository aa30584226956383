//! What an approver is shown, what an approval is bound to, and what a run really changed.

mod bindings;
mod changes;
mod database;
mod dry_run;
mod findings;
mod gather;
mod guest_input;
mod listing;
mod output;
mod prediction;
mod reading;
mod scripts;
mod survey;

pub use bindings::{changed_files, name_a_few};
pub use changes::unknown_changes;
pub use gather::{DryRuns, Rehearsal};
pub use guest_input::{remove_input, upload_input};
pub use output::{Captured, MOST_OUTPUT};
pub use prediction::flag_unpredicted;
pub use reading::{DIGESTS, read_files};
pub use scripts::is_library;
#[cfg(test)]
pub use scripts::redacted as redacted_script;
pub use survey::{Survey, workspace_changes};
