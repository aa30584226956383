//! `torpor-guest paths`: one operation on one path, for E2B's file routes. `wire::paths` has the protocol.

mod entries;
mod watch;
mod watcher;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{OpenOptionsExt, chown, fchown};
use std::path::{Path, PathBuf};

use self::entries::Entries;
use self::watch::Changes;
use crate::Doing;
use crate::user::{Image, User};
use crate::wire::{self, PathFault, PathOperation, PathReply, PathRequest, Watch};

/// A pipe's capacity, which is the most that one write can hand over.
const COPY_BYTES: usize = 64 << 10;

pub fn serve(request: &[u8]) -> io::Result<()> {
    // The standard handle would look for line ends in a file's bytes.
    let stdout = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let mut out = BufWriter::with_capacity(COPY_BYTES, stdout);
    let request: PathRequest = serde_json::from_slice(request)?;
    let served = Tool::new(request.user.as_deref()).and_then(|tool| tool.run(request.operation, &mut out));
    match served {
        Ok(Some(mut file)) => drop(io::copy(&mut file, &mut out)?),
        Ok(None) => reply(&mut out, &PathReply::Done)?,
        Err(error) => reply(&mut out, &failure(&error))?,
    }
    out.flush()
}

fn reply(out: &mut impl Write, reply: &PathReply) -> io::Result<()> {
    out.write_all(&wire::json(reply))?;
    out.write_all(b"\n")
}

fn failure(error: &io::Error) -> PathReply {
    let fault = match error.kind() {
        ErrorKind::NotFound => PathFault::NotFound,
        ErrorKind::AlreadyExists => PathFault::AlreadyExists,
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded => PathFault::NoSpace,
        ErrorKind::InvalidInput
        | ErrorKind::InvalidFilename
        | ErrorKind::IsADirectory
        | ErrorKind::NotADirectory
        | ErrorKind::DirectoryNotEmpty
        | ErrorKind::ReadOnlyFilesystem => PathFault::Invalid,
        _ => PathFault::Other,
    };
    PathReply::Failed { fault, message: crate::without_errno(error) }
}

fn invalid(message: String) -> io::Error {
    io::Error::new(ErrorKind::InvalidInput, message)
}

struct Tool {
    image: Image,
    user: User,
    entries: Entries,
}

impl Tool {
    fn new(user: Option<&str>) -> io::Result<Self> {
        let image = Image::load()?;
        let user = user.map_or_else(|| image.user_of_jobs(), User::look_up);
        Ok(Self { user: user.map_err(|error| invalid(error.to_string()))?, image, entries: Entries::new() })
    }

    fn resolve(&self, path: &str) -> PathBuf {
        self.image.path_for(&self.user, Path::new(path))
    }

    /// Returns the file whose bytes are to follow, if there is one.
    fn run(&self, operation: PathOperation, out: &mut impl Write) -> io::Result<Option<File>> {
        match operation {
            PathOperation::Stat(path) => self.describe(&self.resolve(&path), out)?,
            PathOperation::MakeDirectory(path) => self.make_directory(&self.resolve(&path), out)?,
            PathOperation::Move { from, to } => self.rename(&self.resolve(&from), &self.resolve(&to), out)?,
            PathOperation::Remove(path) => remove(&self.resolve(&path))?,
            PathOperation::List { path, depth } => self.list(&self.directory(&path)?, depth, out)?,
            PathOperation::Read(path) => return self.open(&self.resolve(&path), out).map(Some),
            PathOperation::Write { path, .. } if path.ends_with('/') => {
                return Err(invalid(format!("cannot write {path}: it names a directory")));
            }
            PathOperation::Write { path, metadata } => self.write(&self.resolve(&path), &metadata, out)?,
            PathOperation::Watch(watch) => watcher::stream(self.watch(&watch)?, out)?,
            PathOperation::StartWatcher { id, watch } => watcher::start(id, self.watch(&watch)?)?,
            PathOperation::WatcherEvents(id) => watcher::collect(id, out)?,
            PathOperation::StopWatcher(id) => watcher::stop(id)?,
        }
        Ok(None)
    }

    fn describe(&self, path: &Path, out: &mut impl Write) -> io::Result<()> {
        // Nothing exists below a file.
        let entry = self.entries.describe(path).map_err(|error| match error.kind() {
            ErrorKind::NotADirectory => io::Error::from_raw_os_error(libc::ENOENT),
            _ => error,
        });
        let entry = entry.doing(format_args!("cannot read {}", path.display()))?;
        reply(out, &PathReply::Entry(entry))
    }

    fn directory(&self, path: &str) -> io::Result<PathBuf> {
        let path = self.resolve(path);
        if !path.metadata().doing(format_args!("cannot read {}", path.display()))?.is_dir() {
            return Err(invalid(format!("{} is not a directory", path.display())));
        }
        Ok(path)
    }

    fn watch(&self, watch: &Watch) -> io::Result<Changes> {
        Changes::watch(self.directory(&watch.path)?, watch)
    }

    /// Makes a directory and those above it that are missing.
    fn make_missing(&self, directory: &Path) -> io::Result<()> {
        let missing = Vec::from_iter(directory.ancestors().take_while(|path| !path.exists()));
        for path in missing.into_iter().rev() {
            match fs::create_dir(path) {
                Ok(()) => chown(path, Some(self.user.uid), Some(self.user.gid))?,
                // Another request may be writing a file beside this one.
                Err(_) if path.is_dir() => {}
                Err(error) => return Err(error).doing(format_args!("cannot create {}", path.display())),
            }
        }
        Ok(())
    }

    fn make_directory(&self, path: &Path, out: &mut impl Write) -> io::Result<()> {
        if path.is_dir() {
            return Err(io::Error::new(ErrorKind::AlreadyExists, format!("{} exists", path.display())));
        } else if path.symlink_metadata().is_ok() {
            return Err(invalid(format!("{} exists, and is not a directory", path.display())));
        }
        self.make_missing(path)?;
        self.describe(path, out)
    }

    fn rename(&self, from: &Path, to: &Path, out: &mut impl Write) -> io::Result<()> {
        let doing = format!("cannot move {} to {}", from.display(), to.display());
        from.symlink_metadata().doing(&doing)?;
        self.make_missing(to.parent().unwrap_or(to))?;
        fs::rename(from, to).doing(&doing)?;
        self.describe(to, out)
    }

    fn list(&self, directory: &Path, depth: u32, out: &mut impl Write) -> io::Result<()> {
        let children = fs::read_dir(directory).doing(format_args!("cannot list {}", directory.display()))?;
        let mut children: Vec<PathBuf> = children.flatten().map(|child| child.path()).collect();
        children.sort();
        for child in children {
            // A file may go while its directory is listed.
            let Ok(entry) = self.entries.describe(&child) else { continue };
            let descends = depth > 1 && entry.is_directory && entry.target.is_none();
            reply(out, &PathReply::Entry(entry))?;
            if descends
                && let Err(error) = self.list(&child, depth - 1, out)
                && error.kind() != ErrorKind::NotFound
            {
                return Err(error);
            }
        }
        Ok(())
    }

    fn open(&self, path: &Path, out: &mut impl Write) -> io::Result<File> {
        // Opening a named pipe would otherwise wait for a writer.
        let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path);
        let file = file.doing(format_args!("cannot read {}", path.display()))?;
        if !file.metadata()?.is_file() {
            return Err(invalid(format!("{} is not a regular file", path.display())));
        }
        self.describe(path, out)?;
        Ok(file)
    }

    fn write(
        &self,
        path: &Path,
        metadata: &BTreeMap<String, String>,
        out: &mut impl Write,
    ) -> io::Result<()> {
        let doing = format!("cannot write {}", path.display());
        let former = path.metadata().ok();
        if former.as_ref().is_some_and(|former| !former.is_file()) {
            return Err(invalid(format!("{doing}: it is not a regular file")));
        }
        self.make_missing(path.parent().unwrap_or(path))?;
        let file = File::create(path).doing(&doing)?;
        if former.is_none() {
            fchown(&file, Some(self.user.uid), Some(self.user.gid)).doing(&doing)?;
        }
        entries::replace_metadata(path, metadata).doing(format_args!("{doing}: its metadata"))?;
        reply(out, &PathReply::Ready)?;
        out.flush()?;
        let mut file = BufWriter::with_capacity(COPY_BYTES, file);
        io::copy(&mut io::stdin().lock(), &mut file).and_then(|_| file.flush()).doing(&doing)?;
        self.describe(path, out)
    }
}

fn remove(path: &Path) -> io::Result<()> {
    let removed = match path.symlink_metadata() {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        Ok(found) if found.is_dir() => fs::remove_dir_all(path),
        _ => fs::remove_file(path),
    };
    removed.doing(format_args!("cannot remove {}", path.display()))
}
