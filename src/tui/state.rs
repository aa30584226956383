//! Everything that the console shows or remembers.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use ratatui::layout::Rect;

use super::data::{Data, Inspection, Wake, push_bounded};
use super::dialog::{Dialog, Scroll};
use super::keymap::Keymap;
use super::list::{AnyList, List};
use super::message::{Call, Feed, JobId};
use super::recall::Recall;
use super::requests::{ActionRequest, Request};
use super::review::Review;
use super::stats::Tally;
use super::tables::retention;
use super::theme::Theme;
use super::zoom::Zoom;
use crate::model::config::Defaults;
use crate::model::vm_filter::SavedView;
use crate::model::*;

pub const KEPT_NOTES: usize = 1000;
const LONGEST_NOTE: usize = 1000;
/// How many entries of the timeline a page shows.
const PAGE_HISTORY: u32 = 100;
/// What happened this shortly before or after a wake may explain it.
pub const AROUND_A_WAKE: Duration = Duration::from_secs(5);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum View {
    Fleet,
    Approvals,
    Snapshots,
    Latency,
    Usage,
    Logs,
    Events,
    Retention,
}

impl View {
    pub const ALL: &[Self] = &[
        Self::Fleet,
        Self::Approvals,
        Self::Snapshots,
        Self::Latency,
        Self::Usage,
        Self::Logs,
        Self::Events,
        Self::Retention,
    ];

    pub fn title(self) -> &'static str {
        match self {
            Self::Fleet => "Fleet",
            Self::Approvals => "Approvals",
            Self::Snapshots => "Snapshots",
            Self::Latency => "Latency",
            Self::Usage => "Usage",
            Self::Logs => "Logs",
            Self::Events => "Events",
            Self::Retention => "Retention",
        }
    }
}

/// Text that covers the view until Esc. Keys act on what it is about.
#[derive(Debug)]
pub enum Page {
    Help,
    Messages,
    Troubles,
    Vm(VmId),
    /// The VM's page, with the keys on its processes.
    Processes(VmId),
    Wake(Box<Restore>),
    Event(Box<TimelineEntry>),
    Json {
        title: String,
        text: String,
    },
    Review(Box<Review>),
    Snapshot(SnapshotId),
    Audit(Box<AuditEntry>),
    /// The text is absent until it has been read.
    GuestLog(VmId, Option<String>),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tone {
    Plain,
    Done,
    Warning,
    Error,
}

/// Something said to the operator. Its text is raw: escape it before showing it.
#[derive(Debug, Clone)]
pub struct Note {
    pub at: Timestamp,
    pub tone: Tone,
    pub message: String,
    /// What is safe, and what to try.
    pub advice: Vec<String>,
}

impl Note {
    pub fn until(&self) -> Timestamp {
        self.at + Duration::from_secs(if self.tone >= Tone::Warning { 30 } else { 6 })
    }
}

/// Calls that were asked for together and have not all been answered.
#[derive(Debug)]
pub struct Job {
    pub first: Call,
    pub total: usize,
    pub answered: usize,
    pub failed: usize,
}

impl Job {
    /// As in "hibernating 3 VMs".
    pub fn doing_all(&self) -> String {
        match &self.first.request {
            Request::Action(_, ActionRequest::Deny(_)) => format!("denying {} requests", self.total),
            request => format!("{} {} VMs", request.doing(), self.total),
        }
    }
}

#[derive(Debug)]
pub struct LogView {
    /// The least severe that is shown.
    pub level: LogLevel,
    pub search: String,
    pub scroll: Scroll,
    /// The audit trail is shown in the log's place.
    pub is_audit: bool,
}

impl LogView {
    pub fn shows(&self, line: &LogLine) -> bool {
        let holds = |term: &str| {
            let term = term.to_lowercase();
            [&line.message, &line.target].iter().any(|text| text.to_lowercase().contains(&term))
        };
        line.level <= self.level && self.search.split_whitespace().all(holds)
    }
}

/// What a click on a part of the screen stands for.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Hit {
    Tab(View),
    /// A position in the list that has the keys.
    Row(usize),
    /// A position in the processes of the VM's page.
    Process(usize),
    /// The number of a wake on the latency graph.
    Wake(u64),
}

/// What the demo says above the view.
#[derive(Debug, Default)]
pub struct Caption {
    pub number: usize,
    pub of: usize,
    pub title: &'static str,
    pub text: String,
    pub quote: String,
    pub waits: bool,
    /// The demo leaves the view alone for a while after the viewer has used a key.
    pub last_key: Option<Timestamp>,
}

pub struct State {
    pub theme: Theme,
    pub keymap: Keymap,
    pub defaults: Defaults,
    pub views: BTreeMap<Name, SavedView>,
    pub takes_mouse: bool,
    /// What the last frame drew that can be clicked.
    pub hits: RefCell<Vec<(Rect, Hit)>>,
    pub read_only: bool,
    /// The orchestrator runs in this process.
    pub embedded: bool,
    /// The name of the context, if it is for another machine.
    pub context: Option<String>,
    /// The contexts that can be switched to.
    pub contexts: Vec<String>,
    /// Present in the demo.
    pub caption: Option<Caption>,

    pub now: Timestamp,
    pub data: Data,
    /// When the orchestrator went away.
    pub stale_since: Option<Timestamp>,
    /// Why, if it is on another machine.
    pub link_fault: Option<Error>,

    pub view: View,
    pub page: Option<(Page, Scroll)>,
    pub dialog: Option<Dialog>,
    pub vms: List<Vm>,
    pub actions: List<Action>,
    pub snapshots: List<Snapshot>,
    pub wakes: List<Wake>,
    pub namespaces: List<Tally>,
    pub audit: List<AuditEntry>,
    pub events: List<TimelineEntry>,
    pub expiring: List<Vm>,
    pub processes: List<GuestProcess>,
    pub log: LogView,
    pub zoom: Zoom,
    pub shows_graphs: bool,
    /// The wake that the key for the slowest one selected last.
    pub last_slowest: Option<u64>,
    pub command_history: Recall,
    pub filter_history: Recall,
    /// How far the request beside the queue is scrolled, and which one that is.
    pub evidence: (Option<ActionId>, Scroll),
    /// Why feeds on screen cannot be read.
    pub feed_faults: Vec<(Feed, Error)>,
    /// When the selected row last went away by itself and left another selected.
    pub displaced_at: Option<Timestamp>,
    /// The VM just asked for, to be selected when it appears unless a key comes first.
    pub awaited: Option<FullName>,

    pub jobs: BTreeMap<JobId, Job>,
    pub last_job: JobId,
    /// What the orchestrator last said of slow work, and when.
    pub progress: Option<(Timestamp, String)>,
    /// What the status line says.
    pub note: Option<Note>,
    pub notes: VecDeque<Note>,
    /// The operator has been told that quitting abandons calls.
    pub quit_was_questioned: bool,
    /// Something that is on screen may have changed since the last frame.
    pub needs_frame: bool,
    /// Only measurements have changed, which can wait a second to share a frame with a countdown.
    pub has_new_figures: bool,
}

impl State {
    pub fn new(theme: Theme, keymap: Keymap, now: Timestamp) -> Self {
        Self {
            theme,
            keymap,
            defaults: Defaults::default(),
            views: BTreeMap::new(),
            takes_mouse: true,
            hits: RefCell::default(),
            read_only: false,
            embedded: false,
            context: None,
            contexts: Vec::new(),
            link_fault: None,
            caption: None,
            now,
            data: Data::default(),
            stale_since: None,
            view: View::Fleet,
            page: None,
            dialog: None,
            vms: List::default(),
            actions: List::default(),
            snapshots: List::default(),
            wakes: List::default(),
            namespaces: List::default(),
            audit: List::default(),
            events: List::default(),
            expiring: retention::list(),
            processes: List::default(),
            zoom: Zoom::default(),
            shows_graphs: true,
            last_slowest: None,
            command_history: Recall::default(),
            filter_history: Recall::default(),
            log: LogView {
                level: LogLevel::Info,
                search: String::new(),
                scroll: Scroll::following(),
                is_audit: false,
            },
            evidence: Default::default(),
            feed_faults: Vec::new(),
            displaced_at: None,
            awaited: None,
            jobs: BTreeMap::new(),
            last_job: JobId(0),
            progress: None,
            note: None,
            notes: VecDeque::new(),
            quit_was_questioned: false,
            needs_frame: true,
            has_new_figures: false,
        }
    }

    /// The list that has the keys, with the data that it lists.
    pub fn list_and_data(&mut self) -> Option<(&mut dyn AnyList, &Data)> {
        let list: &mut dyn AnyList = match self.view {
            _ if matches!(self.page, Some((Page::Processes(_), _))) => &mut self.processes,
            View::Fleet => &mut self.vms,
            View::Events => &mut self.events,
            View::Retention => &mut self.expiring,
            View::Approvals => &mut self.actions,
            View::Snapshots => &mut self.snapshots,
            View::Latency => &mut self.wakes,
            View::Usage => &mut self.namespaces,
            View::Logs if self.log.is_audit => &mut self.audit,
            View::Logs => return None,
        };
        Some((list, &self.data))
    }

    pub fn list(&mut self) -> Option<&mut dyn AnyList> {
        self.list_and_data().map(|(list, _)| list)
    }

    /// Brings the present view's caches up to date. Returns whether its selected row went away.
    pub fn refresh(&mut self) -> bool {
        self.data.now = self.now;
        self.data.refresh();
        if self.inspected().is_some() {
            self.processes.refresh(&self.data);
        }
        let displaced = self.list_and_data().is_some_and(|(list, data)| list.refresh(data));
        if self.evidence.0.as_ref() != self.actions.selected() {
            self.evidence = (self.actions.selected().cloned(), Scroll::default());
        }
        if let Some((Page::Review(review), _)) = &mut self.page {
            review.refresh(&self.data);
        }
        displaced
    }

    pub fn invalidate_lists(&mut self) {
        self.vms.invalidate();
        self.actions.invalidate();
        self.snapshots.invalidate();
        self.wakes.invalidate();
        self.namespaces.invalidate();
        self.audit.invalidate();
        self.events.invalidate();
        self.expiring.invalidate();
    }

    /// Whether a page hides the list that would have the keys.
    pub fn is_list_covered(&self) -> bool {
        !matches!(self.page, None | Some((Page::Processes(_), _)))
    }

    /// The VM whose page is open.
    pub fn inspected(&self) -> Option<&VmId> {
        match &self.page {
            Some((Page::Vm(vm) | Page::Processes(vm), _)) => Some(vm),
            _ => None,
        }
    }

    /// Whether the caller's role gives a permission. Until the orchestrator has said who that is, all do.
    pub fn may(&self, permission: Permission, namespace: Option<&Name>) -> bool {
        self.data.caller.as_ref().is_none_or(|caller| match namespace {
            Some(namespace) => caller.may(permission, namespace),
            None => caller.may_somewhere(permission),
        })
    }

    /// The review page, if it is open.
    pub fn review(&self) -> Option<&Review> {
        match &self.page {
            Some((Page::Review(review), _)) => Some(review),
            _ => None,
        }
    }

    /// The request that the cancel key is for. What is about to run comes before the selected request,
    /// unless that one is counting down too, or is running and has its page open.
    pub fn request_to_cancel(&self) -> Option<&Action> {
        let subject = match (self.review(), &self.page, self.view) {
            (Some(review), ..) => self.data.actions.get(&review.action),
            (None, None, View::Approvals) => self.actions.selected_item(&self.data),
            _ => None,
        };
        match subject.map(|action| action.state) {
            Some(ActionState::Delayed) => subject,
            Some(ActionState::Running) if self.review().is_some() => subject,
            _ => self.data.about_to_run().or(subject),
        }
    }

    /// The feed that the open page or view is made from.
    pub fn feed(&self) -> Option<Feed> {
        match (&self.page, self.view) {
            _ if self.stale_since.is_some() => None,
            (Some((Page::GuestLog(vm, _), _)), _) => Some(Feed::GuestLog(vm.clone())),
            (Some((Page::Vm(vm) | Page::Processes(vm), _)), _) => Some(Feed::Vm(vm.clone())),
            (Some((Page::Review(review), _)), _) => review.feed(&self.data),
            (Some((Page::Wake(wake), _)), _) => {
                let took = Duration::try_from_secs_f64(wake.latency_ms / 1000.0).unwrap_or_default();
                Some(Feed::History(Box::new(TimelineQuery {
                    since: Some(wake.at.before(took).before(AROUND_A_WAKE)),
                    until: Some(wake.at + took + AROUND_A_WAKE),
                    limit: Some(PAGE_HISTORY),
                    ..TimelineQuery::default()
                })))
            }
            (None, View::Logs) if self.log.is_audit => Some(Feed::Audit),
            (None, View::Events) => {
                Some(Feed::Timeline(self.events.order.filter.clone(), self.data.namespace.clone()))
            }
            _ => None,
        }
    }

    /// All that the screen needs beyond the event stream.
    pub fn feeds(&self) -> Vec<Feed> {
        if self.data.status.is_none() || self.stale_since.is_some() {
            return Vec::new();
        }
        let mut feeds = vec![Feed::Caller, Feed::Graphs(None, self.zoom.fetched())];
        feeds.extend(self.feed());
        if self.data.caller.as_ref().is_some_and(Caller::sees_everything) {
            feeds.push(Feed::Disk { stored_bytes: self.data.disk_request.stored_bytes });
        }
        if let Some(vm) = self.inspected().and_then(|id| self.data.vms.get(id)) {
            let history = TimelineQuery {
                vm: Some(vm.id.to_string()),
                limit: Some(PAGE_HISTORY),
                ..TimelineQuery::default()
            };
            feeds.extend([
                Feed::History(Box::new(history)),
                Feed::Graphs(Some(vm.id.clone()), self.zoom.fetched()),
            ]);
            if vm.state == VmState::Running {
                feeds.push(Feed::Processes(vm.id.clone()));
            }
        }
        feeds
    }

    pub fn fault_of(&self, feed: &Feed) -> Option<&Error> {
        self.feed_faults.iter().find(|(failed, _)| failed == feed).map(|(_, error)| error)
    }

    pub fn filter(&mut self) -> String {
        self.list().map(|list| list.order().written.clone()).unwrap_or_else(|| self.log.search.clone())
    }

    /// A filter with a fault changes nothing.
    pub fn set_filter(&mut self, filter: &str) -> Result<()> {
        if let Some(list) = self.list() {
            return list.set_filter(filter);
        }
        self.log.search = filter.to_owned();
        self.log.scroll = Scroll::following();
        Ok(())
    }

    pub fn show(&mut self, view: View) {
        self.view = view;
        self.page = None;
    }

    pub fn open(&mut self, page: Page) {
        let inspected_before = self.inspected().cloned();
        let is_log = matches!(page, Page::GuestLog(..) | Page::Messages);
        self.page = Some((page, if is_log { Scroll::following() } else { Scroll::default() }));
        let vm = self.inspected().cloned();
        if vm.is_none() || vm != inspected_before {
            self.data.page_history = None;
            self.data.inspection = Inspection::default();
            self.processes = List::default();
        }
    }

    /// Puts a passing remark on the status line.
    pub fn say(&mut self, message: impl Into<String>) {
        self.note =
            Some(Note { at: self.now, tone: Tone::Plain, message: message.into(), advice: Vec::new() });
    }

    /// Adds to the messages page only.
    pub fn record(&mut self, tone: Tone, message: &str, advice: Vec<String>) -> Note {
        let bounded = |text: &str| text::shorten(text, LONGEST_NOTE).into_owned();
        let advice = advice.iter().map(|line| bounded(line)).collect();
        let note = Note { at: self.now, tone, message: bounded(message), advice };
        push_bounded(&mut self.notes, note.clone(), KEPT_NOTES);
        note
    }

    /// Adds to the messages page, and to the status line unless an error there has yet to be seen.
    pub fn announce(&mut self, tone: Tone, message: &str, advice: Vec<String>) {
        let note = self.record(tone, message, advice);
        if tone == Tone::Error
            || !self.note.as_ref().is_some_and(|note| note.tone == Tone::Error && note.until() > self.now)
        {
            self.note = Some(note);
        }
    }
}

/// The lines under an error's first.
pub fn advice(error: &Error) -> Vec<String> {
    error.safe.iter().cloned().chain(error.hint.iter().map(|hint| format!("try: {hint}"))).collect()
}
