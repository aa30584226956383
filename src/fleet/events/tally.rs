//! Counts what has happened since the orchestrator started, for metrics that no reading of the present gives.

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::Histogram;

use crate::model::lifecycle::Verb;
use crate::model::{Error, ErrorKind, Restore, Temperature};

/// The bounds of the latency histogram, in seconds. One lies at the target for a wake.
const BUCKETS: [f64; 13] = [0.025, 0.05, 0.1, 0.15, 0.25, 0.5, 0.75, 1.0, 2.5, 5.0, 10.0, 30.0, 120.0];
const OPERATIONS: [(Verb, &str); 7] = [
    (Verb::Hibernate, "hibernate"),
    (Verb::Restore, "restore"),
    (Verb::Rollback, "rollback"),
    (Verb::Snapshot, "snapshot"),
    (Verb::Fork, "fork"),
    (Verb::Reboot, "reboot"),
    (Verb::Remove, "remove"),
];
/// The kinds of error that are counted. The others are a caller's own mistakes.
const KINDS: [ErrorKind; 4] =
    [ErrorKind::Exhausted, ErrorKind::Damaged, ErrorKind::Unavailable, ErrorKind::Failed];

type Labels<const N: usize> = [(&'static str, &'static str); N];

#[derive(Clone)]
pub struct Tally {
    pub restores: Family<Labels<1>, Histogram>,
    pub failures: Family<Labels<2>, Counter>,
}

/// Every series starts at zero, or Prometheus would see no increase at the first failure.
impl Default for Tally {
    fn default() -> Self {
        let restores = Family::<_, Histogram>::new_with_constructor(|| Histogram::new(BUCKETS));
        let tally = Self { restores, failures: Family::default() };
        for &temperature in Temperature::ALL {
            tally.latencies(temperature);
        }
        for (_, operation) in OPERATIONS {
            for kind in KINDS {
                tally.counter(operation, kind);
            }
        }
        tally
    }
}

impl Tally {
    fn latencies(&self, temperature: Temperature) -> Histogram {
        self.restores.get_or_create_owned(&[("temperature", temperature.as_str())])
    }

    fn counter(&self, operation: &'static str, kind: ErrorKind) -> Counter {
        self.failures.get_or_create_owned(&[("operation", operation), ("kind", kind.as_str())])
    }

    pub(super) fn restored(&self, restore: &Restore) {
        self.latencies(restore.temperature).observe(restore.latency_ms / 1000.0);
    }

    /// Returns whether the error is a failure, and not the caller's own mistake.
    pub fn failed(&self, verb: Verb, error: &Error) -> bool {
        if !KINDS.contains(&error.kind) {
            return false;
        }
        if let Some((_, operation)) = OPERATIONS.iter().find(|(counted, _)| *counted == verb) {
            self.counter(operation, error.kind).inc();
        }
        true
    }
}
