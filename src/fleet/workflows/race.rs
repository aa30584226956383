//! Best of N. Every fork is temporary until it has won, so dropping a race at any point leaves none.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::sync::{Semaphore, watch};

use super::commands;
use super::forks::{TemporaryFork, fork_temporary};
use crate::fleet::request::{Connect, Request};
use crate::fleet::shared::{Shared, vms_at_once};
use crate::fleet::vm::shell;
use crate::guest::SpawnOptions;
use crate::guest::wire::TIMED_OUT;
use crate::model::idle::WakeCause;
use crate::model::*;
use crate::store::Temporary;

const KEPT_OUTPUT: usize = 4096;

/// How a command ended, with the last of its output.
struct Ended {
    status: i32,
    timed_out: bool,
    output: String,
    stdout: String,
}

/// Wakes a race's forks a few at a time. One that finds no memory waits for an attempt to end.
struct Wakes {
    turns: Semaphore,
    tally: watch::Sender<Tally>,
}

#[derive(Clone, Copy, Default)]
struct Tally {
    /// Forks that are awake, or are trying to wake, or have been awake.
    begun: u32,
    ended: u32,
}

impl Default for Wakes {
    fn default() -> Self {
        Self { turns: Semaphore::new(vms_at_once()), tally: watch::Sender::default() }
    }
}

impl Wakes {
    async fn wake(&self, shared: &Shared, vm: &VmId) -> Result<()> {
        let _turn = self.turns.acquire().await;
        loop {
            let ended_before = self.tally.borrow().ended;
            self.tally.send_modify(|tally| tally.begun += 1);
            let connect = Request::Connect(Connect::waking(WakeCause::Command));
            let Err(error) = shared.send(vm, connect).await else { return Ok(()) };
            self.tally.send_modify(|tally| tally.begun -= 1);
            let is_decided = |tally: &Tally| tally.ended > ended_before || tally.begun == tally.ended;
            let mut tally = self.tally.subscribe();
            if error.kind != ErrorKind::Exhausted
                || !tally.wait_for(is_decided).await.is_ok_and(|tally| tally.ended > ended_before)
            {
                return Err(error);
            }
        }
    }
}

pub async fn race(shared: &Arc<Shared>, vm: &VmRef, request: RaceRequest) -> Result<Race> {
    check(&request).with_context(|| format!("cannot race {vm}"))?;
    let original = shared.registry.find(vm)?;
    let fork = ForkRequest {
        count: Some(request.count),
        prefix: request.prefix.clone(),
        inherit_egress: request.inherit_egress,
        owner: request.owner.clone(),
        ..ForkRequest::default()
    };
    let forks = fork_temporary(shared, &original.id, fork, Temporary::Attempt).await?;
    let egress = match forks.first() {
        _ if request.inherit_egress => RaceEgress::Inherited,
        Some(fork) if !shared.registry.record(&fork.id)?.network.isolated => RaceEgress::Namespace,
        _ => RaceEgress::Closed,
    };
    let mut attempts = Vec::new();
    let wakes = Wakes::default();
    let mut running = FuturesUnordered::new();
    for (index, fork) in (1..).zip(&forks) {
        let attempt = Attempt::new(index, shared.registry.record(&fork.id)?.name.clone());
        running.push(run_attempt(shared, fork.id.clone(), &request, &wakes, attempt.clone()));
        attempts.push(attempt);
    }

    let mut forks: Vec<Option<TemporaryFork>> = forks.into_iter().map(Some).collect();
    let mut leader: Option<usize> = None;
    let mut purges = Vec::new();
    while let Some(attempt) = running.next().await {
        let news = format!("attempt {} of {}: {}", attempt.index, request.count, attempt.verdict);
        shared.bus.progress(Some(&original.id), &news);
        let place = attempt.index as usize - 1;
        let takes_lead = attempt.beats(leader.map(|leader| &attempts[leader]));
        attempts[place] = attempt;
        // A loser goes at once and the leader may sleep, because another attempt may be waiting for their memory.
        if let Some(fork) = &mut forks[place] {
            fork.allow_sleep();
        }
        let loser = if takes_lead { leader.replace(place) } else { Some(place) };
        if let Some(fork) = loser.and_then(|loser| forks[loser].take()) {
            purges.push(tokio::spawn(fork.purge()));
        }
        if request.first && leader.is_some() {
            break;
        }
    }
    drop(running);
    let winning_fork = leader.and_then(|place| forks[place].take());
    purges.extend(forks.into_iter().flatten().map(|fork| tokio::spawn(fork.purge())));
    futures_util::future::join_all(purges).await;
    let mut winner = None;
    if let (Some(fork), Some(place)) = (winning_fork, leader) {
        winner = Some(fork.keep().await.context("cannot keep the winner")?);
        attempts[place].won = true;
    }
    Ok(Race { egress, winner, attempts })
}

async fn run_attempt(
    shared: &Shared,
    vm: VmId,
    race: &RaceRequest,
    wakes: &Wakes,
    mut attempt: Attempt,
) -> Attempt {
    let start = Instant::now();
    let mut outcome = wakes.wake(shared, &vm).await;
    if outcome.is_ok() {
        outcome = try_and_judge(shared, &vm, race, &mut attempt).await;
        wakes.tally.send_modify(|tally| tally.ended += 1);
    }
    if let Err(error) = outcome {
        attempt.verdict = Verdict::Error;
        attempt.error = Some(error.message);
    }
    attempt.seconds = start.elapsed().as_millis() as f64 / 1000.0;
    attempt
}

async fn try_and_judge(shared: &Shared, vm: &VmId, race: &RaceRequest, attempt: &mut Attempt) -> Result<()> {
    let mut spec = CommandSpec {
        argv: race.argv.clone(),
        env: race.env.clone(),
        cwd: race.cwd.clone(),
        timeout_ms: race.timeout_ms,
        ..CommandSpec::default()
    };
    spec.env.insert("TORPOR_RACE_INDEX".into(), attempt.index.to_string());
    spec.env.insert("TORPOR_RACE_COUNT".into(), race.count.to_string());
    let tried = run_to_end(shared, vm, &spec).await?;
    attempt.exit_code = Some(tried.status);
    attempt.output = tried.output;
    if tried.timed_out {
        attempt.verdict = Verdict::TimedOut;
        return Ok(());
    }
    spec.argv = shell(race.judge.clone());
    spec.env.insert("TORPOR_RACE_STATUS".into(), tried.status.to_string());
    let judged = run_to_end(shared, vm, &spec).await?;
    attempt.judge_exit_code = Some(judged.status);
    attempt.judge_output = judged.output;
    attempt.score = score_in(&judged.stdout);
    attempt.verdict = match judged.status {
        0 => Verdict::Passed,
        _ if judged.timed_out => Verdict::TimedOut,
        _ => Verdict::Failed,
    };
    Ok(())
}

async fn run_to_end(shared: &Shared, vm: &VmId, spec: &CommandSpec) -> Result<Ended> {
    let start = Instant::now();
    let Command { mut output, .. } =
        commands::spawn(shared, &vm.clone().into(), spec, SpawnOptions::default()).await?;
    let mut both = Vec::new();
    let mut stdout = Vec::new();
    let keep = |tail: &mut Vec<u8>, bytes: &[u8]| {
        tail.extend_from_slice(bytes);
        tail.drain(..tail.len().saturating_sub(KEPT_OUTPUT));
    };
    let status = loop {
        match output.recv().await {
            Some(Output::Stdout(bytes)) => {
                keep(&mut both, &bytes);
                keep(&mut stdout, &bytes);
            }
            Some(Output::Stderr(bytes)) => keep(&mut both, &bytes),
            Some(Output::Exit(status)) => break status,
            Some(Output::Lost(error)) => return Err(error),
            None => return Err(Error::unavailable("the connection to the command closed")),
        }
    };
    // A command may end with that status by itself. The guest's clock is its own, hence the margin.
    let ran_long = spec.timeout_ms.is_some_and(|limit| start.elapsed() >= Duration::from_millis(limit) / 2);
    Ok(Ended {
        status,
        timed_out: status == TIMED_OUT && ran_long,
        output: String::from_utf8_lossy(&both).into_owned(),
        stdout: String::from_utf8_lossy(&stdout).into_owned(),
    })
}

fn check(request: &RaceRequest) -> Result<()> {
    if !(1..=MAX_ATTEMPTS).contains(&request.count) {
        return Err(Error::invalid(format!(
            "a race has from 1 to {MAX_ATTEMPTS} attempts, not {}",
            request.count
        )));
    }
    if request.argv.first().is_none_or(String::is_empty) {
        return Err(Error::invalid("the command is empty"));
    }
    if request.judge.trim().is_empty() {
        return Err(Error::invalid("the judge is empty").hint("--judge 'make test'"));
    }
    Workload { env: request.env.clone(), ..Workload::default() }.check()
}
