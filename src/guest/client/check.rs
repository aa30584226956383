//! The result of one wake check or hook, and which results hold a VM's work back.

use std::time::Duration;

use super::tame;
use crate::guest::wire;
use crate::model::Check;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CheckKind {
    /// A check that comes before the workloads are thawed, such as setting the clock.
    BeforeThaw,
    Hook,
    /// A hook whose failure is reported and holds nothing back.
    OptionalHook,
}

#[derive(Debug, Clone, PartialEq)]
pub struct CheckResult {
    pub kind: CheckKind,
    pub name: String,
    pub ok: bool,
    /// What happened, such as "exit status 3".
    pub outcome: String,
    /// The end of what a failed hook printed. It may hold anything that the guest knows.
    pub output: String,
    pub duration: Option<Duration>,
}

impl CheckResult {
    pub fn failed_before_thaw(name: String, outcome: String) -> Self {
        Self { kind: CheckKind::BeforeThaw, name, ok: false, outcome, output: String::new(), duration: None }
    }

    pub(super) fn from_agent(check: &wire::Check) -> Self {
        let duration = check.micros.map(Duration::from_micros);
        Self { ok: check.ok, duration, ..Self::failed_before_thaw(tame(&check.name), tame(&check.detail)) }
    }

    pub(super) fn from_hook(
        file_name: &str,
        status: i32,
        output: String,
        took: Duration,
        timeout: Duration,
    ) -> Self {
        let outcome = match status {
            0 => "passed".into(),
            wire::TIMED_OUT => format!("timed out after {}", humantime::format_duration(timeout)),
            _ => format!("exit status {status}"),
        };
        let ok = status == 0;
        Self {
            kind: if file_name.ends_with(".optional") { CheckKind::OptionalHook } else { CheckKind::Hook },
            name: format!("hook:{}", tame(file_name)),
            ok,
            outcome,
            output: if ok { String::new() } else { output },
            duration: Some(took),
        }
    }

    /// The result as users see it. A VM that holds credentials withholds output, which could show them.
    pub fn to_check(&self, withholds_output: bool) -> Check {
        let Self { outcome, output, .. } = self;
        let detail = if output.is_empty() {
            outcome.clone()
        } else if withholds_output {
            format!("{outcome} (its output is withheld, as this VM holds credentials)")
        } else {
            format!("{outcome}: {output}")
        };
        let duration_ms = self.duration.map(|duration| duration.as_secs_f64() * 1000.0);
        Check { name: self.name.clone(), ok: self.ok, detail, duration_ms }
    }
}

/// Finds the first failed check that must hold the VM's work back.
pub fn blocking_failure(checks: &[CheckResult]) -> Option<&CheckResult> {
    checks.iter().find(|check| !check.ok && check.kind != CheckKind::OptionalHook)
}
