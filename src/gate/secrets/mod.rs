//! Keeps secrets out of what is stored or sent.
//!
//! Text that may hold one is [`Exact`]. Only a [`Redactor`] turns it into [`Redacted`] text, which is all
//! that records, the audit log and webhooks accept.

mod patterns;
mod quoting;
mod redactor;
mod text;

pub use redactor::Redactor;
pub use text::{Exact, HIDDEN, Redacted};
