//! Writes a local file or tree as a tar stream.

use std::fs::{self, File, Metadata};
use std::io::{self, Read, Write};
use std::mem::ManuallyDrop;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use tar::{Builder, Header};

use crate::model::{Context, Error, Result};

/// Follows `source` if it is a link, and no link inside it. Returns the special files that it skipped.
pub fn pack(source: &Path, to: &mut impl Write) -> Result<Vec<PathBuf>> {
    let top = source.metadata()?;
    if !top.is_file() && !top.is_dir() {
        return Err(Error::failed("it is not a file or a directory"));
    }
    // Dropping a builder writes the end marker, which would make a failed archive look whole.
    let mut builder = ManuallyDrop::new(Builder::new(to));
    let name = super::last_component(source.as_os_str()).unwrap_or(".".as_ref());
    let mut waiting = vec![(source.to_owned(), PathBuf::from(name), top)];
    let mut skipped = Vec::new();
    while let Some((path, name, metadata)) = waiting.pop() {
        let mut add = || -> io::Result<()> {
            if !append(&mut builder, &path, &name, &metadata)? {
                skipped.push(path.clone());
            } else if metadata.is_dir() {
                for child in fs::read_dir(&path)? {
                    let child = child?;
                    waiting.push((child.path(), name.join(child.file_name()), child.metadata()?));
                }
            }
            Ok(())
        };
        add().with_context(|| format!("cannot read {}", path.display()))?;
    }
    builder.finish()?;
    builder.get_mut().flush()?;
    Ok(skipped)
}

/// Returns whether the entry is of a kind that is copied.
fn append(builder: &mut Builder<impl Write>, path: &Path, name: &Path, of: &Metadata) -> io::Result<bool> {
    let mut header = Header::new_gnu();
    header.set_metadata(of);
    // This host's user ids mean nothing in a guest.
    header.set_uid(0);
    header.set_gid(0);
    if of.is_dir() {
        builder.append_data(&mut header, name, io::empty())?;
    } else if of.is_symlink() {
        let target = fs::read_link(path)?;
        // `append_link` would tidy up a target that fits the header, such as `a//b`.
        match header.set_link_name_literal(target.as_os_str().as_bytes()) {
            Ok(()) => builder.append_data(&mut header, name, io::empty())?,
            Err(_too_long) => builder.append_link(&mut header, name, target)?,
        }
    } else if of.is_file() {
        builder.append_data(&mut header, name, Exactly(File::open(path)?.take(of.len())))?;
    } else {
        return Ok(false);
    }
    Ok(true)
}

/// Gives the length that the header promised, or fails.
struct Exactly(io::Take<File>);

impl Read for Exactly {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.0.read(buffer)? {
            0 if self.0.limit() > 0 => Err(io::Error::other("it shrank while it was copied")),
            length => Ok(length),
        }
    }
}
