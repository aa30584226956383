//! Takes the ELF kernel, which Firecracker needs, out of a distribution's bzImage.

use super::{elf, number};
use crate::image::compression;
use crate::model::units::GIB;
use crate::model::{Error, Result};

pub const MAX_BYTES: u64 = GIB;

pub struct Kernel {
    pub elf: Vec<u8>,
    pub release: String,
}

/// Reads a bzImage, or a kernel that is an ELF file already.
pub fn unpack(image: &[u8]) -> Result<Kernel> {
    let (elf, release) = if elf::is_x86_64(image) {
        let mut banners =
            image.split(|byte| *byte == 0).filter_map(|text| text.strip_prefix(b"Linux version "));
        (image.to_vec(), banners.find_map(leading_release))
    } else {
        let payload = payload(image).ok_or_else(|| Error::invalid("it is not an x86-64 Linux kernel"))?;
        let version = number(image, 0x20e, 2).and_then(|offset| image.get(offset + 0x200..));
        (compression::decompress(payload, MAX_BYTES)?, version.and_then(leading_release))
    };
    if !elf::is_x86_64(&elf) {
        return Err(Error::invalid("it is not an x86-64 kernel compressed with lz4, gzip, zstd or xz"));
    }
    Ok(Kernel { elf, release: release.ok_or_else(|| Error::invalid("it names no Linux release"))? })
}

/// The compressed kernel inside a bzImage. The offsets are those of the x86 boot protocol.
fn payload(image: &[u8]) -> Option<&[u8]> {
    if image.get(0x202..0x206)? != b"HdrS" {
        return None;
    }
    let setup_sectors = match number(image, 0x1f1, 1)? {
        0 => 4,
        sectors => sectors,
    };
    let start = (setup_sectors + 1) * 512 + number(image, 0x248, 4)?;
    let payload = image.get(start..)?.get(..number(image, 0x24c, 4)?)?;
    // The unpacked size comes last. Only in gzip is it part of the stream.
    match payload {
        [0x1f, 0x8b, ..] => Some(payload),
        _ => payload.get(..payload.len().checked_sub(4)?),
    }
}

/// The first word of `text`, if it looks like a kernel's release.
fn leading_release(text: &[u8]) -> Option<String> {
    let word: String =
        text.iter().take(64).copied().take_while(u8::is_ascii_graphic).map(char::from).collect();
    word.starts_with(|c: char| c.is_ascii_digit()).then_some(word)
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    const ELF: &[u8] = b"\x7fELF\x02\x01............\x3e\0Linux version %s\0Linux version 6.1.0-x (gcc)\0";

    fn bzimage(payload: &[u8]) -> Vec<u8> {
        let mut image = vec![0; 1024];
        image[0x1f1] = 1;
        image[0x202..0x206].copy_from_slice(b"HdrS");
        image[0x20f] = 1;
        image[0x24c] = payload.len() as u8;
        image[0x300..0x30b].copy_from_slice(b"6.1.0-x (y)");
        [&image, payload].concat()
    }

    #[test]
    fn every_form_of_a_kernel_gives_the_same_elf_and_a_cut_one_is_refused() {
        let size = (ELF.len() as u32).to_le_bytes();
        let mut gzip = flate2::write::GzEncoder::new(Vec::new(), Default::default());
        gzip.write_all(ELF).unwrap();
        let lz4 = lz4_flex::block::compress(ELF);
        let images = [
            bzimage(&gzip.finish().unwrap()),
            bzimage(&[&zstd::encode_all(ELF, 1).unwrap()[..], &size].concat()),
            bzimage(&[&[0x02, 0x21, 0x4c, 0x18, lz4.len() as u8, 0, 0, 0][..], &lz4, &size].concat()),
        ];
        for image in &images {
            let kernel = unpack(image).unwrap();
            assert_eq!((&kernel.elf[..], &kernel.release[..]), (ELF, "6.1.0-x"));
            assert!((0..image.len()).all(|length| unpack(&image[..length]).is_err()));
        }
        assert_eq!(unpack(ELF).unwrap().release, "6.1.0-x");
    }
}
