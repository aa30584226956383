//! Remembers the addresses that hosts with a request rule resolve to, so that their rules cover those too.

use std::collections::{HashMap, VecDeque};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::fleet::net::upstream::Resolver;
use crate::model::config::NetworkConfig;
use crate::model::{Host, Result};

const FRESH_FOR: Duration = Duration::from_secs(30);
/// A name may rotate through many addresses, and its former ones may still serve it.
const ADDRESSES_KEPT: usize = 256;
const NAMES_KEPT: usize = 1024;
const LOOKUP_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Aliases {
    names: Mutex<HashMap<Host, Known>>,
    /// It is no guest's, so none can make these look-ups fail by crowding them out.
    resolver: Resolver,
}

#[derive(Default)]
struct Known {
    /// The latest last.
    addresses: VecDeque<IpAddr>,
    looked_up_at: Option<Instant>,
}

impl Aliases {
    /// Looks a name up, unless that was done lately. Returns whether any address of it is known.
    pub async fn refresh(&self, config: &NetworkConfig, name: &Host) -> bool {
        let looked_up_at = self.names.lock().get(name).and_then(|known| known.looked_up_at);
        if looked_up_at.is_none_or(|at| at.elapsed() > FRESH_FOR) {
            let found = tokio::time::timeout(LOOKUP_PATIENCE, self.resolver.resolve(config, name)).await;
            self.learn(name, &found.ok().and_then(Result::ok).unwrap_or_default());
            self.names.lock().entry(name.clone()).or_default().looked_up_at = Some(Instant::now());
        }
        self.names.lock().get(name).is_some_and(|known| !known.addresses.is_empty())
    }

    /// When the table is full, a name that was never looked up here goes first, since a guest can make those up.
    pub fn learn(&self, name: &Host, addresses: &[IpAddr]) {
        let mut names = self.names.lock();
        if names.len() >= NAMES_KEPT
            && !names.contains_key(name)
            && let Some(oldest) =
                names.iter().min_by_key(|(_, known)| known.looked_up_at).map(|(name, _)| name.clone())
        {
            names.remove(&oldest);
        }
        let kept = &mut names.entry(name.clone()).or_default().addresses;
        kept.retain(|address| !addresses.contains(address));
        kept.extend(addresses);
        kept.drain(..kept.len().saturating_sub(ADDRESSES_KEPT));
    }

    /// The names that have resolved to one of these addresses.
    pub fn names_at(&self, addresses: &[IpAddr]) -> Vec<Host> {
        let names = self.names.lock();
        let is_there = |known: &Known| addresses.iter().any(|address| known.addresses.contains(address));
        names.iter().filter(|(_, known)| is_there(known)).map(|(name, _)| name.clone()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_keeps_its_former_addresses_and_the_table_stays_bounded() {
        let aliases = Aliases::default();
        let name: Host = "pay.test".parse().unwrap();
        let [former, present] = [[192, 0, 2, 1], [192, 0, 2, 2]].map(IpAddr::from);
        aliases.learn(&name, &[former]);
        aliases.learn(&name, &[present]);
        aliases.learn(&name, &[]);
        assert_eq!(aliases.names_at(&[former]), [name]);
        for number in 0..2 * NAMES_KEPT {
            aliases.learn(&format!("n{number}.test").parse().unwrap(), &[present]);
        }
        assert_eq!(aliases.names_at(&[present]).len(), NAMES_KEPT);
    }
}
