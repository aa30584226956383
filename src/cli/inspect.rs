//! Verbs that look at VMs and wake none (`ls`, `show`, `logs`), and the wording of a VM's details.

use std::collections::HashSet;
use std::process::ExitCode;

use clap::Args;

use super::output::{self, or_absent};
use super::table::{Fields, table};
use super::targets::waiting_vms;
use super::{Invocation, Verb};
use crate::model::filter::Filter;
use crate::model::trouble::{self, TroubleKind};
use crate::model::units::{self, Limit, Size};
use crate::model::vm_filter::{self, SavedView, Subject, VmFilter, VmOrder};
use crate::model::{
    Capability, Check, MainState, MainStatus, Name, Restore, Result, Timestamp, Vm, VmRef, VmState, text,
};

/// List VMs
#[derive(Args)]
#[command(
    visible_alias = "list",
    after_help = "Examples:
  torpor ls --state hibernated --label team=search
  torpor ls --filter 'expires<12h or disk>90%' --sort expires
  torpor ls --json | jq -r '.[].name'"
)]
pub struct Ls {
    /// Only those in this namespace
    #[arg(long)]
    namespace: Option<Name>,
    /// Only those in this state, such as running, hibernated, expired or failed; may be repeated
    #[arg(long = "state", value_name = "STATE", value_delimiter = ',')]
    states: Vec<VmState>,
    /// Only those with this label; may be repeated
    #[arg(long = "label", value_name = "KEY[=VALUE]")]
    labels: Vec<String>,
    /// Also those that were removed and can still be recovered
    #[arg(long)]
    removed: bool,
    /// Only those that pass this filter, such as 'expires<12h', 'cpu>50 or disk>90%' or 'trouble:any'
    #[arg(long, value_name = "TERMS", allow_hyphen_values = true)]
    filter: Option<VmFilter>,
    /// Sort by this column or filter key, such as cpu, memory, disk, stored, expires or trouble
    #[arg(long, value_name = "COLUMN")]
    sort: Option<VmOrder>,
    /// Reverse the order
    #[arg(long)]
    reverse: bool,
    /// Take the filter and the order from [views.NAME] in the configuration
    #[arg(long, value_name = "NAME")]
    view: Option<String>,
}

impl Ls {
    fn wants(&self, vm: &Vm) -> bool {
        let has_label = |label: &String| match label.split_once('=') {
            Some((key, value)) => vm.labels.get(key).is_some_and(|actual| actual == value),
            None => vm.labels.contains_key(label),
        };
        self.namespace.as_ref().is_none_or(|namespace| *namespace == vm.namespace)
            && (self.states.is_empty() || self.states.contains(&vm.state))
            && self.labels.iter().all(has_label)
    }
}

impl Verb for Ls {
    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        let view = match &self.view {
            Some(name) => vm_filter::find_view(&call.settings.config.views, name)?.clone(),
            None => SavedView::default(),
        };
        let filters = [view.filter.parsed, self.filter.clone().unwrap_or_default().parsed];
        let with_removed = self.removed
            || self.states.contains(&VmState::Removed)
            || filters.iter().any(vm_filter::asks_for_removed);
        let client = call.connect().await?;
        let mut vms = client.vms(with_removed).await?;
        let when_empty = if vms.is_empty() {
            "There are no VMs. Make one with: torpor create NAME"
        } else {
            "No VM matches. List them all with: torpor ls"
        };
        let waiting =
            if filters.iter().all(Filter::is_empty) { HashSet::new() } else { waiting_vms(&client).await? };
        let now = crate::host::now();
        vms.retain(|vm| {
            let subject = Subject { vm, is_waiting: waiting.contains(&vm.id), now };
            self.wants(vm) && filters.iter().all(|filter| filter.matches(|key| subject.value(key)))
        });
        match self.sort.or(view.sort) {
            Some(order) => vms.sort_by(|a, b| {
                let [a, b] = [a, b].map(|vm| Subject { vm, is_waiting: false, now });
                order.compare(&a, &b)
            }),
            None => vms.sort_by(|a, b| {
                (a.state == VmState::Removed)
                    .cmp(&(b.state == VmState::Removed))
                    .then_with(|| vm_filter::by_name(a, b))
            }),
        }
        if self.reverse {
            vms.reverse();
        }
        call.list(&vms, when_empty, vm_table)
    }
}

pub fn vm_table(vms: &[Vm]) -> String {
    let now = crate::host::now();
    let rows = vms.iter().map(|vm| {
        let expires_in = match (vm.deletes_at, &vm.pinned, vm.expires_at) {
            (Some(at), ..) => format!("deleted in {}", output::time_left(at)),
            _ if vm.held => "held".into(),
            (_, Some(_), _) => "pinned".into(),
            _ if vm.retain == Limit::Never => "never".into(),
            (.., at) => or_absent(at.map(output::time_left)),
        };
        [
            vm.full_name().to_string(),
            state(vm),
            vm.node.clone().unwrap_or_default(),
            if vm.standby_pid.is_some() { "standby".into() } else { or_absent(vm.tier) },
            or_absent(vm.pid.or(vm.standby_pid).map(|_| Size(vm.memory_bytes))),
            Size(vm.stored_bytes).to_string(),
            expires_in,
            or_absent(vm.last_wake.as_ref().map(latency)),
            or_absent(vm.parent.as_ref()),
            or_absent(vm.cpu_percent.map(|percent| format!("{percent:.0}%"))),
            vm.backend.to_string(),
            or_absent(brief_troubles(vm, now)),
        ]
    });
    let node = if vms.iter().any(|vm| vm.node.is_some()) { "NODE" } else { "" };
    table(
        [
            "NAME",
            "STATE",
            node,
            "TIER",
            "MEMORY",
            "STORED",
            "EXPIRES IN",
            "LAST WAKE",
            "PARENT",
            "CPU",
            "BACKEND",
            "TROUBLE",
        ],
        rows,
    )
}

/// The VM's state, with any trouble that its main command is in.
fn state(vm: &Vm) -> String {
    let state = if vm.blocked.is_some() { "blocked" } else { vm.state.as_str() };
    match vm.main {
        Some(MainStatus { state: main, restarts, last_exit: Some(exit) }) if exit.status != 0 => match main {
            MainState::Running => format!("{state} ({})", output::count(restarts as usize, "restart")),
            MainState::Restarting => format!("{state} (exit {}, restarting)", exit.status),
            MainState::Exited => format!("{state} (exit {})", exit.status),
        },
        _ => state.into(),
    }
}

/// Show all that is known about a VM
#[derive(Args)]
#[command(after_help = "Examples:
  torpor show coder --json | jq .state")]
pub struct Show {
    /// The VM to show
    #[arg(value_name = "NAME")]
    vm: VmRef,
}

impl Verb for Show {
    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        call.report(&call.connect().await?.vm(&self.vm).await?, details)
    }
}

fn details(vm: &Vm) -> String {
    let absence = vm.longest_absence_seconds.map(std::time::Duration::from_secs);
    // These three have lines of their own.
    let is_told = |kind| matches!(kind, TroubleKind::Failed | TroubleKind::Blocked | TroubleKind::Warning);
    let troubles = trouble::troubles(vm, crate::host::now()).filter(|trouble| !is_told(trouble.kind));
    let mut fields = Fields::default();
    fields
        .add("name", vm.full_name())
        .add("id", &vm.id)
        .add("state", vm.state)
        .each("node", &vm.node)
        .each("failover", vm.failover.then_some("on"))
        .each("reason", &vm.reason)
        .each("warnings", &vm.warnings)
        .each("trouble", troubles.map(|trouble| trouble.cause))
        .each("tier", vm.tier)
        .each("parent", &vm.parent)
        .add("image", with_replacement(vm, &vm.image, "image", &vm.image))
        .each("mounts", vm.mounts.iter().map(|mount| with_replacement(vm, &mount.image, "mount", mount)));
    describe_workload(&mut fields, vm);
    fields
        .add("hardware", hardware(vm))
        .each("lacks", vm.backend.lacks().iter().map(|lacked| format!("{lacked}: {}", lacked.consequence())))
        .each("pid", vm.pid)
        .each(
            "memory in use",
            vm.pid.map(|_| format!("{} of the host's, with its VMM", Size(vm.memory_bytes))),
        )
        .each("memory released", (vm.released_bytes > 0).then_some(Size(vm.released_bytes)))
        .each("cpu", vm.cpu_percent.map(|percent| format!("{percent:.0}%")));
    describe_health(&mut fields, vm);
    fields
        .add("stored", Size(vm.stored_bytes))
        .each("archived", (vm.archived_bytes > 0).then_some(Size(vm.archived_bytes)))
        .each("safe until", if vm.is_safe { None } else { vm.last_safe_at.map(output::moment) })
        .each("snapshot", &vm.snapshot)
        .each("labels", vm.labels.iter().map(|(key, value)| format!("{key}={value}")))
        .add("created", output::moment(vm.created_at))
        .each("slept", vm.slept_at.map(output::moment))
        .each(
            "usual sleep",
            vm.usual_absence_seconds.map(std::time::Duration::from_secs).map(units::countdown),
        )
        .each("longest sleep", absence.map(units::countdown))
        .add("retention", retention(vm))
        .each("pinned", &vm.pinned)
        .each("expiry", vm.expires_at.map(output::moment))
        .each("deletion", vm.deletes_at.map(output::moment));
    super::settings::describe(&mut fields, vm);
    if let Some(wake) = &vm.last_wake {
        let phases = wake.phases.named().map(|(phase, millis)| format!("{phase} {millis:.0}"));
        fields
            .add("last wake", format!("{}, {} ago", latency(wake), output::age(wake.at)))
            .add("wake phases", format!("{} ms", phases.join(", ")))
            .each("wake checks", wake.checks.iter().map(check));
    }
    fields.render()
}

fn describe_health(fields: &mut Fields, vm: &Vm) {
    let Some(health) = &vm.health else { return };
    let of = |used, size, percent: f64| format!("{} of {} ({percent:.0}%)", Size(used), Size(size));
    fields
        .each("guest as of", vm.pid.is_none().then(|| output::moment(health.at)))
        .add("guest memory", of(health.memory_used_bytes, health.memory_bytes, health.memory_percent()))
        .add("guest disk", of(health.disk_used_bytes, health.disk_bytes, health.disk_percent()))
        .each("pressure", health.pressure)
        .add("OOM kills", health.oom_kills);
}

/// Gives `value`, and if its image has been replaced, the flag of `reboot` that takes the new one.
fn with_replacement(vm: &Vm, image: &Name, flag: &str, value: impl std::fmt::Display) -> String {
    if vm.replaced_images.contains(image) && !vm.backend.has(Capability::Reboot) {
        format!("{value}, which has been replaced")
    } else if vm.replaced_images.contains(image) {
        format!(
            "{value}, which has been replaced; for the new one: torpor reboot {} --{flag} {value}",
            vm.full_name()
        )
    } else {
        value.to_string()
    }
}

pub fn describe_workload(fields: &mut Fields, vm: &Vm) {
    fields
        .each("runs", &vm.run)
        .each("restart", vm.run.as_ref().map(|_| vm.restart))
        .each("main command", vm.main.map(|main| main.describe(|at| format!("{} ago", output::age(at)))))
        .each("variables", &vm.variables)
        .each("credentials", &vm.credentials);
}

/// Print the end of a guest's console, where its --run command also writes
#[derive(Args)]
#[command(after_help = "Examples:
  torpor logs coder | tail")]
pub struct Logs {
    /// The VM whose console to print
    #[arg(value_name = "NAME")]
    vm: VmRef,
    /// Go on printing, through sleeps and wakes; this never wakes the VM or keeps it awake
    #[arg(long, short)]
    follow: bool,
}

impl Verb for Logs {
    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        if self.follow {
            return super::commands::follow_logs(call, &self.vm).await;
        }
        let log = call.connect().await?.logs(&self.vm).await?;
        if call.json {
            output::print_json(&serde_json::json!({ "log": log }))?;
        } else if log.is_empty() {
            output::note(format!("The console of {} is empty.", self.vm));
        } else {
            output::write_guest_text(std::io::stdout(), &log)?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

pub fn hardware(vm: &Vm) -> String {
    let memory = Size(vm.memory_limit_bytes);
    let disk = Size(vm.disk_bytes);
    let cpus = output::count(vm.cpus.into(), "CPU");
    format!("{memory} memory, {cpus}, {disk} disk, on {}/{}", vm.backend, vm.accelerator)
}

pub fn retention(vm: &Vm) -> String {
    format!("{}{}", vm.retain, if vm.renew { ", renewed automatically" } else { "" })
}

pub fn expiry(vm: &Vm) -> String {
    match vm.expires_at {
        _ if vm.pinned.is_some() => "pinned".into(),
        Some(at) => format!("expires in {}", output::time_left(at)),
        None if vm.retain == Limit::Never => "never expires".into(),
        None => "counted from when it next sleeps".into(),
    }
}

pub fn latency(wake: &Restore) -> String {
    format!("{:.0} ms {}", wake.latency_ms, wake.temperature)
}

/// Holds the guest's own words, unescaped.
pub fn check(check: &Check) -> String {
    let took = check.duration_ms.map(|millis| format!(" ({millis:.0} ms)")).unwrap_or_default();
    format!("{} {}: {}{took}", check.name, if check.ok { "ok" } else { "FAILED" }, check.detail)
}

fn brief_troubles(vm: &Vm, now: Timestamp) -> Option<String> {
    let briefs = Vec::from_iter(trouble::troubles(vm, now).map(|trouble| trouble.brief));
    if briefs.is_empty() {
        return None;
    }
    Some(text::shorten(&briefs.join("; "), 60).into_owned())
}
