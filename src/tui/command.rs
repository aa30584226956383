//! The one table of commands. Keys, hints, help and the `:` prompt are all read from it.

use super::state::View::{self, Approvals, Events, Fleet, Latency, Logs, Retention, Snapshots, Usage};
use crate::model::Permission::{self, Decide, Operate, Work};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Motion {
    Up,
    Down,
    PageUp,
    PageDown,
    Top,
    Bottom,
}

impl Motion {
    /// Where it leads from `position`, among `0..=last`.
    pub fn apply(self, position: usize, page: usize, last: usize) -> usize {
        let position = position.min(last);
        let next = match self {
            Self::Up => position.saturating_sub(1),
            Self::Down => position.saturating_add(1),
            Self::PageUp => position.saturating_sub(page.max(1)),
            Self::PageDown => position.saturating_add(page.max(1)),
            Self::Top => 0,
            Self::Bottom => last,
        };
        next.min(last)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Next,
    Previous,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Command {
    New,
    Hibernate,
    HibernateCold,
    Standby,
    Archive,
    Adopt,
    Act,
    Checkpoint,
    Purge,
    Reload,
    Restore,
    Fork,
    Shell,
    GuestLog,
    Retain,
    Reboot,
    Delete,
    Race,
    Set,
    Hold,
    Release,
    Allow,
    Recheck,
    Unblock,
    Recover,
    Snapshot,
    Rollback,
    Prune,
    Verify,
    Approve,
    Note,
    Amend,
    Review,
    File(Direction),
    Match(Direction),
    Deny,
    Cancel,
    Compensate,
    Renew,
    ScrollRequest(Motion),
    Audit,
    Troubles,
    Processes,
    Signal,
    Graphs,
    Zoom(Direction),
    SetZoom,
    Slowest,
    Fold,
    Tree,
    Context,
    Namespace,
    SavedView,
    Json,
    Copy,
    Mouse,
    Start,
    Details,
    Mark,
    MarkAll,
    Filter,
    Sort,
    Reverse,
    Level,
    Goto,
    Move(Motion),
    Show(View),
    NextView,
    PreviousView,
    Prompt,
    Messages,
    Theme,
    Redraw,
    Next,
    Back,
    Help,
    Quit,
}

#[derive(Debug)]
pub struct Spec {
    pub command: Command,
    /// What the prompt and the configuration call it.
    pub name: &'static str,
    /// The default keys, apart by spaces.
    pub keys: &'static str,
    pub about: &'static str,
    /// What may follow the name at the prompt.
    pub argument: Option<&'static str>,
    /// Whether `--read-only` refuses it.
    pub changes_fleet: bool,
    /// What a caller's role must give for it to be hinted.
    pub permission: Permission,
    /// The views whose hint bar offers it.
    pub hinted_in: &'static [View],
    /// Whether its default keys give way to those in the configuration. Set it for every command that is
    /// added, so that a configuration which an earlier version accepted still loads.
    pub gives_way: bool,
}

const fn looks(command: Command, name: &'static str, keys: &'static str, about: &'static str) -> Spec {
    Spec {
        command,
        name,
        keys,
        about,
        argument: None,
        changes_fleet: false,
        permission: Permission::View,
        hinted_in: &[],
        gives_way: false,
    }
}

const fn changes(command: Command, name: &'static str, keys: &'static str, about: &'static str) -> Spec {
    Spec { changes_fleet: true, permission: Operate, ..looks(command, name, keys, about) }
}

impl Spec {
    const fn takes(self, argument: &'static str) -> Self {
        Self { argument: Some(argument), ..self }
    }

    const fn hint(self, hinted_in: &'static [View]) -> Self {
        Self { hinted_in, ..self }
    }

    const fn needs(self, permission: Permission) -> Self {
        Self { permission, ..self }
    }

    const fn giving_way(self) -> Self {
        Self { gives_way: true, ..self }
    }
}

use Command as C;

/// By the headings of the help page. Hints appear in this order, and the last ones go first.
#[rustfmt::skip]
pub const GROUPS: &[(&str, &[Spec])] = &[
    ("VMs", &[
        changes(C::New, "new", "n", "create a VM").takes("NAME").hint(&[Fleet]).needs(Work),
        changes(C::Hibernate, "hibernate", "h", "put to sleep").hint(&[Fleet]).needs(Work),
        changes(C::HibernateCold, "hibernate-cold", "H", "put to sleep and drop the warm copy").needs(Work),
        changes(C::Standby, "standby", "", "put to sleep, ready for a hot wake").needs(Work),
        changes(C::Restore, "restore", "r", "wake").hint(&[Fleet, Retention]).needs(Work),
        changes(C::Fork, "fork", "f", "fork the VM, or the selected snapshot").takes("COUNT").hint(&[Fleet, Snapshots]).needs(Work),
        changes(C::Shell, "shell", "s", "open a shell in the guest").hint(&[Fleet]),
        looks(C::GuestLog, "guest-log", "l", "follow the guest's console"),
        changes(C::Retain, "retain", "e", "set or extend the retention").takes("DURATION").hint(&[Fleet, Snapshots, Retention]),
        changes(C::Set, "set", "i", "change idle time, ports, egress, labels").takes("IDLE"),
        changes(C::Hold, "hold", "p", "cut it off and keep it asleep").hint(&[Fleet]).needs(Decide),
        changes(C::Release, "release", "R", "let a held VM wake again").hint(&[Fleet]),
        changes(C::Allow, "allow", "A", "allow a host that was refused").takes("RULE").hint(&[Fleet]),
        changes(C::Recheck, "recheck", "w", "run the wake checks again").hint(&[Fleet]).needs(Work),
        changes(C::Unblock, "unblock", "W", "override a failed wake check").hint(&[Fleet]),
        changes(C::Race, "race", "F", "try a command in forks; keep the best").needs(Work),
        changes(C::Reboot, "reboot", "B", "boot the VM's disk afresh").takes("MEMORY DISK").hint(&[Fleet]),
        changes(C::Delete, "delete", "ctrl-d", "remove the VM, or the selected snapshot"),
        changes(C::Purge, "purge", "", "delete the VM with no way back"),
    ]),
    ("Diagnosis", &[
        looks(C::Troubles, "troubles", "!", "why each VM needs attention").hint(&[Fleet]).giving_way(),
        looks(C::Processes, "processes", "I", "the guest's processes").giving_way(),
        changes(C::Signal, "signal", "X", "signal the selected process").takes("SIGNAL").giving_way(),
        looks(C::Slowest, "slowest", "*", "select the slowest wake, then the next").hint(&[Latency]).giving_way(),
        looks(C::Zoom(Direction::Previous), "zoom-in", "+ =", "graph a shorter time").giving_way(),
        looks(C::Zoom(Direction::Next), "zoom-out", "-", "graph a longer time, up to a week").hint(&[Latency, Usage]).giving_way(),
        looks(C::SetZoom, "zoom", "0", "graph so long a time, or what fits").takes("DURATION").giving_way(),
        looks(C::Graphs, "graphs", "Z", "hide or show the fleet's graphs").giving_way(),
    ]),
    ("Approvals", &[
        looks(C::Approve, "approve", "a", "open the queue and, there, the request").hint(&[Fleet, Approvals]),
        changes(C::Act, "act", "", "send a shell line through the gate").takes("LINE").needs(Work),
        changes(C::Deny, "deny", "x", "deny a request").takes("REASON").hint(&[Approvals]).needs(Decide),
        changes(C::Amend, "amend", "E", "edit a request's command").hint(&[Approvals]).giving_way().needs(Decide),
        changes(C::Note, "note", "#", "approve a request with a note").takes("TEXT").giving_way().needs(Decide),
        changes(C::Cancel, "cancel", "c", "cancel a request, or stop one that runs").hint(&[Approvals]).needs(Permission::Cancel),
        changes(C::Compensate, "compensate", "C", "run the command that undoes a request").hint(&[Approvals]).needs(Decide),
        changes(C::Renew, "renew", "", "keep a request's evidence for longer").needs(Decide),
        looks(C::ScrollRequest(Motion::PageDown), "request-down", "J", "scroll the evidence down"),
        looks(C::ScrollRequest(Motion::PageUp), "request-up", "K", "scroll the evidence up"),
        looks(C::Audit, "audit", "L", "the audit trail, or back to the log").hint(&[Logs]),
    ]),
    ("Review", &[
        looks(C::Review, "review", "d", "a request's scripts, diffs and output").giving_way(),
        looks(C::File(Direction::Next), "next-file", "]", "the next file").giving_way(),
        looks(C::File(Direction::Previous), "previous-file", "[", "the previous file").giving_way(),
        looks(C::Match(Direction::Next), "next-match", "n", "while searching, the next match").giving_way(),
        looks(C::Match(Direction::Previous), "previous-match", "N", "while searching, the previous match").giving_way(),
    ]),
    ("Snapshots", &[
        changes(C::Snapshot, "snapshot", "t", "take a snapshot").hint(&[Snapshots]).needs(Work),
        changes(C::Checkpoint, "checkpoint", "", "take a snapshot of /workspace alone").needs(Work),
        changes(C::Rollback, "rollback", "b", "go back to a snapshot, or before a request").hint(&[Snapshots, Approvals]),
        changes(C::Recover, "recover", "u", "bring back an expired or removed VM").takes("NAME").hint(&[Fleet, Snapshots, Retention]),
        changes(C::Archive, "archive", "", "put to sleep and move to the archive").needs(Work),
        changes(C::Adopt, "adopt", "", "list the archive, or take a VM from it").takes("NAME"),
        changes(C::Prune, "prune", "P", "drop old snapshots and reclaim space").takes("KEEP").hint(&[Snapshots, Usage]),
        changes(C::Verify, "verify", "V", "check all stored data").hint(&[Usage]),
    ]),
    ("Lists", &[
        looks(C::Details, "details", "enter", "show all about the selected row").hint(&[Fleet, Approvals, Snapshots, Latency, Events, Retention]),
        looks(C::Filter, "filter", "/", "filter the list, or search the log").takes("TERMS").hint(View::ALL),
        looks(C::Mark, "mark", "space", "mark a row; keys then act on all marked").hint(&[Fleet, Approvals, Retention]),
        looks(C::MarkAll, "mark-all", "ctrl-a", "mark every listed row"),
        looks(C::Sort, "sort", "o", "sort by the next column").takes("COLUMN").hint(&[Fleet, Latency, Usage]),
        looks(C::Reverse, "reverse", "O", "reverse the order"),
        looks(C::Fold, "fold", "z", "fold or unfold a VM's forks").hint(&[Fleet]).giving_way(),
        looks(C::Tree, "tree", "", "list troubled VMs in their place, or first"),
        looks(C::Context, "ctx", "", "switch to another host, or list the contexts").takes("CONTEXT"),
        looks(C::Namespace, "ns", "", "list one namespace, or all again").takes("NAMESPACE"),
        looks(C::SavedView, "view", "", "use a view from the configuration").takes("NAME"),
        looks(C::Json, "json", "{", "show the selected row as JSON").giving_way(),
        looks(C::Copy, "copy", "Y", "copy the row's name, or the JSON").giving_way(),
        looks(C::Level, "level", "v", "change the log level").takes("LEVEL").hint(&[Logs]),
        looks(C::Goto, "goto", "", "select a VM by name").takes("NAME"),
        looks(C::Move(Motion::Up), "up", "k up", "move up"),
        looks(C::Move(Motion::Down), "down", "j down", "move down"),
        looks(C::Move(Motion::PageUp), "page-up", "pageup ctrl-b", "move a page up"),
        looks(C::Move(Motion::PageDown), "page-down", "pagedown ctrl-f", "move a page down"),
        looks(C::Move(Motion::Top), "top", "g home", "go to the top"),
        looks(C::Move(Motion::Bottom), "bottom", "G end", "go to the end, and follow a log").hint(&[Logs]),
    ]),
    ("Console", &[
        looks(C::Show(Fleet), "fleet", "1", "the VMs"),
        looks(C::Show(Approvals), "approvals", "2", "requests to run risky commands"),
        looks(C::Show(Snapshots), "snapshots", "3", "what each VM can go back to"),
        looks(C::Show(Latency), "latency", "4", "how long wakes take"),
        looks(C::Show(Usage), "usage", "5", "memory and disk, and what to remove"),
        looks(C::Show(Logs), "logs", "6", "the orchestrator's log"),
        looks(C::Show(Events), "events", "7", "what happened, and who did it").giving_way(),
        looks(C::Show(Retention), "retention", "8", "what expires when").giving_way(),
        looks(C::NextView, "next-view", "tab", "the next view"),
        looks(C::PreviousView, "previous-view", "backtab", "the previous view"),
        looks(C::Prompt, "command", ":", "run a command by name").hint(View::ALL),
        looks(C::Messages, "messages", "m", "results, warnings and errors so far"),
        looks(C::Theme, "theme", "T", "the next theme").takes("NAME"),
        changes(C::Reload, "reload", "", "have the configuration read again"),
        looks(C::Start, "start", "S", "start an orchestrator, if it has gone").giving_way(),
        looks(C::Mouse, "mouse", "", "turn the mouse off or on"),
        looks(C::Redraw, "redraw", "ctrl-l", "paint the screen again"),
        looks(C::Next, "next", "right .", "in the demo, go on to the next step"),
        looks(C::Back, "back", "esc", "close, unmark, or clear the filter"),
        looks(C::Help, "help", "?", "this page"),
        looks(C::Quit, "quit", "q ctrl-c", "leave the console"),
    ]),
];

pub fn all() -> impl Iterator<Item = &'static Spec> {
    GROUPS.iter().flat_map(|(_, specs)| *specs)
}

pub fn named(name: &str) -> Option<&'static Spec> {
    all().find(|spec| spec.name == name)
}

impl Command {
    /// Whether its keys work only during a search of the review page, so that others may share them.
    pub fn is_for_search(self) -> bool {
        matches!(self, Self::Match(_))
    }

    /// Whether it ends, deletes or lets through something, so that no guess at a slip may suggest it.
    pub fn is_destructive(self) -> bool {
        use Command::*;
        matches!(
            self,
            Delete
                | Purge
                | Prune
                | Reboot
                | Rollback
                | Signal
                | Hold
                | Unblock
                | Deny
                | Cancel
                | Compensate
                | Quit
        )
    }

    pub fn changes_fleet(self) -> bool {
        all().any(|spec| spec.command == self && spec.changes_fleet)
    }
}
