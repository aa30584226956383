//! One orchestrator's life: the home's lock, the fleet, the gate and the socket.

use std::fs::{File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use super::reload::Reloader;
use super::{connect_existing, logger, sockets, system};
use crate::api::access::Access;
use crate::api::network::Listeners;
use crate::api::server::{self, Services};
use crate::api::{Front, e2b, metrics, webhooks};
use crate::fleet::{Bus, Fleet};
use crate::gate::{Gate, Operation};
use crate::host::files;
use crate::host::settings::Settings;
use crate::model::{Context, Error, Result};
use crate::runtime::LogTrimmer;

/// How long to wait for an orchestrator that holds the lock and is starting or ending.
pub const LOCK_PATIENCE: Duration = Duration::from_secs(90);
/// How long the last replies get to reach their clients.
const FAREWELL: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Options {
    pub log_to_stderr: bool,
    /// It also serves its group, where every client looks first.
    pub is_system: bool,
    pub membership: Option<Arc<dyn Membership>>,
}

/// What makes an orchestrator one node of a cluster.
#[async_trait::async_trait]
pub trait Membership: Send + Sync {
    /// Runs with the home's lock held, before any port is opened.
    async fn prepare(&self, settings: &Settings) -> Result<()>;

    /// Runs before any request is served. What it starts must end with `services.closing`.
    fn join(&self, services: &Services) -> Result<Arc<dyn Front>>;

    /// Runs once every VM has been hibernated for the next orchestrator.
    async fn leave(&self);
}

pub struct Orchestrator {
    services: Services,
    server: JoinHandle<Vec<()>>,
    /// Ends the accepting of connections, and the event streams.
    closing: CancellationToken,
    /// Absent while the catalog is behind, and if it could not start, which is no reason not to serve.
    _log_trimmer: Option<LogTrimmer>,
}

impl Orchestrator {
    /// The caller holds the home's lock until nothing that this starts can run any more.
    pub async fn start(settings: &Settings, options: Options) -> Result<Self> {
        let Options { log_to_stderr, is_system, membership } = options;
        let mut settings = settings.clone();
        if is_system {
            system::add_defaults(&mut settings)?;
        }
        raise_file_limit();
        let bus = Arc::<Bus>::default();
        logger::install(settings.log_file(), bus.clone(), log_to_stderr);
        if let Some(membership) = &membership {
            membership.prepare(&settings).await?;
        }
        let receivers = webhooks::receivers(&settings)?;
        let metrics_port = metrics::port::listen(&settings.config.metrics).await?;
        let network = Listeners::open(&settings).await?;
        let ports = Arc::new(network.ports());
        let shared = sockets::listen_shared(&settings.config.access).await?;
        let fleet = Fleet::open(settings.clone(), bus).await?;
        let log_trimmer = match fleet.store.health() {
            Ok(()) => LogTrimmer::start(&settings.home.join("vms"), &settings.socket())
                .inspect_err(|error| tracing::warn!("{error}"))
                .ok(),
            Err(error) => {
                tracing::error!("{error}; try: torpor repair");
                None
            }
        };
        let access = Arc::new(Access::open(fleet.clone())?);
        let gate = Gate::open(fleet.clone())?;
        fleet.start();
        let senders = webhooks::start(&fleet, receivers);
        let reloader =
            Arc::new(Reloader::new(fleet.clone(), access.clone(), ports.clone(), senders, is_system));

        let listeners = shared.into_iter().chain([sockets::listen(&settings.socket())?]);
        fleet.history.begin_serving();
        let closing = CancellationToken::new();
        let services = Services {
            fleet,
            gate,
            access,
            ports,
            reloader,
            stopped: CancellationToken::new(),
            closing: closing.clone(),
        };
        let front = membership.map(|membership| membership.join(&services)).transpose()?;
        if let Some(listener) = metrics_port {
            let serving = metrics::port::serve(listener, services.clone());
            tokio::spawn(closing.clone().run_until_cancelled_owned(serving));
        }
        if let Some(listener) = network.api {
            tokio::spawn(server::serve_network(listener, services.clone(), front.clone()));
        }
        if let Some(listener) = network.e2b {
            tokio::spawn(e2b::serve(listener, services.clone(), front));
        }
        let server = tokio::spawn(join_all(listeners.map(|it| server::serve(it, services.clone()))));
        tracing::info!("Torpor {} serves {}", env!("CARGO_PKG_VERSION"), settings.home.display());
        Ok(Self { services, server, closing, _log_trimmer: log_trimmer })
    }

    /// Resolves once a client has had every VM hibernated.
    pub async fn stopped(&self) {
        self.services.stopped.cancelled().await;
    }

    /// The outcome goes to the log.
    pub fn reload(&self) {
        self.audit_signal("reload");
        let _ = self.services.reloader.reload();
    }

    /// Hibernates every VM, for the next orchestrator to wake.
    pub async fn suspend(&self) -> Result<()> {
        self.services.fleet.store.health().context("cannot hibernate the VMs")?;
        self.audit_signal("stop");
        let hibernated = self.services.fleet.suspend().await?;
        tracing::info!("VMs hibernated until the next start: {}", hibernated.len());
        Ok(())
    }

    fn audit_signal(&self, verb: &str) {
        let operation = Operation { verb: verb.into(), ..Operation::default() };
        self.services.gate.audit_operation(&operation, None, "a signal");
    }

    /// Finishes the work under way and stops serving. VMs run on. Its runtime must then end.
    pub async fn end(self) {
        self.services.fleet.drain().await;
        files::discard(&self.services.fleet.settings().socket());
        self.services.fleet.settings().config.access.socket.iter().for_each(|shared| files::discard(shared));
        self.closing.cancel();
        let _ = tokio::time::timeout(FAREWELL, self.server).await;
        self.services.gate.close();
        self.services.fleet.store.close();
        self.services.fleet.history.end_serving();
        tracing::info!("the orchestrator has ended");
    }
}

/// `None` if another orchestrator serves this home.
pub async fn lock_home(settings: &Settings) -> Result<Option<File>> {
    let (home, path) = (&settings.home, settings.lock_file());
    files::create_private_dir(home)?;
    // Snapshots hold whatever their guests held, also in a directory that the user made.
    std::fs::set_permissions(home, Permissions::from_mode(0o700))
        .with_context(|| format!("cannot protect {}", home.display()))?;
    let lock = File::options()
        .create(true)
        .append(true)
        .open(&path)
        .with_context(|| format!("cannot open {}", path.display()))?;
    let start = Instant::now();
    while lock.try_lock().is_err() {
        if connect_existing(settings).await.is_some() {
            return Ok(None);
        }
        if start.elapsed() > LOCK_PATIENCE {
            let error = Error::unavailable(format!(
                "another orchestrator holds {} and does not answer",
                path.display()
            ));
            return Err(error.hint(format!("read {}", settings.log_file().display())));
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    Ok(Some(lock))
}

/// Each running VM takes a few descriptors, and the usual soft limit is a thousand.
fn raise_file_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum.map(|it| it.min(65_536)), maximum });
}
