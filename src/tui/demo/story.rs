//! The steps of the demo. Every figure in a caption comes from what has just happened.

use std::time::Duration;

use tokio::sync::watch;

use super::Stage;
use super::billing::{self, Payments};
use crate::model::Temperature::{Cold, Hot, Warm};
use crate::model::text::count;
use crate::model::units::{Idle, Limit, Size};
use crate::model::*;
use crate::tui::message::Cue;
use crate::tui::state::View;
use crate::tui::stats::latency;

const COUNTER: &str = "n=0; while :; do n=$((n + 1)); echo count $n; sleep 0.5; done";
const STEPS: usize = 8;
const SHORT_IDLE: Duration = Duration::from_secs(3);
const SHORT_RETENTION: Duration = Duration::from_secs(4);

struct Cast {
    coder: VmId,
    billing: VmId,
    scraper: VmId,
}

pub async fn tell(stage: &Stage) {
    stage.cue(Cue::Step { number: 1, of: STEPS, title: "Each agent has a microVM" }).await;
    stage.say("Three real Linux guests boot, in a throwaway home. Every key works while you watch.").await;
    let started = match Payments::open().await {
        Ok(payments) => boot(stage, &payments).await.map(|cast| (cast, payments)),
        Err(error) => Err(error),
    };
    let (cast, payments) = match started {
        Ok(started) => started,
        Err(error) => return stage.say(format!("The demo cannot start: {error}. Try: torpor doctor")).await,
    };
    let (counted, count) = watch::channel(0);
    tokio::join!(act(stage, &cast, count), quote_counter(stage, &cast.coder, counted), payments.serve());
}

async fn act(stage: &Stage, cast: &Cast, mut count: watch::Receiver<u64>) {
    stage.cue(Cue::Select(cast.coder.clone())).await;
    stage.say("coder counts, up on the right. The count is a variable in a running process, and is saved nowhere.").await;
    drop(count.wait_for(|count| *count > 0).await);
    step(stage, 2, "Idle, it goes to sleep", View::Fleet, sleep(stage, cast)).await;
    step(stage, 3, "It wakes where it stopped", View::Fleet, wake(stage, cast, count)).await;
    step(stage, 4, "Hot, warm and cold restores", View::Latency, restores(stage, cast)).await;
    step(stage, 5, "Asleep costs only storage", View::Usage, release_memory(stage, cast)).await;
    step(stage, 6, "Five forks race", View::Fleet, race(stage, cast)).await;
    step(stage, 7, "Nothing is kept for ever", View::Fleet, expire(stage, cast)).await;
    step(
        stage,
        8,
        "Risky commands and requests wait for you",
        View::Approvals,
        billing::ask(stage, &cast.billing),
    )
    .await;
}

/// The viewer may have removed or held what a step needs, and the story goes on without it.
async fn step(
    stage: &Stage,
    number: usize,
    title: &'static str,
    view: View,
    work: impl Future<Output = Result<()>>,
) {
    stage.pause().await;
    stage.cue(Cue::Step { number, of: STEPS, title }).await;
    stage.cue(Cue::Show(view)).await;
    if let Err(error) = work.await {
        stage.say(format!("This step is left out: {error}")).await;
    }
}

async fn boot(stage: &Stage, payments: &Payments) -> Result<Cast> {
    let create = |name: &'static str, request| async move {
        stage.client.create(&CreateRequest { name: name.parse()?, ..request }).await.map(|vm| vm.id)
    };
    let (coder, billing, scraper) = tokio::try_join!(
        create("coder", CreateRequest { run: Some(COUNTER.into()), ..CreateRequest::default() }),
        create("billing-bot", payments.settings_for_client()?),
        create("scraper", CreateRequest::default()),
    )?;
    Ok(Cast { coder, billing, scraper })
}

fn last_count(log: &str) -> Option<u64> {
    let whole_lines = &log[..log.rfind('\n')?];
    whole_lines.lines().rev().find_map(|line| line.trim_end().rsplit_once("count ")?.1.parse().ok())
}

async fn quote_counter(stage: &Stage, coder: &VmId, counted: watch::Sender<u64>) {
    let Ok(mut log) = stage.client.follow_logs(&coder.clone().into()).await else { return };
    let mut open_line = String::new();
    while let Ok(Some(piece)) = log.next().await {
        open_line += &String::from_utf8_lossy(&piece);
        if let Some(count) = last_count(&open_line) {
            stage.cue(Cue::Quote(format!("coder counts {count}"))).await;
            counted.send_replace(count);
        }
        open_line.drain(..open_line.rfind('\n').map_or(0, |end| end + 1));
    }
}

async fn set_idle(stage: &Stage, vm: &VmId, idle: Idle) -> Result<Vm> {
    let request = SetRequest { idle: Some(idle), ..SetRequest::default() };
    stage.client.set(&vm.clone().into(), &request).await
}

async fn sleep(stage: &Stage, cast: &Cast) -> Result<()> {
    stage
        .say(
            "Nobody needs coder, so SLEEPS IN runs down. Its memory, processes and disk become one snapshot.",
        )
        .await;
    let usual = stage.client.vm(&cast.coder.clone().into()).await?.idle;
    set_idle(stage, &cast.coder, Idle::After(SHORT_IDLE)).await?;
    let vm =
        stage.until(&cast.coder, |vm| !matches!(vm.state, VmState::Running | VmState::Hibernating)).await?;
    set_idle(stage, &cast.coder, usual).await?;
    let released = Size(vm.released_bytes);
    stage
        .say(format!("The count stands still. coder has no process now, and gave back {released} of memory."))
        .await;
    Ok(())
}

async fn wake(stage: &Stage, cast: &Cast, mut count: watch::Receiver<u64>) -> Result<()> {
    let coder = cast.coder.clone().into();
    let before = last_count(&stage.client.logs(&coder).await?).unwrap_or(0);
    let restore = stage.client.restore(&coder, &RestoreRequest::default()).await?;
    if restore.already_running {
        stage.say("coder was woken already, and counts on from where it stopped.").await;
        return Ok(());
    }
    let took = latency(restore.latency_ms);
    stage.say(format!("coder slept at {before}, and woke in {took}.")).await;
    // The viewer may put it back to sleep before it counts.
    tokio::select! {
        () = async { drop(count.wait_for(|count| *count > before).await) } => {}
        _ = stage.until(&cast.coder, |vm| vm.state != VmState::Running) => return Ok(()),
    }
    let log = stage.client.logs(&coder).await?;
    let mut counts = log.split_inclusive('\n').filter_map(last_count);
    if let Some(after) = counts.by_ref().find(|count| *count == before).and_then(|_| counts.next()) {
        stage.say(format!("coder slept at {before}, woke in {took} and said {after}. It is the same process: nothing was restarted.")).await;
    }
    Ok(())
}

async fn restores(stage: &Stage, cast: &Cast) -> Result<()> {
    stage
        .say("A hot restore resumes a process that stood by. A warm one maps a cached file. A cold one unpacks shared chunks.")
        .await;
    let (coder, mut times) = (cast.coder.clone().into(), Vec::new());
    for wanted in [Warm, Cold, Hot, Warm, Cold, Hot] {
        let request = HibernateRequest { cold: wanted == Cold, standby: wanted == Hot, archive: false };
        stage.client.hibernate(&coder, &request).await?;
        times.push(stage.client.restore(&coder, &RestoreRequest::default()).await?);
    }
    let best = |temperature| {
        let times = times.iter().filter(|wake| wake.temperature == temperature && !wake.already_running);
        times.map(|wake| wake.latency_ms).min_by(f64::total_cmp).map_or("not seen".into(), latency)
    };
    let [hot, warm, cold] = [Hot, Warm, Cold].map(best);
    stage.say(format!("At best, hot: {hot}, warm: {warm}, and cold: {cold}. Each is timed from the request until the wake checks have passed.")).await;
    Ok(())
}

async fn release_memory(stage: &Stage, cast: &Cast) -> Result<()> {
    stage.say("All three go to sleep. Watch the memory in use fall.").await;
    let (mut released, mut changes) = (0, stage.client.changes().await?);
    for vm in [&cast.scraper, &cast.billing, &cast.coder] {
        released +=
            stage.client.hibernate(&vm.clone().into(), &HibernateRequest::default()).await?.released_bytes;
    }
    let measured = async {
        while changes
            .next()
            .await
            .is_ok_and(|event| !matches!(event.change, Change::Sample(sample) if sample.vms.is_empty()))
        {
        }
    };
    // No such sample comes if the viewer keeps a VM of their own awake.
    let _ = tokio::time::timeout(super::TIME_TO_READ, measured).await;
    let stored = Size(stage.client.status().await?.stored_bytes);
    let home = Size(stage.client.disk().await?.home_bytes);
    stage
        .say(format!(
            "They gave back {} of memory, and their snapshots take {stored}. With warm copies, images and a reserve, the home is {home}.",
            Size(released)
        ))
        .await;
    Ok(())
}

async fn race(stage: &Stage, cast: &Cast) -> Result<()> {
    stage
        .say(
            "coder forks five ways, sharing its memory. Each fork rolls its own score, and a judge reads it.",
        )
        .await;
    let attempt = "sleep 2; od -An -N1 -tu1 /dev/urandom > score";
    let request = RaceRequest {
        count: 5,
        argv: ["sh", "-c", attempt].map(String::from).into(),
        judge: "cat score".into(),
        ..RaceRequest::default()
    };
    let race = stage.client.race(&cast.coder.clone().into(), &request).await?;
    let winner =
        race.attempts.iter().find(|attempt| attempt.won).ok_or_else(|| Error::failed("no fork passed"))?;
    let (score, losers) = (winner.score.unwrap_or(0.0), count(race.attempts.len() - 1, "other fork"));
    stage
        .say(format!(
            "{} won with {score} and lives on. The {losers} are gone, and coder is as it was.",
            winner.vm
        ))
        .await;
    Ok(())
}

async fn expire(stage: &Stage, cast: &Cast) -> Result<()> {
    let (scraper, retain) = (cast.scraper.clone().into(), Limit::After(SHORT_RETENTION));
    stage.cue(Cue::Select(cast.scraper.clone())).await;
    stage
        .say(format!(
            "A sleeping VM is kept for 30 days unless you say otherwise. scraper is given {retain}."
        ))
        .await;
    stage.client.hibernate(&scraper, &HibernateRequest::default()).await?;
    stage.client.retain(&scraper, &RetainRequest { retain: Some(retain), renew: None }).await?;
    let is_counting = |vm: &Vm| vm.state == VmState::Hibernated && vm.pinned.is_none() && vm.retain == retain;
    match stage.until(&cast.scraper, |vm| !is_counting(vm)).await?.state {
        VmState::Expired => {
            stage.say("scraper was warned, and has expired. It can still be recovered for a week.").await
        }
        _ => stage.say("You saved scraper from expiring.").await,
    }
    Ok(())
}
