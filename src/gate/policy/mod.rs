//! Rates what an action would do, by the built-in rules and those of the policy file.

mod classify;
mod file;
mod rules;

pub use classify::{Verdict, resolve};
pub use file::PolicyFile;
pub use rules::{Place, Rules};
