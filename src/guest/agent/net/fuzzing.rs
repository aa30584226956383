//! What the property tests of the network's parsers share.

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed};

#[derive(Debug, Clone)]
pub enum Edit {
    Set(Index, u8),
    Insert(Index, u8),
    Truncate(Index),
}

pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

pub fn edits() -> impl Strategy<Value = Vec<Edit>> {
    let edit = prop_oneof![
        4 => any::<(Index, u8)>().prop_map(|(place, byte)| Edit::Set(place, byte)),
        1 => any::<(Index, u8)>().prop_map(|(place, byte)| Edit::Insert(place, byte)),
        1 => any::<Index>().prop_map(Edit::Truncate),
    ];
    prop::collection::vec(edit, 1..6)
}

pub fn damage(mut bytes: Vec<u8>, edits: &[Edit]) -> Vec<u8> {
    for edit in edits {
        let length = bytes.len();
        match edit {
            _ if length == 0 => break,
            Edit::Set(place, byte) => bytes[place.index(length)] = *byte,
            Edit::Insert(place, byte) => bytes.insert(place.index(length), *byte),
            Edit::Truncate(place) => bytes.truncate(place.index(length)),
        }
    }
    bytes
}
