//! Follows an OCI or Docker image from its index to its layers, wherever its parts are kept.

use std::collections::BTreeMap;
use std::io::{self, BufReader, Read};

use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::checksum::Checksum;
use super::layer::{self, Origin};
use super::{Job, Rootfs};
use crate::image::compression;
use crate::model::units::{MIB, Size};
use crate::model::{Context, Error, ErrorKind, ImageConfig, Result, text};

const MAX_DOCUMENT_BYTES: u64 = 8 * MIB;
const MAX_LAYERS: usize = 512;
const MAX_NESTED_INDEXES: usize = 4;

pub type Unpacked<'a> = (Rootfs<'a>, ImageConfig);

/// A place that holds an image's parts. Nothing that it returns has been checked against its digest yet.
pub trait Store {
    fn blob(&self, digest: &Checksum) -> Result<Box<dyn Read + '_>>;

    fn manifest(&self, digest: &Checksum) -> Result<Vec<u8>> {
        read_document(self.blob(digest)?)
    }
}

/// An index, which has `manifests`, or a manifest, which has the rest.
#[derive(Deserialize)]
pub struct Document {
    pub manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
}

#[derive(Deserialize)]
pub struct Descriptor {
    pub digest: Checksum,
    size: u64,
    pub platform: Option<Platform>,
    pub annotations: Option<BTreeMap<String, String>>,
}

#[derive(Deserialize, Default)]
#[serde(default)]
pub struct Platform {
    os: String,
    architecture: String,
    variant: Option<String>,
}

#[derive(Deserialize)]
pub struct Configuration {
    #[serde(flatten)]
    platform: Platform,
    config: Option<Process>,
    rootfs: Layers,
}

#[derive(Deserialize, Default)]
#[serde(rename_all = "PascalCase")]
struct Process {
    env: Option<Vec<String>>,
    working_dir: Option<String>,
    user: Option<String>,
}

#[derive(Deserialize)]
struct Layers {
    diff_ids: Option<Vec<Checksum>>,
}

impl Platform {
    fn is_supported(&self) -> bool {
        matches!((&self.os[..], &self.architecture[..]), ("linux" | "", "amd64" | "x86_64" | ""))
    }

    fn name(&self) -> String {
        format!("{}/{}", self.os, self.architecture)
    }
}

pub fn wrong_platform(cause: &str) -> Error {
    Error::failed(format!("{}, and guests are linux/amd64", text::shorten(cause, 200)))
        .hint("a build of it for linux/amd64")
}

pub fn read_document(input: impl Read) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    input.take(MAX_DOCUMENT_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_DOCUMENT_BYTES {
        return Err(Error::exhausted(format!("a manifest passes the limit of {}", Size(MAX_DOCUMENT_BYTES))));
    }
    Ok(bytes)
}

pub fn parse<T: DeserializeOwned>(bytes: &[u8], what: &str) -> Result<T> {
    let damaged =
        |cause: String| Error::damaged(format!("cannot read {what}: {}", text::shorten(&cause, 200)));
    let json = text::decode(bytes).map_err(|error| damaged(error.message))?;
    serde_json::from_str(&json).map_err(|error| damaged(error.to_string()))
}

pub fn unpack<'a>(store: &dyn Store, mut document: Document, job: &'a Job<'a>) -> Result<Unpacked<'a>> {
    for _ in 0..MAX_NESTED_INDEXES {
        let Some(manifests) = &document.manifests else { break };
        let digest = &choose_platform(manifests)?.digest;
        let bytes = store.manifest(digest)?;
        digest.check(&bytes).context("the manifest is not the one named")?;
        document = parse(&bytes, "its manifest")?;
    }
    let Some(config) = document.config else {
        return Err(Error::failed("it is not an image in the OCI format or Docker's second"));
    };
    let layers = document.layers.unwrap_or_default();
    job.check_size(layers.iter().fold(0, |sum, layer| layer.size.saturating_add(sum)))?;
    let bytes = read_document(store.blob(&config.digest)?.take(config.size))?;
    config.digest.check(&bytes).context("the configuration is not the one named")?;
    parse::<Configuration>(&bytes, "its configuration")?.unpack(&layers, job, |layer, apply| {
        let mut blob = layer.digest.reader(store.blob(&layer.digest)?.take(layer.size));
        match apply(&mut blob) {
            Ok(()) => io::copy(&mut blob, &mut io::sink()).map_err(Error::from).and_then(|_| blob.finish()),
            // The decompressor notices changed bytes first, but a wrong digest explains them better.
            Err(error)
                if error.kind == ErrorKind::Damaged && io::copy(&mut blob, &mut io::sink()).is_ok() =>
            {
                blob.finish().and(Err(error))
            }
            Err(error) => Err(error),
        }
    })
}

/// Prefers the plain amd64 build, since an emulated CPU may lack what later variants need.
fn choose_platform(manifests: &[Descriptor]) -> Result<&Descriptor> {
    let usable =
        manifests.iter().filter(|manifest| manifest.platform.as_ref().is_none_or(Platform::is_supported));
    let best = usable.min_by_key(|manifest| {
        (manifest.platform.is_none(), manifest.platform.as_ref().map(|platform| &platform.variant))
    });
    if let Some(manifest) = best {
        return Ok(manifest);
    }
    let platforms = manifests.iter().filter_map(|manifest| manifest.platform.as_ref());
    let offered: Vec<String> =
        platforms.filter(|platform| platform.os != "unknown").map(Platform::name).collect();
    if offered.is_empty() {
        return Err(Error::failed("its index lists no image"));
    }
    Err(wrong_platform(&format!("it is for {}", offered.join(", "))))
}

impl Configuration {
    /// `open` hands each layer's bytes, compressed or not, to the function that it is given.
    pub fn unpack<'a, L>(
        self,
        layers: &[L],
        job: &'a Job<'a>,
        open: impl Fn(&L, &mut dyn FnMut(&mut dyn Read) -> Result<()>) -> Result<()>,
    ) -> Result<Unpacked<'a>> {
        let digests = self.rootfs.diff_ids.unwrap_or_default();
        let count = layers.len();
        if !self.platform.is_supported() {
            return Err(wrong_platform(&format!("it is for {}", self.platform.name())));
        } else if count > MAX_LAYERS {
            return Err(Error::exhausted(format!("it has more than the limit of {MAX_LAYERS} layers")));
        } else if count != digests.len() {
            return Err(Error::damaged(format!("it has {count} layers, and digests for {}", digests.len())));
        }
        let mut rootfs = Rootfs::new(job)?;
        for (index, (layer, digest)) in layers.iter().zip(&digests).enumerate() {
            let step = format!("layer {} of {count}", index + 1);
            let mut apply = |input: &mut dyn Read| {
                let mut archive =
                    digest.reader(compression::decoder(BufReader::with_capacity(1 << 16, input))?);
                layer::apply(&mut rootfs, &mut archive, &format!("unpacking {step}"), Origin::Container)?;
                archive.finish()
            };
            open(layer, &mut apply).context(&step)?;
        }
        let Process { env, working_dir, user } = self.config.unwrap_or_default();
        Ok((rootfs, ImageConfig { env: env.unwrap_or_default(), workdir: working_dir, user }))
    }
}
