use proptest::collection::vec;
use proptest::prelude::*;

use crate::guest::wire::*;

const FIRST: Nonce = *b"1111111111111111";
const SECOND: Nonce = *b"2222222222222222";

#[derive(Debug, Clone, PartialEq)]
enum Seen {
    Marker(Nonce),
    Frame(u8, u32, Vec<u8>),
    Garbage,
}

fn decode(bytes: &[u8], step: usize) -> Vec<Seen> {
    let mut decoder = Decoder::default();
    let mut seen = Vec::new();
    for piece in bytes.chunks(step) {
        decoder.push(piece);
        while let Some(item) = decoder.pop() {
            seen.push(match item {
                Item::Marker(nonce) => Seen::Marker(nonce),
                Item::Frame(frame) => Seen::Frame(frame.kind, frame.id, frame.payload.to_vec()),
                Item::Garbage => Seen::Garbage,
            });
        }
    }
    seen
}

fn connection(nonce: Nonce, frames: &[(u8, u32, Vec<u8>)]) -> (Vec<u8>, Vec<Seen>) {
    let mut bytes = Vec::new();
    put_greeting(&mut bytes, &nonce, &Hello::default());
    let mut seen = vec![Seen::Marker(nonce), Seen::Frame(kind::HELLO, 0, json(&Hello::default()))];
    for (kind, id, payload) in frames {
        put_frame(&mut bytes, *kind, *id, payload);
        seen.push(Seen::Frame(*kind, *id, payload.clone()));
    }
    (bytes, seen)
}

fn frames() -> impl Strategy<Value = Vec<(u8, u32, Vec<u8>)>> {
    vec((any::<u8>(), any::<u32>(), vec(any::<u8>(), 0..60)), 0..6)
}

/// Random bytes would never hold a delimiter or a plausible length.
fn noise() -> impl Strategy<Value = Vec<u8>> {
    let piece = prop_oneof![
        vec(any::<u8>(), 0..20),
        vec(0..3u8, 0..20),
        (1..=16usize).prop_map(|length| DELIMITER[..length].to_vec()),
        (0..=16usize).prop_map(|length| [DELIMITER, &FIRST[..length]].concat()),
    ];
    vec(piece, 0..12).prop_map(|pieces| pieces.concat())
}

proptest! {
    #![proptest_config(crate::model::seeded(512))]

    #[test]
    fn a_greeting_is_found_after_any_bytes(noise in noise(), frames in frames(), step in 1..200usize) {
        let (bytes, expected) = connection(SECOND, &frames);
        prop_assert!(decode(&[noise, bytes].concat(), step).ends_with(&expected));
    }

    #[test]
    fn a_writer_that_dies_anywhere_loses_only_its_last_frame_and_forges_none(
        frames in frames(),
        cut in any::<prop::sample::Index>(),
        step in 1..200usize,
    ) {
        let (old, sent) = connection(FIRST, &frames);
        let (new, expected) = connection(SECOND, &frames);
        let cut = cut.index(old.len() + 1);
        let mut seen = decode(&[&old[..cut], &new].concat(), step);
        seen.retain(|item| *item != Seen::Garbage);
        let before = seen.strip_suffix(&expected[..]);
        prop_assert_eq!(before, Some(&decode(&old[..cut], cut + 1)[..]));
        prop_assert!(sent.starts_with(before.unwrap()));
    }
}

#[test]
fn a_frame_past_the_limit_is_refused_from_its_header() {
    let (mut bytes, _) = connection(FIRST, &[]);
    bytes.extend([kind::DATA, 1, 0, 0, 0]);
    bytes.extend((MAX_PAYLOAD as u32 + 1).to_le_bytes());
    assert_eq!(decode(&bytes, 7).last(), Some(&Seen::Garbage));
}

#[test]
fn fields_from_a_later_version_are_ignored() {
    let request = br#"{"spawn":{"argv":["true"],"later":{"a":[1]}}}"#;
    assert!(matches!(serde_json::from_slice(request), Ok(Request::Spawn(spawn)) if spawn.argv == ["true"]));
}
