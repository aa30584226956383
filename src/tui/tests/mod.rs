//! Tests of the console as a whole, without a terminal or an orchestrator.

mod answers;
mod approvals;
mod boundary;
mod fixtures;
mod frames;
mod habits;
mod random;
mod review;
mod safety;
mod triage;

use std::collections::BTreeMap;
use std::time::Duration;

use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use unicode_width::UnicodeWidthStr;

use super::keymap::Keymap;
use super::message::{Call, Cue, Effect, Feed, Message, Mouse, News};
use super::requests::{ActionRequest, Answer, Request, VmRequest};
use super::state::State;
use super::theme::{Abilities, Palette, Theme};
use super::{update, view};
use crate::model::*;

const FULL: Abilities = Abilities { palette: Palette::Full, unicode: true };

/// Drives the state as the runtime does, with a frame after each key.
struct Console {
    state: State,
    size: (u16, u16),
}

impl Console {
    fn over(overview: Overview) -> Self {
        let keymap = Keymap::new(&BTreeMap::new()).unwrap();
        let state = State::new(Theme::built_in("dark", FULL).unwrap(), keymap, fixtures::now());
        let mut console = Self { state, size: (80, 24) };
        console.change(Change::Overview(Box::new(overview)));
        console
    }

    /// Its rows are in the order that `fixtures::busy` gives, whatever trouble they are in.
    fn busy() -> Self {
        let mut console = Self::over(fixtures::busy());
        console.state.vms.order.is_plain_tree = true;
        console
    }

    fn send(&mut self, message: Message) -> Vec<Effect> {
        let now = self.state.now;
        update::update(&mut self.state, message, now)
    }

    fn change(&mut self, change: Change) -> Vec<Effect> {
        self.send(Message::Change(change))
    }

    fn change_vm(&mut self, vm: Vm) {
        self.change(Change::Vm(Box::new(vm)));
    }

    fn wait(&mut self, duration: Duration) {
        self.state.now = self.state.now + duration;
    }

    /// Keys as the configuration names them, apart by spaces.
    fn press(&mut self, keys: &str) -> Vec<Effect> {
        let press = |key: &str| {
            let effects = self.send(Message::Key(key.parse().unwrap()));
            self.draw();
            effects
        };
        keys.split(' ').flat_map(press).collect()
    }

    /// Types text and presses Enter.
    fn enter(&mut self, text: &str) -> Vec<Effect> {
        self.send(Message::Paste(text.into()));
        self.press("enter")
    }

    fn run(&mut self, command: &str) -> Vec<Effect> {
        self.press(":");
        self.enter(command)
    }

    fn answer(&mut self, subject: &str, result: Result<Answer>) -> Vec<Effect> {
        self.send(Message::Answered { job: self.state.last_job, subject: subject.into(), result })
    }

    fn feed(&mut self, news: News) {
        for feed in self.state.feeds() {
            self.send(Message::Fed(feed, Ok(news.clone())));
        }
    }

    /// Answers every feed that the screen asks for.
    fn feed_all(&mut self) {
        for news in [
            News::Caller(Caller::everywhere("root".into(), Role::Operator)),
            News::Disk(fixtures::disk()),
            News::Audit(fixtures::audit()),
            News::Timeline(fixtures::timeline()),
            News::Processes(fixtures::processes()),
            News::Graphs(fixtures::graphs()),
        ] {
            self.feed(news);
        }
    }

    /// Clicks on the first cell of some text on the screen.
    fn click(&mut self, text: &str) -> Vec<Effect> {
        let screen = self.screen();
        let found = screen.lines().enumerate().find_map(|(y, row)| Some((row[..row.find(text)?].width(), y)));
        let (x, y) = found.unwrap_or_else(|| panic!("{text:?} is not in\n{screen}"));
        self.send(Message::Mouse(Mouse::Click((x as u16, y as u16).into())))
    }

    fn change_action(&mut self, action: Action) {
        self.change(Change::Action(Box::new(action)));
    }

    fn draw(&mut self) -> (Buffer, Option<Timestamp>) {
        self.send(Message::Tick);
        let mut buffer = Buffer::empty(Rect::new(0, 0, self.size.0, self.size.1));
        let next_change = view::draw(&self.state, &mut buffer);
        self.state.needs_frame = false;
        (buffer, next_change)
    }

    fn screen(&mut self) -> String {
        let buffer = self.draw().0;
        let row = |y| {
            let (mut row, mut x) = (String::new(), 0);
            while let Some(cell) = buffer.cell((x, y)) {
                row += cell.symbol();
                x += cell.symbol().width().max(1) as u16;
            }
            row.trim_end().to_owned()
        };
        (0..self.size.1).map(row).collect::<Vec<_>>().join("\n")
    }

    #[track_caller]
    fn shows(&mut self, text: &str) {
        let screen = self.screen();
        assert!(screen.contains(text), "{text:?} is not in\n{screen}");
    }

    #[track_caller]
    fn hides(&mut self, text: &str) {
        let screen = self.screen();
        assert!(!screen.contains(text), "{text:?} is in\n{screen}");
    }
}

fn requests(effects: Vec<Effect>) -> Vec<Request> {
    let calls = effects.into_iter().flat_map(|effect| match effect {
        Effect::Start { calls, .. } => calls,
        _ => Vec::new(),
    });
    calls.map(|Call { request, .. }| request).collect()
}

fn hibernate(number: u32) -> Request {
    Request::Vm(fixtures::vm_id(number), VmRequest::Hibernate(HibernateRequest::default()))
}

fn approval(number: u32, confirm: Option<&str>) -> Request {
    let request =
        ApproveRequest { revision: Some(1), confirm: confirm.map(Into::into), note: None, allow_for: None };
    Request::Action(fixtures::action_id(number), ActionRequest::Approve(request))
}

/// Keys that open each view, page and dialog of the busy fleet.
const SCENES: &[(&str, &str)] = &[
    ("fleet", "j"),
    ("approvals", "2"),
    ("snapshots", "3"),
    ("latency", "4"),
    ("usage", "5"),
    ("logs", "6"),
    ("details", "j enter"),
    ("request", "2 G enter"),
    ("snapshot", "3 enter"),
    ("help", "?"),
    ("sorted_and_marked", "o o o o o O space g space"),
    ("filter", "/ c o d"),
    ("prompt", ": r e tab"),
    ("new", "n . . / x enter"),
    ("fork", "j f"),
    ("retain", "j j j e"),
    ("delete", "ctrl-a ctrl-d"),
    ("reboot", "B"),
    ("rollback", "3 b"),
    ("rollback_past_an_action", "2 G b"),
    ("recover", "G k k u"),
    ("prune", "P"),
    ("approve", "a a"),
    ("approve_critical", "a a G y b i l l"),
    ("evidence", "2 J"),
    ("review", "2 enter ] ]"),
    ("amend", "2 E ctrl-w 4"),
    ("note", "a a # o k"),
    ("cancel", "2 c"),
    ("compensate", "2 G C"),
    ("audit", "L"),
    ("audit_entry", "L enter"),
    ("audit_operation", "L j enter"),
    ("allow", "j A"),
    ("set", "j i"),
    ("race", "j F"),
    ("unblock", "j j W"),
    ("deny", "x n o"),
    ("quit", "q"),
    ("events", "7"),
    ("event", "7 enter"),
    ("retention", "8"),
    ("troubles", "!"),
    ("processes", "j I"),
    ("signal", "j I X"),
    ("wake", "4 * enter"),
    ("json", "j {"),
    ("no_graphs", "Z"),
    ("zoomed_out", "4 - -"),
    ("bad_filter", "/ s t a t : r"),
];

fn scene(keys: &str) -> Console {
    let mut console = Console::busy();
    console.state.embedded = true;
    for key in keys.split(' ') {
        console.press(key);
        console.feed_all();
    }
    console
}
