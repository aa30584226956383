//! Verbs that change how a living VM behaves: `set`, `rename`, `hold` and `release`.

use std::process::ExitCode;

use clap::Args;

use super::table::Fields;
use super::targets::Bulk;
use super::{Invocation, Verb, inspect, output};
use crate::model::units::{Idle, Limit, Size};
use crate::model::*;

/// `show --json` has the whole log.
const CONNECTIONS_SHOWN: usize = 10;

/// The flags that `create` and `set` share.
#[derive(Args)]
pub struct Living {
    /// The main command: a shell line to start at each boot; torpor logs shows its output
    #[arg(long, value_name = "CMD")]
    pub run: Option<String>,
    /// When to start the main command again after it exits: never, on-failure or always
    #[arg(long, value_name = "WHEN")]
    pub restart: Option<Restart>,
    /// Set a variable for every command that starts in the VM; may be repeated
    #[arg(long, short, value_name = "KEY=VALUE", value_parser = text::key_value)]
    pub env: Vec<(String, String)>,
    /// A credential from the configuration, fetched into /run/torpor/credentials at each wake; may be repeated
    #[arg(long = "credential", value_name = "NAME")]
    pub credentials: Vec<Name>,
    /// Hibernate it after so long with nothing to do, such as 5m, or never. With auto it sleeps early and stands by
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true)]
    pub idle: Option<Idle>,
    /// Capture it this often while it runs, such as 10m, or never; each capture replaces the last
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true)]
    pub checkpoint_every: Option<Limit>,
    /// Lead a port of the host to one in the guest: [ADDRESS:]HOSTPORT:GUESTPORT[/probe]; may be repeated
    ///
    /// It listens on loopback unless an address is given. HOSTPORT 0 takes any free port. A connection wakes
    /// the VM and keeps it awake, except on a /probe port.
    #[arg(long, short, value_name = "HOSTPORT:GUESTPORT")]
    pub publish: Vec<PublishedPort>,
    /// Let the guest reach a host, such as pypi.org:443 or '*.debian.org:80'; may be repeated
    #[arg(long, value_name = "HOST:PORT", value_delimiter = ',')]
    pub allow: Vec<EgressRule>,
    /// Lead a loopback port in the guest to one destination; may be repeated
    #[arg(long, value_name = "GUESTPORT:HOST:PORT")]
    pub forward: Vec<Forward>,
    /// closed: only what is allowed from now on. namespace: also what its namespace allows
    #[arg(long, value_name = "MODE")]
    pub egress: Option<EgressMode>,
}

/// Flags of `create` that a living VM cannot take. They are known here so that the error can say what to do.
#[derive(Args)]
struct Fixed {
    #[arg(long, hide = true)]
    memory: Option<String>,
    #[arg(long, hide = true)]
    cpus: Option<String>,
    #[arg(long, hide = true)]
    disk: Option<String>,
    #[arg(long, hide = true)]
    image: Option<String>,
    #[arg(long, hide = true)]
    mount: Vec<String>,
    #[arg(long, hide = true)]
    namespace: Option<String>,
}

impl Fixed {
    fn refuse(self, vm: &VmRef) -> Result<()> {
        let refusal =
            |flag| Error::invalid(format!("set cannot change --{flag}")).safe("nothing was changed");
        let hardware = [
            ("memory", self.memory),
            ("cpus", self.cpus),
            ("disk", self.disk),
            ("image", self.image),
            ("mount", self.mount.into_iter().next()),
        ];
        if let Some((flag, value)) = hardware.into_iter().find_map(|(flag, value)| Some((flag, value?))) {
            return Err(
                refusal(flag).hint(format!("torpor reboot {vm} --{flag} {value}, which ends its processes"))
            );
        }
        if self.namespace.is_some() {
            return Err(
                refusal("namespace").hint("torpor create NAMESPACE/NAME, and torpor cp for its files")
            );
        }
        Ok(())
    }
}

/// Change a VM's main command, variables, credentials, network, idle time, labels or retention
///
/// It wakes nothing: a sleeping VM takes the change when it wakes. For other hardware or another image, use reboot.
#[derive(Args)]
#[command(after_help = "Examples:
  torpor set coder --allow github.com:443 --idle 15m
  torpor set coder --publish 8080:80 --label team=search
  torpor set coder --env MODEL=large --credential github --run 'python agent.py'
  torpor set coder --egress closed")]
pub struct Set {
    /// The VM to change
    #[arg(value_name = "NAME")]
    vm: VmRef,
    #[command(flatten)]
    living: Living,
    /// Stop its main command, and leave it with none
    #[arg(long, conflicts_with = "run")]
    no_run: bool,
    /// Remove a variable; may be repeated
    #[arg(long, value_name = "KEY")]
    unenv: Vec<String>,
    /// Take a credential away; may be repeated
    #[arg(long = "uncredential", value_name = "NAME")]
    uncredentials: Vec<Name>,
    /// Stop listening on a port of the host; may be repeated
    #[arg(long, value_name = "HOSTPORT")]
    unpublish: Vec<u16>,
    /// Remove an egress rule, and cut the connections that needed it; may be repeated
    #[arg(long, value_name = "HOST:PORT", value_delimiter = ',')]
    disallow: Vec<EgressRule>,
    /// Remove a forward; may be repeated
    #[arg(long, value_name = "GUESTPORT")]
    unforward: Vec<u16>,
    /// Add or change a label; may be repeated
    #[arg(long = "label", value_name = "KEY=VALUE", value_parser = text::key_value)]
    labels: Vec<(String, String)>,
    /// Remove a label; may be repeated
    #[arg(long, value_name = "KEY")]
    unlabel: Vec<String>,
    /// How long it may sleep before it expires, counted from now, such as 30d, or forever
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true)]
    retain: Option<Limit>,
    /// Check it and capture it afresh shortly before it would expire
    #[arg(long)]
    renew: bool,
    /// Stop renewing it
    #[arg(long, conflicts_with = "renew")]
    no_renew: bool,
    #[command(flatten)]
    fixed: Fixed,
}

impl Verb for Set {
    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        self.fixed.refuse(&self.vm)?;
        let request = SetRequest {
            idle: self.living.idle,
            checkpoint_every: self.living.checkpoint_every,
            publish: self.living.publish,
            unpublish: self.unpublish,
            allow: self.living.allow,
            disallow: self.disallow,
            forward: self.living.forward,
            unforward: self.unforward,
            egress: self.living.egress,
            labels: self.labels.into_iter().collect(),
            unlabel: self.unlabel,
            retain: self.retain,
            renew: if self.renew || self.no_renew { Some(self.renew) } else { None },
            env: self.living.env.into_iter().collect(),
            unenv: self.unenv,
            credentials: self.living.credentials,
            uncredentials: self.uncredentials,
            run: self.living.run,
            no_run: self.no_run,
            restart: self.living.restart,
        };
        if request == SetRequest::default() {
            return Err(Error::invalid("no setting is named").hint("torpor set --help"));
        }
        let vm = call.connect().await?.set(&self.vm, &request).await?;
        call.report(&vm, |vm| {
            let mut fields = Fields::default();
            fields.add("changed", vm.full_name()).each("warnings", &vm.warnings);
            inspect::describe_workload(&mut fields, vm);
            fields.each("labels", vm.labels.iter().map(|(key, value)| format!("{key}={value}")));
            describe(fields.add("retention", inspect::retention(vm)), vm);
            fields.render()
        })
    }
}

/// Give a VM another name
///
/// It keeps its id, processes, snapshots and namespace. Its hostname follows, and nothing is woken.
#[derive(Args)]
#[command(after_help = "Examples:
  torpor rename coder-3 reviewer")]
pub struct Rename {
    /// The VM to rename
    #[arg(value_name = "NAME")]
    vm: VmRef,
    /// Its new name
    #[arg(value_name = "NEW")]
    new: FullName,
}

impl Verb for Rename {
    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        let client = call.connect().await?;
        let former = client.vm(&self.vm).await?;
        if !self.new.namespace.is_default() && self.new.namespace != former.namespace {
            let message = format!("cannot rename {} to {}: a VM stays in its namespace", self.vm, self.new);
            return Err(Error::invalid(message).safe("no VM was changed"));
        }
        let vm = client.rename(&self.vm, &RenameRequest { name: self.new.name }).await?;
        call.report(&vm, |vm| format!("renamed {} to {}", former.full_name(), vm.full_name()))
    }
}

pub fn port(port: &PublishedPort) -> String {
    format!("{} -> {}{}", port.socket(), port.guest_port, if port.probe { " (probe)" } else { "" })
}

/// A VM's schedule and network, as `show` lists them.
pub fn describe(fields: &mut Fields, vm: &Vm) {
    let own = vm.egress.iter().map(EgressRule::to_string);
    let shared = vm.namespace_egress.iter().map(|rule| format!("{rule} (namespace)"));
    let egress: Vec<String> = own.chain(shared).collect();
    let forward = |forward: &Forward| {
        let is_shut = vm.isolated && !may_ask_for(&vm.egress, &forward.to);
        format!("{} -> {}{}", forward.guest_port, forward.to, if is_shut { " (closed)" } else { "" })
    };
    let refusal = |refused: &RefusedEgress| {
        let times = output::count(refused.count as usize, "time");
        format!(
            "{}:{}, {times}, last {} ago: {}",
            refused.host,
            refused.port,
            output::age(refused.last_at),
            refused.reason
        )
    };
    fields
        .each("held", vm.held.then(|| format!("until: torpor release {}", vm.full_name())))
        .each(
            "sandbox",
            vm.runner.iter().flat_map(|terms| crate::present::runner_terms(terms, output::moment)),
        )
        .add("idle", if vm.idle == Idle::Never { "never".into() } else { vm.idle.to_string() })
        .each("decision", &vm.idle_decision)
        .each("standby", standby(vm))
        .each("checkpoints", vm.checkpoint_every.duration().map(|_| format!("every {}", vm.checkpoint_every)))
        .each("last safe copy", vm.last_safe_at.map(output::moment))
        .each("sleeps", vm.sleeps_at.map(output::moment))
        .each("kept awake by", &vm.kept_awake_by)
        .each("wakes", vm.wakes_at.map(output::moment))
        .each("woken by", vm.woken_by)
        .each("ports", vm.ports.iter().map(port))
        .each("forwards", vm.forwards.iter().map(forward))
        .each("egress", if egress.is_empty() { vec!["closed".into()] } else { egress })
        .each("refused", vm.refused.iter().rev().map(refusal))
        .each("connections", vm.connections.iter().flatten().rev().take(CONNECTIONS_SHOWN).map(connection));
}

fn standby(vm: &Vm) -> Option<String> {
    match vm.standby_pid {
        Some(pid) => Some(format!("process {pid}, which holds {}", Size(vm.memory_bytes))),
        None => vm.no_standby_reason.as_ref().map(|reason| format!("none: {reason}")),
    }
}

fn connection(connection: &LoggedConnection) -> String {
    format!(
        "{}:{}, {} ago: {}",
        connection.host,
        connection.port,
        output::age(connection.at),
        connection.summary()
    )
}

/// Stop runaway agents: cut their network, hibernate them, and refuse wakes until release
///
/// A held VM and its snapshots do not expire.
#[derive(Args)]
#[command(after_help = "Examples:
  torpor hold billing-bot")]
pub struct Hold {
    /// The VMs to hold
    #[arg(value_name = "NAME", required_unless_present = "filter", conflicts_with = "filter")]
    vms: Vec<VmRef>,
    #[command(flatten)]
    bulk: Bulk,
}

impl Verb for Hold {
    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        let client = call.connect().await?;
        let describe =
            |vm: &Vm| format!("held {0}: nothing wakes it until torpor release {0}", vm.full_name());
        let Some(vms) = self.bulk.targets(call, &client, &self.vms, "hold", "").await? else {
            return Ok(ExitCode::SUCCESS);
        };
        call.for_each("holding", &vms, async |vm| client.hold(vm).await, describe).await
    }
}

/// Let held VMs wake again
///
/// They stay asleep until something wakes them, and then have the egress that they had.
#[derive(Args)]
#[command(after_help = "Examples:
  torpor set billing-bot --egress closed && torpor release billing-bot")]
pub struct Release {
    /// The VMs to release
    #[arg(value_name = "NAME", required_unless_present = "filter", conflicts_with = "filter")]
    vms: Vec<VmRef>,
    #[command(flatten)]
    bulk: Bulk,
}

impl Verb for Release {
    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        let client = call.connect().await?;
        let describe =
            |vm: &Vm| format!("released {}: {}, {}", vm.full_name(), vm.state, inspect::expiry(vm));
        let Some(vms) = self.bulk.targets(call, &client, &self.vms, "release", "").await? else {
            return Ok(ExitCode::SUCCESS);
        };
        call.for_each("releasing", &vms, async |vm| client.release(vm).await, describe).await
    }
}
