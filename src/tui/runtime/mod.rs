//! The console's loop: it waits for a message, updates the state, carries out the effects and draws.

mod calls;
mod decode;
mod feeds;
mod link;
mod screen;
mod shell;

use std::io::{self, IsTerminal};
use std::panic::AssertUnwindSafe;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::{Notify, mpsc};
use tokio::time::{Instant, sleep_until};

use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use self::decode::Decoder;
use self::link::Link;
use self::screen::Screen;
use super::Options;
use super::demo::{self, Pace};
use super::keymap::Keymap;
use super::message::{Effect, Exit, Feed, Message};
use super::state::{Caption, State};
use super::theme::{Abilities, Theme};
use super::update::update;

use crate::daemon;
use crate::host::{self, settings::Settings};
use crate::model::{Context, Error, Result};

/// Events that come faster than this share a frame. A key is always drawn at once.
const FRAME_INTERVAL: Duration = Duration::from_millis(50);
/// A little over a second, so that new figures wait for the frame of a countdown that is running.
const FIGURES_INTERVAL: Duration = Duration::from_millis(1100);
/// How long an Esc waits to see whether it starts a longer key.
const ESCAPE_WAIT: Duration = Duration::from_millis(25);
/// More unread input than this was not typed, and is not worth a frame for each key.
const TYPED_AHEAD: usize = 64;
/// A flood waits in the orchestrator, which replaces what a slow reader missed.
const QUEUED_MESSAGES: usize = 256;
/// Timers stand still while a laptop sleeps, and the clock may be set.
const LONGEST_SLEEP: Duration = Duration::from_secs(60);

/// Runs the console until the operator leaves it. Needs a multi-threaded runtime.
pub async fn run(settings: Settings, options: Options) -> Result<()> {
    let mut state = initial_state(&settings, options)?;
    let signals = Signals::new().context("cannot watch for signals")?;
    let (client, embedded) = daemon::connect_or_embed(&settings).await?;
    state.embedded = embedded.is_some();

    // However the console ends, an embedded orchestrator's timers must go on.
    let outcome =
        Console::survive(state, Link { client: client.clone(), settings: settings.clone() }, signals, None)
            .await;
    match (embedded, &outcome) {
        (None, _) => {}
        (Some(embedded), Ok(Exit::Finish)) => embedded.finish().await,
        (Some(embedded), Ok(Exit::Stop)) if client.stop().await.is_ok() => embedded.finish().await,
        (Some(embedded), _) => embedded.hand_over().await?,
    }
    outcome.map(drop)
}

/// Runs the console over a throwaway fleet that acts out the demo. Needs a multi-threaded runtime.
pub async fn run_demo(settings: Settings, options: Options, pace: Pace) -> Result<()> {
    let state = State { caption: Some(Caption::default()), ..initial_state(&settings, options)? };
    let signals = Signals::new().context("cannot watch for signals")?;
    let home = demo::home(settings).await?;
    let (client, embedded) = daemon::connect_or_embed(&home.settings).await?;
    let outcome =
        Console::survive(state, Link { client, settings: home.settings.clone() }, signals, Some(pace)).await;
    if let Some(embedded) = embedded {
        embedded.finish().await;
    }
    home.discard().await.and(outcome.map(drop))
}

fn check_terminal() -> Result<()> {
    let needs = match std::env::var_os("TERM") {
        _ if !io::stdin().is_terminal() || !io::stdout().is_terminal() => "a terminal",
        Some(term) if term == "dumb" => "a terminal that can move its cursor, and TERM is dumb",
        _ => return Ok(()),
    };
    Err(Error::invalid(format!("the console needs {needs}")).hint("torpor ls, or torpor --help"))
}

fn initial_state(settings: &Settings, options: Options) -> Result<State> {
    let config = &settings.config;
    let abilities = Abilities::detect(|name| std::env::var(name).ok());
    let config_directory = settings.config_file.as_deref().and_then(Path::parent).unwrap_or(&settings.home);
    let theme = match (options.theme, &config.console.theme) {
        (Some(choice), _) => Theme::load(&choice, Path::new(""), abilities),
        (None, choice) => Theme::load(choice.as_deref().unwrap_or("dark"), config_directory, abilities),
    };
    let keymap = Keymap::new(&config.console.keys).context("cannot use [console.keys]")?;
    let state = State::new(theme?, keymap, host::now());
    check_terminal()?;
    Ok(State {
        read_only: options.read_only,
        defaults: config.defaults.clone(),
        views: config.views.clone(),
        takes_mouse: config.console.mouse,
        ..state
    })
}

struct Signals {
    endings: [Signal; 4],
    resize: Signal,
}

impl Signals {
    fn new() -> io::Result<Self> {
        let [a, b, c, d] =
            [SignalKind::hangup(), SignalKind::terminate(), SignalKind::interrupt(), SignalKind::quit()];
        let endings = [signal(a)?, signal(b)?, signal(c)?, signal(d)?];
        Ok(Self { endings, resize: signal(SignalKind::window_change())? })
    }
}

async fn any(signals: &mut [Signal]) {
    futures_util::future::select_all(signals.iter_mut().map(|signal| Box::pin(signal.recv()))).await;
}

/// Why the loop ends. Failing to use the terminal means that it has gone.
struct Leave(Exit);

impl From<io::Error> for Leave {
    fn from(_: io::Error) -> Self {
        Self(Exit::HandOver)
    }
}

struct Console {
    state: State,
    link: Link,
    /// The link that the console started with, and whether its orchestrator is embedded.
    first: (Link, bool),
    following: AbortOnDropHandle<()>,
    /// Set when the console leaves this context, which ends the calls to it.
    switched: CancellationToken,
    screen: Screen,
    decoder: Decoder,
    signals: Signals,
    outbox: mpsc::Sender<Message>,
    inbox: mpsc::Receiver<Message>,
    /// What tasks that panic say. It outlasts a switch of context.
    panicked: mpsc::Receiver<Message>,
    feeds: Vec<(Feed, AbortOnDropHandle<()>)>,
    /// Lets the demo go on.
    next: Arc<Notify>,
    last_frame: Instant,
    last_input: Instant,
    /// When the frame on screen goes out of date by itself.
    next_change: Option<Instant>,
}

impl Console {
    async fn survive(state: State, link: Link, signals: Signals, demo: Option<Pace>) -> Result<Exit> {
        let outcome = AssertUnwindSafe(Self::run(state, link, signals, demo)).catch_unwind().await;
        outcome.unwrap_or_else(|_| Err(Error::failed("the console crashed").safe("no VM was touched")))
    }

    async fn run(state: State, link: Link, signals: Signals, demo: Option<Pace>) -> Result<Exit> {
        let state = State { context: link.context(), contexts: link.known_contexts(), ..state };
        let (outbox, inbox) = mpsc::channel(QUEUED_MESSAGES);
        let (panics, panicked) = mpsc::channel(QUEUED_MESSAGES);
        screen::catch_panics(move |panic| {
            tracing::error!("{panic}");
            let _ = panics.try_send(Message::Failed(Error::failed(format!("a task {panic}"))));
        });
        let screen = Screen::open(state.takes_mouse).context("cannot set up the terminal")?;
        let following = follow_events(&link, &outbox);
        let next = Arc::<Notify>::default();
        let story = demo.map(|pace| demo::tell(link.client.clone(), outbox.clone(), next.clone(), pace));
        let _story = story.map(|story| AbortOnDropHandle::new(tokio::spawn(story)));
        let mut console = Self {
            first: (link.clone(), state.embedded),
            state,
            link,
            following,
            panicked,
            switched: CancellationToken::new(),
            screen,
            decoder: Decoder::default(),
            signals,
            outbox,
            inbox,
            feeds: Vec::new(),
            next,
            last_frame: Instant::now(),
            last_input: Instant::now(),
            next_change: None,
        };
        loop {
            if let Err(Leave(exit)) = console.turn().await {
                return Ok(exit);
            }
        }
    }

    async fn turn(&mut self) -> Result<(), Leave> {
        let frame_due = if self.state.needs_frame {
            Some(self.last_frame + FRAME_INTERVAL)
        } else if self.state.has_new_figures {
            self.next_change.into_iter().chain([self.last_frame + FIGURES_INTERVAL]).min()
        } else {
            self.next_change
        };
        let escape_due = self.decoder.is_waiting().then(|| self.last_input + ESCAPE_WAIT);
        // Keys that were typed as the console started wait for the fleet that they are meant for.
        let is_ready = self.state.data.status.is_some() || self.state.stale_since.is_some();
        let patience = self.last_input + Duration::from_secs(1);
        let takes_keys = is_ready || Instant::now() >= patience;
        tokio::select! {
            biased;
            () = any(&mut self.signals.endings) => return Err(Leave(Exit::HandOver)),
            bytes = self.screen.read(), if takes_keys => {
                self.decoder.feed(&bytes?);
                while let Some(message) = self.decoder.next() {
                    self.handle(message).await?;
                    if self.decoder.backlog() <= TYPED_AHEAD {
                        self.draw()?;
                    }
                }
                self.last_input = Instant::now();
            }
            () = wait_until(escape_due) => {
                if let Some(escape) = self.decoder.give_up() {
                    self.handle(escape).await?;
                    self.draw()?;
                }
            }
            _ = self.signals.resize.recv() => {
                self.screen.invalidate()?;
                self.draw()?;
            }
            () = wait_until(frame_due) => self.draw()?,
            Some(message) = self.inbox.recv() => self.handle(message).await?,
            Some(message) = self.panicked.recv() => self.handle(message).await?,
            () = sleep_until(patience), if !takes_keys => {}
        }
        Ok(())
    }

    async fn handle(&mut self, message: Message) -> Result<(), Leave> {
        for effect in update(&mut self.state, message, host::now()) {
            match effect {
                Effect::Shell { vm, name } => self.shell(vm, &name).await?,
                effect => self.perform(effect)?,
            }
        }
        Ok(())
    }

    fn perform(&mut self, effect: Effect) -> Result<(), Leave> {
        match effect {
            Effect::Start { job, calls } => {
                let calls = calls::run_job(self.link.client.clone(), job, calls, self.outbox.clone());
                tokio::spawn(self.switched.clone().run_until_cancelled_owned(calls));
            }
            Effect::Bell => self.screen.ring()?,
            Effect::Copy(text) => self.screen.copy(&text)?,
            Effect::Mouse(is_on) => self.screen.take_mouse(is_on)?,
            Effect::StartOrchestrator => {
                tokio::spawn(calls::start_orchestrator(self.link.settings.clone(), self.outbox.clone()));
            }
            Effect::SwitchContext(name) => {
                if let Err(error) = self.switch_context(&name) {
                    update(&mut self.state, Message::Failed(error), host::now());
                }
            }
            Effect::Next => self.next.notify_waiters(),
            Effect::Redraw => self.screen.invalidate()?,
            Effect::Exit(exit) => return Err(Leave(exit)),
            // Only a key asks for one, and `handle` takes keys.
            Effect::Shell { .. } => {}
        }
        Ok(())
    }

    /// Nothing of the former host is kept, and nothing that it still sends arrives, so no key can act on it.
    fn switch_context(&mut self, name: &str) -> Result<()> {
        let (first, is_embedded) = &self.first;
        self.link = first.switch_to(name)?;
        (self.outbox, self.inbox) = mpsc::channel(QUEUED_MESSAGES);
        self.feeds.clear();
        std::mem::take(&mut self.switched).cancel();
        self.following = follow_events(&self.link, &self.outbox);
        let former = &mut self.state;
        self.state = State {
            read_only: former.read_only,
            takes_mouse: former.takes_mouse,
            defaults: former.defaults.clone(),
            views: std::mem::take(&mut former.views),
            command_history: std::mem::take(&mut former.command_history),
            embedded: *is_embedded && self.link.context().is_none(),
            context: self.link.context(),
            contexts: self.link.known_contexts(),
            ..State::new(former.theme.clone(), former.keymap.clone(), host::now())
        };
        Ok(())
    }

    fn follow_feeds(&mut self) {
        let wanted = self.state.feeds();
        self.feeds.retain(|(feed, _)| wanted.contains(feed));
        for feed in wanted {
            if !self.feeds.iter().any(|(followed, _)| *followed == feed) {
                let task =
                    tokio::spawn(feeds::follow(self.link.client.clone(), feed.clone(), self.outbox.clone()));
                self.feeds.push((feed, AbortOnDropHandle::new(task)));
            }
        }
    }

    fn draw(&mut self) -> io::Result<()> {
        update(&mut self.state, Message::Tick, host::now());
        let next_change = self.screen.draw(&self.state)?;
        self.follow_feeds();
        self.state.has_new_figures = false;
        self.state.needs_frame = false;
        self.last_frame = Instant::now();
        self.next_change = next_change.map(|at| self.last_frame + at.since(host::now()).min(LONGEST_SLEEP));
        Ok(())
    }
}

fn follow_events(link: &Link, outbox: &mpsc::Sender<Message>) -> AbortOnDropHandle<()> {
    AbortOnDropHandle::new(tokio::spawn(calls::follow_events(link.client.clone(), outbox.clone())))
}

async fn wait_until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => sleep_until(deadline).await,
        None => std::future::pending().await,
    }
}
