//! `create`: checks the request, prepares a machine, lists the VM, and has its actor start the guest.

use std::sync::Arc;

use crate::fleet::capacity::quota;
use crate::fleet::commit::Changes;
use crate::fleet::credentials::{self, Recipient};
use crate::fleet::lifetime::WorkPermit;
use crate::fleet::record::{Lifecycle, VmRecord};
use crate::fleet::request::{Outcome, Request};
use crate::fleet::services::Services;
use crate::fleet::vm::{check_labels, check_sizes};
use crate::host;
use crate::model::idle::{self, Schedule};
use crate::model::{
    CreateRequest, Error, Name, Network, Result, SetRequest, VmId, Workload, check_checkpoint_interval,
    check_mounts, retention,
};
use crate::runtime::BaseImage;

pub async fn create(services: &Services, request: CreateRequest) -> Result<VmId> {
    let shared = &services.shared;
    shared.store.health()?;
    let permit = shared.lifetime.begin_work()?;
    let settings = shared.settings();
    let config = &settings.config;
    let defaults = &config.defaults;

    let backend = config.backends.choose(&request.namespace, request.backend, config.backend)?;
    let image = request.image.unwrap_or_default();
    let disk = request.disk.unwrap_or(defaults.disk);
    let memory = request.memory.unwrap_or(defaults.memory);
    let named = |name: &Name| BaseImage::Named { namespace: request.namespace.clone(), name: name.clone() };
    let mut machine = check_sizes(named(&image), memory, request.cpus.unwrap_or(defaults.cpus), disk)?;
    check_mounts(&request.mounts)?;
    machine.mounts = request.mounts.iter().map(|mount| (mount.clone(), named(&mount.image))).collect();
    let retain = retention::check(request.retain.unwrap_or(defaults.retain), &config.retention)?;
    check_labels(&request.labels)?;
    quota::check_storage(shared, &request.namespace)?;
    quota::check_disk(config, &request.namespace, disk)?;
    let schedule = Schedule::new(idle::check(request.idle.unwrap_or(defaults.idle))?);
    let checkpoint_every =
        check_checkpoint_interval(request.checkpoint_every.unwrap_or(defaults.checkpoint_every))?;
    let network = Network::default().changed(&SetRequest {
        publish: request.publish,
        allow: request.allow,
        forward: request.forward,
        egress: request.egress,
        ..SetRequest::default()
    })?;
    let workload = Workload {
        run: request.run,
        restart: request.restart.unwrap_or_default(),
        env: request.env,
        credentials: request.credentials,
    };
    workload.check()?;
    let recipient = Recipient { namespace: &request.namespace, vm: Some(&request.name) };
    credentials::check(&settings, recipient, &workload.credentials)?;

    let artifacts = services.housekeeper.use_artifacts();
    let id = request.id.unwrap_or_else(|| VmId::from_random(host::random()));
    if shared.registry.record(&id).is_ok() || shared.is_unreadable(&id) {
        return Err(
            Error::conflict(format!("a VM with the id {id} already exists")).safe("it was not touched")
        );
    }
    let record = VmRecord {
        id: id.clone(),
        name: request.name,
        namespace: request.namespace,
        lifecycle: Lifecycle::New,
        machine: Arc::new(services.prepare_machine(backend, &machine).await?),
        since: shared.clock.now(),
        image,
        parent: None,
        forked_by: None,
        runner: request.runner,
        epoch: 0,
        retain,
        renew: request.renew,
        schedule,
        checkpoint_every,
        network,
        labels: request.labels,
        created_at: host::now(),
        longest_absence_seconds: None,
        absences: Default::default(),
        health: None,
        last_wake: None,
        workload,
        owes_start: false,
        main: None,
        temporary: None,
        archive: None,
        failover: false,
        renewal_error: None,
    };
    let created = begin(services, record, Request::Create, permit)
        .map_err(|error| error.hint("another name, or torpor ls"))?;
    drop(artifacts);
    created.await?;
    Ok(id)
}

/// Lists a new VM, and sends its actor the request that brings it to life. All others wait for that one.
pub(super) fn begin(
    services: &Services,
    record: VmRecord,
    request: Request,
    permit: WorkPermit,
) -> Result<impl Future<Output = Result<Outcome>> + use<>> {
    let shared = &services.shared;
    let (id, name) = (record.id.clone(), record.full_name());
    let check_quota = |present| quota::check_vms(&shared.settings().config, &name.namespace, present, 1);
    let _reserved = shared.registry.reserve_name(name.clone(), &id, 1, check_quota)?;
    let record = Arc::new(VmRecord { lifecycle: Lifecycle::New, ..record });
    services.committer.apply(Changes { vms: vec![record], ..Changes::default() });
    Ok(shared.router.send(&id, request, permit))
}
