//! Whether the host and a namespace have room for more: memory, disk and quotas.

mod disk;
mod memory;
pub mod quota;

pub use disk::DiskWatch;
pub use memory::{MemoryAdmission, MemoryClaim, Quota, spare_since};
