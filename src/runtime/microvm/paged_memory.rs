//! A guest's memory as its pager sees it: which pages are still missing, and the way to install them.

use std::os::fd::{AsFd, BorrowedFd};

use serde::Deserialize;

use crate::host::sparse::PAGE;
use crate::host::userfault::Userfault;
use crate::model::{Context, Error, Result};

/// A stretch of the memory file, and where the VMM has it.
#[derive(Deserialize)]
pub struct Region {
    #[serde(rename = "base_host_virt_addr")]
    address: u64,
    size: u64,
    offset: u64,
}

/// Pages are numbered by their place in the memory file.
pub struct PagedMemory {
    faults: Userfault,
    regions: Vec<Region>,
    is_installed: Vec<bool>,
}

/// It is readable while the guest waits for a page.
impl AsFd for PagedMemory {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.faults.as_fd()
    }
}

impl PagedMemory {
    pub fn new(faults: Userfault, regions: Vec<Region>, bytes: u64) -> Self {
        Self { faults, regions, is_installed: vec![false; (bytes / PAGE) as usize] }
    }

    pub fn is_missing(&self, page: u32) -> bool {
        self.is_installed.get(page as usize) == Some(&false)
    }

    /// The next page that the guest waits for, if there is one.
    pub fn next_fault(&self) -> Result<Option<u32>> {
        let Some(address) = self.faults.next_fault()? else { return Ok(None) };
        let holds_it = |region: &&Region| (region.address..region.address + region.size).contains(&address);
        let page = self
            .regions
            .iter()
            .find(holds_it)
            .map(|region| (address - region.address + region.offset) / PAGE);
        match page {
            Some(page) if page < self.is_installed.len() as u64 => Ok(Some(page as u32)),
            _ => Err(Error::failed("a fault lies outside the guest's memory")),
        }
    }

    /// `content` holds the pages from `first` on. Those that are missing and wanted are installed.
    pub fn install(&mut self, first: u32, content: &[u8], is_wanted: impl Fn(u32) -> bool) -> Result<()> {
        let end = first.saturating_add((content.len() as u64 / PAGE) as u32);
        let mut page = first;
        while page < end {
            let count = (page..end).take_while(|&page| self.is_missing(page) && is_wanted(page)).count();
            if count > 0 {
                let start = (page - first) as usize * PAGE as usize;
                self.copy(u64::from(page) * PAGE, &content[start..start + count * PAGE as usize])?;
                self.is_installed[page as usize..][..count].fill(true);
            }
            page += count.max(1) as u32;
        }
        Ok(())
    }

    /// Neighbours in the memory file may lie in different regions.
    fn copy(&self, mut offset: u64, mut content: &[u8]) -> Result<()> {
        while !content.is_empty() {
            let holds_it = |region: &&Region| (region.offset..region.offset + region.size).contains(&offset);
            let region = self.regions.iter().find(holds_it);
            let region = region.ok_or_else(|| Error::failed("the VMM lacks some of the guest's memory"))?;
            let length = (content.len() as u64).min(region.offset + region.size - offset);
            let (inside, rest) = content.split_at(length as usize);
            let address = region.address + offset - region.offset;
            self.faults.fill(address, inside).context("cannot fill the guest's memory")?;
            offset += length;
            content = rest;
        }
        Ok(())
    }

    /// From now on the kernel fills the missing pages with zeros.
    pub fn release(&self) -> Result<()> {
        Ok(self.regions.iter().try_for_each(|region| self.faults.release(region.address, region.size))?)
    }
}
