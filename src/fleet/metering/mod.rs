//! Measures what running VMs use, and adds up what every VM has cost.

mod meters;
mod sampler;

pub use meters::Meters;
pub use sampler::Sampler;
