//! Chooses which changed paths are listed one by one, and sums the rest by directory, so that none is left out.

use std::collections::BTreeMap;

/// Below this depth a tree is summed as a whole.
const DEEPEST: usize = 32;

/// Indices into the paths that were given.
#[derive(Debug, Default, PartialEq)]
pub struct Listing {
    pub listed: Vec<usize>,
    /// Each group is paired with a directory that holds all of its paths. The directory ends in a slash.
    pub summed: Vec<(String, Vec<usize>)>,
}

/// Arranges absolute paths in at most `rows` rows. A directory's own path ends in a slash.
pub fn arrange(paths: &[&str], rows: usize) -> Listing {
    let mut listing = Listing::default();
    listing.add(paths, "/", (0..paths.len()).collect(), rows.max(1));
    listing.listed.sort_unstable();
    listing
}

impl Listing {
    fn rows(&self) -> usize {
        self.listed.len() + self.summed.len()
    }

    /// The smallest groups go first and hand on the rows that they do not need, so that a directory of
    /// three files is not crowded out by one of three thousand.
    fn add(&mut self, paths: &[&str], directory: &str, members: Vec<usize>, rows: usize) {
        if members.len() <= rows {
            return self.listed.extend(members);
        }
        let mut groups: BTreeMap<&str, Vec<usize>> = BTreeMap::new();
        for &member in &members {
            let rest = paths[member].strip_prefix(directory).unwrap_or_default();
            let group =
                rest.find('/').map_or(directory, |slash| &paths[member][..directory.len() + slash + 1]);
            groups.entry(group).or_default().push(member);
        }
        if groups.len() > rows || directory.matches('/').count() > DEEPEST {
            return self.summed.push((directory.into(), members));
        }
        let mut groups = Vec::from_iter(groups);
        groups.sort_by_key(|(_, members)| members.len());
        let end = self.rows() + rows;
        let mut groups_left = groups.len();
        for (group, members) in groups {
            let share = (end - self.rows()) / groups_left;
            groups_left -= 1;
            if group == directory && members.len() > share {
                self.summed.push((directory.into(), members));
            } else {
                self.add(paths, group, members, share);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_small_directory_is_listed_beside_many_logs() {
        let mut paths = Vec::from_iter((0..5000).map(|number| format!("/workspace/{number}.log")));
        paths.extend(["/workspace/vault/", "/workspace/vault/keys"].map(String::from));
        let listing = arrange(&Vec::from_iter(paths.iter().map(String::as_str)), 200);
        assert_eq!(listing.listed, [5000, 5001]);
        assert_eq!(listing.summed, [("/workspace/".to_owned(), Vec::from_iter(0..5000))]);
    }

    proptest! {
        #![proptest_config(crate::model::seeded(256))]

        #[test]
        fn every_path_is_listed_or_summed_under_its_directory_once(
            paths in prop::collection::vec("(/[a-c]){1,4}/?", 0..60),
            rows in 1..20usize,
        ) {
            let listing = arrange(&Vec::from_iter(paths.iter().map(String::as_str)), rows);
            prop_assert!(listing.rows() <= rows);
            let mut covered = listing.listed;
            for (directory, members) in listing.summed {
                prop_assert!(members.iter().all(|&member| paths[member].starts_with(&directory)));
                covered.extend(members);
            }
            covered.sort_unstable();
            prop_assert_eq!(covered, Vec::from_iter(0..paths.len()));
        }
    }
}
