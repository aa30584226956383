//! Verbs that look after root filesystems: `image import`, `image commit`, `image share`, `image ls` and `image rm`.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::{Args, Subcommand};
use parking_lot::Mutex;

use super::output::{self, or_absent};
use super::progress::Progress;
use super::table::table;
use super::{Invocation, Verb, succeeded_if, upload};
use crate::host;
use crate::image::{self, ImportRequest};
use crate::model::units::Size;
use crate::model::{
    CommitRequest, Error, ErrorKind, FullName, ImageInfo, ImageList, Name, Result, ShareRequest, VmRef, text,
};

/// How often a log, which cannot redraw a line, hears of a long import.
const LOG_EVERY: Duration = Duration::from_secs(3);

/// Make, list and remove the root filesystems that VMs are made from
#[derive(Args)]
#[command(after_help = "Examples:
  torpor image import python python:3.13-slim
  torpor create coder --image python")]
pub struct Image {
    #[command(subcommand)]
    verb: ImageVerb,
}

#[derive(Subcommand)]
enum ImageVerb {
    Import(Import),
    Commit(Commit),
    /// List images
    #[command(alias = "list")]
    Ls,
    /// Let every namespace use an image that belongs to one
    Share {
        /// NAME or NAMESPACE/NAME
        name: FullName,
        /// Replace the shared image of this name; VMs made from it keep what they have
        #[arg(long)]
        replace: bool,
    },
    /// Remove an image that no VM or snapshot needs
    #[command(alias = "remove")]
    Rm {
        /// NAME, or NAMESPACE/NAME for an image that belongs to a namespace
        name: FullName,
    },
}

/// Make an image from a directory, an archive or a registry
///
/// An archive is a root filesystem, an OCI layout or the output of docker save, as a tar: plain,
/// gzip, zstd or xz. A registry's credentials come from Docker's configuration. An image may have
/// 512 layers and 2000000 entries.
#[derive(Args)]
#[command(after_help = "Examples:
  torpor image import python python:3.13-slim
  torpor image import base ./rootfs.tar.zst
  docker save agent | torpor image import agent - --replace")]
struct Import {
    /// What to call it
    name: Name,
    /// A directory, an archive, - for standard input, or a registry reference
    source: PathBuf,
    /// Which image to take from a layout or an archive that holds several
    #[arg(long)]
    tag: Option<String>,
    /// Replace the image of this name; VMs made from it keep what they have
    #[arg(long)]
    replace: bool,
    /// Refuse a source that unpacks to more than this
    #[arg(long, value_name = "SIZE", default_value = "64GiB")]
    max_size: Size,
}

/// Make an image from a VM's files and variables, without its credentials or identity
///
/// The VM is neither changed nor woken. Only its namespace can use the image, unless it is shared.
#[derive(Args)]
#[command(after_help = "Examples:
  torpor image commit toolbox coder
  torpor create second --image toolbox")]
struct Commit {
    /// What to call the image
    #[arg(value_name = "IMAGE")]
    name: Name,
    /// The VM to make it from
    #[arg(value_name = "NAME")]
    vm: VmRef,
    /// Replace the image of this name; VMs made from it keep what they have
    #[arg(long)]
    replace: bool,
    /// Let every namespace use it; this takes an operator of all namespaces
    #[arg(long)]
    share: bool,
    /// Refuse a VM whose files are larger than this [default: 64GiB]
    #[arg(long, value_name = "SIZE")]
    max_size: Option<Size>,
}

impl Commit {
    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        let Self { name, vm, replace, share, max_size } = self;
        let client = call.connect().await?;
        let progress = Progress::spinner(&format!("making {name} from {vm}"));
        let request = CommitRequest { name, replace, share, max_size };
        let image =
            progress.following(call, std::slice::from_ref(&vm), client.commit_image(&vm, &request)).await?;
        drop(progress);
        call.report(&image, |image| {
            let users = image
                .namespace
                .as_ref()
                .map_or("every namespace".into(), |owner| format!("the namespace {owner}"));
            format!("made {} for {users}: {}", image.name, Size(image.bytes))
        })
    }
}

impl Verb for Image {
    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        match self.verb {
            ImageVerb::Import(import) => import.run(call).await,
            ImageVerb::Commit(commit) => commit.run(call).await,
            ImageVerb::Ls => list(call).await,
            ImageVerb::Share { name, replace } => {
                let shared = call.connect().await?.share_image(&name, &ShareRequest { replace }).await?;
                call.report(&shared, |shared| format!("every namespace can now use {}", shared.name))
            }
            ImageVerb::Rm { name } => {
                call.report(&call.connect().await?.remove_image(&name).await?, |_| format!("removed {name}"))
            }
        }
    }
}

/// A home's owner imports and lists with no orchestrator, and with their own registry credentials.
fn acts_as_owner(call: &Invocation) -> bool {
    call.settings.uses_own_home() && std::env::var_os(crate::api::TOKEN_VARIABLE).is_none()
}

impl Import {
    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        let Self { name, source, tag, replace, max_size } = self;
        let request = ImportRequest { name, source, tag, replace, max_bytes: max_size.0 };
        refuse_name_of_vm(call, &request).await?;
        let imported = if acts_as_owner(call) {
            import_here(call, request).await
        } else {
            import_through_api(call, request).await
        };
        // What is wrong inside a source is a failure, and not wrong usage.
        let imported = imported.map_err(|error| match error.kind {
            ErrorKind::Invalid => Error { kind: ErrorKind::Failed, ..error },
            _ => error,
        })?;
        call.report(&imported, |image| format!("imported {}: {}", image.name, Size(image.bytes)))
    }
}

async fn import_here(call: &Invocation, request: ImportRequest) -> Result<ImageInfo> {
    let settings = call.settings.clone();
    let imported = host::blocking(move || {
        let spinner = Progress::spinner(&format!("importing {}", request.name));
        let logged = Mutex::new(Instant::now());
        let progress = |line: &str| {
            if !spinner.show(line) && logged.lock().elapsed() > LOG_EVERY {
                *logged.lock() = Instant::now();
                output::note(text::escape(line));
            }
        };
        let warn = |line: &str| spinner.note(&format!("warning: {}", text::escape(line)));
        image::import(&settings, &request, &progress, &warn)
    });
    let imported = imported.await?;
    let source = imported.source.as_deref().unwrap_or_default();
    call.audit("image import", vec![format!("name={}", imported.name), format!("source={source}")]);
    Ok(imported)
}

async fn import_through_api(call: &Invocation, request: ImportRequest) -> Result<ImageInfo> {
    let client = call.connect().await?;
    if let Some(reference) = image::guessed_reference(&request.source) {
        output::warn(&format!("there is no such file or directory here, so it is taken for {reference}"));
    }
    let doing = format!("importing {}", request.name);
    let imported = super::progress::during(&doing, upload::import(&client, request)).await?;
    imported.warnings.iter().for_each(|warning| output::warn(warning));
    Ok(imported.image)
}

/// Someone who names a VM as the source wants its files, and must not get a stranger's image of that name.
async fn refuse_name_of_vm(call: &Invocation, request: &ImportRequest) -> Result<()> {
    let Some(reference) = image::guessed_reference(&request.source) else { return Ok(()) };
    let Ok(vm) = request.source.to_string_lossy().parse::<VmRef>() else { return Ok(()) };
    // A home without a catalog has no VMs, so no orchestrator is started to ask.
    let is_empty = acts_as_owner(call) && !call.settings.home.join("catalog.db").exists();
    if is_empty || call.connect().await?.vm(&vm).await.is_err() {
        return Ok(());
    }
    let name = &request.name;
    Err(Error::conflict(format!("cannot import {vm} as {name}: it names a VM, and also {reference}"))
        .safe("no registry was asked, and no image was changed")
        .hint(format!(
            "torpor image commit {name} {vm} for the VM, or docker://{vm} for the registry's image"
        )))
}

async fn list(call: &Invocation) -> Result<ExitCode> {
    let ImageList { images, problems } = if acts_as_owner(call) {
        let listed = image::list(&call.settings);
        let problems = listed.iter().filter_map(|image| image.clone().err()).collect();
        ImageList { images: listed.into_iter().flatten().collect(), problems }
    } else {
        call.connect().await?.images().await?
    };
    problems.iter().for_each(|problem| output::note(problem.report()));
    call.report(&images, |images| {
        let rows = images.iter().map(|image| {
            [
                image.name.to_string(),
                image.namespace.as_ref().map_or("(shared)".into(), Name::to_string),
                or_absent(image.digest.as_ref().map(|digest| format!("{digest:.12}"))),
                or_absent(image.digest.is_some().then_some(Size(image.bytes))),
                or_absent(image.imported_at.map(output::age)),
                if image.name.is_default() { "built in".into() } else { or_absent(image.source.as_ref()) },
            ]
        });
        table(["NAME", "NAMESPACE", "DIGEST", "SIZE", "AGE", "SOURCE"], rows)
    })?;
    Ok(succeeded_if(problems.is_empty()))
}
