//! Opens a home: lists every VM, takes over the guests that still run, and clears what a crash left.

use std::collections::HashSet;
use std::sync::Arc;

use crate::fleet::events::RESTORES_SHOWN;
use crate::fleet::record::VmRecord;
use crate::fleet::registry::VmChange;
use crate::fleet::request::Request;
use crate::fleet::services::Services;
use crate::fleet::shared::Shared;
use crate::fleet::vm::take_over;
use crate::host::files;
use crate::model::{Context, Result, VmId};
use crate::runtime::{self, Process};

/// What the catalog held, beside what is now in the registry.
#[derive(Default)]
struct Loaded {
    running: Vec<Arc<VmRecord>>,
    with_ports: Vec<Arc<VmRecord>>,
    temporary: Vec<VmId>,
    has_unreadable: bool,
}

/// While the catalog is behind the store, this lists its VMs and touches nothing.
pub async fn open(services: &Arc<Services>) -> Result<()> {
    let shared = &services.shared;
    let catalog = &shared.store.catalog;
    files::create_private_dir(&shared.vms_directory())?;
    let loaded = load(shared)?;
    shared.bus.recall(catalog.restores(RESTORES_SHOWN as u32)?);
    if shared.store.health().is_err() {
        return services.meters.load(|_| false);
    }
    shared.clock.save(catalog);
    if loaded.has_unreadable {
        services.housekeeper.forbid_collection();
    }
    if !loaded.temporary.is_empty() {
        // Their processes and files are then cleared with whatever else no VM owns.
        catalog.commit(|transaction| loaded.temporary.iter().try_for_each(|id| transaction.delete_vm(id)))?;
        tracing::info!(
            "deleted {} temporary forks, which unfinished work left behind",
            loaded.temporary.len()
        );
    }

    // If a process cannot be looked for, the start fails. Taking it for gone would fail a living VM.
    let mut running = Vec::new();
    for record in loaded.running {
        let found = record.lifecycle.process().map(Process::find).transpose();
        let process = found.with_context(|| format!("cannot take over {}", record.full_name()))?.flatten();
        running.push((record, process));
    }
    if !loaded.has_unreadable {
        end_strays(shared, running.iter().filter_map(|(_, process)| process.as_ref())).await?;
    }
    let alive = running.iter().filter(|(_, process)| process.is_some());
    let alive: HashSet<VmId> = alive.map(|(record, _)| record.id.clone()).collect();
    services.meters.load(|id| alive.contains(id))?;
    for (record, process) in running {
        take_over(services, record, process).await?;
    }
    for record in loaded.with_ports {
        services.ports.publish(&record, Default::default());
    }
    for namespace in shared.store.namespaces() {
        services.housekeeper.note_garbage(&namespace);
    }
    services.housekeeper.ask();
    Ok(())
}

fn load(shared: &Shared) -> Result<Loaded> {
    let mut loaded = Loaded::default();
    let mut errors = Vec::new();
    let unreadable = shared.store.catalog.load_vms(|row, snapshots| {
        let id = row.id.clone();
        if row.temporary.is_some() {
            loaded.temporary.push(id);
            return;
        }
        let record = match VmRecord::from_row(row) {
            Ok(record) => record,
            Err(error) => {
                return errors.push((id.clone(), error.context(format!("the record of {id} is damaged"))));
            }
        };
        let record = Arc::new(record);
        if record.lifecycle.process().is_some() {
            loaded.running.push(record.clone());
        }
        if !record.network.ports.is_empty() {
            loaded.with_ports.push(record.clone());
        }
        shared.registry.load(&id, VmChange { record: Some(record), snapshots, ..VmChange::default() });
    })?;
    errors.extend(unreadable.into_iter().map(|vm| (vm.id, vm.error)));
    for (_, error) in &errors {
        tracing::error!("{error}; try: torpor repair");
    }
    loaded.has_unreadable = !errors.is_empty();
    shared.unreadable.get_or_init(|| errors.into_iter().map(|(id, _)| id).collect());
    Ok(loaded)
}

/// Ends the processes of this home that no VM owns.
async fn end_strays(shared: &Shared, owned: impl Iterator<Item = &Process>) -> Result<()> {
    let owned: HashSet<u32> = owned.map(Process::pid).collect();
    for stray in runtime::strays(&shared.vms_directory())? {
        if !owned.contains(&stray.pid()) {
            tracing::info!("ending the VMM with pid {}, which unfinished work left behind", stray.pid());
            stray.kill().await;
        }
    }
    Ok(())
}

/// This runs in the background, so that no amount of leftovers delays a start.
pub async fn clear_leftovers(services: Arc<Services>) {
    let shared = &services.shared;
    for (name, directory) in files::entries(&shared.vms_directory()) {
        let Some(id) = VmId::parse(&name) else { continue };
        if shared.registry.record(&id).is_ok() {
            let Ok(permit) = shared.lifetime.begin_work() else { return };
            // The VM may be busy for long, and nothing here needs the outcome.
            drop(shared.router.send(&id, Request::ClearDirectory, permit));
        } else if services.housekeeper.may_collect() {
            tokio::task::block_in_place(|| files::discard(&directory));
        }
    }
}
