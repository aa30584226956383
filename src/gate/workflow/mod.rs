//! Takes an action from its request to its end.

pub mod driver;
pub mod guest_verbs;
pub mod intake;
pub mod rollback;
pub mod run;
