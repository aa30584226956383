//! Finds a field of a struct in the kernel's state, as gVisor saves it.
//!
//! After the file's header come frames, each a 32-bit length and that many bytes. Joined, they hold graphs of
//! objects. A graph lists its struct types and then its objects, and all numbers in it are varints. The sandbox
//! wrote the file, so nothing in it is trusted.

use std::io::{self, BufRead, Read};

const MAGIC: &[u8] = b"gVisorSF";
const HEADER_DIGEST_BYTES: u64 = 32;
/// Set in the number that starts a graph. The rest of that number counts the graph's objects.
const GRAPH_FLAG: u64 = 1 << 63;
const DEEPEST_NESTING: u32 = 100;

/// The tag that comes before a value.
mod tag {
    pub const BOOL: u64 = 0;
    pub const INT: u64 = 1;
    pub const UINT: u64 = 2;
    pub const FLOAT32: u64 = 3;
    pub const FLOAT64: u64 = 4;
    pub const NIL: u64 = 5;
    pub const REFERENCE: u64 = 6;
    pub const STRING: u64 = 7;
    pub const SLICE: u64 = 8;
    pub const ARRAY: u64 = 9;
    pub const MAP: u64 = 10;
    pub const STRUCT: u64 = 11;
    pub const NO_FIELDS: u64 = 12;
    pub const FIELDS: u64 = 13;
    pub const INTERFACE: u64 = 14;
    pub const COMPLEX64: u64 = 15;
    pub const COMPLEX128: u64 = 16;
    pub const TYPE: u64 = 17;
}

/// The tag that comes before the description of a type.
mod type_tag {
    pub const STRUCT: u64 = 0;
    pub const POINTER: u64 = 1;
    pub const ARRAY: u64 = 2;
    pub const SLICE: u64 = 3;
    pub const MAP: u64 = 4;
    pub const NIL: u64 = 5;
}

/// An unsigned field's value, and where its last byte is in the file. A value below 128 has only one byte.
#[derive(Debug, PartialEq)]
pub struct Found {
    pub value: u64,
    pub offset: u64,
}

/// Returns the unsigned field `field` of each struct of type `type_name`.
pub fn find_field(state: impl BufRead, type_name: &str, field: &str) -> io::Result<Vec<Found>> {
    let frames = Frames::after_header(state)?;
    let mut search = Search { frames, type_name, field, types_seen: 0, wanted: None, found: Vec::new() };
    while !search.frames.is_at_end()? {
        search.graph()?;
    }
    Ok(search.found)
}

fn malformed() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the kernel's state is not in gVisor's format")
}

/// The bytes inside the frames.
struct Frames<R> {
    file: R,
    offset: u64,
    left_in_frame: u32,
}

impl<R: BufRead> Frames<R> {
    fn after_header(mut file: R) -> io::Result<Self> {
        let (mut magic, mut length) = ([0; 8], [0; 8]);
        file.read_exact(&mut magic)?;
        file.read_exact(&mut length)?;
        if magic != MAGIC {
            return Err(malformed());
        }
        let rest = u64::from_be_bytes(length).saturating_add(HEADER_DIGEST_BYTES);
        let skipped = io::copy(&mut file.by_ref().take(rest), &mut io::sink())?;
        Ok(Self { file, offset: (magic.len() + length.len()) as u64 + skipped, left_in_frame: 0 })
    }

    fn is_at_end(&mut self) -> io::Result<bool> {
        while self.left_in_frame == 0 {
            if self.file.fill_buf()?.is_empty() {
                return Ok(true);
            }
            let mut length = [0; 4];
            self.file.read_exact(&mut length)?;
            self.offset += 4;
            self.left_in_frame = u32::from_be_bytes(length);
        }
        Ok(false)
    }

    fn byte(&mut self) -> io::Result<u8> {
        if self.is_at_end()? {
            return Err(malformed());
        }
        let byte = *self.file.fill_buf()?.first().ok_or_else(malformed)?;
        self.file.consume(1);
        self.offset += 1;
        self.left_in_frame -= 1;
        Ok(byte)
    }

    fn number(&mut self) -> io::Result<u64> {
        let mut number = 0;
        for shift in (0..64).step_by(7) {
            let byte = self.byte()?;
            number |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(number);
            }
        }
        Err(malformed())
    }

    fn skip(&mut self, bytes: u64) -> io::Result<()> {
        (0..bytes).try_for_each(|_| self.byte().map(drop))
    }

    /// Reads a string, and says whether it is `expected`.
    fn string_is(&mut self, expected: &str) -> io::Result<bool> {
        let length = self.number()?;
        let mut is_same = length == expected.len() as u64;
        for index in 0..length as usize {
            is_same &= Some(&self.byte()?) == expected.as_bytes().get(index);
        }
        Ok(is_same)
    }
}

struct Search<'a, R> {
    frames: Frames<R>,
    type_name: &'a str,
    field: &'a str,
    /// A graph numbers its types from one, as they come.
    types_seen: u64,
    /// The number of the wanted type in this graph, and the index of its field.
    wanted: Option<(u64, u64)>,
    found: Vec<Found>,
}

impl<R: BufRead> Search<'_, R> {
    fn graph(&mut self) -> io::Result<()> {
        let header = self.frames.number()?;
        let mut objects_left = header.checked_sub(GRAPH_FLAG).ok_or_else(malformed)?;
        (self.types_seen, self.wanted) = (0, None);
        while objects_left > 0 {
            match self.frames.number()? {
                tag::TYPE => self.type_definition()?,
                // This is the object's number, and the object follows.
                tag::UINT => {
                    self.frames.number()?;
                    self.tagged_value(0)?;
                    objects_left -= 1;
                }
                _ => return Err(malformed()),
            }
        }
        Ok(())
    }

    fn type_definition(&mut self) -> io::Result<()> {
        self.types_seen += 1;
        let is_wanted_type = self.frames.string_is(self.type_name)?;
        for index in 0..self.frames.number()? {
            if self.frames.string_is(self.field)? && is_wanted_type {
                self.wanted = Some((self.types_seen, index));
            }
        }
        Ok(())
    }

    /// Returns the value's tag.
    fn tagged_value(&mut self, depth: u32) -> io::Result<u64> {
        let tag = self.frames.number()?;
        self.value(tag, depth).map(|()| tag)
    }

    fn value(&mut self, tag: u64, depth: u32) -> io::Result<()> {
        if depth > DEEPEST_NESTING {
            return Err(malformed());
        }
        match tag {
            tag::NIL | tag::NO_FIELDS => Ok(()),
            tag::BOOL | tag::INT | tag::UINT | tag::FLOAT32 | tag::FLOAT64 => self.frames.number().map(drop),
            tag::COMPLEX64 | tag::COMPLEX128 => self.frames.number().and(self.frames.number()).map(drop),
            tag::STRING => self.frames.number().and_then(|length| self.frames.skip(length)),
            tag::REFERENCE => self.reference(depth),
            tag::SLICE => {
                let (_length, _capacity) = (self.frames.number()?, self.frames.number()?);
                self.reference(depth)
            }
            tag::ARRAY => self.entries::<1>(depth),
            tag::MAP => self.entries::<2>(depth),
            tag::STRUCT => self.structure(depth),
            tag::FIELDS => {
                (0..self.frames.number()?).try_for_each(|_| self.tagged_value(depth + 1).map(drop))
            }
            tag::INTERFACE => {
                self.type_description(depth)?;
                self.tagged_value(depth + 1).map(drop)
            }
            _ => Err(malformed()),
        }
    }

    /// Reads entries of `VALUES` values each. Only the first entry has tags, which hold for the others too.
    fn entries<const VALUES: usize>(&mut self, depth: u32) -> io::Result<()> {
        let count = self.frames.number()?;
        if count == 0 {
            return Ok(());
        }
        let mut tags = [tag::NIL; VALUES];
        for tag in &mut tags {
            *tag = self.tagged_value(depth + 1)?;
        }
        // Such entries take no room, so the file's size would not bound their count.
        if tags.iter().all(|tag| matches!(*tag, tag::NIL | tag::NO_FIELDS)) {
            return Ok(());
        }
        (1..count).try_for_each(|_| tags.iter().try_for_each(|tag| self.value(*tag, depth + 1)))
    }

    fn structure(&mut self, depth: u32) -> io::Result<()> {
        let type_number = self.frames.number()?;
        let tag = self.frames.number()?;
        let wanted = self.wanted.filter(|(wanted_type, _)| *wanted_type == type_number && tag == tag::FIELDS);
        let Some((_, wanted_index)) = wanted else { return self.value(tag, depth + 1) };
        for index in 0..self.frames.number()? {
            let tag = self.frames.number()?;
            if index == wanted_index && tag == tag::UINT {
                let value = self.frames.number()?;
                self.found.push(Found { value, offset: self.frames.offset - 1 });
            } else {
                self.value(tag, depth + 1)?;
            }
        }
        Ok(())
    }

    /// An object's number, and a path into that object.
    fn reference(&mut self, depth: u32) -> io::Result<()> {
        let (_object, steps) = (self.frames.number()?, self.frames.number()?);
        for _ in 0..steps {
            // An even step is an index. An odd one gives the length of a field's name, which follows.
            let step = self.frames.number()?;
            if step % 2 == 1 {
                self.frames.skip(step / 2 + 1)?;
            }
        }
        if steps == 0 { Ok(()) } else { self.type_description(depth) }
    }

    fn type_description(&mut self, depth: u32) -> io::Result<()> {
        if depth > DEEPEST_NESTING {
            return Err(malformed());
        }
        let (has_number, inner_types) = match self.frames.number()? {
            type_tag::NIL => (false, 0),
            type_tag::STRUCT => (true, 0),
            type_tag::POINTER | type_tag::SLICE => (false, 1),
            type_tag::ARRAY => (true, 1),
            type_tag::MAP => (false, 2),
            _ => return Err(malformed()),
        };
        if has_number {
            self.frames.number()?;
        }
        (0..inner_types).try_for_each(|_| self.type_description(depth + 1))
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::model::seeded;

    /// A file with one graph of one object.
    fn state_with(graph: &[u8], frame_bytes: usize) -> Vec<u8> {
        let contents = [&[0x81][..], &[0x80; 8], &[1], graph].concat();
        let mut file = [MAGIC, &2u64.to_be_bytes(), b"{}", &[0; 32]].concat();
        for frame in contents.chunks(frame_bytes) {
            file.extend((frame.len() as u32).to_be_bytes());
            file.extend(frame);
        }
        file
    }

    proptest! {
        #![proptest_config(seeded(256))]

        #[test]
        fn a_field_is_found_wherever_the_frames_end(first in 0..128u8, second in 0..128u8, frame_bytes in 1..40usize) {
            let types = b"\x11\x01U\x02\x01a\x01b\x11\x01T\x02\x01a\x01b";
            let fields = |value| [13, 2, 7, 1, b'x', 2, value];
            // An array of three structs, of which the second has the other type.
            let graph = [&types[..], &[2, 1, 9, 3, 11, 2], &fields(first), &[1], &fields(9), &[2], &fields(second)];
            let state = state_with(&graph.concat(), frame_bytes);
            let found = find_field(&state[..], "T", "b").unwrap();
            let found = Vec::from_iter(found.iter().map(|found| (found.value as u8, state[found.offset as usize])));
            prop_assert_eq!(found, [(first, first), (second, second)]);
        }

        #[test]
        fn any_graph_is_read_or_refused(bytes in vec(prop_oneof![4 => 0..18u8, 1 => any::<u8>()], 0..64)) {
            let found = find_field(&state_with(&[&[2, 1], &bytes[..]].concat(), 3)[..], "T", "b");
            prop_assert!(found.unwrap_or_default().is_empty());
        }
    }

    #[test]
    fn endless_nesting_is_refused() {
        let graph = [&[2, 1][..], &[9, 1].repeat(100_000)].concat();
        assert!(find_field(&state_with(&graph, 64)[..], "T", "b").is_err());
    }
}
