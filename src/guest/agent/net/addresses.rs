//! The addresses of the guest's network. None of them means anything outside the guest.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// One address in each family.
#[derive(Clone, Copy)]
pub struct Pair {
    pub v4: Ipv4Addr,
    pub v6: Ipv6Addr,
}

impl Pair {
    const fn numbered(number: u8) -> Self {
        Self {
            v4: Ipv4Addr::from_bits(V4_BLOCK | number as u32),
            v6: Ipv6Addr::from_bits(V6_BLOCK | number as u128),
        }
    }

    /// The address that is in the same family as `other`.
    pub fn like(self, other: IpAddr) -> IpAddr {
        match other {
            IpAddr::V4(_) => self.v4.into(),
            IpAddr::V6(_) => self.v6.into(),
        }
    }

    pub fn contains(self, address: IpAddr) -> bool {
        self.like(address) == address
    }
}

/// 198.18.0.0/15 is set aside for benchmarks, so no server on the internet has such an address.
const V4_BLOCK: u32 = Ipv4Addr::new(198, 18, 0, 0).to_bits();
/// A unique local /48.
const V6_BLOCK: u128 = Ipv6Addr::new(0xfd74, 0x6f72, 0x706f, 0, 0, 0, 0, 0).to_bits();

/// The guest's own address.
pub const GUEST: Pair = Pair { v4: crate::wire::GUEST_V4, v6: crate::wire::GUEST_V6 };
pub const RESOLVER: Pair = Pair::numbered(2);
/// Where captured connections seem to come from when they reach the agent's listener.
pub const MIRROR: Pair = Pair::numbered(3);

/// How many IPv4 addresses there are for names: 198.18.1.0 to 198.19.254.255.
pub const V4_NAME_COUNT: u64 = (1 << 17) - 512;
const V6_NAME_PREFIX: u128 = V6_BLOCK | 1 << 64;

pub fn is_synthetic(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => address.to_bits() >> 17 == V4_BLOCK >> 17,
        IpAddr::V6(address) => address.to_bits() >> 80 == V6_BLOCK >> 80,
    }
}

/// The IPv4 address for names that `number` falls on.
pub fn v4_for_name(number: u64) -> Ipv4Addr {
    Ipv4Addr::from_bits(V4_BLOCK + 256 + (number % V4_NAME_COUNT) as u32)
}

/// A name's IPv6 address ends in the whole of its hash.
pub fn v6_for_name(hash: u64) -> Ipv6Addr {
    Ipv6Addr::from_bits(V6_NAME_PREFIX | u128::from(hash))
}

pub fn hash_in(address: Ipv6Addr) -> Option<u64> {
    let hash = address.to_bits() as u64;
    (v6_for_name(hash) == address).then_some(hash)
}
