//! Rates commands, by the built-in rules and those of the policy file.

pub mod classify;
pub mod file;
