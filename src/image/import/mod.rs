//! Turns a directory, an archive or a registry's image into an image in the home.
//!
//! Until the last step everything is in unnamed temporary files, so a refusal, a crash or Ctrl-C leaves
//! nothing.

mod checksum;
mod commit;
mod directory;
mod layer;
mod layout;
mod oci;
mod registry;

use std::cell::Cell;
use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

pub use self::commit::{Commit, commit};
use super::boot::elf;
use super::library::Library;
use super::rootfs::{Kind, Metadata, Spool, Tree, squashfs};
use super::{Progress, compression};
use crate::host::files;
use crate::host::settings::Settings;
use crate::model::units::Size;
use crate::model::{Context, Error, IMAGE_CONFIG_FILE, ImageConfig, ImageInfo, Name, Result, text};

pub const DEFAULT_MAX_BYTES: u64 = 64 * crate::model::units::GIB;
const CONFIG_DIRECTORY: &[u8] = b"/.torpor";
const REPORT_EVERY: Duration = Duration::from_millis(200);

#[derive(Debug, Clone)]
pub struct ImportRequest {
    pub name: Name,
    /// A directory, an archive, `-` for standard input, or a registry reference.
    pub source: PathBuf,
    /// Which image to take from a layout or an archive that holds several.
    pub tag: Option<String>,
    pub replace: bool,
    /// The limit on the size of all layers together, unpacked.
    pub max_bytes: u64,
}

/// `progress` is told several times a second how far the work is; `warn` is told what was left out.
pub fn import(
    settings: &Settings,
    request: &ImportRequest,
    progress: Progress,
    warn: Progress,
) -> Result<ImageInfo> {
    import_with(settings, request, progress, warn, |job| {
        let source = Source::parse(&request.source)?;
        if let Some(notice) = ambiguity_notice(request) {
            warn(&notice);
        }
        Ok((source.read(job)?, source.to_string()))
    })
}

/// What a client sends through the API. Neither can lead to a file of the host.
pub enum Sent<'a> {
    Archive(&'a mut dyn Read),
    Reference(&'a str),
}

/// As `import`, where the request's `source` only names the source in errors.
pub fn import_sent(
    settings: &Settings,
    request: &ImportRequest,
    sent: Sent,
    warn: Progress,
) -> Result<ImageInfo> {
    import_with(settings, request, &|_| {}, warn, |job| match sent {
        Sent::Archive(archive) => Ok((read_archive(archive, job)?, "an upload".into())),
        Sent::Reference(reference) => {
            let source = Source::Registry(registry::parse(reference.trim_start_matches("docker://"))?);
            Ok((source.read(job)?, source.to_string()))
        }
    })
}

/// A root filesystem and its configuration, which a bare root filesystem lacks.
type Contents<'a> = (Rootfs<'a>, Option<ImageConfig>);

/// `read` also says what the source was.
fn import_with(
    settings: &Settings,
    request: &ImportRequest,
    progress: Progress,
    warn: Progress,
    read: impl for<'a> FnOnce(&'a Job<'a>) -> Result<(Contents<'a>, String)>,
) -> Result<ImageInfo> {
    let library = Library::new(settings, None);
    let run = || {
        library.check_name(&request.name, request.replace)?;
        files::create_private_dir(&library.directory)?;
        let job =
            Job { request, directory: &library.directory, progress, warn, last_report: Cell::new(None) };
        let ((rootfs, config), source) = read(&job)?;
        rootfs.publish(config, &library, source)
    };
    run().map_err(|error: Error| {
        let source = text::quote(&request.source.to_string_lossy());
        error.context(format!("cannot import {source} as {}", request.name)).safe("no image was changed")
    })
}

/// Where a source leads that is taken for a registry's image, although nothing in it says so: it has no tag,
/// no digest and no registry. Such a word may as well be a mistyped path or the name of a VM.
pub fn guessed_reference(source: &Path) -> Option<String> {
    let word = source.to_string_lossy();
    let names_registry =
        word.split_once('/').is_some_and(|(first, _)| first.contains('.') || first == "localhost");
    match Source::parse(source) {
        Ok(Source::Registry(reference)) if !word.contains(':') && !names_registry => {
            Some(reference.to_string())
        }
        _ => None,
    }
}

fn ambiguity_notice(request: &ImportRequest) -> Option<String> {
    let reference = guessed_reference(&request.source)?;
    let word = request.source.display();
    Some(format!(
        "there is no file or directory {word} here, so it is taken for {reference}; \
         for a path write ./{word}, and for a VM: torpor image commit {} {word}",
        request.name
    ))
}

/// What the word that a user gives as a source stands for on this machine.
pub enum Source {
    Directory(PathBuf),
    Archive(PathBuf),
    StandardInput,
    Registry(oci_client::Reference),
}

impl Source {
    pub fn parse(source: &Path) -> Result<Self> {
        let word = source.to_string_lossy();
        if word == "-" {
            return Ok(Self::StandardInput);
        }
        if let Some(reference) = word.strip_prefix("docker://") {
            return registry::parse(reference).map(Self::Registry);
        }
        match source.metadata() {
            Ok(found) if found.is_dir() => Ok(Self::Directory(std::path::absolute(source)?)),
            Ok(_) => Ok(Self::Archive(std::path::absolute(source)?)),
            // A mistyped path must not be sent to a registry, nor bring a stranger's image.
            Err(error) if is_meant_as_path(&word) => Err(Error::not_found(error.to_string())
                .hint("another path, or docker://REFERENCE for a registry")),
            Err(_) => registry::parse(&word).map(Self::Registry),
        }
    }

    fn read<'a>(&self, job: &'a Job<'a>) -> Result<Contents<'a>> {
        match self {
            Self::Registry(reference) => {
                job.refuse_tag()?;
                registry::pull(reference, job).map(|(rootfs, config)| (rootfs, Some(config)))
            }
            Self::Directory(path) if path.join("oci-layout").is_file() => {
                layout::read_oci(path, job).map(|(rootfs, config)| (rootfs, Some(config)))
            }
            Self::Directory(path) => {
                let mut outer = Rootfs::new(job)?;
                directory::read(&mut outer, path)?;
                image_within(outer)
            }
            Self::Archive(path) => read_archive(&mut files::open(path)?, job),
            Self::StandardInput => read_archive(&mut io::stdin().lock(), job),
        }
    }
}

fn read_archive<'a>(input: &mut dyn Read, job: &'a Job<'a>) -> Result<Contents<'a>> {
    let mut outer = Rootfs::new(job)?;
    let mut archive = compression::decoder(BufReader::new(input))?;
    layer::apply(&mut outer, &mut archive, "reading the archive", layer::Origin::File)?;
    image_within(outer)
}

/// The image that a tree holds as an OCI layout or as the output of `docker save`, or else the tree itself.
fn image_within(outer: Rootfs<'_>) -> Result<Contents<'_>> {
    match layout::read_if_image(&outer)? {
        Some((rootfs, config)) => Ok((rootfs, Some(config))),
        None => outer.job.refuse_tag().map(|()| (outer, None)),
    }
}

impl std::fmt::Display for Source {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Directory(path) | Self::Archive(path) => path.display().fmt(f),
            Self::StandardInput => f.write_str("standard input"),
            Self::Registry(reference) => reference.fmt(f),
        }
    }
}

fn is_meant_as_path(word: &str) -> bool {
    word.is_empty()
        || word.starts_with(['/', '.', '~'])
        || ["/", ".tar", ".gz", ".tgz", ".zst", ".xz", ".txz", ".bz2"]
            .iter()
            .any(|suffix| word.ends_with(suffix))
        || !word.contains(':') && word.split_once('/').is_some_and(|(first, _)| Path::new(first).is_dir())
}

/// What every step of one import shares.
struct Job<'a> {
    request: &'a ImportRequest,
    /// The directory for temporary files.
    directory: &'a Path,
    progress: Progress<'a>,
    warn: Progress<'a>,
    last_report: Cell<Option<Instant>>,
}

impl Job<'_> {
    fn report(&self, step: &str, bytes: u64) {
        if self.last_report.get().is_none_or(|time| time.elapsed() > REPORT_EVERY) {
            self.last_report.set(Some(Instant::now()));
            (self.progress)(&format!("{step}: {}", Size(bytes)));
        }
    }

    fn check_size(&self, bytes: u64) -> Result<()> {
        if bytes > self.request.max_bytes {
            let message = format!("it unpacks to more than the limit of {}", Size(self.request.max_bytes));
            return Err(Error::exhausted(message).hint("a larger --max-size"));
        }
        Ok(())
    }

    fn refuse_tag(&self) -> Result<()> {
        match self.request.tag {
            Some(_) => Err(Error::invalid("--tag applies only to an OCI layout or a docker save archive")),
            None => Ok(()),
        }
    }
}

/// A root filesystem that is being imported.
struct Rootfs<'a> {
    job: &'a Job<'a>,
    tree: Tree,
    spool: Spool,
    bytes: u64,
}

impl<'a> Rootfs<'a> {
    fn new(job: &'a Job<'a>) -> Result<Self> {
        Ok(Self { job, tree: Tree::default(), spool: Spool::new(job.directory)?, bytes: 0 })
    }

    /// Counts bytes against the limit, before they are read.
    fn count_towards_limit(&mut self, bytes: u64) -> Result<()> {
        self.bytes = self.bytes.saturating_add(bytes);
        self.job.check_size(self.bytes)
    }

    /// Writes the squashfs, and adds it to the library.
    fn publish(
        mut self,
        config: Option<ImageConfig>,
        library: &Library,
        source: String,
    ) -> Result<ImageInfo> {
        let job = self.job;
        let config = self.finish(config)?;
        let output = tempfile::tempfile_in(job.directory)?;
        squashfs::write(&self.tree, &self.spool, &output, &|bytes| job.report("writing the image", bytes))
            .context("cannot write the image")?;
        library.add(&job.request.name, &output, source, config, job.request.replace)
    }

    /// The configuration that the tree itself holds.
    fn own_config(&self) -> Result<ImageConfig> {
        match self.tree.file(IMAGE_CONFIG_FILE.as_bytes()) {
            Some(own) => oci::parse(&oci::read_document(self.spool.reader(own))?, IMAGE_CONFIG_FILE),
            None => Ok(ImageConfig::default()),
        }
    }

    /// Checks the tree, and writes its configuration into it for the agent to read.
    fn finish(&mut self, config: Option<ImageConfig>) -> Result<ImageConfig> {
        if self.tree.is_empty() {
            return Err(Error::invalid("it holds no files"));
        }
        self.check_architecture()?;
        // A bare root filesystem may bring a configuration of its own.
        let mut config = match config {
            Some(config) => config,
            None => self.own_config()?,
        };
        config
            .env
            .retain(|pair| pair.find('=').is_some_and(|name_length| name_length > 0) && !pair.contains('\0'));
        config.user = config.user.filter(|user| !user.is_empty());
        config.workdir = config
            .workdir
            .filter(|path| !path.is_empty())
            .map(|path| format!("/{}", path.trim_start_matches('/')));
        if let Some(workdir) = &config.workdir {
            self.tree.make_directory(workdir.as_bytes()).context("cannot make its WORKDIR")?;
        }
        let contents = self.spool.add(&serde_json::to_vec(&config)?[..])?;
        self.tree.insert(CONFIG_DIRECTORY, Metadata::owned_by_root(0o755), Kind::directory())?;
        self.tree.insert(
            IMAGE_CONFIG_FILE.as_bytes(),
            Metadata::owned_by_root(0o644),
            Kind::File(contents),
        )?;
        Ok(config)
    }

    /// A bare root filesystem declares no architecture, so this looks at the headers of its programs.
    fn check_architecture(&self) -> Result<()> {
        for program in ["/bin/sh", "/usr/bin/env", "/bin/busybox"] {
            let Some(contents) = self.tree.file(program.as_bytes()) else { continue };
            let mut header = Vec::new();
            self.spool.reader(contents).take(20).read_to_end(&mut header)?;
            if let Some(architecture) = elf::foreign_architecture(&header) {
                return Err(oci::wrong_platform(&format!("its {program} is for {architecture}")));
            }
        }
        Ok(())
    }
}

/// Reports how much has been read through it.
struct ProgressReader<'a, R> {
    inner: R,
    job: &'a Job<'a>,
    step: &'a str,
    bytes: u64,
}

impl<R: Read> Read for ProgressReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.inner.read(buffer)?;
        self.bytes += count as u64;
        self.job.report(self.step, self.bytes);
        Ok(count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn notice(source: &str) -> Option<String> {
        let name = "x".parse().unwrap();
        ambiguity_notice(&ImportRequest {
            name,
            source: source.into(),
            tag: None,
            replace: false,
            max_bytes: 0,
        })
    }

    #[test]
    fn only_a_word_that_could_mean_something_else_is_explained() {
        let said = notice("net").unwrap();
        for meaning in ["docker.io/library/net:latest", "./net", "torpor image commit x net"] {
            assert!(said.contains(meaning), "{said}");
        }
        assert!(notice("team/net").is_some());
        for plain in ["net:1", "docker://net", "registry.example.com/net", "localhost/net", "./net", "/", "-"]
        {
            assert_eq!(notice(plain), None, "{plain}");
        }
    }
}
