//! A policy: the built-in rules, what the user's file adds to them, and the terms of approval.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use serde::Deserialize;

use super::limits::MAX_POLICY_BYTES;
use super::request_rule::{self, RequestRule};
use super::rule::{Approvers, Checked, List, Pattern, Place, Rule};
use crate::model::config::parse_toml;
use crate::model::units::Span;
use crate::model::{EgressRule, Error, Name, RequestRating, RequestTarget, Result, Risk};

const BUILT_IN: [&str; 7] = [
    include_str!("../../../../assets/policy/system.toml"),
    include_str!("../../../../assets/policy/wrappers.toml"),
    include_str!("../../../../assets/policy/git.toml"),
    include_str!("../../../../assets/policy/projects.toml"),
    include_str!("../../../../assets/policy/databases.toml"),
    include_str!("../../../../assets/policy/services.toml"),
    include_str!("../../../../assets/policy/words.toml"),
];

#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Profile {
    #[default]
    #[serde(alias = "default")]
    Standard,
    Coding,
}

/// What an action of one tier in one namespace must wait for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Terms {
    /// How many people must approve, which is nobody for low and medium.
    pub approvers: u8,
    pub self_approval: bool,
    /// The wait between approval and running, which is zero below critical.
    pub delay: Duration,
    pub approval_timeout: Duration,
}

#[derive(Debug, Clone, Copy, Default, Deserialize)]
#[serde(
    default,
    deny_unknown_fields,
    expecting = "a count for each tier, such as { high = 1, critical = 2 }"
)]
struct ApproversByTier {
    high: Option<Approvers>,
    critical: Option<Approvers>,
}

#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(try_from = "Span")]
struct Timeout(Duration);

impl TryFrom<Span> for Timeout {
    type Error = &'static str;

    fn try_from(Span(span): Span) -> Result<Self, Self::Error> {
        if span.is_zero() {
            Err("an approval_timeout of zero leaves no time to answer")
        } else {
            Ok(Self(span))
        }
    }
}

#[derive(Debug, Clone, Copy, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Settings {
    profile: Option<Profile>,
    approvers: ApproversByTier,
    self_approval: Option<bool>,
    delay: Option<Span>,
    approval_timeout: Option<Timeout>,
}

/// Lists of words, explained in `assets/policy/words.toml`.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Words {
    pub reads: List,
    pub may_read: List,
    pub changes: List,
    pub reaches_out: List,
    pub removes: List,
    pub critical: List,
    pub critical_nouns: List,
    pub checks: List,
    pub only_data: List,
    pub command_variables: List,
    pub routing_variables: List,
    pub sql_functions: List,
}

// The settings are spelt out again because serde's `flatten` would lose the line of a fault.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct File {
    profile: Option<Profile>,
    approvers: ApproversByTier,
    self_approval: Option<bool>,
    delay: Option<Span>,
    approval_timeout: Option<Timeout>,
    namespaces: BTreeMap<Name, Settings>,
    rule: Vec<Checked>,
    pattern: Vec<Pattern>,
    request: Vec<RequestRule>,
    words: Words,
}

#[derive(Debug, Clone, Default)]
struct Contents {
    settings: Settings,
    namespaces: BTreeMap<Name, Settings>,
    rules: Vec<Rule>,
    /// Where the rules for each program are, and those that name programs with a wildcard.
    by_program: HashMap<String, Vec<usize>>,
    with_wildcard: Vec<usize>,
    patterns: Vec<Pattern>,
    requests: Vec<RequestRule>,
    words: Words,
}

impl Contents {
    fn add(&mut self, file: File, is_users: bool) {
        let File { profile, approvers, self_approval, delay, approval_timeout, words, .. } = file;
        self.settings = Settings { profile, approvers, self_approval, delay, approval_timeout };
        self.namespaces = file.namespaces;
        for Checked(rule) in file.rule {
            for program in &rule.command.programs {
                if program.contains('*') {
                    self.with_wildcard.push(self.rules.len());
                } else {
                    self.by_program.entry(program.clone()).or_default().push(self.rules.len());
                }
            }
            self.rules.push(Rule { is_users, ..rule });
        }
        self.patterns.extend(file.pattern);
        self.requests.extend(file.request);
        self.words.reads.extend(words.reads);
        self.words.may_read.extend(words.may_read);
        self.words.changes.extend(words.changes);
        self.words.reaches_out.extend(words.reaches_out);
        self.words.removes.extend(words.removes);
        self.words.critical.extend(words.critical);
        self.words.critical_nouns.extend(words.critical_nouns);
        self.words.checks.extend(words.checks);
        self.words.command_variables.extend(words.command_variables);
        self.words.only_data.extend(words.only_data);
        self.words.routing_variables.extend(words.routing_variables);
        self.words.sql_functions.extend(words.sql_functions);
    }
}

/// The rules and settings by which commands are rated. A clone shares them, so it is cheap.
#[derive(Debug, Clone)]
pub struct Policy(Arc<Contents>);

impl Policy {
    pub fn builtin() -> Self {
        static POLICY: LazyLock<Policy> = LazyLock::new(|| {
            let mut contents = Contents::default();
            for source in BUILT_IN {
                contents.add(parse_toml(source.as_bytes()).expect("the built-in policy is valid"), false);
            }
            Policy(Arc::new(contents))
        });
        POLICY.clone()
    }

    /// The built-in policy with a user's file on top. A fault is refused with its line.
    pub fn extended(toml_bytes: &[u8]) -> Result<Self> {
        if toml_bytes.len() > MAX_POLICY_BYTES {
            return Err(Error::invalid("a policy file may hold at most 1 MiB"));
        }
        let file = parse_toml(toml_bytes)?;
        let mut contents = Contents::clone(&Self::builtin().0);
        contents.add(file, true);
        Ok(Self(Arc::new(contents)))
    }

    pub fn terms(&self, namespace: &Name, risk: Risk) -> Terms {
        let count = |tier: fn(&Settings) -> Option<Approvers>| {
            self.setting(namespace, tier).map_or(1, |approvers| approvers.0)
        };
        let high = count(|settings| settings.approvers.high);
        let delay = self
            .setting(namespace, |settings| settings.delay)
            .map_or(Duration::from_secs(300), |span| span.0);
        let timeout = self.setting(namespace, |settings| settings.approval_timeout);
        Terms {
            approvers: match risk {
                Risk::Low | Risk::Medium => 0,
                Risk::High => high,
                // Raising a tier must never be a way to need fewer people.
                Risk::Critical => high.max(count(|settings| settings.approvers.critical)),
            },
            self_approval: self.setting(namespace, |settings| settings.self_approval).unwrap_or(true),
            delay: if risk == Risk::Critical { delay } else { Duration::ZERO },
            approval_timeout: timeout.map_or(Duration::from_secs(3600), |timeout| timeout.0),
        }
    }

    pub fn ruled_hosts(&self) -> Vec<EgressRule> {
        self.0.requests.iter().map(|rule| rule.host.clone()).collect()
    }

    /// Returns nothing for a request that needs no approval.
    pub fn rate_request(&self, target: &RequestTarget) -> Option<RequestRating> {
        request_rule::rate(&self.0.requests, target)
    }

    fn setting<T>(&self, namespace: &Name, get: impl Fn(&Settings) -> Option<T>) -> Option<T> {
        self.0.namespaces.get(namespace).and_then(&get).or_else(|| get(&self.0.settings))
    }

    pub(super) fn profile(&self, namespace: &Name) -> Profile {
        self.setting(namespace, |settings| settings.profile).unwrap_or_default()
    }

    pub(super) fn rules_for(&self, program: &str) -> Vec<&Rule> {
        let Contents { rules, by_program, with_wildcard, .. } = &*self.0;
        let mut found = by_program.get(program).cloned().unwrap_or_default();
        found.extend(with_wildcard.iter().filter(|at| rules[**at].command.has_program(program)));
        found.sort_unstable();
        found.dedup();
        found.into_iter().map(|at| &rules[at]).collect()
    }

    pub(super) fn patterns(&self, place: Place) -> impl Iterator<Item = &Pattern> {
        self.0.patterns.iter().filter(move |pattern| pattern.place == place)
    }

    pub(super) fn words(&self) -> &Words {
        &self.0.words
    }
}
