//! What is stored of actions, and the audit log. Nothing else in the gate touches the catalog.

mod audit;
mod inputs;
mod ledger;
mod machine;
mod record;
mod repair;
mod retention;
mod table;
pub mod transfer;
mod webhooks;

pub use audit::{Entry, Operation, leave_for_audit};
pub use inputs::Inputs;
pub use ledger::{Admission, Ledger};
pub use machine::{Drift, End, Now, Outcome, Prepared, Scope, Step, check_compensable};
pub use record::{Audience, Binding, Job, Launch, ObservedCode, Record, Terms};
pub use repair::close_actions_in_doubt;
pub use retention::sweep_forever;
#[cfg(test)]
pub use {ledger::audit_entry, machine::take_step, webhooks::message_for};
