//! Whether the host and a namespace have room for more: memory, standby processes, disk and quotas.

mod disk;
mod memory;
pub mod quota;
mod standby;

pub use disk::DiskWatch;
pub use memory::{MemoryAdmission, MemoryClaim, Quota, spare_since};
pub use standby::StandbyBudget;
