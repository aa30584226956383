//! The table of requests: what is about to run, then those that wait, by urgency, then the rest, newest first.

use std::cmp::{Ordering, Reverse};

use ratatui::text::{Line, Span};

use super::words;
use crate::model::filter::{Key, Kind, Value};
use crate::model::{Action, ActionId, ActionState, DryRunOutcome, Risk, Timestamp, text};
use crate::present;
use crate::tui::data::{Data, full_name, urgency};
use crate::tui::list::{Column, Item, SortKey, Width};
use crate::tui::paint::Paint;

impl Item for Action {
    type Id = ActionId;

    const COLUMNS: &[Column<Self>] = &[
        super::label_column("VM", 8),
        Column {
            title: "RISK",
            width: Width::Left(8),
            priority: 7,
            cell: |action, paint| risk(action.risk, paint).into(),
            key: |action, _| SortKey::Number(action.risk as u64),
        },
        Column {
            title: "STATE",
            width: Width::Left(13),
            priority: 8,
            cell: |action, paint| standing(action, paint).into(),
            key: |action, _| SortKey::Number(action.state as u64),
        },
        Column {
            title: "DRY RUN",
            width: Width::Left(14),
            priority: 3,
            cell: |action, paint| {
                outcome(action).map(|outcome| dry_run(outcome, paint).into()).unwrap_or_default()
            },
            key: |action, _| SortKey::maybe(outcome(action).map(|outcome| outcome as u64)),
        },
        Column {
            title: "TIME LEFT",
            width: Width::Right(9),
            priority: 5,
            cell: |action, paint| deadline(action).map(|at| paint.countdown(at).into()).unwrap_or_default(),
            key: |action, _| SortKey::maybe(deadline(action).map(Timestamp::millis)),
        },
        Column {
            title: "ASKED",
            width: Width::Right(8),
            priority: 2,
            cell: |action, paint| Line::styled(paint.ago(action.created_at), paint.theme.dim),
            key: |action, _| SortKey::Number(action.created_at.millis()),
        },
        Column {
            title: "COMMAND",
            width: Width::Fill(20),
            priority: 6,
            cell: |action, paint| paint.glimpse(&action.command).into(),
            key: |action, _| SortKey::text(text::shorten(&action.command, 200)),
        },
    ];

    const KEYS: &[Key] = &[
        Key::new(&["name", "vm"], Kind::Searched),
        Key::new(&["ns", "namespace"], Kind::Whole),
        Key::new(&["state"], Kind::Word(|| words(ActionState::ALL, ActionState::as_str))),
        Key::new(&["risk"], Kind::Word(|| words(Risk::ALL, Risk::as_str))),
        Key::new(&["command"], Kind::Searched),
        Key::new(&["id"], Kind::Text),
        Key::new(&["by"], Kind::Text),
        Key::new(&["age"], Kind::Duration),
    ];

    fn all(data: &Data) -> impl Iterator<Item = &Self> {
        data.actions.values()
    }

    fn find<'a>(data: &'a Data, id: &ActionId) -> Option<&'a Self> {
        data.actions.get(id)
    }

    fn id(&self) -> &ActionId {
        &self.id
    }

    fn label(&self) -> String {
        full_name(&self.namespace, &self.vm)
    }

    fn value(&self, key: &str, data: &Data) -> Value {
        match key {
            "name" => Value::text(self.label()),
            "ns" => Value::text(&self.namespace),
            "state" => Value::text(self.state),
            "risk" => Value::text(self.risk),
            "command" => Value::text(&self.command),
            "id" => Value::text(&self.id),
            "by" => Value::text(&self.requested_by),
            "age" => Value::duration(Some(data.now.since(self.created_at))),
            _ => Value::Absent,
        }
    }

    fn copied(&self) -> String {
        self.id.to_string()
    }

    fn compare(&self, other: &Self) -> Ordering {
        let [ours, theirs] = [self, other].map(|action| {
            let is_delayed = action.state == ActionState::Delayed;
            let waits = action.state == ActionState::Pending;
            let about_to_run = (!is_delayed, is_delayed.then_some(action.runs_at));
            let waiting = (!waits, waits.then(|| urgency(action)));
            (about_to_run, waiting, action.state.has_ended(), Reverse(action.created_at))
        });
        ours.cmp(&theirs)
    }
}

/// When one that waits lapses, or one that is delayed runs.
pub fn deadline(action: &Action) -> Option<Timestamp> {
    match action.state {
        ActionState::Pending => action.expires_at,
        ActionState::Delayed => action.runs_at,
        ActionState::Running => action.valid_until,
        _ => None,
    }
}

pub fn outcome(action: &Action) -> Option<DryRunOutcome> {
    action.evidence.as_ref().map(|evidence| evidence.dry_run.outcome)
}

pub fn dry_run(outcome: DryRunOutcome, paint: &Paint) -> Span<'static> {
    match outcome {
        DryRunOutcome::Passed => Span::styled("✓ passed", paint.theme.good),
        DryRunOutcome::Failed => Span::styled("✗ failed", paint.theme.danger.bold()),
        DryRunOutcome::NotTestable => Span::styled("! not testable", paint.theme.warning),
    }
}

pub fn risk(risk: Risk, paint: &Paint) -> Span<'static> {
    let style = match risk {
        Risk::Low | Risk::Medium => paint.theme.dim,
        Risk::High => paint.theme.warning.bold(),
        Risk::Critical => paint.theme.danger.bold(),
    };
    Span::styled(risk.as_str().to_uppercase(), style)
}

/// The state, with how many approvals it has if it needs several.
pub fn standing(action: &Action, paint: &Paint) -> Span<'static> {
    let state = state(action.state, paint);
    match present::progress(action) {
        Some(progress) => Span::styled(format!("{} {progress}", state.content), state.style),
        None if action.valid_until.is_some() => Span::styled("◐ approved", state.style),
        None if action.amended_to.is_some() => Span::styled("· amended", paint.theme.dim),
        None => state,
    }
}

pub fn state(state: ActionState, paint: &Paint) -> Span<'static> {
    use ActionState::*;
    let (symbol, style) = match state {
        Pending => ('◆', paint.theme.warning.bold()),
        Preparing | Delayed | Running => ('◐', paint.theme.accent),
        Succeeded | Compensated => ('✓', paint.theme.good),
        Failed | Unknown => ('✗', paint.theme.danger),
        Denied | Cancelled | Expired => ('·', paint.theme.dim),
    };
    Span::styled(format!("{symbol} {state}"), style)
}
