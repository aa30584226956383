//! What is stored of actions, and the audit log.

pub mod audit;
pub mod ledger;
pub mod machine;
pub mod record;
pub mod repair;
pub mod retention;
pub mod webhooks;
