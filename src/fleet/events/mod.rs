//! What the fleet tells others: events for clients, the history, counters for metrics, and queued webhooks.

mod bus;
mod history;
mod outbox;
mod tally;

pub use bus::{Bus, RESTORES_SHOWN, Subscription};
pub use history::History;
pub use outbox::{Message, Outbox};
