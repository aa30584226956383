//! What an approver is shown, and what an approval is bound to.

pub mod changes;
pub mod database;
pub mod dry_run;
pub mod trace;
