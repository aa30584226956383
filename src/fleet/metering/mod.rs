//! Measures what running VMs use, and adds up what every VM has cost.

mod health;
mod meters;
mod sampler;

pub use health::HealthWatch;
pub use meters::Meters;
pub use sampler::Sampler;
