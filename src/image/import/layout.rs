//! Images kept as files: an OCI layout, or what `docker save` writes.

use std::io::Read;
use std::path::PathBuf;

use serde::Deserialize;

use super::checksum::Checksum;
use super::oci::{self, Configuration, Descriptor, Document, Store, Unpacked};
use super::{Job, Rootfs};
use crate::host::files;
use crate::model::{Context, Error, Result, text};

const NAME_ANNOTATIONS: [&str; 2] = ["io.containerd.image.name", "org.opencontainers.image.ref.name"];

pub trait Files {
    fn open(&self, path: &str) -> Result<Box<dyn Read + '_>>;
}

fn missing(path: &str) -> Error {
    Error::damaged(format!("it lacks {}", text::quote(path)))
}

/// Only an OCI layout is read in place: its paths are fixed names and checked digests.
impl Files for PathBuf {
    fn open(&self, path: &str) -> Result<Box<dyn Read + '_>> {
        let file = self.join(path);
        if !file.is_file() {
            return Err(missing(path));
        }
        Ok(Box::new(files::open(&file)?))
    }
}

impl Files for Rootfs<'_> {
    fn open(&self, path: &str) -> Result<Box<dyn Read + '_>> {
        Ok(Box::new(self.spool.reader(self.tree.file(path.as_bytes()).ok_or_else(|| missing(path))?)))
    }
}

impl<T: Files> Store for T {
    fn blob(&self, digest: &Checksum) -> Result<Box<dyn Read + '_>> {
        self.open(&format!("blobs/{}", digest.to_string().replace(':', "/")))
    }
}

/// One image in the `manifest.json` of a `docker save` archive.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct SavedImage {
    config: String,
    repo_tags: Option<Vec<String>>,
    layers: Vec<String>,
}

/// Unpacks the image that `outer` holds. Returns `None` if `outer` is itself a root filesystem.
pub fn read_if_image<'a>(outer: &Rootfs<'a>) -> Result<Option<Unpacked<'a>>> {
    let has = |path: &str| outer.tree.file(path.as_bytes()).is_some();
    // A root filesystem may have a manifest.json of its own. Where Docker writes both forms, this one
    // names the platform whose layers it saved.
    let manifest = outer.open("manifest.json").and_then(oci::read_document);
    match manifest.and_then(|bytes| oci::parse::<Vec<SavedImage>>(&bytes, "manifest.json")) {
        Ok(saved) if !saved.is_empty() => read_saved(outer, saved).map(Some),
        _ if has("oci-layout") => read_oci(outer, outer.job).map(Some),
        Err(error) if has("repositories") => Err(error),
        _ => Ok(None),
    }
}

pub fn read_oci<'a>(layout: &impl Files, job: &'a Job<'a>) -> Result<Unpacked<'a>> {
    let mut index: Document = oci::parse(&oci::read_document(layout.open("index.json")?)?, "index.json")?;
    let names = |descriptor: &Descriptor| {
        let annotations =
            NAME_ANNOTATIONS.iter().filter_map(|key| descriptor.annotations.as_ref()?.get(*key));
        annotations.cloned().collect()
    };
    index.manifests = Some(choose_tag(index.manifests.unwrap_or_default(), names, job)?);
    oci::unpack(layout, index, job)
}

fn read_saved<'a>(archive: &Rootfs<'a>, saved: Vec<SavedImage>) -> Result<Unpacked<'a>> {
    let chosen = choose_tag(saved, |image| image.repo_tags.clone().unwrap_or_default(), archive.job)?;
    let [saved] = &chosen[..] else {
        return Err(Error::failed("it holds several images").hint("save one image alone"));
    };
    let config = oci::read_document(archive.open(&saved.config)?)?;
    // The configuration's file is named by its digest.
    let stem = saved.config.rsplit(['/', ':']).next().unwrap_or_default().trim_end_matches(".json");
    if let Ok(digest) = Checksum::try_from(format!("sha256:{stem}")) {
        digest.check(&config).context("the configuration is not the one named")?;
    }
    let config: Configuration = oci::parse(&config, "its configuration")?;
    config.unpack(&saved.layers, archive.job, |path, apply| apply(&mut archive.open(path)?))
}

/// Keeps the entries for the tag that was asked for. If none was, the entries must all be of one image.
fn choose_tag<T>(mut entries: Vec<T>, names: impl Fn(&T) -> Vec<String>, job: &Job) -> Result<Vec<T>> {
    let mut offered: Vec<String> =
        entries.iter().filter_map(|entry| names(entry).into_iter().next()).collect();
    offered.sort();
    offered.dedup();
    let listed = offered.join(", ");
    let listed = text::shorten(&listed, 200);
    let Some(tag) = &job.request.tag else {
        if offered.len() > 1 {
            return Err(
                Error::invalid(format!("it holds several images: {listed}")).hint("--tag with one of them")
            );
        }
        return Ok(entries);
    };
    let is_wanted = |name: &String| {
        name == tag || [':', '/'].iter().any(|separator| name.ends_with(&format!("{separator}{tag}")))
    };
    entries.retain(|entry| names(entry).iter().any(is_wanted));
    match entries.first().map(&names) {
        None => Err(Error::not_found(format!("it has no tag {}; it has: {listed}", text::quote(tag)))),
        Some(first) if entries.iter().all(|entry| names(entry) == first) => Ok(entries),
        Some(_) => Err(Error::invalid(format!("{} fits several of: {listed}", text::quote(tag)))),
    }
}
