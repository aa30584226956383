//! Moves objects between chunk stores, as packs in memory.

use std::collections::HashSet;
use std::sync::Arc;

use super::pack::{self, Codec};
use super::{Chunks, Ingest, PinSet, key};
use crate::host::digest::Digest;
use crate::model::{Error, Result};

/// An object's digest, and its size in a pack.
pub type Listed = (Digest, u32);

/// All that some manifests lead to. The collector leaves it alone until this is dropped.
pub struct Closure {
    /// Each object appears once, in the order of the files that it is in.
    pub objects: Vec<Listed>,
    _pins: Arc<PinSet>,
}

impl Chunks {
    /// Lists and pins all that these manifests lead to. Fails if any object is missing or damaged.
    pub fn closure<'a>(&self, manifests: impl IntoIterator<Item = &'a Digest>) -> Result<Closure> {
        let pins = self.new_pin_set();
        let mut codec = Codec::default();
        let mut seen = HashSet::new();
        let mut objects = Vec::new();
        let mut add = |digests: &mut dyn Iterator<Item = &Digest>| -> Result<Vec<Digest>> {
            let unseen: Vec<Digest> = digests.copied().filter(|digest| seen.insert(*digest)).collect();
            for (digest, size) in unseen.iter().zip(self.pin(&pins, &unseen)?) {
                let missing = || Error::damaged(format!("chunk {digest:.16} is missing or damaged"));
                objects.push((*digest, size.ok_or_else(missing)?));
            }
            Ok(unseen)
        };
        for manifest in add(&mut manifests.into_iter())? {
            for block in add(&mut self.manifest(&manifest)?.blocks())? {
                add(&mut self.block(&mut codec, Some(&block))?.chunks())?;
            }
        }
        Ok(Closure { objects, _pins: pins })
    }

    /// Pins objects, and returns the size of each that is here and sound. The index's lock is held, so the
    /// collector either sees the pin or has already swept the object.
    pub(super) fn pin(&self, pins: &PinSet, digests: &[Digest]) -> Result<Vec<Option<u32>>> {
        let index = self.index.lock();
        pins.lock().extend(digests.iter().map(key));
        let found = index.find(digests)?.into_iter();
        let sound = found.map(|found| found.filter(|object| !object.damaged));
        Ok(sound.map(|sound| sound.map(|object| object.location.length)).collect())
    }

    /// A pack of these objects, each checked as it is read.
    pub fn export(&self, digests: &[Digest]) -> Result<Vec<u8>> {
        let mut bytes = pack::MAGIC.to_vec();
        let mut encoder = Codec::default();
        self.read_each(&mut Codec::default(), digests, |at, content| {
            bytes.extend(encoder.encode(&digests[at], &content?)?);
            Ok(())
        })?;
        Ok(bytes)
    }
}

impl Ingest {
    /// Whether all of these are here already. They stay for as long as this ingest does.
    pub fn keeps_all(&self, digests: &[Digest]) -> Result<bool> {
        Ok(self.chunks.pin(&self.pins, digests)?.iter().all(Option::is_some))
    }

    /// Takes in what `export` made. It is durable after `flush`.
    pub fn import(&self, exported: &[u8]) -> Result<()> {
        let mut codec = Codec::default();
        let records = pack::scan_from(std::io::Cursor::new(exported), exported.len() as u64, 0)?;
        for batch in records.chunks(64) {
            let decode = |(digest, at): &(Digest, pack::Location)| {
                codec.decode(digest, &exported[at.offset as usize..][..at.length as usize])
            };
            let contents = batch.iter().map(decode).collect::<Result<Vec<Vec<u8>>>>()?;
            let objects = batch.iter().zip(&contents).map(|((digest, _), content)| (*digest, &content[..]));
            self.put_objects(&mut codec, objects.collect())?;
        }
        Ok(())
    }
}
