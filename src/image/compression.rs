//! Decompresses kernels, modules and archives, telling the format from the first bytes.

use std::io::{self, BufRead, Read};

use crate::model::units::{MIB, Size};
use crate::model::{Context, Error, Result};

const LZ4_LEGACY: &[u8] = &[0x02, 0x21, 0x4c, 0x18];
const XZ_MEMORY_KIB: u32 = 256 * 1024;

/// Reads gzip, zstd and xz; anything else passes through as it is.
pub fn decoder<'a>(mut input: impl BufRead + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut magic = Vec::new();
    input.by_ref().take(6).read_to_end(&mut magic)?;
    let input = io::Cursor::new(magic.clone()).chain(input);
    Ok(match magic[..] {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(input)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            Box::new(zstd::Decoder::with_buffer(input)?)
        }
        [0xfd, b'7', b'z', b'X', b'Z', 0] => {
            Box::new(lzma_rust2::XzReader::new_mem_limit(input, true, XZ_MEMORY_KIB))
        }
        [b'B', b'Z', b'h', b'1'..=b'9', b'1', b'A'] => {
            return Err(io::Error::other("it is compressed with bzip2, and not gzip, zstd or xz"));
        }
        _ => Box::new(input),
    })
}

/// Decompresses at most `limit` bytes. It takes the formats of `decoder`, and the legacy LZ4 framing that
/// kernels use.
pub fn decompress(bytes: &[u8], limit: u64) -> Result<Vec<u8>> {
    let mut plain = Vec::new();
    match bytes.strip_prefix(LZ4_LEGACY) {
        Some(blocks) => lz4_legacy(blocks, limit, &mut plain),
        None => decoder(bytes).and_then(|reader| reader.take(limit + 1).read_to_end(&mut plain)).map(drop),
    }
    .context("cannot decompress it")?;
    if plain.len() as u64 > limit {
        return Err(Error::invalid(format!("it unpacks to more than {}", Size(limit))));
    }
    Ok(plain)
}

fn lz4_legacy(mut blocks: &[u8], limit: u64, plain: &mut Vec<u8>) -> io::Result<()> {
    let mut buffer = vec![0; 8 * MIB as usize];
    while plain.len() as u64 <= limit
        && let Some((length, rest)) = blocks.split_first_chunk()
    {
        let split = rest.split_at_checked(u32::from_le_bytes(*length) as usize);
        let (block, rest) = split.ok_or(io::ErrorKind::UnexpectedEof)?;
        let filled = lz4_flex::block::decompress_into(block, &mut buffer).map_err(io::Error::other)?;
        plain.extend_from_slice(&buffer[..filled]);
        blocks = rest;
    }
    Ok(())
}
