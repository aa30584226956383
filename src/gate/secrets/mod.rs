//! Keeps secrets out of what is stored or sent.

pub mod patterns;
