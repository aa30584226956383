//! Chooses the audit entries that also belong in the timeline, and words them for it.
//!
//! The fleet notes what happens to VMs itself. These are the things that only the audit log hears of.

use crate::model::{AuditEntry, AuditEvent, EventType, Risk, TimelineEntry};

pub fn entry_for(audited: &AuditEntry) -> Option<TimelineEntry> {
    let (kind, message) = match audited.event {
        AuditEvent::Operation => describe_operation(audited)?,
        AuditEvent::OperationFailed => {
            describe_operation(audited)?;
            (EventType::Refusal, audited.detail.clone()?)
        }
        AuditEvent::PolicyChanged => (EventType::Settings, "the policy has changed".into()),
        AuditEvent::CatalogRepaired => (EventType::Orchestrator, "the catalog was repaired".into()),
        _ => describe_action(audited)?,
    };
    Some(TimelineEntry {
        id: 0,
        at: audited.at,
        vm: audited.vm.clone(),
        namespace: audited.namespace.clone(),
        vm_id: audited.vm_id.clone(),
        kind,
        by: audited.by.clone(),
        message,
    })
}

/// An operation is audited before it is carried out. If it then fails, a refusal follows it.
fn describe_operation(audited: &AuditEntry) -> Option<(EventType, String)> {
    let verb = audited.verb.as_deref()?;
    let with_arguments =
        format!("{verb} {}", audited.detail.as_deref().unwrap_or_default()).trim_end().to_owned();
    match verb {
        "set" | "retain" | "unblock" | "reload" | "prune" => Some((EventType::Settings, with_arguments)),
        _ if verb.starts_with("token ") || verb.starts_with("image ") => {
            Some((EventType::Settings, with_arguments))
        }
        "kill" => Some((EventType::Access, with_arguments)),
        "shell" => Some((EventType::Access, "opened a shell".into())),
        "ssh" => Some((EventType::Access, "opened an SSH session".into())),
        "stop" => Some((EventType::Orchestrator, "asked the orchestrator to stop".into())),
        _ => None,
    }
}

fn describe_action(audited: &AuditEntry) -> Option<(EventType, String)> {
    let id = audited.action.as_ref()?;
    let (kind, step) = match audited.event {
        AuditEvent::Pending => (EventType::Approval, format!("{id} waits for approval")),
        AuditEvent::Approved => (EventType::Approval, format!("approved {id}")),
        AuditEvent::Amended => (EventType::Approval, format!("amended {id}")),
        AuditEvent::Cancelled => (EventType::Approval, format!("cancelled {id}")),
        AuditEvent::Expired => (EventType::Approval, format!("{id} lapsed")),
        AuditEvent::Denied => (EventType::Refusal, format!("denied {id}")),
        AuditEvent::Ended if audited.risk >= Some(Risk::High) => {
            (EventType::Approval, format!("{id} ended as {}", audited.state?))
        }
        _ => return None,
    };
    match &audited.command {
        Some(command) => Some((kind, format!("{step}: {command}"))),
        None => Some((kind, step)),
    }
}
