//! The kernel and the initramfs: where they come from, and their formats.

pub mod apt;
pub mod elf;
pub mod initramfs;
pub mod kernel;
pub mod modules;

/// The little-endian number of `width` bytes at `offset`.
fn number(bytes: &[u8], offset: usize, width: usize) -> Option<usize> {
    let field = bytes.get(offset..)?.get(..width)?;
    Some(field.iter().rev().fold(0, |value, byte| value << 8 | usize::from(*byte)))
}
