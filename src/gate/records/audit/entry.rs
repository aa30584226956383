//! What the audit log accepts. Its texts are redacted by their type, and bounded as they are written.

use serde::{Deserialize, Serialize};

use crate::gate::secrets::{Redacted, Redactor};
use crate::gate::subject::CommandLine;
use crate::host;
use crate::model::{Action, AuditEntry, AuditEvent, FullName, VmId};

const LONGEST_TEXT: usize = 2 << 10;
/// An action's later entries repeat only this much of its command.
const LONGEST_REPEAT: usize = 200;

/// An entry that has no place in the chain yet.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Entry {
    /// Everything but the two texts.
    pub(super) facts: AuditEntry,
    pub command: Option<Redacted>,
    pub detail: Option<Redacted>,
}

/// A verb that does not go through the gate.
#[derive(Debug, Clone, Default)]
pub struct Operation {
    pub verb: String,
    pub vm: Option<FullName>,
    pub vm_id: Option<VmId>,
    /// What it runs in the guest.
    pub command: Vec<String>,
    /// Its other arguments, each as `name=value`.
    pub arguments: Vec<String>,
}

impl Entry {
    pub fn new(event: AuditEvent, by: Option<String>, from: Option<&str>) -> Self {
        let facts = AuditEntry {
            seq: 0,
            at: host::now(),
            event,
            by,
            namespace: None,
            vm: None,
            vm_id: None,
            action: None,
            risk: None,
            state: None,
            revision: None,
            command: None,
            exit_code: None,
            detail: None,
            verb: None,
            from: from.map(String::from),
            hidden_bytes: None,
            cut_bytes: None,
            dropped: None,
            previous: String::new(),
            hash: String::new(),
        };
        Self { facts, command: None, detail: None }
    }

    pub fn about_vm(mut self, name: FullName, id: Option<VmId>) -> Self {
        self.facts.namespace = Some(name.namespace);
        self.facts.vm = Some(name.name);
        self.facts.vm_id = id;
        self
    }

    pub fn about_action(mut self, action: &Action, exit_code: Option<i32>) -> Self {
        self.facts.action = Some(action.id.clone());
        self.facts.risk = Some(action.risk);
        self.facts.state = Some(action.state);
        self.facts.revision = Some(action.revision);
        self.facts.exit_code = exit_code;
        self.about_vm(action.vm_name(), Some(action.vm_id.clone()))
    }

    pub fn about_operation(mut self, operation: &Operation, redactor: &Redactor) -> Self {
        self.facts.verb = Some(operation.verb.clone());
        if !operation.command.is_empty() {
            self.command = Some(CommandLine::from(operation.command.clone()).redacted(redactor));
        }
        if !operation.arguments.is_empty() {
            self.detail = Some(redactor.words(&operation.arguments));
        }
        match &operation.vm {
            Some(name) => self.about_vm(name.clone(), operation.vm_id.clone()),
            None => self,
        }
    }

    pub fn with_detail(self, detail: Redacted) -> Self {
        Self { detail: Some(detail), ..self }
    }

    pub fn into_bounded(self) -> AuditEntry {
        let mut entry = self.facts;
        let is_first = matches!(
            entry.event,
            AuditEvent::Requested | AuditEvent::CompensationStarted | AuditEvent::Operation
        );
        let mut hidden_bytes = 0;
        let mut cut_bytes = 0;
        let mut bound = |text: Redacted, limit: usize| {
            let (kept, cut) = text.bounded(limit);
            hidden_bytes += text.hidden_bytes();
            cut_bytes += cut;
            kept
        };
        entry.command =
            self.command.map(|command| bound(command, if is_first { LONGEST_TEXT } else { LONGEST_REPEAT }));
        entry.detail = self.detail.map(|detail| bound(detail, LONGEST_TEXT));
        entry.hidden_bytes = (hidden_bytes > 0).then_some(hidden_bytes);
        entry.cut_bytes = (cut_bytes > 0).then_some(cut_bytes);
        entry
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_command_keeps_both_its_ends_and_counts_what_was_cut_and_hidden() {
        let line = format!("TOKEN=abc echo {}; reboot", "x".repeat(60_000));
        let operation = Operation { verb: "exec".into(), command: vec![line], ..Operation::default() };
        let entry =
            Entry::new(AuditEvent::Operation, None, None).about_operation(&operation, &Redactor::default());
        let entry = entry.into_bounded();
        let command = entry.command.unwrap();
        assert!(
            command.starts_with("TOKEN=[redacted] echo")
                && command.ends_with("; reboot")
                && command.len() < 2100
        );
        assert_eq!(entry.hidden_bytes, Some(3));
        assert!(entry.cut_bytes > Some(57_000));
    }
}
