//! Verbs for the orchestrator itself: `serve`, `status`, `reload` and `stop`.

use std::fs::{File, TryLockError};
use std::process::ExitCode;
use std::time::Duration;

use clap::Args;
use tokio::net::UnixStream;

use super::invocation::pass_on_warning;
use super::table::Fields;
use super::{Invocation, Verb, output, progress};
use crate::host::files;
use crate::host::settings::Settings;
use crate::host::socket::ShortPath;
use crate::model::units::Size;
use crate::model::{Addresses, Error, ErrorKind, Listening, Result, Vm, text};
use crate::{api, daemon};

const RELEASE_TIMEOUT: Duration = Duration::from_secs(60);
const RELEASE_POLL: Duration = Duration::from_millis(10);

/// Run the orchestrator in the foreground
///
/// Other verbs start one in the background when none runs, so this is for service managers. SIGHUP reloads the
/// configuration. SIGTERM ends it and leaves VMs running. SIGPWR hibernates them first, until the next start.
#[derive(Args)]
#[command(after_help = "Examples:
  torpor serve --config /etc/torpor/config.toml")]
pub struct Serve {
    /// Also serve this user's group at /run/torpor/torpor.sock, where every client looks first
    #[arg(long)]
    system: bool,
}

impl Verb for Serve {
    const IS_LOCAL: bool = true;
    const IS_MULTI_THREADED: bool = true;
    const NEEDS_CONFIG: bool = true;

    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        daemon::serve(&call.settings, self.system, None).await?;
        Ok(ExitCode::SUCCESS)
    }
}

/// Describe the running orchestrator; exit 1 if there is none
#[derive(Args)]
#[command(after_help = "Examples:
  torpor status --json | jq .backend")]
pub struct Status {}

impl Verb for Status {
    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        let client = running(&call.settings).await?;
        let status = client.status().await?;
        // An older orchestrator has no such route.
        let addresses = client.addresses().await.ok();
        call.report(&Described { status, addresses }, |Described { status, addresses }| {
            let backend = status
                .backend
                .zip(status.accelerator)
                .map(|(vmm, accelerator)| format!("{vmm}/{accelerator}"));
            let stored = if status.needs_repair {
                "not counted until the catalog is repaired".into()
            } else {
                format!("{}, holding {} of snapshots", Size(status.stored_bytes), Size(status.logical_bytes))
            };
            let mut fields = Fields::default();
            fields
                .add("pid", status.pid)
                .add("version", &status.version)
                .add("host", format!("{}, {} of memory", status.host, Size(status.host_memory_bytes)))
                .add("backend", backend.as_deref().unwrap_or("none is usable; see torpor doctor"))
                .add("stored", stored)
                .add("warm", format!("{} of {}", Size(status.warm_bytes), Size(status.warm_budget_bytes)))
                .add(
                    "pool",
                    format!(
                        "{} in {}",
                        Size(status.pool.memory_bytes),
                        output::count(status.pool.processes as usize, "waiting VMM")
                    ),
                )
                .add(
                    "standby",
                    format!(
                        "{} of {}, for {}",
                        Size(status.standby.memory_bytes),
                        Size(status.standby.budget_bytes),
                        output::count(status.standby.processes as usize, "VM")
                    ),
                );
            match &call.settings.context {
                Some(remote) => fields.add("context", format!("{}, at {}", remote.name, remote.entry.url)),
                None => fields.add("socket", call.settings.socket().display()),
            };
            for (label, port) in addresses.iter().flat_map(|all| [("listen", &all.api), ("e2b", &all.e2b)]) {
                if let Some(Listening { address, fingerprint }) = port {
                    fields.add(label, format!("{address}, with the certificate {fingerprint}"));
                }
            }
            fields.render()
        })
    }
}

#[derive(serde::Serialize)]
struct Described {
    #[serde(flatten)]
    status: crate::model::Status,
    addresses: Option<Addresses>,
}

pub(super) async fn running(settings: &Settings) -> Result<api::Client> {
    if let Some(remote) = &settings.context {
        let client = api::Client::remote(remote)?;
        return client.ping().await.map(|()| client).inspect(pass_on_warning);
    }
    match daemon::connect_existing(settings).await {
        Some(client) => {
            pass_on_warning(&client);
            Ok(client)
        }
        // This starts nothing, and says what stands in the way.
        None if settings.uses_system_service() => daemon::connect(settings).await,
        None => Err(Error::unavailable(format!("no orchestrator runs at {}", settings.socket().display()))
            .hint("torpor serve, or any verb that needs the fleet, such as torpor ls")),
    }
}

/// Have the running orchestrator read its configuration again
///
/// A bad file is refused, and the former configuration stays in force.
#[derive(Args)]
#[command(after_help = "Examples:
  $EDITOR ~/.config/torpor/config.toml && torpor reload")]
pub struct Reload {}

impl Verb for Reload {
    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        let reloaded = running(&call.settings).await?.reload().await;
        // What is wrong inside the file is a failure, and not wrong usage.
        let reloaded = reloaded.map_err(|error| Error { kind: ErrorKind::Failed, ..error })?;
        for key in &reloaded.needs_restart {
            output::warn(&format!("{key} keeps its former value until the orchestrator restarts"));
        }
        call.report(&reloaded, |reloaded| match &reloaded.file {
            Some(file) => format!("reloaded {}", text::escape(&file.to_string_lossy())),
            None => "there is no configuration file, so the defaults hold".into(),
        })
    }
}

/// Hibernate every VM, then end the orchestrator
#[derive(Args)]
#[command(after_help = "Examples:
  torpor stop && sudo reboot")]
pub struct Stop {}

impl Verb for Stop {
    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        let client = match daemon::connect_existing(&call.settings).await {
            Some(client) => {
                pass_on_warning(&client);
                client
            }
            None if may_have_vmms(&call.settings)
                || call.settings.uses_system_service()
                || call.settings.context.is_some() =>
            {
                call.connect().await?
            }
            None => return call.report(&Vec::<Vm>::new(), |_| "no orchestrator runs".into()),
        };
        let stopping = async {
            if call.settings.context.is_some() {
                return client.stop().await;
            }
            let listening = listener(&call.settings).await;
            let hibernated = client.stop().await?;
            await_release(&call.settings, listening).await.map(|()| hibernated)
        };
        let hibernated = progress::during("hibernating every VM", stopping).await?;
        call.report(&hibernated, |vms| format!("hibernated {} and stopped", output::count(vms.len(), "VM")))
    }
}

/// VMMs outlive an orchestrator that was killed, and only another one can hibernate them.
fn may_have_vmms(settings: &Settings) -> bool {
    let vms = files::entries(&settings.home.join("vms"));
    settings.remote_socket.is_none() && vms.iter().any(|(_, directory)| directory.join("vmm.log").exists())
}

/// The process that holds the socket; zero for one in another pid namespace.
pub(super) async fn listener(settings: &Settings) -> Option<i32> {
    let socket = ShortPath::new(&settings.socket()).ok()?;
    let connection = UnixStream::connect(socket.path()).await.ok()?;
    Some(connection.peer_cred().ok()?.pid().unwrap_or(0))
}

/// The lock of a home that this user cannot read, such as the system service's, counts as free.
fn is_locked(settings: &Settings) -> bool {
    let Ok(lock) = File::open(settings.lock_file()) else { return false };
    matches!(lock.try_lock_shared(), Err(TryLockError::WouldBlock))
}

/// Compares processes, since another client may start a successor at once.
async fn await_release(settings: &Settings, holder: Option<i32>) -> Result<()> {
    let released = async {
        while holder.is_some() && listener(settings).await == holder {
            tokio::time::sleep(RELEASE_POLL).await;
        }
        // It writes the last of the catalog after its socket has gone, and a backup may follow at once.
        while is_locked(settings) && listener(settings).await.is_none() {
            tokio::time::sleep(RELEASE_POLL).await;
        }
    };
    tokio::time::timeout(RELEASE_TIMEOUT, released).await.map_err(|_| {
        Error::failed("the orchestrator agreed to stop, but still holds its socket or its home")
            .safe("every VM is hibernated")
            .hint(format!("read {}", settings.log_file().display()))
    })
}
