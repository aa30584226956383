//! Looks after the store on the fleet's behalf: evicting, collecting, pruning and verifying.

mod accounts;
mod housekeeper;
mod prune;
mod verify;

pub use accounts::DiskAccounts;
pub use housekeeper::Housekeeper;
pub use prune::prune;
pub use verify::verify;
