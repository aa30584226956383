//! What a VM does when one of its timers falls due. An error has the timer tried again.

use std::time::Duration;

use super::{capture, fetch, removal, rollback, snapshots, standby, wake, warm};
use crate::fleet::events::Message;
use crate::fleet::record::Lifecycle;
use crate::fleet::request::{Arrival, Outcome, Timer};
use crate::fleet::vm::driver::Driver;
use crate::host::failpoint::failpoint;
use crate::model::idle::WakeCause;
use crate::model::retention::{Due, Moment};
use crate::model::{Cause, Context, Error, EventType, Result, units};

pub async fn fire(vm: &mut Driver, timer: Timer) -> Result<Outcome> {
    if !vm.services.timers.is_due(&vm.id, &timer) {
        return Ok(Outcome::Done);
    }
    let name = vm.name();
    match timer {
        Timer::Retention(Due::Renew) => renew(vm).await?,
        Timer::Retention(due @ Due::WarnOfExpiry) => {
            let advice = format!("wake it or run: torpor retain {name} DURATION");
            warn_of_deadline(vm, due, |left| format!("{name} expires in {left}; {advice}")).await?;
        }
        Timer::Retention(due @ Due::WarnOfDeletion) => {
            let advice = format!("to keep it run: torpor recover {name}");
            warn_of_deadline(vm, due, |left| format!("{name} is deleted for good in {left}; {advice}"))
                .await?;
        }
        Timer::Retention(Due::Expire) => expire(vm).await.with_context(|| format!("cannot expire {name}"))?,
        Timer::Retention(Due::Delete) => return Ok(Outcome::Vm(Box::new(removal::purge(vm).await?))),
        Timer::ExpireSnapshot(id) => {
            snapshots::delete(vm, vec![id])
                .await
                .with_context(|| format!("cannot expire a snapshot of {name}"))?;
        }
        Timer::WarmAhead => {
            if let Some(alarm) = vm.record().schedule.wakes_at {
                vm.services.timers.set_warmed_for(&vm.id, alarm);
            }
            // Whatever fails here fails again at the wake, and is reported there.
            let _ = warm::warm_ahead(vm);
            vm.services.review_standby(&vm.id, Duration::ZERO);
        }
        Timer::ReviewStandby => standby::review(vm).await,
        Timer::Alarm => answer_alarm(vm).await?,
        Timer::Checkpoint => {
            capture::checkpoint(vm, Cause::Timer)
                .await
                .with_context(|| format!("cannot checkpoint {name}"))?;
        }
    }
    Ok(Outcome::Done)
}

fn deadline(vm: &Driver) -> Moment {
    let settings = vm.shared.settings();
    vm.entry(|entry| entry.countdown(true).deadline(&settings.config.retention)).flatten().unwrap_or_default()
}

/// `describe` is given the time that is left.
async fn warn_of_deadline(vm: &Driver, due: Due, describe: impl FnOnce(String) -> String) -> Result<()> {
    let deadline = deadline(vm);
    let record = vm.record();
    if vm.services.outbox.has_receivers() {
        let mut draft = vm.recorder.draft().await;
        draft.changes.webhooks.push(Message::expiry_near(&record, due, vm.shared.clock.date_of(deadline)));
        draft.commit().await.with_context(|| format!("cannot warn of a deadline of {}", vm.name()))?;
    }
    vm.services.timers.set_warned_for(&vm.id, Some(record.since));
    vm.warn(describe(units::countdown(deadline.since(vm.shared.clock.now()))));
    Ok(())
}

async fn expire(vm: &Driver) -> Result<()> {
    let mut draft = vm.recorder.draft().await;
    let Some(parked) = draft.record.lifecycle.parked() else { return Ok(()) };
    draft.enter(Lifecycle::Expired(parked));
    draft.commit().await?;
    failpoint("expire.committed").unwrap_or_default();
    let (name, grace) = (vm.name(), vm.shared.settings().config.retention.grace);
    let message = format!("{name} has expired; for {grace} it can be brought back: torpor recover {name}");
    vm.shared.warn_of(Some(&vm.id), EventType::Retention, message);
    Ok(())
}

/// A renewal is tried until the deadline. Only a try that fails at the deadline or after it lets the VM expire.
async fn renew(vm: &mut Driver) -> Result<()> {
    let name = vm.name();
    let deadline = deadline(vm);
    let is_last_try = vm.shared.clock.now() >= deadline;
    let Err(error) = try_renew(vm).await else {
        vm.note(EventType::Retention, format!("renewed {name}"));
        return Ok(());
    };
    if vm.overtaken.is_cancelled() || vm.shared.lifetime.is_stopping() {
        return Err(error.context(format!("the renewal of {name} was cut short")));
    }
    let mut draft = vm.recorder.draft().await;
    if draft.record.renewal_error.is_none() {
        let message = Message::expiry_near(&draft.record, Due::Renew, vm.shared.clock.date_of(deadline));
        draft.changes.webhooks.push(message);
    }
    draft.record.renewal_error = Some(error.message.clone());
    draft.commit().await?;
    let left = units::countdown(deadline.since(vm.shared.clock.now()));
    let error = error.context(format!("{name} could not be renewed and expires in {left}"));
    if !is_last_try {
        return Err(error);
    }
    vm.services.timers.set_warned_for(&vm.id, Some(vm.record().since));
    vm.warn(error.message);
    Ok(())
}

async fn try_renew(vm: &mut Driver) -> Result<()> {
    failpoint("renew.begun")?;
    let head = vm.head().ok_or_else(|| Error::damaged("it has no snapshot"))?;
    fetch::bring_back(vm).await?;
    rollback::recapture(vm, head, Cause::Hibernate, async |_| Ok(())).await
}

/// The alarm is cleared after the wake, so a crash in between cannot lose it.
async fn answer_alarm(vm: &mut Driver) -> Result<()> {
    let alarm = vm.record().schedule.wakes_at;
    wake::wake(vm, Arrival::now(WakeCause::Timer)).await?;
    let mut draft = vm.recorder.draft().await;
    // A wake hook may have set the next alarm already.
    if draft.record.schedule.wakes_at == alarm {
        draft.record.schedule.wakes_at = None;
        vm.shared.idle_tracker(&vm.id).set_asked_to_sleep(false);
    }
    draft.commit().await
}
