//! Verbs that look after root filesystems: `image import`, `image commit`, `image share`, `image ls` and `image rm`.

use std::collections::HashSet;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::{Args, Subcommand};
use parking_lot::Mutex;
use serde_json::json;

use super::output::{self, or_absent};
use super::progress::Progress;
use super::table::table;
use super::{Invocation, Verb, succeeded_if};
use crate::host;
use crate::image::{self, ImportRequest};
use crate::model::units::Size;
use crate::model::{
    CommitRequest, Context, Error, ErrorKind, FullName, ImageInfo, Name, Result, VmRef, VmState, text,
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
        if call.settings.uses_system_service() && !matches!(self.verb, ImageVerb::Commit(_)) {
            return Err(Error::conflict(
                "images are files in a home, and this user's is not the system service's",
            )
            .hint(
                "sudo -u torpor TORPOR_HOME=/var/lib/torpor TORPOR_CACHE=/var/cache/torpor torpor image ...",
            ));
        }
        match self.verb {
            ImageVerb::Import(import) => import.run(call).await,
            ImageVerb::Commit(commit) => commit.run(call).await,
            ImageVerb::Ls => list(call),
            ImageVerb::Share { name, replace } => share(call, &name, replace),
            ImageVerb::Rm { name } => remove(call, name).await,
        }
    }
}

impl Import {
    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        let Self { name, source, tag, replace, max_size } = self;
        let request = ImportRequest { name, source, tag, replace, max_bytes: max_size.0 };
        refuse_name_of_vm(call, &request).await?;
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
        // What is wrong inside a source is a failure, and not wrong usage.
        let imported = imported.await.map_err(|error| match error.kind {
            ErrorKind::Invalid => Error { kind: ErrorKind::Failed, ..error },
            _ => error,
        })?;
        let source = imported.source.as_deref().unwrap_or_default();
        call.audit("image import", vec![format!("name={}", imported.name), format!("source={source}")]);
        call.report(&imported, |image| format!("imported {}: {}", image.name, Size(image.bytes)))
    }
}

/// Someone who names a VM as the source wants its files, and must not get a stranger's image of that name.
async fn refuse_name_of_vm(call: &Invocation, request: &ImportRequest) -> Result<()> {
    let Some(reference) = image::guessed_reference(&request.source) else { return Ok(()) };
    let Ok(vm) = request.source.to_string_lossy().parse::<VmRef>() else { return Ok(()) };
    // A home without a catalog has no VMs, so no orchestrator is started to ask.
    if !call.settings.home.join("catalog.db").exists() || call.connect().await?.vm(&vm).await.is_err() {
        return Ok(());
    }
    let name = &request.name;
    Err(Error::conflict(format!("cannot import {vm} as {name}: it names a VM, and also {reference}"))
        .safe("no registry was asked, and no image was changed")
        .hint(format!(
            "torpor image commit {name} {vm} for the VM, or docker://{vm} for the registry's image"
        )))
}

fn list(call: &Invocation) -> Result<ExitCode> {
    let listed = image::list(&call.settings);
    let readable = listed
        .iter()
        .filter_map(|image| image.as_ref().inspect_err(|error| output::note(error.report())).ok());
    let images: Vec<&ImageInfo> = readable.collect();
    call.report(&images, |images| {
        let rows = images.iter().map(|image| {
            [
                image.name.to_string(),
                image.namespace.as_ref().map_or("(shared)".into(), Name::to_string),
                or_absent(image.digest.as_ref().map(|digest| format!("{digest:.12}"))),
                or_absent(image.digest.is_some().then_some(Size(image.bytes))),
                or_absent(image.imported_at.map(output::age)),
                image.source.clone().unwrap_or("built in".into()),
            ]
        });
        table(["NAME", "NAMESPACE", "DIGEST", "SIZE", "AGE", "SOURCE"], rows)
    })?;
    Ok(succeeded_if(images.len() == listed.len()))
}

fn share(call: &Invocation, image: &FullName, replace: bool) -> Result<ExitCode> {
    let FullName { namespace, name } = image;
    if image::owner(&call.settings, namespace, name).is_none() {
        let message = format!("cannot share {image}: the namespace {namespace} has no image of that name");
        return Err(Error::not_found(message).hint("torpor image ls"));
    }
    let shared = image::share(&call.settings, namespace, name, replace);
    let shared = shared.with_context(|| format!("cannot share {image}"))?;
    call.audit("image share", vec![format!("name={name}"), format!("namespace={namespace}")]);
    call.report(&shared, |shared| format!("every namespace can now use {}", shared.name))
}

async fn remove(call: &Invocation, image: FullName) -> Result<ExitCode> {
    let FullName { namespace, name } = &image;
    // A plain name may be a shared image's. One with a namespace never is.
    let owner =
        if namespace.is_default() { image::owner(&call.settings, namespace, name) } else { Some(namespace) };
    image::check_removable(&call.settings, owner, name)?;
    let users = users(call, owner, name).await?;
    if !users.is_empty() {
        let users = users.join(", ");
        let message =
            format!("cannot remove the image {image}: it is used by {}", text::shorten(&users, 200));
        return Err(Error::conflict(message).safe("nothing was changed").hint("again, once those are gone"));
    }
    image::remove(&call.settings, owner, name)?;
    call.audit("image rm", vec![format!("name={image}")]);
    call.report(&json!({ "name": name, "namespace": owner }), |_| format!("removed {image}"))
}

/// The VMs that use an image, and then the snapshots that need it although their VMs no longer do.
async fn users(call: &Invocation, owner: Option<&Name>, name: &Name) -> Result<Vec<String>> {
    let client = call.connect().await?;
    let means_this_image = |namespace: &Name| image::owner(&call.settings, namespace, name) == owner;
    let mut users = Vec::new();
    let mut named = HashSet::new();
    for vm in client.vms(true).await? {
        let uses_name = vm.image == *name || vm.mounts.iter().any(|mount| mount.image == *name);
        if uses_name && means_this_image(&vm.namespace) {
            let note = if vm.state == VmState::Removed { " (removed, but still recoverable)" } else { "" };
            users.push(format!("{}{note}", vm.full_name()));
            named.insert(vm.id);
        }
    }
    for snapshot in client.snapshots(None).await? {
        if snapshot.images.contains(name)
            && !named.contains(&snapshot.vm_id)
            && means_this_image(&snapshot.namespace)
        {
            let vm = FullName { namespace: snapshot.namespace, name: snapshot.vm };
            users.push(format!("the snapshot {} of {vm}", snapshot.id));
        }
    }
    Ok(users)
}
