//! Work that takes more than one request, more than one VM, or a guest's time. It runs beside the VMs'
//! actors, and reaches them by requests like any other caller.

pub mod adopt;
pub mod commands;
pub mod commit_image;
pub mod console;
pub mod create;
pub mod fence;
pub mod forks;
#[cfg(feature = "kubernetes")]
pub mod handover;
pub mod inspect;
pub mod monitor;
pub mod race;
pub mod remove_image;
pub mod shutdown;
pub mod sleep_verbs;
pub mod ssh;
pub mod startup;
pub mod workspace;
