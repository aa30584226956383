//! Takes an action from its request to its end.
//!
//! `intake` rates and records it, and `driver` then sees it through: its evidence, the wait for an answer,
//! the `last_checks`, and the `run`. What the host holds at the `boundary` has a shorter way of its own.

mod active_policy;
pub mod answers;
pub mod arrivals;
pub mod boundary;
pub mod compensation;
pub mod draft;
pub mod driver;
pub mod guest_verbs;
pub mod intake;
mod last_checks;
mod permit;
pub mod places;
pub mod race;
mod rate_limit;
pub mod rollback;
mod run;
mod services;
mod transcripts;
pub mod views;
mod waiting_rooms;
mod write_turns;

pub use services::{Actor, Services};
