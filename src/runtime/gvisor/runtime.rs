//! Creates, restores and reattaches sandboxes.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use parking_lot::Mutex;

use super::launch::Launch;
use super::sandbox::{OpenCheckpoint, Sandbox};
use super::versions;
use crate::host::digest::Digest;
use crate::host::failpoint::failpoint;
use crate::host::settings::{Reloadable, Settings};
use crate::host::{self, files};
use crate::image::SandboxRoot;
use crate::model::{Accelerator, Backend, Capability, Context, Error, FullName, Name, Result};
use crate::runtime::directory::DISK_FILE;
use crate::runtime::interface::{
    Capabilities, Instance, Machine, MachineRequest, Progress, RestoreSource, Restored, Runtime,
};
use crate::runtime::needs;
use crate::runtime::prepare::{boot_files, keep_images};
use crate::runtime::process::{Lifetime, Process};
use crate::store::{Artifact, Artifacts, MachineSpec, Origin, Part, Store};

pub struct Gvisor {
    settings: Arc<Reloadable>,
    store: Arc<Store>,
}

#[async_trait]
impl Runtime for Gvisor {
    fn capabilities(&self) -> Capabilities {
        Capabilities { pauses_when_disk_is_full: false }
    }

    async fn prepare(&self, request: &MachineRequest, progress: Progress<'_>) -> Result<MachineSpec> {
        let runsc = versions::installed_binary()?;
        versions::check(&runsc).await?;
        let settings = self.settings.current();
        // This builds the default image too.
        boot_files(settings.clone(), progress).await?;
        let store = self.store.clone();
        let request = request.clone();
        host::blocking(move || {
            let keep = |artifact: Artifact, source: PathBuf| {
                store.artifacts.keep(artifact, &source).map(|()| artifact.digest())
            };
            let (base_image, mounts) = keep_images(&settings, &request, keep)?;
            let mounted = Vec::from_iter(mounts.iter().map(|mounted| mounted.digest));
            let root = keep_root_filesystem(&settings, &store.artifacts, base_image, &mounted);
            Ok(MachineSpec {
                version: MachineSpec::VERSION_WITH_MOUNTS,
                architecture: MachineSpec::ARCHITECTURE.into(),
                backend: Backend::Gvisor,
                accelerator: Accelerator::Systrap,
                vmm: Some(keep(Artifact::Vmm(Backend::Gvisor, Digest::of_file(&runsc)?), runsc)?),
                base_image,
                image: None,
                mounts,
                root_filesystem: Some(root.context("cannot convert its image for gVisor")?),
                guest_kernel: format!("gvisor-{}", versions::RELEASE),
                memory_bytes: request.memory_bytes,
                cpus: request.cpus,
                disk_bytes: request.disk_bytes,
            })
        })
        .await
    }

    async fn create(&self, spec: &MachineSpec, directory: &Path) -> Result<Instance> {
        Sandbox::boot(&self.prepare_launch(spec, directory)?, &self.settings.current().config.timeouts).await
    }

    async fn boot(&self, _spec: &MachineSpec, _directory: &Path) -> Result<Instance> {
        Err(Error::conflict(Capability::Reboot.consequence()))
    }

    fn check_can_restore(&self, origin: &Origin, vm: &FullName, image: &Name) -> Result<()> {
        origin.hardware.check_supported()?;
        needs::check_processor(origin, vm)?;
        needs::check_artifacts(
            &self.settings.current(),
            &self.store.artifacts,
            origin,
            &vm.namespace,
            image,
            versions::installed_binary,
        )
    }

    async fn restore(&self, source: RestoreSource<'_>, directory: &Path) -> Result<Restored> {
        let launch = self.prepare_launch(&source.origin.hardware, directory)?;
        let chunks = self.store.chunks(source.namespace)?;
        let lease = source.lease.clone();
        let scratch = directory.to_owned();
        let mut warnings = Vec::new();
        let opening = async {
            let (checkpoint, damage) = host::blocking(move || {
                let damage = lease.ensure(&chunks, &[Part::Memory, Part::State])?;
                let checkpoint =
                    OpenCheckpoint::open(&lease.path(Part::Memory), &lease.path(Part::State), &scratch)?;
                failpoint("wake.prepared")?;
                Ok((checkpoint, damage))
            })
            .await
            .map_err(needs::advise_on_damage)?;
            warnings = damage;
            Ok(Some(checkpoint))
        };
        let (instance, stages) =
            Sandbox::start(&launch, &self.settings.current().config.timeouts, opening).await?;
        Ok(Restored { instance, stages, warnings })
    }

    fn reattach(&self, _spec: &MachineSpec, directory: &Path, process: Process) -> Result<Box<dyn Machine>> {
        Ok(Box::new(Sandbox::of(directory, process)))
    }
}

impl Gvisor {
    pub fn new(settings: Arc<Reloadable>, store: Arc<Store>) -> Self {
        Self { settings, store }
    }

    /// Makes the VM's directory, with the empty disk that a capture expects.
    fn prepare_launch(&self, spec: &MachineSpec, directory: &Path) -> Result<Launch> {
        let (Some(runsc), Some(root)) = (spec.vmm_artifact(), spec.root_filesystem) else {
            return Err(Error::damaged("its machine names no runsc or no root filesystem"));
        };
        files::create_private_dir(directory)?;
        files::create(&directory.join(DISK_FILE))?;
        Ok(Launch {
            directory: directory.to_owned(),
            runsc: self.store.artifacts.path(runsc),
            root_filesystem: self.store.artifacts.path(Artifact::RootFilesystem(root)),
            memory_bytes: spec.memory_bytes,
            cpus: spec.cpus,
            disk_bytes: spec.disk_bytes,
            lifetime: Lifetime::Independent,
        })
    }
}

/// Converts the images, unless the home keeps what that would give. The cache remembers what it gave last time.
fn keep_root_filesystem(
    settings: &Settings,
    artifacts: &Artifacts,
    base: Digest,
    mounts: &[Digest],
) -> Result<Digest> {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let root = SandboxRoot::with_current_agent()?;
    let notes = settings.cache.join("sandbox-roots");
    let note = notes.join(root.key(base, mounts).to_string());
    let find_kept = || {
        let digest = std::fs::read_to_string(&note).ok()?.parse().ok()?;
        artifacts.has(Artifact::RootFilesystem(digest)).then_some(digest)
    };
    if let Some(digest) = find_kept() {
        return Ok(digest);
    }
    let _turn = ONE_AT_A_TIME.lock();
    if let Some(digest) = find_kept() {
        return Ok(digest);
    }
    let path_of = |image: &Digest| artifacts.path(Artifact::BaseImage(*image));
    // The file has no name, so that a crash leaves nothing behind.
    let converted = tempfile::tempfile_in(&settings.home)?;
    root.write(&path_of(&base), &Vec::from_iter(mounts.iter().map(path_of)), &converted)?;
    let path = PathBuf::from(format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&converted)));
    let digest = Digest::of_file(&path)?;
    artifacts.keep(Artifact::RootFilesystem(digest), &path)?;
    files::create_private_dir(&notes)?;
    files::write_atomically(&note, digest.to_string().as_bytes())?;
    Ok(digest)
}
