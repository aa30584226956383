//! What the fleet tells others: events for clients, counters for metrics, and queued webhooks.

mod bus;
mod outbox;
mod tally;

pub use bus::{Bus, RESTORES_SHOWN, Subscription};
pub use outbox::{Message, Outbox};
