//! Prometheus metrics. Gauges are read from the fleet at each scrape, so none can drift from what `ls` shows.

pub mod port;
mod totals;

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;

use prometheus_client::encoding::text::encode_registry;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use self::totals::{NamespaceTotals, VmTotals};
use super::server::Services;
use crate::host::{facts, files};
use crate::model::{Action, ActionState, Error, Health, Name, Pressure, Result, Timestamp, Vm, VmState};

type Labels = Vec<(&'static str, String)>;

/// Renders the metrics in the text format that every version of Prometheus and `promtool` reads.
pub fn render(api: &Services) -> Result<String> {
    let mut page = Page(Registry::with_prefix("torpor"));
    tokio::task::block_in_place(|| {
        let vms = VmTotals::of(api.fleet.vms(false));
        page.vms(&vms.namespaces);
        page.safety(&vms.at_risk);
        page.health(&vms.watched);
        page.actions(&api.gate.open_and_recent(0)?);
        page.host(api)
    })?;
    let tally = api.fleet.bus.tally.clone();
    page.0.register(
        "restore_duration_seconds",
        "From a wake's request until its checks ended",
        tally.restores,
    );
    page.0.register("failures", "Operations that failed for no fault of their caller's", tally.failures);
    let mut text = String::new();
    encode_registry(&mut text, &page.0).map_err(|error| Error::failed(error.to_string()))?;
    // That format differs from OpenMetrics in describing a counter by its full name.
    Ok(text.replace(" torpor_failures ", " torpor_failures_total "))
}

struct Page(Registry);

impl Page {
    fn gauge(&mut self, name: &str, help: &str, value: u64) {
        let gauge = Gauge::<u64, AtomicU64>::default();
        gauge.set(value);
        self.0.register(name, help, gauge);
    }

    fn gauges(&mut self, name: &str, help: &str, values: impl IntoIterator<Item = (Labels, u64)>) {
        let family = Family::<Labels, Gauge<u64, AtomicU64>>::default();
        for (labels, value) in values {
            family.get_or_create(&labels).inc_by(value);
        }
        self.0.register(name, help, family);
    }

    /// The earliest time in each namespace that has one.
    fn earliest<'a>(&mut self, name: &str, help: &str, times: impl Iterator<Item = (&'a Name, Timestamp)>) {
        let mut earliest = BTreeMap::<&Name, Timestamp>::new();
        for (namespace, at) in times {
            earliest.entry(namespace).and_modify(|time| *time = at.min(*time)).or_insert(at);
        }
        self.gauges(name, help, earliest.into_iter().map(|(namespace, at)| (of(namespace), seconds(at))));
    }

    fn vms(&mut self, namespaces: &BTreeMap<Name, NamespaceTotals>) {
        let by_state = namespaces.iter().flat_map(|(namespace, totals)| {
            let states = VmState::ALL.iter().filter(|state| **state != VmState::Removed);
            states.map(|state| (in_state(namespace, state), totals.by_state.get(state).copied().unwrap_or(0)))
        });
        self.gauges("vms", "VMs by state", by_state);

        let mut each = |name, help, figure: fn(&NamespaceTotals) -> Option<u64>| {
            let figures =
                namespaces.iter().filter_map(|(namespace, totals)| Some((of(namespace), figure(totals)?)));
            self.gauges(name, help, figures);
        };
        each("vms_blocked", "VMs that take no work, after a failed wake check", |totals| {
            Some(totals.blocked)
        });
        each("memory_bytes", "Host memory that running VMs use", |totals| Some(totals.memory_bytes));
        each("vms_on_standby", "Sleeping VMs that have a standby process", |totals| Some(totals.on_standby));
        each("standby_memory_bytes", "Host memory that standby processes use", |totals| {
            Some(totals.standby_bytes)
        });
        each("released_memory_bytes", "Host memory that sleeping VMs gave back", |totals| {
            Some(totals.released_bytes)
        });
        each("snapshot_bytes", "The VMs' shares of the chunk store", |totals| Some(totals.stored_bytes));
        each("next_expiry_timestamp_seconds", "When the next sleeping VM expires", |totals| {
            totals.next_expiry.map(seconds)
        });
        each("next_deletion_timestamp_seconds", "When the next expired VM is deleted for good", |totals| {
            totals.next_deletion.map(seconds)
        });
    }

    /// Only VMs with work at risk have a series, so a large fleet that sleeps costs Prometheus nothing.
    fn safety(&mut self, at_risk: &[Vm]) {
        self.gauges(
            "vm_last_safe_timestamp_seconds",
            "Up to when a VM's work is in a safe copy, or else when it was created",
            at_risk.iter().map(|vm| (named(vm), seconds(vm.last_safe_at.unwrap_or(vm.created_at)))),
        );
        self.gauges(
            "vm_checkpoint_interval_seconds",
            "How often a VM should be captured",
            at_risk.iter().filter_map(|vm| Some((named(vm), vm.checkpoint_every.duration()?.as_secs()))),
        );
    }

    fn health(&mut self, vms: &[Vm]) {
        let reports = || vms.iter().filter_map(|vm| Some((vm, vm.health.as_deref()?)));
        let running = || reports().filter(|(vm, _)| vm.pid.is_some());
        self.gauges(
            "guest_memory_used_bytes",
            "Memory in use inside a running guest",
            running().map(|(vm, health)| (named(vm), health.memory_used_bytes)),
        );
        let mut each = |name, help, figure: fn(&Health) -> Option<u64>| {
            self.gauges(name, help, reports().filter_map(|(vm, health)| Some((named(vm), figure(health)?))));
        };
        each("guest_memory_bytes", "A guest's memory size", |health| Some(health.memory_bytes));
        each("guest_disk_used_bytes", "Disk in use inside a guest", |health| Some(health.disk_used_bytes));
        each("guest_disk_bytes", "The size of a guest's filesystem", |health| Some(health.disk_bytes));
        each("guest_inodes_used", "Inodes in use inside a guest", |health| Some(health.inodes_used));
        each("guest_inodes", "The inodes of a guest's filesystem", |health| Some(health.inodes));
        each("guest_oom_kills", "Processes that a guest's kernel has killed since it booted", |health| {
            Some(health.oom_kills)
        });
        each(
            "guest_last_oom_kill_timestamp_seconds",
            "When a guest's kernel last killed for lack of memory, or 0 if it never has",
            |health| Some(health.last_oom_kill.as_ref().map_or(0, |kill| seconds(kill.at))),
        );

        let pressure = Family::<Labels, Gauge<f64, AtomicU64>>::default();
        for (vm, health) in reports() {
            let Some(Pressure { cpu, memory, io }) = health.pressure else { continue };
            for (resource, percent) in [("cpu", cpu), ("memory", memory), ("io", io)] {
                let labels = [named(vm), vec![("resource", resource.into())]].concat();
                pressure.get_or_create(&labels).set(f64::from(percent) / 100.0);
            }
        }
        self.0.register(
            "guest_pressure_ratio",
            "The part of the time in which a guest's processes waited",
            pressure,
        );

        let mains = || vms.iter().filter_map(|vm| Some((named(vm), vm.main?)));
        self.gauges(
            "guest_main_command_crashed",
            "1 if a guest's main command has failed and does not run",
            mains().map(|(labels, main)| (labels, main.has_crashed().into())),
        );
        self.gauges(
            "guest_main_command_restarts",
            "How often a guest's main command has been started again",
            mains().map(|(labels, main)| (labels, main.restarts.into())),
        );
    }

    fn actions(&mut self, open: &[Action]) {
        let by_state = open.iter().map(|action| (in_state(&action.namespace, action.state), 1));
        self.gauges("open_actions", "Actions that have not ended, by state", by_state);
        let pending = open.iter().filter(|action| action.state == ActionState::Pending);
        self.earliest(
            "oldest_pending_approval_timestamp_seconds",
            "When the oldest action that awaits approval was asked for",
            pending.map(|action| (&action.namespace, action.created_at)),
        );
    }

    fn host(&mut self, Services { fleet, reloader, .. }: &Services) -> Result<()> {
        let status = fleet.status();
        let memory = facts::memory()?;
        let build = vec![
            ("version", status.version),
            ("backend", status.backend.map_or("none", |backend| backend.as_str()).into()),
            ("accelerator", status.accelerator.map_or("none", |accelerator| accelerator.as_str()).into()),
        ];
        self.gauges("build_info", "Torpor's version, and what new VMs run on", [(build, 1)]);
        for (name, help, value) in [
            ("store_bytes", "The chunk store's size on disk", status.stored_bytes),
            ("store_logical_bytes", "What all snapshots would take as flat files", status.logical_bytes),
            ("warm_bytes", "The warm cache's size on disk", status.warm_bytes),
            ("warm_budget_bytes", "The most that the warm cache may take", status.warm_budget_bytes),
            ("pool_memory_bytes", "Held by the VMMs that wait for a wake", status.pool.memory_bytes),
            ("standby_budget_bytes", "The most that standby processes may hold", status.standby.budget_bytes),
            ("disk_free_bytes", "Free space where the home is", files::free_bytes(&fleet.settings().home)?),
            ("host_memory_bytes", "The host's memory", memory.total),
            ("host_available_memory_bytes", "Host memory that new work can have", memory.available),
            (
                "config_last_reload_successful",
                "0 if the latest reload was refused",
                (!reloader.has_failed()).into(),
            ),
        ] {
            self.gauge(name, help, value);
        }
        let mut queues = fleet.store.catalog.oldest_deliveries()?;
        queues.retain(|(receiver, _)| fleet.settings().config.webhooks.contains_key(receiver));
        self.gauges(
            "oldest_webhook_timestamp_seconds",
            "When a receiver's oldest undelivered message was queued",
            queues.into_iter().map(|(receiver, at)| (vec![("receiver", receiver.to_string())], seconds(at))),
        );
        Ok(())
    }
}

fn of(namespace: &Name) -> Labels {
    vec![("namespace", namespace.to_string())]
}

fn named(vm: &Vm) -> Labels {
    [of(&vm.namespace), vec![("vm", vm.name.to_string())]].concat()
}

fn in_state(namespace: &Name, state: impl ToString) -> Labels {
    [of(namespace), vec![("state", state.to_string())]].concat()
}

fn seconds(at: Timestamp) -> u64 {
    at.millis() / 1000
}
