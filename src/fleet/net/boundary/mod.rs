//! Where the host reads what a guest sends, to add keys to its requests and to hold the risky ones.
//!
//! A connection to a host that has neither a key nor a request rule is relayed unread. The modules import each
//! other in this order and never the other way:
//!
//! 1. `passage` looks at how a connection opens, and relays it, refuses it or serves it as HTTP.
//! 2. `exchange` judges each request, and `delivery` sends it on and brings back the reply.
//! 3. `client` is the guest's end of an HTTP connection, and `origin` the server's.
//! 4. `site` knows which rules and keys bear on a connection.
//! 5. The rest are tools: `opening`, `headers`, `scrub`, `reply`, `tls`, `authority` and `aliases`.

mod aliases;
mod authority;
mod client;
mod delivery;
mod exchange;
mod headers;
mod opening;
mod origin;
mod passage;
mod reply;
mod scrub;
mod site;
mod tls;

pub use authority::certificate as authority_certificate;
pub use client::{Client, Duplex};
pub use passage::{Boundary, Passage};
pub use site::{FleetState, VmState};
