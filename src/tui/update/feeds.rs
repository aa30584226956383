//! Takes in news from the feeds that are on screen.

use super::Step;
use crate::model::{Result, Script, trouble};
use crate::tui::message::{Feed, News};
use crate::tui::state::{Page, State};

pub fn take(state: &mut State, feed: Feed, news: Result<News>) -> Step {
    let wanted = state.feeds();
    state.feed_faults.retain(|(failed, _)| *failed != feed && wanted.contains(failed));
    // It may have been on its way as the screen changed.
    if wanted.contains(&feed) {
        match news {
            Ok(news) => apply(state, feed, news),
            Err(error) => state.feed_faults.push((feed, error)),
        }
    }
    Ok(Vec::new())
}

fn apply(state: &mut State, feed: Feed, news: News) {
    let data = &mut state.data;
    match (feed, news) {
        (Feed::GuestLog(_), News::GuestLog(log)) => {
            if let Some((Page::GuestLog(_, text), _)) = &mut state.page {
                *text = Some(log);
            }
        }
        (Feed::Script { path, .. }, News::Script(script)) => {
            if let Some((Page::Review(review), _)) = &mut state.page {
                review.fetched = Some(Script { path, ..script });
            }
        }
        (Feed::Vm(id), News::Vm { connections, health }) => {
            data.inspection.connections = connections;
            if let Some(vm) = data.vms.get_mut(&id).filter(|vm| vm.pid.is_some()) {
                let was_troubled = trouble::kinds(vm, state.now).next();
                vm.health = health;
                if trouble::kinds(vm, state.now).next() != was_troubled {
                    state.vms.invalidate();
                }
            }
        }
        (Feed::Processes(_), News::Processes(processes)) => {
            data.inspection.processes = Some(processes);
            state.processes.invalidate();
        }
        (Feed::Graphs(Some(_), _), News::Graphs(graphs)) => data.inspection.graphs = graphs,
        (Feed::Graphs(None, _), News::Graphs(graphs)) => {
            data.set_history(graphs);
            state.wakes.invalidate();
        }
        (Feed::Timeline(..), News::Timeline(entries)) => {
            data.timeline = entries;
            state.events.invalidate();
        }
        (Feed::History(_), News::Timeline(entries)) => data.page_history = Some(entries),
        (Feed::Audit, News::Audit(entries)) => {
            data.audit = entries;
            state.audit.invalidate();
        }
        (Feed::Caller, News::Caller(caller)) => data.caller = Some(caller),
        (Feed::Disk { .. }, News::Disk(report)) => {
            data.disk = Some(report);
            data.disk_request.is_answered = true;
        }
        _ => {}
    }
}
