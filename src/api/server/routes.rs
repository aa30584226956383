//! Every route, with the permission that it needs and what it is aimed at.
//!
//! To add one, write its handler and add one entry here:
//! `post(PATH, PERMISSION, TARGET, handler, "What it does")`. `guard` checks the entry before the handler
//! runs, so a handler checks nothing. The OpenAPI document and the test of roles follow this table, and
//! take the types from the handler's signature: those in `Body`, `Query` and `Json` derive `JsonSchema`.
//! A handler that needs to know who calls takes a `Caller`.

use super::route::Target::{Action, Host, List, NamespaceInBody, Scoped, Vm};
use super::route::{BeforeRepair, Route, delete, get, post};
use super::{actions, agents, commands, events, files, openapi, service, tokens, vms};
use crate::model::AuditEntry;
use crate::model::Event;
use crate::model::Permission::{Cancel, Connect, Decide, Operate, View, Work};

#[rustfmt::skip]
pub fn table() -> Vec<Route> {
    vec![
        get("/v1/health", Connect, Scoped, vms::health, "Tell whether an orchestrator answers"),
        get("/v1/openapi.json", View, Scoped, openapi::serve, "Describe this API"),
        get("/v1/status", View, Scoped, vms::status, "Describe the orchestrator"),
        get("/v1/events", View, Scoped, events::stream, "Follow every change").answers::<Event>(events::MEDIA_TYPE),
        get("/v1/usage", View, Scoped, agents::usage, "Report what VMs and namespaces have used, and its cost"),
        post("/v1/stop", Operate, Host, vms::stop, "Hibernate every VM and end the orchestrator")
            .before_repair(BeforeRepair::EndsOrchestrator),
        post("/v1/reload", Operate, Host, service::reload, "Read the configuration file again"),
        get("/v1/metrics", View, Host, service::metrics, "Read the Prometheus metrics"),

        get("/v1/caller", View, Scoped, tokens::caller, "Tell the caller its name and roles"),
        get("/v1/tokens", Operate, Host, tokens::list, "List tokens"),
        post("/v1/tokens", Operate, Host, tokens::create, "Create a token"),
        delete("/v1/tokens/{token}", Operate, Host, tokens::revoke, "Revoke a token"),

        get("/v1/vms", View, List, vms::list, "List VMs"),
        post("/v1/vms", Work, NamespaceInBody, vms::create, "Create a VM")
            .others_set_only(&["name", "namespace", "image", "memory", "cpus", "disk", "retain", "renew", "labels", "idle"]),
        get("/v1/vms/{vm}", View, Vm, vms::show, "Describe a VM"),
        delete("/v1/vms/{vm}", Operate, Vm, vms::remove, "Remove a VM"),
        post("/v1/purge", Operate, Host, vms::purge, "Delete many VMs for good"),
        post("/v1/vms/{vm}/hibernate", Work, Vm, vms::hibernate, "Put a VM to sleep"),
        post("/v1/vms/{vm}/restore", Work, Vm, vms::restore, "Wake a VM, or roll it back").others_set_only(&[]),
        post("/v1/vms/{vm}/fork", Work, Vm, vms::fork, "Fork a VM")
            .others_set_only(&["count", "prefix", "hibernated", "snapshot"]),
        post("/v1/vms/{vm}/retain", Operate, Vm, vms::retain, "Set how long a sleeping VM is kept"),
        post("/v1/vms/{vm}/set", Operate, Vm, vms::set, "Change a VM's settings"),
        post("/v1/vms/{vm}/hold", Decide, Vm, vms::hold, "Cut a VM off, hibernate it and refuse wakes"),
        post("/v1/vms/{vm}/release", Operate, Vm, vms::release, "Let a held VM wake again"),
        post("/v1/vms/{vm}/recover", Operate, Vm, vms::recover, "Bring back an expired or removed VM"),
        post("/v1/vms/{vm}/reboot", Operate, Vm, vms::reboot, "Boot a VM's files afresh"),
        get("/v1/vms/{vm}/logs", View, Vm, vms::logs, "Read the end of a guest's console"),
        get("/v1/vms/{vm}/logs/follow", View, Vm, agents::follow_logs, "Follow a guest's console").answers::<String>(agents::RAW),
        post("/v1/vms/{vm}/recheck", Work, Vm, agents::recheck, "Run a VM's wake checks again"),
        post("/v1/vms/{vm}/unblock", Operate, Vm, agents::unblock, "Override a failed wake check"),
        post("/v1/vms/{vm}/race", Operate, Vm, agents::race, "Try a command in many forks and keep the best"),

        get("/v1/vms/{vm}/file", Work, Vm, files::read, "Read part of a guest's file, if the policy rates that low"),
        post("/v1/vms/{vm}/commands", Operate, Vm, commands::start, "Start a command"),
        post("/v1/vms/{vm}/commands/detached", Operate, Vm, commands::start_detached, "Start a command and leave it running"),
        get("/v1/vms/{vm}/commands", Operate, Vm, commands::list, "List a guest's commands"),
        post("/v1/vms/{vm}/commands/{command}/attach", Operate, Vm, commands::attach, "Attach to a command"),
        post("/v1/vms/{vm}/commands/{command}/control", Operate, Vm, commands::control, "Signal or resize a command"),

        get("/v1/snapshots", View, List, vms::snapshots, "List snapshots"),
        get("/v1/vms/{vm}/snapshots", View, Vm, vms::snapshots_of, "List a VM's snapshots"),
        post("/v1/vms/{vm}/snapshots", Work, Vm, vms::snapshot, "Take a snapshot"),
        post("/v1/vms/{vm}/workspace/snapshots", Work, Vm, actions::snapshot_workspace, "Take a workspace snapshot"),
        get("/v1/archive", Operate, Host, vms::archived, "List the VMs in the archive"),
        post("/v1/adopt", Operate, Host, vms::adopt, "Take a VM over from the archive"),
        post("/v1/prune", Operate, Host, vms::prune, "Delete snapshots and reclaim space"),
        post("/v1/verify", Operate, Host, vms::verify, "Check all stored data"),

        post("/v1/vms/{vm}/actions", Work, Vm, actions::submit, "Ask the gate to run a command"),
        get("/v1/actions", View, List, actions::list, "List actions"),
        get("/v1/actions/{action}", View, Action, actions::show, "Describe an action"),
        post("/v1/actions/{action}/approve", Decide, Action, actions::approve, "Approve an action"),
        post("/v1/actions/{action}/deny", Decide, Action, actions::deny, "Deny an action"),
        post("/v1/actions/{action}/cancel", Cancel, Action, actions::cancel, "Stop an action before it runs"),
        post("/v1/actions/{action}/compensate", Decide, Action, actions::compensate, "Run an action's compensating command"),
        post("/v1/actions/{action}/renew", Decide, Action, actions::renew, "Keep an action's evidence for longer"),
        post("/v1/classify", View, NamespaceInBody, actions::classify, "Rate a command without running it"),
        get("/v1/audit", View, Host, actions::audit, "Export the audit log").answers::<AuditEntry>(events::MEDIA_TYPE),
    ]
}
