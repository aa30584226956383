//! Every route, with the permission that it needs and what it is aimed at.
//!
//! To add one, write its handler and add one entry here:
//! `post(PATH, PERMISSION, TARGET, handler, "What it does")`. `guard` checks the entry before the handler
//! runs, so a handler checks nothing. The OpenAPI document and the test of roles follow this table, and
//! take the types from the handler's signature: those in `Body`, `Query` and `Json` derive `JsonSchema`.
//! A handler that needs to know who calls takes a `Caller`, or an `Actor` to learn from where too. A route
//! that changes something also says how it is audited.

use super::route::Target::{Action, Host, List, NamespaceInBody, Scoped, Vm};
use super::route::{BeforeRepair, Route, delete, get, post};
use super::{actions, agents, commands, events, files, images, observe, openapi, service, ssh, tokens, vms};
use crate::model::Permission::{Cancel, Connect, Decide, Operate, View, Work};
use crate::model::{AuditEntry, Event, OutputPiece};

#[rustfmt::skip]
pub fn table() -> Vec<Route> {
    vec![
        get("/v1/health", Connect, Scoped, vms::health, "Tell whether an orchestrator answers"),
        get("/v1/openapi.json", View, Scoped, openapi::serve, "Describe this API"),
        get("/v1/status", View, Scoped, vms::status, "Describe the orchestrator"),
        get("/v1/events", View, Scoped, events::stream, "Follow every change").answers::<Event>(events::MEDIA_TYPE),
        get("/v1/usage", View, Scoped, agents::usage, "Report what VMs and namespaces have used, and its cost"),
        get("/v1/disk", View, Host, observe::disk, "Account for the home's disk space"),
        get("/v1/timeline", View, Scoped, observe::timeline, "Read what has happened"),
        get("/v1/graphs", View, Scoped, observe::host_graphs, "Read the host's measurements and slowest wakes"),
        post("/v1/stop", Operate, Host, vms::stop, "Hibernate every VM and end the orchestrator").audited_as("stop")
            .before_repair(BeforeRepair::EndsOrchestrator),
        post("/v1/reload", Operate, Host, service::reload, "Read the configuration file again").audited_as("reload"),
        get("/v1/addresses", View, Scoped, service::addresses, "Tell where other machines reach this host"),
        get("/v1/metrics", View, Host, service::metrics, "Read the Prometheus metrics"),

        get("/v1/caller", View, Scoped, tokens::caller, "Tell the caller its name and roles"),
        get("/v1/tokens", Operate, Host, tokens::list, "List tokens"),
        post("/v1/tokens", Operate, Host, tokens::create, "Create a token").audited_as("token create"),
        delete("/v1/tokens/{token}", Operate, Host, tokens::revoke, "Revoke a token").audited_as("token revoke"),

        get("/v1/vms", View, List, vms::list, "List VMs"),
        post("/v1/vms", Work, NamespaceInBody, vms::create, "Create a VM").open_to_runners().audited_as("create")
            .others_set_only(&["name", "namespace", "image", "mounts", "memory", "cpus", "disk", "retain", "renew", "labels", "idle"]),
        get("/v1/vms/{vm}", View, Vm, vms::show, "Describe a VM"),
        delete("/v1/vms/{vm}", Work, Vm, vms::remove, "Remove a VM").open_to_runners().audited_as("rm").others_only_on_own_forks(),
        post("/v1/purge", Operate, Host, vms::purge, "Delete many VMs for good").audited_as("rm"),
        post("/v1/vms/{vm}/hibernate", Work, Vm, vms::hibernate, "Put a VM to sleep").open_to_runners().audited_as("hibernate"),
        post("/v1/vms/{vm}/restore", Work, Vm, vms::restore, "Wake a VM, or roll it back").open_to_runners().audited_as("restore").others_set_only(&[]),
        post("/v1/vms/{vm}/fork", Work, Vm, vms::fork, "Fork a VM").open_to_runners().audited_as("fork")
            .others_set_only(&["count", "prefix", "first_number", "name", "hibernated", "snapshot"]),
        post("/v1/vms/{vm}/retain", Operate, Vm, vms::retain, "Set how long a sleeping VM is kept").audited_as("retain"),
        post("/v1/vms/{vm}/set", Operate, Vm, vms::set, "Change a VM's settings").audited_as("set"),
        post("/v1/vms/{vm}/rename", Operate, Vm, vms::rename, "Give a VM another name").audited_as("rename"),
        post("/v1/vms/{vm}/hold", Decide, Vm, vms::hold, "Cut a VM off, hibernate it and refuse wakes").audited_as("hold"),
        post("/v1/vms/{vm}/release", Operate, Vm, vms::release, "Let a held VM wake again").audited_as("release"),
        post("/v1/vms/{vm}/recover", Operate, Vm, vms::recover, "Bring back an expired or removed VM").audited_as("recover"),
        post("/v1/vms/{vm}/reboot", Operate, Vm, vms::reboot, "Boot a VM's files afresh").audited_as("reboot"),
        post("/v1/vms/{vm}/commit", Operate, Vm, vms::commit_image, "Make an image from a VM's files").audited_as("image commit"),
        get("/v1/vms/{vm}/logs", View, Vm, vms::logs, "Read the end of a guest's console"),
        get("/v1/vms/{vm}/logs/follow", View, Vm, agents::follow_logs, "Follow a guest's console").answers::<String>(agents::RAW),
        get("/v1/vms/{vm}/graphs", View, Vm, observe::vm_graphs, "Read a VM's measurements"),
        get("/v1/vms/{vm}/processes", View, Vm, observe::processes, "List a running guest's processes"),
        post("/v1/vms/{vm}/kill", Operate, Vm, observe::kill, "Signal a process in a running guest").audited_as("kill"),
        post("/v1/vms/{vm}/recheck", Work, Vm, agents::recheck, "Run a VM's wake checks again").audited_as("recheck"),
        post("/v1/vms/{vm}/unblock", Operate, Vm, agents::unblock, "Override a failed wake check").audited_as("unblock"),
        post("/v1/vms/{vm}/race", Work, Vm, agents::race, "Try a command in many forks and keep the best").audited_as("race")
            .others_set_only(&["count", "argv", "judge", "cwd", "timeout_ms", "prefix", "first"]),

        get("/v1/vms/{vm}/file", Work, Vm, files::read, "Read part of a guest's file, if the policy rates that low").audited_as("read file"),
        post("/v1/vms/{vm}/commands", Operate, Vm, commands::start, "Start a command").open_to_runners().audited_as("exec"),
        post("/v1/vms/{vm}/commands/detached", Operate, Vm, commands::start_detached, "Start a command and leave it running").open_to_runners().audited_as("exec"),
        get("/v1/vms/{vm}/commands", Operate, Vm, commands::list, "List a guest's commands").open_to_runners(),
        post("/v1/vms/{vm}/commands/{command}/attach", Operate, Vm, commands::attach, "Attach to a command").open_to_runners().audited_as("attach"),
        post("/v1/vms/{vm}/commands/{command}/control", Operate, Vm, commands::control, "Signal or resize a command").open_to_runners().audited_as("signal"),
        post("/v1/vms/{vm}/ssh", Operate, Vm, ssh::open, "Open an SSH session").audited_as("ssh"),

        get("/v1/snapshots", View, List, vms::snapshots, "List snapshots"),
        get("/v1/vms/{vm}/snapshots", View, Vm, vms::snapshots_of, "List a VM's snapshots"),
        post("/v1/vms/{vm}/snapshots", Work, Vm, vms::snapshot, "Take a snapshot").open_to_runners().audited_as("snapshot"),
        post("/v1/vms/{vm}/workspace/snapshots", Work, Vm, actions::snapshot_workspace, "Take a workspace snapshot").audited_as("snapshot workspace"),
        get("/v1/images", View, Scoped, images::list, "List images"),
        post("/v1/images", Operate, Host, images::import, "Import an uploaded archive, or a registry's image").upload_audited_as("image import"),
        post("/v1/images/{image}/share", Operate, Host, images::share, "Let every namespace use an image").audited_as("image share"),
        delete("/v1/images/{image}", Operate, Host, images::remove, "Remove an image").audited_as("image rm"),

        get("/v1/archive", Operate, Host, vms::archived, "List the VMs in the archive"),
        post("/v1/adopt", Operate, Host, vms::adopt, "Take a VM over from the archive").audited_as("adopt"),
        post("/v1/prune", Operate, Host, vms::prune, "Delete snapshots and reclaim space").audited_as("prune"),
        post("/v1/verify", Operate, Host, vms::verify, "Check all stored data").audited_as("verify"),

        post("/v1/vms/{vm}/actions", Work, Vm, actions::submit, "Ask the gate to run a command").audited_by_gate(),
        get("/v1/actions", View, List, actions::list, "List actions").filters_itself(),
        get("/v1/actions/{action}", View, Action, actions::show, "Describe an action"),
        get("/v1/actions/{action}/output", View, Action, actions::output, "Follow an action's output").answers::<OutputPiece>(events::MEDIA_TYPE),
        get("/v1/actions/{action}/script", Decide, Action, actions::script, "Read a script that an action would run").audited_as("read script"),
        post("/v1/actions/{action}/amend", Decide, Action, actions::amend, "Put an edited action in this one's place").audited_by_gate(),
        post("/v1/actions/{action}/approve", Decide, Action, actions::approve, "Approve an action").audited_by_gate(),
        post("/v1/actions/{action}/deny", Decide, Action, actions::deny, "Deny an action").audited_by_gate(),
        post("/v1/actions/{action}/cancel", Cancel, Action, actions::cancel, "Withdraw an action, or stop it").audited_by_gate(),
        post("/v1/actions/{action}/compensate", Decide, Action, actions::compensate, "Run an action's compensating command").audited_by_gate(),
        post("/v1/actions/{action}/renew", Decide, Action, actions::renew, "Keep an action's evidence for longer").audited_by_gate(),
        post("/v1/classify", View, NamespaceInBody, actions::classify, "Rate a command without running it"),
        get("/v1/audit", View, Host, actions::audit, "Export the audit log").answers::<AuditEntry>(events::MEDIA_TYPE),
        post("/v1/audit/drop", Operate, Host, actions::drop_audit_entries, "Delete the audit log's oldest entries").audited_by_gate(),
    ]
}

#[cfg(test)]
mod tests {
    use super::super::route::Audit;
    use super::*;

    #[test]
    fn every_route_that_can_change_something_is_audited() {
        let unaudited =
            table().into_iter().filter(|route| route.method != "GET" && route.rule.audit == Audit::Never);
        assert_eq!(Vec::from_iter(unaudited.map(|route| route.path)), ["/v1/classify"]);
    }
}
