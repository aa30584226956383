//! The fake runtime and its machines. A snapshot has two parts: a few bytes of state, and a tiny disk.

use std::io::{PipeReader, PipeWriter};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use procfs::process::Stat;
use tokio::net::UnixStream;

use super::agent;
use super::steps::{Blocker, Step, Steps};
use crate::guest::Guest;
use crate::host::digest::Digest;
use crate::host::{self, files};
use crate::model::{Accelerator, Backend, Error, FullName, Name, Result};
use crate::runtime::directory::DISK_FILE;
use crate::runtime::interface::*;
use crate::runtime::process::{Lifetime, MARK, Process};
use crate::runtime::procfile;
use crate::store::{Artifact, Lease, MachineSpec, Origin, Part, Store};

const BASE_IMAGE: &[u8] = b"the fake runtime's base image";
const DISK_BYTES: usize = 4096;
/// Long enough that a step which a test holds up never times out.
const PATIENCE: Duration = Duration::from_secs(3600);

pub struct FakeRuntime {
    store: Arc<Store>,
    steps: Steps,
    /// Every process reads this pipe until it closes, so none outlives the runtime or the test program.
    lifeline: (PipeReader, PipeWriter),
}

struct FakeMachine {
    process: Process,
    directory: PathBuf,
    steps: Steps,
}

impl FakeRuntime {
    pub fn new(store: Arc<Store>) -> Arc<Self> {
        Arc::new(Self { store, steps: Steps::default(), lifeline: std::io::pipe().unwrap() })
    }

    /// Holds up everything that reaches `step`, until the blocker is dropped.
    pub fn block(&self, step: Step) -> Blocker {
        self.steps.block(step)
    }

    /// Makes the next `times` attempts at `step` fail.
    pub fn fail(&self, step: Step, times: u32) {
        self.steps.fail(step, times);
    }

    /// How many times `step` has begun, whatever came of it.
    pub fn count(&self, step: Step) -> u32 {
        self.steps.tally(step).begun
    }

    pub fn most_at_once(&self, step: Step) -> u32 {
        self.steps.tally(step).most_at_once
    }

    fn keep_base_image(&self) -> Result<Digest> {
        let source = tempfile::NamedTempFile::new()?;
        std::fs::write(&source, BASE_IMAGE)?;
        let digest = Digest::of(BASE_IMAGE);
        self.store.artifacts.keep(Artifact::BaseImage(digest), source.path())?;
        Ok(digest)
    }

    async fn start(&self, directory: &Path) -> Result<Instance> {
        files::open(&directory.join(DISK_FILE))?;
        let lifeline = self.lifeline.0.as_fd();
        let mut command = Command::new("sh");
        command.arg0(MARK).args(["-c", &format!("read _ < /proc/self/fd/{}", lifeline.as_raw_fd())]);
        let process = Process::spawn(command, directory, Lifetime::Independent, String::new(), &[lifeline])?;
        let mut machine = self.machine(directory, process);
        let guest = Guest::connect(machine.connect().await?, PATIENCE).await?;
        Ok(Instance { machine, guest })
    }

    fn machine(&self, directory: &Path, process: Process) -> Box<dyn Machine> {
        Box::new(FakeMachine { process, directory: directory.into(), steps: self.steps.clone() })
    }
}

#[async_trait]
impl Runtime for FakeRuntime {
    fn capabilities(&self) -> Capabilities {
        Capabilities { pauses_when_disk_is_full: false }
    }

    async fn prepare(&self, request: &MachineRequest, _progress: Progress<'_>) -> Result<MachineSpec> {
        Ok(MachineSpec {
            version: MachineSpec::VERSION,
            architecture: MachineSpec::ARCHITECTURE.into(),
            backend: Backend::Qemu,
            accelerator: Accelerator::Tcg,
            vmm: None,
            base_image: self.keep_base_image()?,
            image: None,
            mounts: Vec::new(),
            root_filesystem: None,
            guest_kernel: "none".into(),
            memory_bytes: request.memory_bytes,
            cpus: request.cpus,
            disk_bytes: request.disk_bytes,
        })
    }

    async fn create(&self, _spec: &MachineSpec, directory: &Path) -> Result<Instance> {
        let work = async {
            self.keep_base_image()?;
            files::create_private_dir(directory)?;
            std::fs::write(directory.join(DISK_FILE), [1; DISK_BYTES])?;
            self.start(directory).await
        };
        self.steps.run(Step::Create, work).await
    }

    async fn boot(&self, _spec: &MachineSpec, directory: &Path) -> Result<Instance> {
        self.steps.run(Step::Create, self.start(directory)).await
    }

    fn check_can_restore(&self, origin: &Origin, _vm: &FullName, _image: &Name) -> Result<()> {
        origin.hardware.check_supported()
    }

    async fn restore(&self, source: RestoreSource<'_>, directory: &Path) -> Result<Restored> {
        let work = async {
            files::create_private_dir(directory)?;
            let chunks = self.store.chunks(source.namespace)?;
            let mut warnings = source.lease.ensure(&chunks, &[Part::State])?;
            warnings.extend(source.lease.hand_out_disk(
                &chunks,
                &directory.join(DISK_FILE),
                source.is_shared,
            )?);
            let instance = self.start(directory).await?;
            let now = Instant::now();
            let stages = Stages { files_ready: now, spawned: now, loaded: now, answered: now };
            Ok(Restored { instance, stages, warnings })
        };
        self.steps.run(Step::Restore, work).await
    }

    fn reattach(&self, _spec: &MachineSpec, directory: &Path, process: Process) -> Result<Box<dyn Machine>> {
        Ok(self.machine(directory, process))
    }
}

#[async_trait]
impl Machine for FakeMachine {
    fn process(&self) -> &Process {
        &self.process
    }

    fn origin(&self, spec: &MachineSpec) -> Origin {
        Origin::without_host(spec.clone())
    }

    fn mapped(&self) -> Option<Lease> {
        None
    }

    async fn pause(&mut self) -> Result<()> {
        Ok(())
    }

    /// Waits for the process to finish starting, so that each one holds about the same memory.
    async fn stand_by(&mut self) -> Result<()> {
        let is_starting = |stat: Stat| matches!(stat.state, 'R' | 'D');
        while procfile::read(self.process.pid(), "stat")?.is_some_and(is_starting) {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        Ok(())
    }

    async fn resume(&mut self) -> Result<()> {
        self.steps.run(Step::Resume, async { Ok(()) }).await
    }

    async fn connect(&mut self) -> Result<UnixStream> {
        // The agent has a handle of its own, so that dropping the machine still ends the process.
        let process = Process::find(self.process.identity())?;
        let process = process.ok_or_else(|| Error::unavailable("the fake guest has ended"))?;
        let (ours, theirs) = UnixStream::pair()?;
        let steps = self.steps.clone();
        tokio::spawn(async move {
            tokio::select! {
                _ = agent::serve(theirs, steps) => {}
                _ = process.exited() => {}
            }
        });
        Ok(ours)
    }

    fn pause_disconnects(&self) -> bool {
        false
    }

    async fn wait_until_capturable(&mut self) -> Result<()> {
        Ok(())
    }

    fn capture_bytes(&self, _whole: bool) -> u64 {
        0
    }

    fn untouched_bytes_if_worth_clearing(&self) -> Option<u64> {
        None
    }

    async fn capture(&mut self, _whole: bool) -> Result<Vec<CapturedPart>> {
        let path = self.directory.join("captured.state");
        let work = async {
            // No two captures of a real guest are alike, so these must not share a manifest either.
            files::remove(&path)?;
            std::fs::write(&path, host::random::<32>())?;
            Ok(vec![CapturedPart { part: Part::State, path: path.clone(), changes: None }])
        };
        self.steps.run(Step::Capture, work).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::guest::Wake;
    use crate::runtime::Runtimes;
    use crate::store::{Manifest, Source};

    #[tokio::test(flavor = "multi_thread")]
    async fn a_guest_with_no_flat_memory_is_captured_and_restored_through_the_traits() {
        let home = tempfile::tempdir().unwrap();
        let directory = home.path().join("vm");
        let store = Arc::new(Store::open(home.path()).unwrap());
        let fake = FakeRuntime::new(store.clone());
        let runtime =
            Runtimes::only(fake.clone()).for_new_machine(Default::default(), &|_| {}).await.unwrap();
        let request = MachineRequest {
            mounts: Vec::new(),
            image: BaseImage::Named { namespace: Name::default(), name: Name::default() },
            memory_bytes: 1,
            cpus: 1,
            disk_bytes: 1,
        };
        let spec = runtime.prepare(&request, &|_| {}).await.unwrap();
        let Instance { mut machine, guest } = runtime.create(&spec, &directory).await.unwrap();

        fake.fail(Step::WakeChecks, 1);
        for passes in [false, true] {
            assert_eq!(guest.wake(&Wake::default()).await.unwrap()[0].ok, passes);
        }
        guest.sync().await.unwrap();
        guest.freeze().await.unwrap();
        std::fs::write(directory.join(DISK_FILE), "written").unwrap();
        let state = machine.capture(true).await.unwrap().remove(0);
        let namespace = Name::default();
        let chunks = store.chunks(&namespace).unwrap();
        let ingest = chunks.ingest().unwrap();
        let parts = [(state.part, state.path), (Part::Disk, directory.join(DISK_FILE))];
        let trees = parts.map(|(part, path)| (part, ingest.put(&path, &Source::Whole).unwrap()));
        let manifest = ingest.finish(&Manifest::new(trees)).unwrap();
        let origin = machine.origin(&spec);
        let identity = machine.process().identity().clone();
        drop(machine);
        assert!(Process::find(&identity).unwrap().is_none());

        let lease = store.warm.lease(manifest).unwrap();
        let source = RestoreSource {
            origin: &origin,
            manifest,
            namespace: &namespace,
            lease,
            is_shared: false,
            directory_has_disk: false,
            may_page_lazily: false,
        };
        let elsewhere = home.path().join("fork");
        let blocker = fake.block(Step::Restore);
        let (restored, ()) = tokio::join!(runtime.restore(source, &elsewhere), async {
            blocker.reached().await;
            assert!(!elsewhere.exists());
            drop(blocker);
        });
        restored.unwrap().instance.guest.sync().await.unwrap();
        assert_eq!(std::fs::read(elsewhere.join(DISK_FILE)).unwrap(), b"written");
        assert_eq!((fake.count(Step::Restore), fake.most_at_once(Step::Restore)), (1, 1));
    }
}
