//! What goes into the update step, and what comes out of it.

use std::time::Duration;

use ratatui::layout::Position;

use super::keymap::Key;
use super::requests::{Answer, Request};
use super::state::View;
use crate::model::filter::Filter;
use crate::model::*;

#[derive(Debug, Clone)]
pub enum Message {
    Key(Key),
    Mouse(Mouse),
    Paste(String),
    Change(Change),
    /// The event stream broke. The next overview means that it is back.
    Disconnected,
    /// Why another machine cannot be reached.
    Unreachable(Error),
    Answered {
        job: JobId,
        subject: String,
        result: Result<Answer>,
    },
    /// News from the feed that the screen asked for.
    Fed(Feed, Result<News>),
    Cue(Cue),
    /// Something went wrong outside any job.
    Failed(Error),
    /// Time has passed.
    Tick,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mouse {
    /// The left button was pressed on this cell.
    Click(Position),
    WheelUp,
    WheelDown,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Effect {
    /// Make the calls, and send `Message::Answered` for each.
    Start {
        job: JobId,
        calls: Vec<Call>,
    },
    Shell {
        vm: VmId,
        name: String,
    },
    Bell,
    /// Put this on the terminal's clipboard.
    Copy(String),
    /// Have the terminal report the mouse, or not.
    Mouse(bool),
    StartOrchestrator,
    /// Start afresh on the context of this name.
    SwitchContext(String),
    /// Let the demo go on.
    Next,
    Redraw,
    Exit(Exit),
}

/// What the event stream does not carry. It is followed only while it is on screen.
#[derive(Debug, Clone, PartialEq)]
pub enum Feed {
    GuestLog(VmId),
    /// What only the description of one VM holds: its connections and its freshest health.
    Vm(VmId),
    Processes(VmId),
    /// The graphs of one VM or of the host, for so long a time.
    Graphs(Option<VmId>, Duration),
    /// The latest entries of the timeline that pass a filter, in one namespace or in all.
    Timeline(Filter, Option<Name>),
    /// The part of the timeline that a page shows.
    History(Box<TimelineQuery>),
    Caller,
    /// The account of the home. It is read again whenever the size of the snapshots and warm copies changes.
    Disk {
        stored_bytes: u64,
    },
    Audit,
    /// The text of a library that a request's evidence only names. It is fetched once.
    Script {
        action: ActionId,
        revision: u32,
        path: String,
    },
}

#[derive(Debug, Clone)]
pub enum News {
    /// The end of the log, in place of what was shown.
    GuestLog(String),
    Vm {
        connections: Vec<LoggedConnection>,
        health: Option<Box<Health>>,
    },
    Processes(Vec<GuestProcess>),
    Graphs(Graphs),
    /// The entries to show, oldest first, in place of those shown.
    Timeline(Vec<TimelineEntry>),
    Caller(Caller),
    Disk(DiskReport),
    /// The latest entries, in place of those shown.
    Audit(Vec<AuditEntry>),
    Script(Script),
}

/// What the demo tells the console.
#[derive(Debug, Clone)]
pub enum Cue {
    Step {
        number: usize,
        of: usize,
        title: &'static str,
    },
    Say(String),
    /// What a guest printed last.
    Quote(String),
    Show(View),
    Select(VmId),
    /// Whether it waits for a key.
    Waits(bool),
}

/// What becomes of an embedded orchestrator.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Exit {
    HandOver,
    Stop,
    /// It has been stopped already.
    Finish,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct JobId(pub u64);

#[derive(Debug, Clone, PartialEq)]
pub struct Call {
    /// What it is about, as the operator knows it.
    pub subject: String,
    pub request: Request,
}
