//! The decoder against arbitrary bytes, and the client against a scripted peer that may lie.

mod client;
mod decoder;
mod fuzz;
mod peer;
