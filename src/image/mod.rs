//! What a guest is made from: a kernel, an initramfs, a read-only root filesystem and an empty disk.
//!
//! Everything here blocks, and none of it needs root. What can be made again lives in the cache;
//! imported images are the user's data and live in the home.

mod boot;
mod builtin;
mod cache;
mod compression;
mod disk;
mod import;
mod library;
mod rootfs;
mod sandbox_root;
mod setup;
mod tools;

use std::path::PathBuf;

pub use boot::apt::can_download;
pub use disk::{format_disk, grow_disk};
pub use import::{
    Commit, DEFAULT_MAX_BYTES, ImportRequest, Sent, Source, commit, guessed_reference, import, import_sent,
};
pub use library::{
    bytes_owned_by, check_name, check_removable, describe, find, list, owner, remove, share, take_in,
};
pub use sandbox_root::SandboxRoot;
pub use setup::{LocalFiles, is_ready, refresh, setup, setup_from};
pub use tools::missing_tools;

use crate::host::digest::Digest;
use crate::model::Name;

/// Receives a short line, safe to print, that says what is being done now.
pub type Progress<'a> = &'a (dyn Fn(&str) + Sync);

/// The kernel and initramfs that a guest boots from. They never change, and stay in the cache for days
/// after their last use.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct BootFiles {
    pub kernel_elf: PathBuf,
    pub kernel_release: String,
    pub initramfs: PathBuf,
}

/// A root filesystem, as a squashfs file that never changes.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Image {
    pub name: Name,
    pub path: PathBuf,
    pub digest: Digest,
}
