//! Creates, boots, restores and reattaches microVMs.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use async_trait::async_trait;
use parking_lot::Mutex;

use super::candidate::{Candidate, VmmKind, blame_version};
use super::machine::MicroVm;
use super::paging;
use super::pool::Pool;
use super::start::{self, Started};
use super::templates::Template;
use crate::host::digest::Digest;
use crate::host::failpoint::failpoint;
use crate::host::settings::Reloadable;
use crate::host::{self, files};
use crate::image::{self, BootFiles};
use crate::model::{Accelerator, Context, FullName, Name, Result};
use crate::runtime::directory::{BASE_FILE, DISK_FILE, make_disk_durable, mount_files};
use crate::runtime::interface::{
    Capabilities, Instance, Machine, MachineRequest, Progress, RestoreSource, Restored, Runtime, Stages,
};
use crate::runtime::needs;
use crate::runtime::prepare::{boot_files, keep_images};
use crate::runtime::process::{Lifetime, Process, guarded};
use crate::runtime::vmm::{Launch, Shape, Start};
use crate::store::{Artifact, Lease, MachineSpec, Origin, Part, Store};

/// What the runtimes of one home have in common.
pub struct Shared {
    pub settings: Arc<Reloadable>,
    pub store: Arc<Store>,
    pub pool: Arc<Pool>,
    /// Where `prepare` copied each artifact from. No record names a new machine's artifacts yet, so
    /// they may be collected before it starts, and are then copied again.
    pub artifact_sources: Mutex<HashMap<Artifact, PathBuf>>,
}

pub struct MicroVmRuntime {
    kind: VmmKind,
    accelerator: Accelerator,
    shared: Arc<Shared>,
}

/// A snapshot's files, in place in a VM's directory.
struct PlacedFiles {
    ready_at: Instant,
    warnings: Vec<String>,
}

#[async_trait]
impl Runtime for MicroVmRuntime {
    fn capabilities(&self) -> Capabilities {
        Capabilities { pauses_when_disk_is_full: self.kind.features().pauses_when_disk_is_full }
    }

    async fn prepare(&self, request: &MachineRequest, progress: Progress<'_>) -> Result<MachineSpec> {
        let candidate = Candidate::find(self.kind, self.accelerator)?;
        candidate.check_version().await?;
        let boot_files = boot_files(self.shared.settings.current(), progress).await?;
        let shared = self.shared.clone();
        let request = request.clone();
        host::blocking(move || {
            let keep = |artifact: Artifact, source: PathBuf| {
                shared.store.artifacts.keep(artifact, &source)?;
                shared.artifact_sources.lock().insert(artifact, source);
                Result::<Digest>::Ok(artifact.digest())
            };
            let (base_image, mounts) = keep_images(&shared.settings.current(), &request, keep)?;
            let Candidate { kind, accelerator, binary } = candidate;
            let backend = kind.backend();
            let mut vmm = None;
            if kind.features().needs_same_binary {
                vmm = Some(keep(Artifact::Vmm(backend, Digest::of_file(&binary)?), binary)?);
            }
            Ok(MachineSpec {
                version: if mounts.is_empty() {
                    MachineSpec::VERSION
                } else {
                    MachineSpec::VERSION_WITH_MOUNTS
                },
                architecture: MachineSpec::ARCHITECTURE.into(),
                backend,
                accelerator,
                vmm,
                base_image,
                image: None,
                mounts,
                root_filesystem: None,
                guest_kernel: boot_files.kernel_release,
                memory_bytes: request.memory_bytes,
                cpus: request.cpus,
                disk_bytes: request.disk_bytes,
            })
        })
        .await
    }

    async fn create(&self, spec: &MachineSpec, directory: &Path) -> Result<Instance> {
        let boot_files = self.prepare_directory(spec, directory).await?;
        let candidate = self.candidate(spec)?;
        let launch = new_launch(spec, directory, Start::Restore);
        let started = self.start_new_guest(spec, &candidate, &launch, &boot_files).await?;
        make_disk_durable(directory).await?;
        Ok(self.instance(candidate, launch, started, None))
    }

    async fn boot(&self, spec: &MachineSpec, directory: &Path) -> Result<Instance> {
        let boot_files = self.prepare_directory(spec, directory).await?;
        let candidate = self.candidate(spec)?;
        let disk = directory.join(DISK_FILE);
        let disk_bytes = spec.disk_bytes;
        host::blocking(move || {
            if files::open(&disk)?.metadata()?.len() < disk_bytes {
                image::grow_disk(&disk, disk_bytes)?;
            }
            Ok(())
        })
        .await?;
        let launch = new_launch(spec, directory, start::boot_from(&boot_files));
        let started = self.boot_guest(&candidate, &launch).await?;
        make_disk_durable(directory).await?;
        Ok(self.instance(candidate, launch, started, None))
    }

    fn check_can_restore(&self, origin: &Origin, vm: &FullName, image: &Name) -> Result<()> {
        origin.hardware.check_supported()?;
        needs::check_processor(origin, vm)?;
        let Shared { settings, store, .. } = &*self.shared;
        needs::check_artifacts(&settings.current(), &store.artifacts, origin, &vm.namespace, image, || {
            self.kind.installed_binary()
        })?;
        self.candidate(&origin.hardware).map(drop)
    }

    async fn restore(&self, source: RestoreSource<'_>, directory: &Path) -> Result<Restored> {
        let Shared { settings, store, pool, .. } = &*self.shared;
        let _under_way = pool.begin_restore();
        let settings = settings.current();
        let limit = settings.config.timeouts.guest.0;
        let spec = &source.origin.hardware;
        let candidate = self.candidate(spec)?;
        let is_paged =
            self.kind.features().can_page && paging::is_worthwhile(&settings, store, &source).await;
        let launch = new_launch(spec, directory, if is_paged { Start::Paged } else { Start::Restore });

        files::create_private_dir(directory)?;
        // A crash in the middle of the move into a pooled process's directory would cost the disk.
        let pooled = if source.directory_has_disk { None } else { pool.claim(&candidate, &launch)? };
        let spawning = async {
            match pooled {
                Some(controller) => Ok(controller),
                None => start::spawn(&candidate, &launch, limit).await,
            }
        };
        let (spawned, placed) = tokio::join!(spawning, self.place_files(&source, &launch));
        let placed = placed?;
        let pager = if is_paged { Some(paging::start_pager(store, &source, directory)?) } else { None };

        let (started, synced) =
            tokio::join!(start::load(spawned, &launch, limit, limit), make_disk_durable(directory));
        let started = match started {
            Ok(started) => started,
            Err(error) => return Err(blame_version(error, &candidate, source.origin).await),
        };
        synced?;
        if is_paged {
            paging::watch_pager(directory, pager, started.controller.process())?;
        }
        let stages = Stages {
            files_ready: placed.ready_at,
            spawned: started.spawned_at,
            loaded: started.loaded_at,
            answered: started.answered_at,
        };
        let mapped = if is_paged { None } else { Some(source.lease) };
        Ok(Restored {
            instance: self.instance(candidate, launch, started, mapped),
            stages,
            warnings: placed.warnings,
        })
    }

    async fn prepare_cold_restore(&self, namespace: &Name, manifest: Digest, directory: &Path) -> Result<()> {
        let Shared { settings, store, .. } = &*self.shared;
        paging::write_prefetch_file(&settings.current(), store, namespace, manifest, directory).await
    }

    fn reattach(&self, spec: &MachineSpec, directory: &Path, process: Process) -> Result<Box<dyn Machine>> {
        let store = &self.shared.store;
        // The lease is taken at once, before the file that the guest maps can be evicted or patched.
        let mapped = process.memory_inode()?.and_then(|inode| store.warm.find_by_inode(inode));
        paging::watch_pager(directory, paging::find_pager(directory)?, &process)?;
        Ok(Box::new(MicroVm {
            settings: self.shared.settings.clone(),
            candidate: Candidate::of_running(self.kind, spec, &store.artifacts),
            launch: new_launch(spec, directory, Start::Restore),
            process,
            controller: None,
            mapped,
        }))
    }
}

impl MicroVmRuntime {
    pub fn new(kind: VmmKind, accelerator: Accelerator, shared: Arc<Shared>) -> Self {
        Self { kind, accelerator, shared }
    }

    fn candidate(&self, spec: &MachineSpec) -> Result<Candidate> {
        Candidate::of(self.kind, spec, &self.shared.store.artifacts)
    }

    fn instance(
        &self,
        candidate: Candidate,
        launch: Launch,
        started: Started,
        mapped: Option<Lease>,
    ) -> Instance {
        let machine = MicroVm {
            settings: self.shared.settings.clone(),
            candidate,
            launch,
            process: started.controller.process().clone(),
            controller: Some(started.controller),
            mapped,
        };
        Instance { machine: Box::new(machine), guest: started.guest }
    }

    /// Makes the directory with the images in it, and returns what else a boot needs.
    async fn prepare_directory(&self, spec: &MachineSpec, directory: &Path) -> Result<BootFiles> {
        let shared = self.shared.clone();
        let spec = spec.clone();
        let directory = directory.to_owned();
        host::blocking(move || {
            let artifacts = &shared.store.artifacts;
            for artifact in spec.artifacts() {
                let source = shared.artifact_sources.lock().get(&artifact).cloned();
                if let Some(source) = source {
                    artifacts.keep(artifact, &source)?;
                }
            }
            files::create_private_dir(&directory)?;
            link_images(&shared.store, &spec, &directory)?;
            image::setup(&shared.settings.current(), &|line| tracing::info!("{line}"))
        })
        .await
    }

    async fn boot_guest(&self, candidate: &Candidate, launch: &Launch) -> Result<Started> {
        let settings = self.shared.settings.current();
        start::in_new_vmm(candidate, launch, &settings.config.timeouts)
            .await
            .context("the guest did not boot")
    }

    /// Starts from a template where there is one. Otherwise it boots, and leaves a template for the next VM.
    async fn start_new_guest(
        &self,
        spec: &MachineSpec,
        candidate: &Candidate,
        launch: &Launch,
        boot_files: &BootFiles,
    ) -> Result<Started> {
        let settings = self.shared.settings.current();
        let template = Template::locate(&settings, spec, candidate, boot_files)?;
        if let Some(template) = template.as_ref().filter(|template| template.exists()) {
            match self.start_from_template(template, candidate, launch).await {
                Ok(started) => return Ok(started),
                Err(error) => tracing::warn!("booting a guest in place of a template that failed: {error}"),
            }
            template.discard();
        }
        let disk = launch.directory.join(DISK_FILE);
        let disk_bytes = spec.disk_bytes;
        host::blocking(move || image::format_disk(&disk, disk_bytes)).await?;
        let boot = Launch { start: start::boot_from(boot_files), ..launch.clone() };
        let mut booted = self.boot_guest(candidate, &boot).await?;
        let Some(template) = template else { return Ok(booted) };

        let process = booted.controller.process().clone();
        match template.save(&mut booted, launch, settings.config.timeouts.boot.0).await {
            // It starts again as its siblings will, so that it shares their memory.
            Ok(()) => {
                process.kill().await;
                self.start_from_template(&template, candidate, launch).await
            }
            Err(error) => {
                tracing::warn!("cannot keep a template: {error}");
                guarded(&process, settings.config.timeouts.guest.0, self.resume_guest(&mut booted)).await?;
                Ok(booted)
            }
        }
    }

    async fn resume_guest(&self, started: &mut Started) -> Result<()> {
        started.controller.resume().await?;
        let mut socket = None;
        if self.kind.features().pause_disconnects {
            socket = Some(started.controller.connect().await?);
        }
        started.guest.resume(socket).await
    }

    async fn start_from_template(
        &self,
        template: &Template,
        candidate: &Candidate,
        launch: &Launch,
    ) -> Result<Started> {
        let settings = self.shared.settings.current();
        let timeouts = &settings.config.timeouts;
        let pooled = self.shared.pool.claim(candidate, launch)?;
        template.place_in(&launch.directory).await?;
        match pooled {
            Some(controller) => start::load(Ok(controller), launch, timeouts.boot.0, timeouts.guest.0).await,
            None => start::in_new_vmm(candidate, launch, timeouts).await,
        }
    }

    /// Unpacks whatever the warm copy lacks, and puts the snapshot's files in the VM's directory.
    async fn place_files(&self, source: &RestoreSource<'_>, launch: &Launch) -> Result<PlacedFiles> {
        let store = self.shared.store.clone();
        let chunks = store.chunks(source.namespace)?;
        let spec = source.origin.hardware.clone();
        let lease = source.lease.clone();
        let is_shared = source.is_shared;
        let directory = launch.directory.clone();
        let parts = match launch.start {
            Start::Paged => &[Part::State][..],
            _ => &[Part::Memory, Part::State],
        };
        let placed = host::blocking(move || {
            let mut warnings = lease.ensure(&chunks, parts)?;
            warnings.extend(lease.hand_out_disk(&chunks, &directory.join(DISK_FILE), is_shared)?);
            link_images(&store, &spec, &directory)?;
            for &part in parts {
                files::link(&lease.path(part), &directory.join(part.as_str()))?;
            }
            failpoint("wake.prepared")?;
            Ok(warnings)
        });
        let warnings = placed.await.map_err(needs::advise_on_damage)?;
        Ok(PlacedFiles { ready_at: Instant::now(), warnings })
    }
}

/// Every VM that uses an image opens the home's one copy of it.
fn link_images(store: &Store, spec: &MachineSpec, directory: &Path) -> Result<()> {
    let link = |digest, name: &str| {
        files::link(&store.artifacts.path(Artifact::BaseImage(digest)), &directory.join(name))
    };
    link(spec.base_image, BASE_FILE)?;
    spec.mounts
        .iter()
        .zip(mount_files(spec.mounts.len()))
        .try_for_each(|(mounted, name)| link(mounted.digest, &name))
}

fn new_launch(spec: &MachineSpec, directory: &Path, start: Start) -> Launch {
    Launch { directory: directory.to_owned(), shape: Shape::of(spec), start, lifetime: Lifetime::Independent }
}
