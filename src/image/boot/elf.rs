//! Reads the few parts of an ELF file that Torpor needs.

use super::number;
use crate::model::{Error, Result};

const X86_64: usize = 62;
const INTERPRETER: usize = 3;

pub fn is_x86_64(file: &[u8]) -> bool {
    file.starts_with(b"\x7fELF\x02\x01") && number(file, 18, 2) == Some(X86_64)
}

/// The architecture of a program that an x86-64 guest cannot run.
pub fn foreign_architecture(header: &[u8]) -> Option<&'static str> {
    if !header.starts_with(b"\x7fELF") {
        return None;
    }
    match number(header, 18, 2)? {
        3 | X86_64 => None,
        40 => Some("arm"),
        183 => Some("arm64"),
        243 => Some("riscv64"),
        _ => Some("another architecture"),
    }
}

/// Checks that a program is static. A guest starts with no libraries, so what runs first must need none.
pub fn check_static(file: &[u8]) -> Result<()> {
    let program_headers = if is_x86_64(file) { table(file, 32, 54) } else { None };
    let program_headers = program_headers.ok_or_else(|| Error::invalid("it is not an x86-64 program"))?;
    if program_headers.iter().any(|header| number(header, 0, 4) == Some(INTERPRETER)) {
        return Err(Error::invalid("it is not statically linked"));
    }
    Ok(())
}

pub fn section<'a>(file: &'a [u8], name: &str) -> Option<&'a [u8]> {
    let headers = table(file, 40, 58)?;
    let contents = |header: &[u8]| file.get(number(header, 24, 8)?..)?.get(..number(header, 32, 8)?);
    let names = contents(headers.get(number(file, 62, 2)?)?)?;
    let name_of = |header: &[u8]| names.get(number(header, 0, 4)?..)?.split(|byte| *byte == 0).next();
    contents(headers.iter().find(|header| name_of(header) == Some(name.as_bytes()))?)
}

/// The rows of a table. The file's header holds the table's offset at `offset_at`, and its row size
/// followed by its row count at `size_at`.
fn table(file: &[u8], offset_at: usize, size_at: usize) -> Option<Vec<&[u8]>> {
    let size = number(file, size_at, 2)?;
    let count = number(file, size_at + 2, 2)?;
    let rows = file.get(number(file, offset_at, 8)?..)?.get(..size * count)?;
    (size > 0).then(|| rows.chunks(size).collect())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_program_that_needs_a_loader_is_refused() {
        let shell = std::fs::read("/bin/sh").unwrap();
        assert!(section(&shell, ".interp").unwrap().starts_with(b"/lib"));
        assert_eq!(check_static(&shell).unwrap_err().message, "it is not statically linked");
    }

    proptest! {
        #![proptest_config(crate::model::seeded(256))]

        #[test]
        fn noise_is_no_program(noise in prop::collection::vec(prop_oneof![9 => Just(0u8), 1 => any::<u8>()], 0..300)) {
            let file = [b"\x7fELF\x02\x01", &noise[..]].concat();
            prop_assert!(check_static(&file).is_err());
            prop_assert!(section(&file, ".modinfo").is_none());
        }
    }
}
