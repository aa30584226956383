//! The names that workloads have looked up, and the synthetic addresses that stand for them.
//!
//! An address comes from a hash of its name, so it is usually the same after a reboot. Until then it is
//! never given to a second name, because a program may have kept it for any length of time.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hasher};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use super::addresses;

/// Past this many names, the one that was used longest ago is forgotten.
const MAX_NAMES: usize = 8192;
/// How many IPv4 addresses are tried for one name.
const MAX_PROBES: u64 = 64;

#[derive(Default)]
pub struct Names {
    by_hash: BTreeMap<u64, Entry>,
    /// The hashes in `by_hash`, by their `last_use`.
    by_last_use: BTreeMap<u64, u64>,
    /// The hash of the name that each IPv4 address was given to, also if that name has been forgotten.
    v4_owners: BTreeMap<Ipv4Addr, u64>,
    uses: u64,
}

struct Entry {
    name: Box<str>,
    last_use: u64,
}

impl Names {
    /// Returns `None` when nearly all IPv4 addresses are taken. The name still has its IPv6 address then.
    pub fn v4(&mut self, name: &str) -> Option<Ipv4Addr> {
        let hash = self.remember(name)?;
        // The step depends on the hash too, so that taken addresses do not gather in long runs.
        let step = hash >> 32 | 1;
        let candidates = (0..MAX_PROBES).map(|probe| hash.wrapping_add(probe * step));
        candidates
            .map(addresses::v4_for_name)
            .find(|address| *self.v4_owners.entry(*address).or_insert(hash) == hash)
    }

    pub fn v6(&mut self, name: &str) -> Option<Ipv6Addr> {
        self.remember(name).map(addresses::v6_for_name)
    }

    /// The name that `address` stands for. Asking counts as a use of the name.
    pub fn name_at(&mut self, address: IpAddr) -> Option<&str> {
        let hash = match address {
            IpAddr::V4(address) => *self.v4_owners.get(&address)?,
            IpAddr::V6(address) => addresses::hash_in(address)?,
        };
        self.mark_used(hash)
    }

    /// Returns the name's hash, unless another name has the same 64 bits.
    fn remember(&mut self, name: &str) -> Option<u64> {
        // This hasher is SipHash with a fixed key.
        let mut hasher = DefaultHasher::new();
        hasher.write(name.as_bytes());
        let hash = hasher.finish();
        self.by_hash.entry(hash).or_insert_with(|| Entry { name: name.into(), last_use: 0 });
        if self.by_hash.len() > MAX_NAMES
            && let Some((_, oldest)) = self.by_last_use.pop_first()
        {
            self.by_hash.remove(&oldest);
        }
        (self.mark_used(hash)? == name).then_some(hash)
    }

    fn mark_used(&mut self, hash: u64) -> Option<&str> {
        let entry = self.by_hash.get_mut(&hash)?;
        self.by_last_use.remove(&entry.last_use);
        self.uses += 1;
        entry.last_use = self.uses;
        self.by_last_use.insert(self.uses, hash);
        Some(&entry.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn numbered(number: usize) -> String {
        format!("host-{number}.test")
    }

    #[test]
    fn an_address_leads_to_its_own_name_or_to_none_however_many_names_follow() {
        let mut names = Names::default();
        let kept = names.v4("kept.test").unwrap();
        let mut given = Vec::new();
        for number in 0..3 * MAX_NAMES {
            let name = numbered(number);
            given.push([IpAddr::V4(names.v4(&name).unwrap()), IpAddr::V6(names.v6(&name).unwrap())]);
            assert_eq!(names.name_at(kept.into()), Some("kept.test"));
        }
        assert_eq!((names.by_hash.len(), names.by_last_use.len()), (MAX_NAMES, MAX_NAMES));
        for (number, both) in given.iter().enumerate() {
            let expected = (number > 2 * MAX_NAMES).then(|| numbered(number));
            for address in both {
                assert!(addresses::is_synthetic(*address));
                assert_eq!(names.name_at(*address), expected.as_deref());
            }
        }
        // A forgotten name gets its old address back.
        assert_eq!(names.v4(&numbered(5000)).map(IpAddr::V4), Some(given[5000][0]));
    }

    #[test]
    fn a_name_has_the_same_address_in_a_new_table() {
        let mut used = Names::default();
        used.v4("other.test");
        assert_eq!(used.v4("db.test"), Names::default().v4("db.test"));
    }

    #[test]
    fn a_name_still_has_an_ipv6_address_when_all_ipv4_addresses_are_taken() {
        let v4_owners = (0..addresses::V4_NAME_COUNT).map(|number| (addresses::v4_for_name(number), 0));
        let mut names = Names { v4_owners: v4_owners.collect(), ..Names::default() };
        assert_eq!(names.v4("late.test"), None);
        let address = names.v6("late.test").unwrap();
        assert_eq!(names.name_at(address.into()), Some("late.test"));
    }
}
