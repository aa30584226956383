//! A whole file in memory, without the copy that reading it would make.

use std::ffi::c_void;
use std::fs::File;
use std::io;
use std::ops::Deref;

use rustix::mm::{Advice, MapFlags, ProtFlags};

pub struct Mapping {
    address: *mut c_void,
    length: usize,
}

impl Mapping {
    /// Reads the file in now, so that a disk's failure is an error here and not a signal later.
    ///
    /// # Safety
    ///
    /// Nothing may change or shorten the file while the mapping exists.
    pub unsafe fn of(file: &File) -> io::Result<Self> {
        let length = file.metadata()?.len() as usize;
        // SAFETY: the kernel chooses the address, so no other memory is affected, and the advice is for
        // exactly the new mapping.
        unsafe {
            let address =
                rustix::mm::mmap(std::ptr::null_mut(), length, ProtFlags::READ, MapFlags::PRIVATE, file, 0)?;
            let mapping = Self { address, length };
            rustix::mm::madvise(address, length, Advice::LinuxPopulateRead)?;
            Ok(mapping)
        }
    }
}

impl Deref for Mapping {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes stay mapped until this is dropped, and the caller of `of` keeps them unchanged.
        unsafe { std::slice::from_raw_parts(self.address.cast(), self.length) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: it is this value's own mapping, and no slice of it outlives the value.
        let _ = unsafe { rustix::mm::munmap(self.address, self.length) };
    }
}
