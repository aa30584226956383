//! Damages well-formed input, for the property tests of parsers. Random bytes would get no further than a
//! header.

use proptest::prelude::*;
use proptest::sample::{Index, select};

/// Bytes that parsers of lengths, numbers and delimiters tend to mishandle.
const TOKENS: &[&[u8]] = &[
    b"\0",
    b"\0\0\0\0",
    b"\xff",
    b"\xff\xff\xff\xff",
    b"\xff\xff\xff\x7f",
    b"0",
    b"-1",
    b"65536",
    b"9223372036854775807",
    b"18446744073709551615",
    b"1e999",
    b"null",
    b"\"",
    b"\\u001b",
    b"\r\n",
    b"../",
    b":",
    b"@",
    b"?",
    b"%",
    b"[",
    b"]",
    "é".as_bytes(),
];

#[derive(Debug, Clone)]
pub enum Edit {
    Flip(u8),
    Insert(&'static [u8]),
    Overwrite(&'static [u8]),
    Delete(usize),
    Repeat(usize),
    Truncate,
}

pub fn edits() -> impl Strategy<Value = Vec<(Index, Edit)>> {
    let edit = prop_oneof![
        3 => (0..8u8).prop_map(|bit| Edit::Flip(1 << bit)),
        4 => select(TOKENS).prop_map(Edit::Insert),
        3 => select(TOKENS).prop_map(Edit::Overwrite),
        2 => (1..12usize).prop_map(Edit::Delete),
        2 => (1..80usize).prop_map(Edit::Repeat),
        1 => Just(Edit::Truncate),
    ];
    prop::collection::vec((any::<Index>(), edit), 1..4)
}

pub fn mutate(valid: &[u8], edits: &[(Index, Edit)]) -> Vec<u8> {
    let mut bytes = valid.to_vec();
    for (place, edit) in edits {
        let end = bytes.len();
        let at = place.index(end + 1);
        let next = |count: usize| at..end.min(at + count);
        let (replaced, replacement) = match *edit {
            Edit::Flip(bit) => (next(1), bytes[next(1)].iter().map(|byte| byte ^ bit).collect()),
            Edit::Insert(token) => (next(0), token.to_vec()),
            Edit::Overwrite(token) => (next(token.len()), token.to_vec()),
            Edit::Delete(count) => (next(count), Vec::new()),
            Edit::Repeat(count) => (next(0), bytes[next(count)].to_vec()),
            Edit::Truncate => (at..end, Vec::new()),
        };
        bytes.splice(replaced, replacement);
    }
    bytes
}
