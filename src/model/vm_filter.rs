//! What filters can ask about a VM, and how VMs are sorted by the same keys.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::str::FromStr;
use std::time::Duration;

use serde::Deserialize;

use super::filter::{Filter, Key, Kind, Value, find_key};
use super::trouble::{self, TroubleKind};
use super::{Error, Name, Result, Tier, Timestamp, Vm, VmState, text};

pub const KEYS: &[Key] = &[
    Key::new(&["name"], Kind::Searched),
    Key::new(&["state"], Kind::Word(state_words)),
    Key::new(
        &["trouble"],
        Kind::Word(|| TroubleKind::ALL.iter().map(|kind| kind.as_str()).chain(["any"]).collect()),
    ),
    Key::new(&["ns", "namespace"], Kind::Whole),
    Key::new(&["label"], Kind::Whole),
    Key::new(&["labels"], Kind::Searched),
    Key::new(&["tier"], Kind::Word(|| Tier::ALL.iter().map(|tier| tier.as_str()).collect())),
    Key::new(&["image"], Kind::Text),
    Key::new(&["parent"], Kind::Whole),
    Key::new(&["backend"], Kind::Text),
    Key::new(&["node"], Kind::Whole),
    Key::new(&["id"], Kind::Text),
    Key::new(&["cpu"], Kind::Percent),
    Key::new(&["memory", "mem"], Kind::SizeOrPercent),
    Key::new(&["disk"], Kind::SizeOrPercent),
    Key::new(&["stored"], Kind::Size),
    Key::new(&["oom"], Kind::Number),
    Key::new(&["restarts"], Kind::Number),
    Key::new(&["expires", "expires-in"], Kind::Duration),
    Key::new(&["deletes"], Kind::Duration),
    Key::new(&["sleeps", "sleeps-in"], Kind::Duration),
    Key::new(&["asleep"], Kind::Duration),
    Key::new(&["age"], Kind::Duration),
    Key::new(&["wake", "last-wake"], Kind::Duration),
];

/// The states, and the conditions that a VM can be in beside its state.
fn state_words() -> Vec<&'static str> {
    VmState::ALL.iter().map(|state| state.as_str()).chain(["waiting", "held", "blocked", "standby"]).collect()
}

/// A VM, with what a filter needs to know beside it.
#[derive(Debug, Clone, Copy)]
pub struct Subject<'a> {
    pub vm: &'a Vm,
    /// Whether one of its actions waits for approval.
    pub is_waiting: bool,
    pub now: Timestamp,
}

impl Subject<'_> {
    /// A removed VM passes only a filter that asks for removed ones.
    pub fn passes(&self, filter: &Filter) -> bool {
        (self.vm.state != VmState::Removed || asks_for_removed(filter))
            && filter.matches(|key| self.value(key))
    }

    pub fn value(&self, key: &str) -> Value {
        let Self { vm, now, .. } = *self;
        let health = vm.health.as_deref();
        match key {
            "name" => Value::texts([vm.full_name().to_string(), vm.name.to_string()]),
            "state" => {
                let conditions = [
                    ("waiting", self.is_waiting),
                    ("held", vm.held),
                    ("blocked", vm.blocked.is_some()),
                    ("standby", vm.standby_pid.is_some()),
                ];
                let conditions = conditions.into_iter().filter(|(_, applies)| *applies).map(|(word, _)| word);
                Value::texts([vm.state.as_str()].into_iter().chain(conditions))
            }
            "trouble" => Value::texts(trouble::kinds(vm, now).flat_map(|kind| [kind.as_str(), "any"])),
            "ns" => Value::text(&vm.namespace),
            "label" => Value::texts(
                vm.labels.iter().flat_map(|(key, value)| [format!("{key}={value}"), key.clone()]),
            ),
            "labels" => Value::texts(vm.labels.iter().map(|(key, value)| format!("{key}={value}"))),
            "tier" => Value::texts(vm.tier),
            "image" => Value::text(&vm.image),
            "parent" => Value::texts(&vm.parent),
            "backend" => Value::text(vm.backend),
            "node" => Value::texts(&vm.node),
            "id" => Value::text(&vm.id),
            "cpu" => Value::number(vm.cpu_percent.map(f64::from)),
            "memory" => {
                Value::Used { bytes: vm.memory_bytes, percent: health.map(|health| health.memory_percent()) }
            }
            "disk" => health.map_or(Value::Absent, |health| Value::Used {
                bytes: health.disk_used_bytes,
                percent: Some(health.disk_percent()),
            }),
            "stored" => Value::Number(vm.stored_bytes as f64),
            "oom" => Value::number(health.map(|health| health.oom_kills as f64)),
            "restarts" => Value::number(vm.main.map(|main| main.restarts.into())),
            "expires" if vm.deletes_at.is_none() => Value::duration(vm.expires_at.map(|at| at.since(now))),
            "deletes" => Value::duration(vm.deletes_at.map(|at| at.since(now))),
            "sleeps" => Value::duration(vm.sleeps_at.map(|at| at.since(now))),
            "asleep" => Value::duration(vm.slept_at.map(|at| now.since(at))),
            "age" => Value::duration(Some(now.since(vm.created_at))),
            "wake" => Value::duration(
                vm.last_wake
                    .as_ref()
                    .and_then(|wake| Duration::try_from_secs_f64(wake.latency_ms / 1000.0).ok()),
            ),
            _ => Value::Absent,
        }
    }
}

pub fn asks_for_removed(filter: &Filter) -> bool {
    filter.asks_for("state", VmState::Removed.as_str())
}

/// By namespace, the default one first, and then by name with numbers in their order.
pub fn by_name(a: &Vm, b: &Vm) -> Ordering {
    let namespaces = (!a.namespace.is_default()).cmp(&!b.namespace.is_default());
    namespaces
        .then_with(|| text::natural(a.namespace.as_str(), b.namespace.as_str()))
        .then_with(|| text::natural(a.name.as_str(), b.name.as_str()))
}

/// A filter of VMs, with the text that it was read from.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct VmFilter {
    pub written: String,
    pub parsed: Filter,
}

impl FromStr for VmFilter {
    type Err = Error;

    fn from_str(written: &str) -> Result<Self> {
        Ok(Self { written: written.trim().into(), parsed: Filter::parse(written, KEYS)? })
    }
}

impl TryFrom<String> for VmFilter {
    type Error = Error;

    fn try_from(written: String) -> Result<Self> {
        written.parse()
    }
}

/// The key that VMs are sorted by.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct VmOrder {
    key: &'static str,
}

impl FromStr for VmOrder {
    type Err = Error;

    fn from_str(column: &str) -> Result<Self> {
        Ok(Self { key: find_key(&column.trim().to_lowercase().replace([' ', '_'], "-"), KEYS)?.name() })
    }
}

impl<'de> Deserialize<'de> for VmOrder {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}

impl VmOrder {
    /// The largest amount, the nearest deadline or the worst trouble comes first, and VMs that have none last.
    pub fn compare(self, a: &Subject, b: &Subject) -> Ordering {
        let ordering = match self.key {
            "name" => Ordering::Equal,
            "trouble" => {
                let rank = |subject: &Subject| {
                    trouble::kinds(subject.vm, subject.now).next().map_or(usize::MAX, |kind| kind as usize)
                };
                rank(a).cmp(&rank(b))
            }
            key => compare_values(
                &a.value(key),
                &b.value(key),
                matches!(key, "expires" | "deletes" | "sleeps"),
                key == "disk",
            ),
        };
        ordering.then_with(|| by_name(a.vm, b.vm))
    }
}

fn compare_values(a: &Value, b: &Value, smallest_first: bool, by_percent: bool) -> Ordering {
    if let (Value::Texts(a), Value::Texts(b)) = (a, b) {
        return a.is_empty().cmp(&b.is_empty()).then_with(|| text::natural(&a.join(" "), &b.join(" ")));
    }
    let rank = |value: &Value| match *value {
        Value::Number(number) if smallest_first => number,
        Value::Number(number) => -number,
        Value::Used { percent: Some(percent), .. } if by_percent => -percent,
        Value::Used { bytes, .. } => -(bytes as f64),
        Value::Texts(_) | Value::Absent => f64::INFINITY,
    };
    rank(a).total_cmp(&rank(b))
}

/// One `[views.NAME]` of the configuration.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SavedView {
    pub filter: VmFilter,
    pub sort: Option<VmOrder>,
}

pub fn find_view<'a>(views: &'a BTreeMap<Name, SavedView>, name: &str) -> Result<&'a SavedView> {
    let found = views.iter().find(|(known, _)| known.as_str() == name).map(|(_, view)| view);
    found.ok_or_else(|| {
        let names = Vec::from_iter(views.keys().map(Name::as_str)).join(", ");
        let hint = if views.is_empty() {
            "saving one under [views.NAME] in the configuration".into()
        } else {
            names
        };
        Error::invalid(format!("there is no view {}", text::quote(name))).hint(hint)
    })
}
