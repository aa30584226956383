//! The secrets that Torpor hands to guests and to approved actions.

mod fingerprints;
mod handed_out;
mod injected;
mod sources;

pub use fingerprints::Fingerprints;
pub use handed_out::HandedOut;
pub use injected::{Key, RecentSecrets, keys_for};
pub use sources::{Recipient, check, fetch_for_action, fetch_for_vm, read_files};
