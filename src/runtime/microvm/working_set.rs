//! A guest's working set: the pages that it touches first after a cold wake, which its pager installs ahead.
//!
//! A page that was installed ahead causes no fault, so nothing shows whether the guest still needs it. Each
//! page is therefore left out of one wake now and then, and is forgotten unless the guest asks for it.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use crate::host::files;
use crate::model::Result;

pub const MOST_PAGES: usize = 8192;
/// How many wakes in a row a page is installed ahead before it is left out of one.
const TRUSTED_WAKES: u8 = 15;
/// After this line, each page has a little-endian `u32` for its number, and a byte for its wakes.
const MAGIC: &[u8] = b"torpor working set 1\n";
const ENTRY_BYTES: usize = 5;

/// For each page, how many more wakes it is installed ahead.
#[derive(Debug, Default, PartialEq)]
pub struct WorkingSet(BTreeMap<u32, u8>);

impl WorkingSet {
    /// It is only a hint, so one that is missing, unreadable or from another release is empty.
    pub fn read(path: &Path) -> Self {
        let limit = MAGIC.len() + MOST_PAGES * ENTRY_BYTES;
        Self::decode(&files::read_limited(path, limit as u64).unwrap_or_default())
    }

    pub fn write(&self, path: &Path) -> Result<()> {
        Ok(std::fs::write(path, self.encode())?)
    }

    fn decode(bytes: &[u8]) -> Self {
        let (entries, _) = bytes.strip_prefix(MAGIC).unwrap_or_default().as_chunks::<ENTRY_BYTES>();
        let decode_entry = |&[number @ .., wakes]: &[u8; ENTRY_BYTES]| (u32::from_le_bytes(number), wakes);
        Self(entries.iter().map(decode_entry).collect())
    }

    fn encode(&self) -> Vec<u8> {
        let mut bytes = MAGIC.to_vec();
        for (page, wakes) in &self.0 {
            bytes.extend(page.to_le_bytes());
            bytes.push(*wakes);
        }
        bytes
    }

    /// In rising order.
    pub fn pages(&self) -> Vec<u32> {
        self.0.keys().copied().collect()
    }

    /// All pages but those that the next wake leaves out, in rising order.
    pub fn pages_to_install(&self) -> Vec<u32> {
        self.0.iter().filter(|(_, wakes)| **wakes > 0).map(|(page, _)| *page).collect()
    }

    /// The working set after a wake in which the guest had to wait for the pages in `touched`.
    pub fn after_wake(&self, touched: &[u32]) -> Self {
        let is_touched: HashSet<u32> = touched.iter().copied().collect();
        let mut next = BTreeMap::new();
        for (&page, &wakes) in &self.0 {
            if wakes > 0 {
                next.insert(page, wakes.min(TRUSTED_WAKES) - 1);
            } else if is_touched.contains(&page) {
                next.insert(page, TRUSTED_WAKES);
            }
        }
        // New pages take turns, so that each wake leaves out about as many as any other.
        for (&page, wakes) in touched.iter().zip((1..=TRUSTED_WAKES).cycle()) {
            if next.len() < MOST_PAGES {
                next.entry(page).or_insert(wakes);
            }
        }
        Self(next)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    /// A wake of a guest that needs these pages. Returns how many it had to wait for.
    fn wake(working_set: &mut WorkingSet, needed: &BTreeSet<u32>) -> usize {
        let installed = BTreeSet::from_iter(working_set.pages_to_install());
        let touched = Vec::from_iter(needed.difference(&installed).copied());
        *working_set = WorkingSet::decode(&working_set.after_wake(&touched).encode());
        touched.len()
    }

    #[test]
    fn a_guest_that_touches_all_its_memory_does_not_outgrow_the_limit() {
        let mut working_set = WorkingSet::default();
        wake(&mut working_set, &(0..3 * MOST_PAGES as u32).collect());
        assert_eq!(working_set.pages().len(), MOST_PAGES);
    }

    #[test]
    fn an_earlier_releases_list_of_chunks_is_not_taken_for_pages() {
        assert_eq!(WorkingSet::decode(&[7; 400]), WorkingSet::default());
    }

    proptest! {
        #![proptest_config(crate::model::seeded(32))]

        #[test]
        fn it_forgets_what_is_no_longer_needed_and_leaves_out_little_of_the_rest(
            before in prop::collection::btree_set(0..600u32, 0..300),
            after in prop::collection::btree_set(0..600u32, 0..300),
        ) {
            let mut working_set = WorkingSet::default();
            wake(&mut working_set, &before);
            for _ in 0..=TRUSTED_WAKES {
                prop_assert!(wake(&mut working_set, &before) <= before.len().div_ceil(TRUSTED_WAKES.into()));
            }
            for _ in 0..=TRUSTED_WAKES {
                wake(&mut working_set, &after);
            }
            prop_assert_eq!(working_set.pages(), Vec::from_iter(after));
        }
    }
}
