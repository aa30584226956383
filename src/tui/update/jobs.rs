//! Calls under way: starting them, and what is said when they are answered.

use super::{Step, verbs};
use crate::model::Result;
use crate::model::text::count;
use crate::tui::command::Command;
use crate::tui::message::{Call, Effect, Exit, JobId};
use crate::tui::requests::Answer;
use crate::tui::state::{Job, State, Tone, advice};

pub fn start(state: &mut State, calls: Vec<Call>) -> Step {
    let Some(first) = calls.first().cloned() else { return Ok(Vec::new()) };
    // A key that is held down asks once.
    if calls.len() == 1 && state.jobs.get(&state.last_job).is_some_and(|job| job.first == first) {
        return Ok(Vec::new());
    }
    state.last_job.0 += 1;
    state.jobs.insert(state.last_job, Job { first, total: calls.len(), answered: 0, failed: 0 });
    Ok(vec![Effect::Start { job: state.last_job, calls }])
}

pub fn answered(state: &mut State, id: JobId, subject: &str, result: Result<Answer>) -> Step {
    let Some(mut job) = state.jobs.remove(&id) else { return Ok(Vec::new()) };
    job.answered += 1;
    job.failed += usize::from(result.is_err());
    let see_messages = format!("{} shows each", state.keymap.label(Command::Messages));
    let (tone, message, advice) = match result {
        Err(error) => (Tone::Error, error.message.clone(), advice(&error)),
        Ok(Answer::Done(sentence)) => (Tone::Done, sentence, Vec::new()),
        Ok(Answer::Stopped) => return Ok(vec![Effect::Exit(Exit::Finish)]),
        Ok(Answer::PrunePlan(plan)) => return verbs::confirm_prune(state, plan),
        Ok(Answer::Warning(sentence)) => (Tone::Warning, sentence, Vec::new()),
        Ok(Answer::Verified(report)) => {
            for problem in &report.problems {
                let (tone, outcome) =
                    if problem.repaired { (Tone::Warning, "repaired") } else { (Tone::Error, "damaged") };
                let vm = problem.vm.as_deref().unwrap_or(subject);
                state.record(tone, &format!("{vm}: {outcome}: {}", problem.detail), Vec::new());
            }
            let found = match report.problems.len() {
                0 => "no damage".to_owned(),
                problems => format!("{}; {see_messages}", count(problems, "problem")),
            };
            let tone = if report.ok { Tone::Done } else { Tone::Error };
            (tone, format!("verified {}: {found}", count(report.snapshots, "snapshot")), Vec::new())
        }
    };
    match job.total {
        1 => state.announce(tone, &message, advice),
        _ => drop(state.record(tone, &message, advice)),
    }
    if job.answered < job.total {
        state.jobs.insert(id, job);
        return Ok(Vec::new());
    }
    state.progress = None;
    if job.total > 1 {
        let doing = job.doing_all();
        let (tone, summary) = match job.failed {
            0 => (Tone::Done, format!("finished {doing}")),
            failed => (Tone::Error, format!("{doing}: {} done, {failed} failed", job.total - failed)),
        };
        let summary = format!("{summary}; {see_messages}");
        state.announce(tone, &summary, Vec::new());
    }
    Ok(Vec::new())
}
