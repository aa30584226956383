//! Best of N. Every fork is temporary until it has won, so dropping a race at any point leaves none.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::sync::{Semaphore, watch};

use super::Fleet;
use super::driver::shell;
use super::temporary::Scratch;
use crate::guest::SpawnOptions;
use crate::model::*;
use crate::store::Temporary;

const KEPT_OUTPUT: usize = 4096;
const TIMED_OUT: i32 = 124;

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
        Self { turns: Semaphore::new(super::verbs::width()), tally: watch::Sender::default() }
    }
}

impl Wakes {
    async fn wake(&self, fleet: &Fleet, vm: &VmRef) -> Result<()> {
        let _turn = self.turns.acquire().await;
        loop {
            let ended_before = self.tally.borrow().ended;
            self.tally.send_modify(|tally| tally.begun += 1);
            let Err(error) = fleet.guest(vm).await else { return Ok(()) };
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

impl Fleet {
    pub async fn race(self: &Arc<Self>, vm: &VmRef, request: RaceRequest) -> Result<Race> {
        check(&request).with_context(|| format!("cannot race {vm}"))?;
        let original = self.vm(vm)?;
        let fork = ForkRequest {
            count: Some(request.count),
            prefix: request.prefix.clone(),
            inherit_egress: request.inherit_egress,
            ..ForkRequest::default()
        };
        let forks = self.fork_temporary(&original.id.clone().into(), fork, Temporary::Attempt).await?;
        let egress = if request.inherit_egress { RaceEgress::Inherited } else { RaceEgress::Closed };
        let attempts =
            (1..).zip(&forks).map(|(index, fork)| Ok(Attempt::new(index, self.vm(&fork.vm())?.name)));
        let mut attempts = attempts.collect::<Result<Vec<Attempt>>>()?;
        let mut forks: Vec<Option<Scratch>> = forks.into_iter().map(Some).collect();

        let (start, wakes) = (Instant::now(), Wakes::default());
        let mut running = FuturesUnordered::new();
        for (place, fork) in forks.iter().flatten().enumerate() {
            let (vm, mut attempt, request, wakes) = (fork.vm(), attempts[place].clone(), &request, &wakes);
            running.push(async move {
                if let Err(error) = self.attempt(&vm, request, wakes, &mut attempt).await {
                    (attempt.verdict, attempt.error) = (Verdict::Error, Some(error.message));
                }
                (place, Attempt { seconds: start.elapsed().as_millis() as f64 / 1000.0, ..attempt })
            });
        }
        let (mut leader, mut purges) = (None, Vec::new());
        while let Some((place, attempt)) = running.next().await {
            let news = format!("attempt {} of {}: {}", attempt.index, request.count, attempt.verdict);
            self.progress(Some(&original.id), &news);
            let takes_lead = attempt.beats(leader.map(|it: usize| &attempts[it]));
            attempts[place] = attempt;
            // A loser goes at once and the leader may sleep: another attempt may be waiting for their memory.
            forks[place].iter_mut().for_each(|fork| fork.awake = None);
            let loser = if takes_lead { leader.replace(place) } else { Some(place) };
            purges.extend(loser.and_then(|it| forks[it].take()).map(|fork| tokio::spawn(fork.purge())));
            if request.first && leader.is_some() {
                break;
            }
        }
        drop(running);
        let winner = leader.and_then(|place| forks[place].take());
        purges.extend(forks.into_iter().flatten().map(|fork| tokio::spawn(fork.purge())));
        futures_util::future::join_all(purges).await;
        let winner = match winner {
            Some(fork) => Some(fork.keep().await.context("cannot keep the winner")?),
            None => None,
        };
        leader.into_iter().for_each(|place| attempts[place].won = true);
        Ok(Race { egress, winner, attempts })
    }

    async fn attempt(
        &self,
        vm: &VmRef,
        race: &RaceRequest,
        wakes: &Wakes,
        attempt: &mut Attempt,
    ) -> Result<()> {
        wakes.wake(self, vm).await?;
        let outcome = self.try_and_judge(vm, race, attempt).await;
        wakes.tally.send_modify(|tally| tally.ended += 1);
        outcome
    }

    async fn try_and_judge(&self, vm: &VmRef, race: &RaceRequest, attempt: &mut Attempt) -> Result<()> {
        let mut env = race.env.clone();
        env.insert("TORPOR_RACE_INDEX".into(), attempt.index.to_string());
        env.insert("TORPOR_RACE_COUNT".into(), race.count.to_string());
        let (argv, cwd, timeout_ms) = (race.argv.clone(), race.cwd.clone(), race.timeout_ms);
        let mut spec = CommandSpec { argv, env, cwd, timeout_ms, ..CommandSpec::default() };
        let tried = self.run_to_end(vm, spec.clone()).await?;
        (attempt.exit_code, attempt.output) = (Some(tried.status), tried.output);
        if tried.timed_out {
            attempt.verdict = Verdict::TimedOut;
            return Ok(());
        }
        spec.argv = shell(race.judge.clone());
        spec.env.insert("TORPOR_RACE_STATUS".into(), tried.status.to_string());
        let judged = self.run_to_end(vm, spec).await?;
        (attempt.judge_exit_code, attempt.judge_output) = (Some(judged.status), judged.output);
        attempt.score = score_in(&judged.stdout);
        attempt.verdict = match judged.status {
            0 => Verdict::Passed,
            _ if judged.timed_out => Verdict::TimedOut,
            _ => Verdict::Failed,
        };
        Ok(())
    }

    async fn run_to_end(&self, vm: &VmRef, spec: CommandSpec) -> Result<Ended> {
        let (start, limit) = (Instant::now(), spec.timeout_ms.map(Duration::from_millis));
        let Command { mut output, .. } = self.spawn(vm, spec, SpawnOptions::default()).await?;
        let (mut both, mut stdout) = (Vec::new(), Vec::new());
        let keep = |tail: &mut Vec<u8>, bytes: &[u8]| {
            tail.extend_from_slice(bytes);
            tail.drain(..tail.len().saturating_sub(KEPT_OUTPUT));
        };
        let status = loop {
            match output.recv().await {
                Some(Output::Stdout(bytes)) => {
                    [&mut both, &mut stdout].into_iter().for_each(|it| keep(it, &bytes))
                }
                Some(Output::Stderr(bytes)) => keep(&mut both, &bytes),
                Some(Output::Exit(status)) => break status,
                Some(Output::Lost(error)) => return Err(error),
                None => return Err(Error::unavailable("the connection to the command closed")),
            }
        };
        // A command may end with that status by itself. The guest's clock is its own, hence the margin.
        let timed_out = status == TIMED_OUT && limit.is_some_and(|limit| start.elapsed() >= limit / 2);
        let [output, stdout] = [both, stdout].map(|it| String::from_utf8_lossy(&it).into_owned());
        Ok(Ended { status, timed_out, output, stdout })
    }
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
