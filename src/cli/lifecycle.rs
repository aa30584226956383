//! Verbs that make VMs and change their state: `create`, `hibernate`, `restore`, `fork` and `reboot`.

use std::process::ExitCode;

use clap::{Args, value_parser};

use super::ids::{SnapshotArgument, optional_snapshot};
use super::progress::{self, Progress};
use super::targets::Bulk;
use super::{Invocation, Verb, inspect, output, settings};
use crate::api::Events;
use crate::model::units::{Limit, Size};
use crate::model::{self, BackendChoice, Capability, *};

#[derive(Args)]
struct Hardware {
    /// The guest's memory, such as 256MiB
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    memory: Option<Size>,
    /// How many virtual CPUs it has
    #[arg(long, value_name = "N", value_parser = value_parser!(u8).range(1..), allow_hyphen_values = true)]
    cpus: Option<u8>,
    /// Its writable disk, such as 4GiB; only what it writes takes space
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    disk: Option<Size>,
    /// Attach an image read-only at a path in the guest; may be repeated
    #[arg(long = "mount", value_name = "IMAGE:/PATH")]
    mounts: Vec<Mount>,
}

/// Create a VM and boot it
///
/// What is not given comes from [defaults] in the configuration. The first create on a host also
/// fetches and builds what guests need.
#[derive(Args)]
#[command(after_help = "Examples:
  torpor create coder
  torpor create research/crawler --memory 1GiB --cpus 2 --retain 90d --label team=search")]
pub struct Create {
    /// NAME or NAMESPACE/NAME
    name: FullName,
    /// The image to boot
    #[arg(long)]
    image: Option<Name>,
    /// What runs it: auto, firecracker, qemu, or gvisor, which is quick without KVM but is not a VM
    #[arg(long)]
    backend: Option<BackendChoice>,
    #[command(flatten)]
    hardware: Hardware,
    #[command(flatten)]
    living: settings::Living,
    /// How long it may sleep before it expires, such as 30d, or forever
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true)]
    retain: Option<Limit>,
    /// Check it and capture it afresh shortly before it would expire
    #[arg(long)]
    renew: bool,
    /// The namespace to create it in
    #[arg(long)]
    namespace: Option<Name>,
    /// A label to find it by; may be repeated
    #[arg(long = "label", value_name = "KEY=VALUE", value_parser = text::key_value)]
    labels: Vec<(String, String)>,
}

impl Verb for Create {
    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        let namespace = self.namespace.unwrap_or_else(|| self.name.namespace.clone());
        if !self.name.namespace.is_default() && namespace != self.name.namespace {
            return Err(Error::invalid(format!("{} is not in the namespace {namespace}", self.name))
                .hint("either NAMESPACE/NAME or --namespace"));
        }
        let progress = Progress::spinner(&format!("creating {}", self.name));
        let Hardware { memory, cpus, disk, mounts } = self.hardware;
        let request = CreateRequest {
            id: None,
            runner: None,
            name: self.name.name,
            namespace,
            image: self.image,
            backend: self.backend,
            mounts,
            idle: self.living.idle,
            checkpoint_every: self.living.checkpoint_every,
            publish: self.living.publish,
            allow: self.living.allow,
            forward: self.living.forward,
            egress: self.living.egress,
            run: self.living.run,
            restart: self.living.restart,
            env: self.living.env.into_iter().collect(),
            credentials: self.living.credentials,
            memory,
            cpus,
            disk,
            retain: self.retain,
            renew: self.renew,
            labels: self.labels.into_iter().collect(),
        };
        let client = call.connect().await?;
        let changes = client.changes().await?;
        let vm = tokio::select! {
            created = client.create(&request) => created?,
            never = show_progress(changes, &request, &progress) => match never {},
        };
        drop(progress);
        let ports: String = vm.ports.iter().map(|port| format!("\n  {}", settings::port(port))).collect();
        let is_fragile = !vm.backend.has(Capability::Reboot) && vm.checkpoint_every == Limit::Never;
        let caution = if is_fragile {
            "\n  a crash would lose all that it wrote since its last snapshot; --checkpoint-every bounds that"
        } else {
            ""
        };
        call.report(&vm, |vm| {
            format!("created {}: {}{ports}{caution}", vm.full_name(), inspect::hardware(vm))
        })
    }
}

/// Passes on what concerns the whole host or the VM being created.
async fn show_progress(
    mut changes: Events,
    of: &CreateRequest,
    progress: &Progress,
) -> std::convert::Infallible {
    let mut id = None;
    while let Ok(event) = changes.next().await {
        match event.change {
            Change::Vm(vm) if vm.name == of.name && vm.namespace == of.namespace => id = Some(vm.id),
            Change::Progress(notice) if notice.vm_id.is_none() || notice.vm_id == id => {
                progress.note(&text::escape(&notice.message));
            }
            _ => {}
        }
    }
    std::future::pending().await
}

/// Put VMs to sleep, keeping their processes, memory and disk
#[derive(Args)]
#[command(after_help = "Examples:
  torpor hibernate coder
  torpor hibernate --standby coder
  torpor hibernate --cold report-8 report-9
  torpor hibernate --filter 'label:team=search cpu<5' --yes")]
pub struct Hibernate {
    /// The VMs to hibernate
    #[arg(value_name = "NAME", required_unless_present = "filter", conflicts_with = "filter")]
    vms: Vec<VmRef>,
    #[command(flatten)]
    bulk: Bulk,
    /// Also drop the warm copy: less disk, and a slower wake
    #[arg(long)]
    cold: bool,
    /// Move it to the archive, and keep nothing of it on this host
    #[arg(long)]
    archive: bool,
    /// Also keep a paused process that has loaded it: a little memory, and the quickest wake
    #[arg(long, conflicts_with_all = ["cold", "archive"])]
    standby: bool,
}

impl Verb for Hibernate {
    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        let client = call.connect().await?;
        let request = HibernateRequest { cold: self.cold, archive: self.archive, standby: self.standby };
        let describe = |vm: &Vm| {
            let stored =
                if vm.tier == Some(model::Tier::Archive) { vm.archived_bytes } else { vm.stored_bytes };
            let tier = match vm.standby_pid {
                Some(_) => format!("on standby in {}", Size(vm.memory_bytes)),
                None => output::or_absent(vm.tier),
            };
            let stored = Size(stored);
            format!("hibernated {}: {tier}, {stored} stored, {}", vm.full_name(), inspect::expiry(vm))
        };
        let warnings = std::cell::RefCell::new(Vec::new());
        let hibernate = async |vm: &VmRef| {
            let vm = client.hibernate(vm, &request).await?;
            if self.standby
                && let Some(reason) = &vm.no_standby_reason
            {
                warnings.borrow_mut().push(format!("{} sleeps without standby: {reason}", vm.full_name()));
            }
            Ok(vm)
        };
        let Some(vms) = self.bulk.targets(call, &client, &self.vms, "hibernate", "").await? else {
            return Ok(ExitCode::SUCCESS);
        };
        let status = call.for_each("hibernating", &vms, hibernate, describe).await?;
        warnings.borrow().iter().for_each(|warning| output::warn(warning));
        Ok(status)
    }
}

/// Wake VMs, or roll one back to a snapshot
#[derive(Args)]
#[command(after_help = "Examples:
  torpor restore coder
  torpor restore coder --snapshot snap-3f9a1c07b2e4")]
pub struct Restore {
    /// The VMs to wake
    #[arg(value_name = "NAME", required_unless_present = "filter", conflicts_with = "filter")]
    vms: Vec<VmRef>,
    #[command(flatten)]
    bulk: Bulk,
    /// Roll back to this snapshot, keeping a snapshot of what it replaces
    #[arg(long, value_name = "ID", conflicts_with = "filter")]
    snapshot: Option<SnapshotArgument>,
}

impl Verb for Restore {
    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        if self.snapshot.is_some() && self.vms.len() > 1 {
            return Err(Error::invalid("--snapshot rolls back one VM, and several are named")
                .hint("torpor restore NAME --snapshot ID"));
        }
        let client = call.connect().await?;
        let Some(vms) = self.bulk.targets(call, &client, &self.vms, "wake", "").await? else {
            return Ok(ExitCode::SUCCESS);
        };
        let request = RestoreRequest { snapshot: optional_snapshot(&client, self.snapshot).await? };
        let refusals = std::cell::RefCell::new(Vec::new());
        let warnings = std::cell::RefCell::new(Vec::new());
        let restore = async |vm: &VmRef| {
            let wake = client.restore(vm, &request).await?;
            refusals.borrow_mut().extend(super::checks::refusal(&wake));
            warnings.borrow_mut().extend(wake.warnings.clone());
            Ok(wake)
        };
        let status = call.for_each("restoring", &vms, restore, describe_wake).await?;
        warnings.borrow().iter().for_each(|warning| output::warn(warning));
        refusals.borrow().iter().for_each(|refusal| output::note(refusal.report()));
        Ok(if refusals.take().is_empty() { status } else { super::succeeded_if(false) })
    }
}

fn describe_wake(wake: &model::Restore) -> String {
    let vm = wake.full_name();
    let failed = wake.checks.iter().filter(|check| !check.ok);
    let failed = failed.map(|check| format!("\n  {}", text::escape(&inspect::check(check))));
    if !wake.already_running {
        format!("restored {vm} in {}{}", inspect::latency(wake), failed.collect::<String>())
    } else if wake.blocked.is_none() {
        format!("{vm} is already running")
    } else {
        format!("{vm} is already running{}", failed.collect::<String>())
    }
}

/// Copy a VM, with its processes and memory, into new VMs
#[derive(Args)]
#[command(after_help = "Examples:
  torpor fork coder --count 3                    Make coder-1, coder-2 and coder-3
  torpor fork coder --prefix spare --hibernated  Make spare-1, asleep
  torpor fork coder --as reviewer                Make one child with exactly that name")]
pub struct Fork {
    /// The parent, running or hibernated
    #[arg(value_name = "NAME")]
    vm: VmRef,
    /// How many children to make
    #[arg(long, value_name = "N", default_value_t = 1, allow_hyphen_values = true)]
    #[arg(value_parser = value_parser!(u32).range(1..=i64::from(MAX_FORKS_AT_ONCE)))]
    count: u32,
    /// Name the children PREFIX-1, PREFIX-2, ... [default: the parent's name]
    #[arg(long)]
    prefix: Option<Name>,
    /// Make one child with exactly this name
    #[arg(long = "as", visible_alias = "name", value_name = "NEW", conflicts_with = "prefix")]
    name: Option<Name>,
    /// Leave the children asleep
    #[arg(long)]
    hibernated: bool,
    /// Give the children the parent's egress. Without it they have none, so they cannot repeat its side effects
    #[arg(long)]
    inherit_egress: bool,
    /// Fork this snapshot of the parent, not its present state
    #[arg(long, value_name = "ID")]
    snapshot: Option<SnapshotArgument>,
}

impl Verb for Fork {
    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        let Self { vm, count, prefix, name, hibernated, inherit_egress, snapshot } = self;
        let client = call.connect().await?;
        let snapshot = optional_snapshot(&client, snapshot).await?;
        let request = ForkRequest {
            first_number: None,
            runner: None,
            count: Some(count),
            prefix,
            name,
            hibernated,
            inherit_egress,
            snapshot,
            owner: None,
        };
        let children = progress::during(&format!("forking {vm}"), client.fork(&vm, &request)).await?;
        call.report(&children, |children| inspect::vm_table(children))
    }
}

/// Boot a VM afresh from its disk, perhaps with other hardware or another image
///
/// Its processes end. A snapshot of the VM as it was is kept, to roll back to.
#[derive(Args)]
#[command(after_help = "Examples:
  torpor reboot coder --memory 1GiB
  torpor reboot coder --image python     Move to that image as it is now, with /workspace")]
pub struct Reboot {
    /// The VM to reboot
    #[arg(value_name = "NAME")]
    vm: VmRef,
    /// Boot this snapshot's disk, not the present one
    #[arg(long, value_name = "ID")]
    snapshot: Option<SnapshotArgument>,
    /// Boot this image. The VM keeps its settings and /workspace, and its other files only in the snapshot
    #[arg(long)]
    image: Option<Name>,
    #[command(flatten)]
    hardware: Hardware,
    /// Remove the mount on this path; may be repeated
    #[arg(long, value_name = "PATH")]
    unmount: Vec<String>,
}

impl Verb for Reboot {
    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        let Hardware { memory, cpus, disk, mounts } = self.hardware;
        let client = call.connect().await?;
        let unmount = self.unmount.iter().map(|path| tidy_mount_path(path)).collect();
        let snapshot = optional_snapshot(&client, self.snapshot).await?;
        let request = RebootRequest { snapshot, image: self.image, mounts, unmount, memory, cpus, disk };
        let vm =
            progress::during(&format!("rebooting {}", self.vm), client.reboot(&self.vm, &request)).await?;
        call.report(&vm, |vm| format!("rebooted {}: {}", vm.full_name(), inspect::hardware(vm)))
    }
}
