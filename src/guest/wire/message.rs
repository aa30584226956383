//! The JSON payloads. Unknown fields are ignored; a field added later needs a default.
//!
//! Requests carry secrets, so they have no `Debug`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Job, JobHandle, JobSelector, ListedJob};

/// The first frame after the marker, in both directions.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
#[serde(default)]
pub struct Hello {
    pub version: u32,
    pub capabilities: Vec<String>,
    pub session: u64,
    /// How many frames this side has sent and received. The session resumes only if both sides' counts agree.
    pub sent: u64,
    pub received: u64,
    /// Set by the agent if the session's streams are intact.
    pub resumed: bool,
    /// The agent's monotonic clock. The host sends zero.
    pub uptime_ms: u64,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    Wake(Wake),
    Thaw,
    Freeze {
        patience_ms: u64,
    },
    Uptime,
    Resume(Clock),
    Configure(Settings),
    /// `Spawn`, `Attach` and `Dial` each open a stream that has the request's id.
    Spawn(Spawn),
    Attach {
        command: u64,
    },
    Dial {
        port: u16,
    },
    Signal {
        command: u64,
        signal: i32,
    },
    Resize {
        command: u64,
        rows: u16,
        columns: u16,
    },
    /// Finds the job that runs with this pid or tag, or else the latest that did.
    FindJob(JobSelector),
    /// Lists the jobs that run.
    Jobs,
    /// Opens a stream with a job's output from this offset on, or else from where its last reader stopped.
    Follow {
        command: u64,
        from: Option<u64>,
    },
    /// Opens a stream that carries input to a job, and no output.
    Feed {
        command: u64,
    },
    /// Says what the main command is to be. It is safe to repeat.
    Supervise(MainCommand),
    /// Is answered once the main command's report has another revision than `seen`, however long that takes.
    WatchMain {
        seen: Option<u64>,
    },
    Commands,
    Activity,
    Health,
    Processes,
    /// Signals any process but the agent. With `started`, only the process that started at that tick.
    Kill {
        pid: u32,
        signal: i32,
        started: Option<u64>,
    },
    Hooks(Moment),
    /// The wake hooks passed, so they need not be told of the last fork again.
    HooksPassed,
    /// Zeroes the free memory that the guest has used before. `untouched_bytes` is how much it never has.
    ClearFreeMemory {
        untouched_bytes: u64,
    },
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    Done,
    Unsupported,
    Failed(String),
    NotFound(String),
    /// The agent's monotonic clock. It also answers a request whose `Clock` had expired, which is not
    /// carried out.
    Uptime(u64),
    Woke {
        checks: Vec<Check>,
        hooks: Hooks,
    },
    Started(u64),
    Commands(Vec<CommandInfo>),
    /// Answers `FindJob`, `Follow`, and a `Spawn` of a job.
    Job(JobHandle),
    Jobs(Vec<ListedJob>),
    Main(MainReport),
    Activity(Activity),
    Health(Health),
    Processes(Processes),
    Hooks(Hooks),
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Clock {
    pub unix_ns: u64,
    /// A request that arrives after this uptime was stalled, and its time is too old to use.
    pub expires_uptime_ms: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Wake {
    pub clock: Clock,
    /// Random bytes in hexadecimal. The values of `credentials` are in hexadecimal too.
    pub entropy: String,
    pub vm_id: String,
    pub hostname: String,
    pub epoch: u64,
    pub thaw: bool,
    pub list_hooks: bool,
    pub settings: Settings,
    pub credentials: Option<BTreeMap<String, String>>,
}

#[derive(Default, Clone, Serialize, Deserialize)]
#[serde(default)]
pub struct Settings {
    pub env: BTreeMap<String, String>,
    pub forwards: Vec<u16>,
    /// The certificate, in PEM, of the authority that the guest is to trust. `None` changes nothing.
    pub authority: Option<String>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Spawn {
    pub argv: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub cwd: Option<String>,
    /// Who runs it, in place of the image's user. Only an agent with `RUNS_AS_USER` reads this.
    pub user: Option<String>,
    /// Rows and columns.
    pub pty: Option<(u16, u16)>,
    pub timeout_ms: Option<u64>,
    pub gated: bool,
    pub detached: bool,
    pub main: bool,
    /// Marks a command of Torpor's own, which runs as root, has no stdin and is never listed.
    pub internal: bool,
    /// Gives an internal command a stdin after all.
    pub takes_input: bool,
    /// What is listed in place of `argv`, which may hold a secret.
    pub listed: Option<Vec<String>>,
    /// Makes it a job. Only an agent with `RUNS_JOBS` reads this.
    pub job: Option<Job>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct MainCommand {
    /// Without it, there is to be no main command.
    pub argv: Option<Vec<String>>,
    pub restarts_after_success: bool,
    pub restarts_after_failure: bool,
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct MainReport {
    /// Rises with each change of the fields below.
    pub revision: u64,
    /// Absent while no main command has started.
    pub phase: Option<MainPhase>,
    pub restarts: u32,
    /// The status of the latest exit, and its time in milliseconds since 1970.
    pub last_exit: Option<(i32, u64)>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MainPhase {
    Running,
    Restarting,
    Exited,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Check {
    pub name: String,
    pub ok: bool,
    pub detail: String,
    #[serde(default)]
    pub micros: Option<u64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Moment {
    Wake,
    Sleep,
}

impl Moment {
    pub fn hook_directory(self) -> &'static str {
        match self {
            Self::Wake => "/etc/torpor/hooks/wake.d",
            Self::Sleep => "/etc/torpor/hooks/sleep.d",
        }
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Hooks {
    /// The hooks' file names, in the order in which they run.
    pub names: Vec<String>,
    pub forked: bool,
    pub hostname: String,
}

#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct CommandInfo {
    pub id: u64,
    /// The command line, cut short if it is long.
    pub argv: Vec<String>,
    pub started_unix_ms: u64,
    /// The exit status, which is absent while the command runs.
    pub status: Option<i32>,
    pub attached: bool,
    pub main: bool,
    pub gated: bool,
    pub pty: bool,
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Activity {
    /// CPU time that workloads have used since boot, without the agent's own.
    pub cpu_micros: u64,
    /// Running commands that someone is attached to. Following the main command's log does not count.
    pub attached_commands: u32,
    /// Tunnelled connections, in either direction.
    pub open_streams: u32,
}

#[derive(Debug, Default, Clone, Serialize, Deserialize)]
#[serde(default)]
pub struct Health {
    pub memory_available_bytes: u64,
    pub disk_bytes: u64,
    pub disk_available_bytes: u64,
    pub inodes: u64,
    pub inodes_available: u64,
    /// As in `Activity`.
    pub cpu_micros: u64,
    pub oom_kills: u64,
    pub last_oom_kill: Option<OomKill>,
    /// Whether this is the first report to count that kill.
    pub oom_kill_is_new: bool,
    /// The `some avg10` figures for CPU, memory and I/O.
    pub pressure: Option<[f32; 3]>,
}

#[derive(Debug, Default, Clone, Serialize, Deserialize)]
#[serde(default)]
pub struct OomKill {
    pub noticed_unix_ms: u64,
    pub program: Option<String>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Processes {
    /// The time over which CPU use was counted. It is zero in the first answer.
    pub window_ms: u64,
    /// Those that use the most CPU and memory, without the kernel's threads.
    pub processes: Vec<Process>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Process {
    pub pid: u32,
    pub user: String,
    pub program: String,
    pub command: String,
    /// Its CPU time within the window.
    pub cpu_ms: u64,
    pub memory_bytes: u64,
    /// In clock ticks after the boot.
    pub started: u64,
}

/// What a stream that the guest opened is for.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Service {
    Proxy,
    Forward(u16),
    Control,
    /// A connection to a name or an address. The host's first byte is `CONNECTED`, `REFUSED` or `UNREACHABLE`.
    Connect {
        host: String,
        port: u16,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Open {
    pub service: Service,
    pub gated_command: Option<u64>,
}
