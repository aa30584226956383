//! The runtime for guests with a kernel of their own, which Firecracker and QEMU share.
//!
//! It adds to a VMM what makes it quick: a pool of waiting processes, templates of booted guests, and
//! a pager.

mod backends;
mod candidate;
mod machine;

mod paged_memory;
mod pager;
mod paging;
mod pool;
mod probe;
mod runtime;
mod selection;
mod start;
mod templates;
mod working_set;

pub use backends::MicroVms;
pub use candidate::{Candidate, VmmKind};
pub use pager::run_if_asked as run_pager_if_asked;
pub use paging::check_permitted as check_paging_permitted;
pub use probe::probe;
pub use selection::{Surveyed, prove, survey};
