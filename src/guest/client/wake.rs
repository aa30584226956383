//! What a guest is told when it wakes, and the checks and hooks that follow.

use std::collections::BTreeMap;
use std::time::{Duration, Instant, SystemTime};

use super::check::{CheckKind, CheckResult, blocking_failure};
use super::command::check_env;
use super::{Guest, expect_done, unexpected};
use crate::guest::wire::{self, Clock, Hooks, Moment, Reply, Request};
use crate::host;
use crate::model::{Error, Result, text};

pub const HOOK_TIMEOUT: Duration = Duration::from_secs(30);
/// How old the host's time may be when it arrives. It doubles with each retry.
const CLOCK_TOLERANCE_MS: u64 = 250;
const CLOCK_ATTEMPTS: u32 = 8;
const MAX_CHECKS: usize = 16;
/// A shell that needs something of a frozen workload would otherwise wait for ever.
const PRIMING_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Debug, Clone, Default)]
pub struct Wake {
    pub vm_id: String,
    pub hostname: String,
    /// Gated commands that started under another epoch or `vm_id` are killed.
    pub epoch: u64,
    /// Absent at a boot, and when an orchestrator takes over a running guest. No wake hooks run then.
    pub slept: Option<Duration>,
    /// Let the workloads run, if the checks pass.
    pub thaw: bool,
    /// For every command started from now on.
    pub env: BTreeMap<String, String>,
    /// Loopback ports in the guest whose connections come to `accept`.
    pub forwards: Vec<u16>,
    /// The certificate of the authority that the guest is to trust.
    pub authority: Option<String>,
    /// The whole content of `/run/torpor/credentials`; `None` leaves it alone.
    pub credentials: Option<BTreeMap<String, Secret>>,
    /// By default `HOOK_TIMEOUT`.
    pub hook_timeout: Option<Duration>,
}

#[derive(Clone, PartialEq, Eq)]
pub struct Secret(pub Vec<u8>);

impl std::fmt::Debug for Secret {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("Secret(..)")
    }
}

impl Guest {
    /// Makes the guest fit to work: one round trip, and one command for each wake hook. Repeatable.
    pub async fn wake(&self, wake: &Wake) -> Result<Vec<CheckResult>> {
        check_env(&wake.env)?;
        let credentials = wake.credentials.as_ref().map(encode).transpose()?;
        let entropy = text::hex(&host::random::<32>());
        let request = |clock| {
            Request::Wake(wire::Wake {
                clock,
                entropy: entropy.clone(),
                vm_id: wake.vm_id.clone(),
                hostname: wake.hostname.clone(),
                epoch: wake.epoch,
                thaw: wake.thaw,
                list_hooks: wake.thaw && wake.slept.is_some(),
                settings: wire::Settings {
                    env: wake.env.clone(),
                    forwards: wake.forwards.clone(),
                    authority: wake.authority.clone(),
                },
                credentials: credentials.clone(),
            })
        };
        let Reply::Woke { checks, hooks } = self.ask_with_clock(false, request).await? else {
            return Err(unexpected());
        };
        if checks.len() > MAX_CHECKS {
            return Err(unexpected());
        }
        let mut checks: Vec<CheckResult> = checks.iter().map(CheckResult::from_agent).collect();
        if wake.thaw && wake.slept.is_some() && blocking_failure(&checks).is_none() {
            checks.extend(self.run_hooks(Moment::Wake, hooks, wake).await?);
        }
        Ok(checks)
    }

    /// Has the guest run, ahead of time, the code that a wake and a first command run. Its pages are then
    /// mapped, and an emulator has translated it. The workloads stay frozen, no hook runs, and the channel is
    /// left quiet, as after `freeze`.
    pub async fn prime(&self, wake: &Wake) -> Result<()> {
        self.freeze().await?;
        self.resume(None).await?;
        // What the checks find now does not matter, since the real wake runs them all again.
        let frozen_wake = Wake { thaw: false, slept: None, credentials: None, ..wake.clone() };
        self.wake(&frozen_wake).await?;
        self.hooks(Moment::Sleep).await?;
        let argv = ["/bin/sh", "-c", "echo"].map(String::from).into();
        self.run_errand(wire::Spawn { argv, ..wire::Spawn::default() }, PRIMING_TIMEOUT).await?;
        self.freeze().await
    }

    /// Lets every workload run, whatever the checks said.
    pub async fn thaw(&self) -> Result<()> {
        expect_done(self.ask(&Request::Thaw).await?)
    }

    /// Replaces `Wake::env` and `Wake::forwards`. Fails if a port is taken; the rest still applies.
    pub async fn configure(&self, env: &BTreeMap<String, String>, forwards: &[u16]) -> Result<()> {
        check_env(env)?;
        let settings = wire::Settings { env: env.clone(), forwards: forwards.to_vec(), authority: None };
        expect_done(self.ask(&Request::Configure(settings)).await?)
    }

    /// Runs the wake hooks again, or for the first time after a `thaw`.
    pub async fn run_wake_hooks(&self, wake: &Wake) -> Result<Vec<CheckResult>> {
        self.run_hooks(Moment::Wake, self.hooks(Moment::Wake).await?, wake).await
    }

    /// Call it before `freeze`.
    pub async fn run_sleep_hooks(&self, timeout: Duration) -> Result<Vec<CheckResult>> {
        let wake = Wake { hook_timeout: Some(timeout), ..Wake::default() };
        self.run_hooks(Moment::Sleep, self.hooks(Moment::Sleep).await?, &wake).await
    }

    async fn hooks(&self, moment: Moment) -> Result<Hooks> {
        match self.ask(&Request::Hooks(moment)).await? {
            Reply::Hooks(hooks) => Ok(hooks),
            _ => Err(unexpected()),
        }
    }

    async fn run_hooks(&self, moment: Moment, hooks: Hooks, wake: &Wake) -> Result<Vec<CheckResult>> {
        let directory = moment.hook_directory();
        if hooks.names.len() > wire::MAX_HOOKS {
            let outcome = format!("{directory} holds more than {} hooks", wire::MAX_HOOKS);
            let (kind, name) = (CheckKind::Hook, "hooks".into());
            return Ok(vec![CheckResult {
                kind,
                name,
                ok: false,
                outcome,
                output: String::new(),
                duration: None,
            }]);
        }
        if !hooks.names.iter().all(|name| wire::is_file_name(name)) {
            return Err(unexpected());
        }
        let timeout = wake.hook_timeout.unwrap_or(HOOK_TIMEOUT);
        let env = BTreeMap::from([
            ("TORPOR_SLEPT_SECONDS".into(), wake.slept.unwrap_or_default().as_secs().to_string()),
            ("TORPOR_FORKED".into(), u8::from(hooks.forked).to_string()),
            ("TORPOR_VM".into(), hooks.hostname),
        ]);
        let mut checks = Vec::new();
        for name in &hooks.names {
            let argv = vec![format!("{directory}/{name}")];
            let spawn = wire::Spawn { argv, env: env.clone(), ..wire::Spawn::default() };
            let started = Instant::now();
            let (status, tail) = self.run_errand(spawn, timeout).await?;
            checks.push(CheckResult::from_hook(name, status, tail, started.elapsed(), timeout));
        }
        if hooks.forked && !checks.is_empty() && blocking_failure(&checks).is_none() {
            expect_done(self.ask(&Request::HooksPassed).await?)?;
        }
        Ok(checks)
    }

    /// Sends a request that carries the time. The agent refuses one that was stalled on its way,
    /// which it can tell by its own monotonic clock, and it is then sent afresh.
    pub(super) async fn ask_with_clock(
        &self,
        urgent: bool,
        request: impl Fn(Clock) -> Request,
    ) -> Result<Reply> {
        for attempt in 0..CLOCK_ATTEMPTS {
            if !urgent {
                self.0
                    .shared
                    .until(|state| (!state.outbox.quiet || state.closed.is_some()).then_some(()))
                    .await;
            }
            let (uptime_ms, read_at) = *self.0.uptime.lock();
            let allowance_ms = read_at.elapsed().as_millis() as u64 + (CLOCK_TOLERANCE_MS << attempt);
            let request = request(Clock {
                unix_ns: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64,
                expires_uptime_ms: uptime_ms.saturating_add(allowance_ms),
            });
            let reply = if urgent { self.ask_urgently(&request).await? } else { self.ask(&request).await? };
            match reply {
                Reply::Uptime(uptime_ms) => self.note_uptime(uptime_ms),
                reply => return Ok(reply),
            }
        }
        Err(Error::unavailable("cannot set the guest's clock: every request reached it too late"))
    }
}

fn encode(credentials: &BTreeMap<String, Secret>) -> Result<BTreeMap<String, String>> {
    let mut encoded = BTreeMap::new();
    for (name, secret) in credentials {
        if !wire::is_file_name(name) {
            let name = text::quote(name);
            return Err(Error::invalid(format!("the credential name {name} is not a plain file name")));
        }
        encoded.insert(name.clone(), text::hex(&secret.0));
    }
    Ok(encoded)
}
