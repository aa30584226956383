//! The state of one classification: the worst finding so far, and what the shell would know by now.

use std::collections::HashMap;
use std::rc::Rc;

use brush_parser::ast::FunctionBody;

use super::policy::{Policy, Profile};
use super::rule::{Effect, Local, Pattern, Place, Rule};
use super::targets::Target;
use super::{Surroundings, Verdict, limits, paths};
use crate::model::{Error, Result, Risk, text};

/// Stands for text that is known only when the command runs. No real argument can hold it.
pub const UNKNOWN: char = '\0';
pub const UNKNOWN_TEXT: &str = "\0";

/// What flows through a pipe or a redirection.
#[derive(Debug, Clone, Default, PartialEq)]
pub enum Stream {
    #[default]
    Empty,
    Text(String),
    Files(Vec<String>),
    /// The names of files under these directories.
    Names(Vec<String>),
    Unknown,
}

impl Stream {
    pub fn text(&self) -> &str {
        match self {
            Self::Empty => "",
            Self::Text(text) => text,
            _ => UNKNOWN_TEXT,
        }
    }

    pub fn then(self, next: Self) -> Self {
        match (self, next) {
            (Self::Empty, only) | (only, Self::Empty) => only,
            (Self::Files(first), Self::Files(second)) => Self::Files([first, second].concat()),
            (Self::Text(first), second) => Self::Text(first + second.text()),
            (first, Self::Text(second)) => Self::Text(format!("{}\n{second}", first.text())),
            _ => Self::Unknown,
        }
    }
}

/// How far an effect can reach, from the narrowest to the widest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reach {
    /// A workspace checkpoint can undo it.
    Workspace,
    /// It stays under the working directory, which may or may not be in the workspace.
    Directory,
    /// Only a full snapshot can undo it.
    Guest,
    /// It may reach the system's own files or leave the guest, so no profile lowers it.
    Anywhere,
}

impl From<Local> for Reach {
    fn from(local: Local) -> Self {
        match local {
            Local::No => Self::Anywhere,
            Local::Guest => Self::Guest,
            Local::Directory => Self::Directory,
        }
    }
}

/// What has been found about the one program that is being rated, without the commands that it runs.
#[derive(Clone, Copy)]
pub struct Footprint {
    /// The worst finding, before any profile lowered it.
    pub risk: Risk,
    pub names_written_paths: bool,
}

impl Footprint {
    const NONE: Self = Self { risk: Risk::Low, names_written_paths: false };
}

pub struct Judge<'p> {
    pub policy: &'p Policy,
    pub surroundings: &'p Surroundings<'p>,
    profile: Profile,
    worst: Option<(Risk, String)>,
    refusal: Option<Error>,
    depth: usize,
    work: usize,
    /// Set while rating a command that runs on another machine.
    pub is_remote: bool,
    /// Set while rating a command that runs in a container.
    pub is_in_container: bool,
    /// Set once the command has touched a variable that redirects connections, such as `http_proxy`.
    pub is_rerouted: bool,
    pub target: Target,
    pub footprint: Footprint,
    pub needs_full_snapshot: bool,
    /// Every directory that may be the current one, the likeliest last.
    pub directories: Vec<String>,
    /// The directories that `popd` returns to.
    pub pushed_directories: Vec<String>,
    /// The likely values of variables. They can raise a tier, but are never trusted to keep it low.
    pub variables: HashMap<String, String>,
    /// The functions that the line defines. A body is absent while that function is being rated.
    pub functions: HashMap<String, Option<Rc<FunctionBody>>>,
    /// What this command itself puts in files.
    pub written: HashMap<String, Stream>,
    pub scripts: Vec<String>,
    pub programs: Vec<String>,
    pub matched: Vec<&'p Rule>,
    /// Commands with a preview, and that preview.
    pub previews: Vec<(Vec<String>, Vec<String>)>,
    pub simple_commands: usize,
}

impl<'p> Judge<'p> {
    pub fn new(policy: &'p Policy, surroundings: &'p Surroundings<'p>) -> Self {
        Self {
            policy,
            surroundings,
            profile: policy.profile(surroundings.namespace),
            worst: None,
            refusal: None,
            depth: 0,
            work: 0,
            is_remote: false,
            is_in_container: false,
            is_rerouted: false,
            target: Target::Elsewhere,
            footprint: Footprint::NONE,
            needs_full_snapshot: false,
            directories: vec![surroundings.directory.into()],
            pushed_directories: Vec::new(),
            variables: HashMap::new(),
            functions: HashMap::new(),
            written: HashMap::new(),
            scripts: Vec::new(),
            programs: Vec::new(),
            matched: Vec::new(),
            previews: Vec::new(),
            simple_commands: 0,
        }
    }

    pub fn rate(mut self, command: &[String], input: &Stream) -> Result<Verdict> {
        let line = if super::is_shell_line(command) {
            self.line(&command[0], input);
            command[0].clone()
        } else {
            self.command(command, input);
            text::shell_line(command)
        };
        let preview = self.preview(&line);
        self.verdict(preview)
    }

    pub fn rate_write(mut self, path: &str) -> Result<Verdict> {
        self.touch(path);
        self.note(Risk::Medium, Reach::Guest, path, "is written");
        self.verdict(None)
    }

    fn verdict(self, preview: Option<Vec<String>>) -> Result<Verdict> {
        if let Some(refusal) = self.refusal {
            return Err(refusal);
        }
        let (risk, reason) = self.worst.unwrap_or((Risk::Low, "it runs no program".into()));
        let rules = || self.matched.iter();
        let for_tier = self.policy.terms(self.surroundings.namespace, risk).approvers;
        let for_rules = rules().filter_map(|rule| rule.approvers).map(|approvers| approvers.0);
        Ok(Verdict {
            risk,
            reason,
            scripts: distinct(self.scripts.iter()),
            programs: distinct(self.programs.iter()),
            needs_full_snapshot: self.needs_full_snapshot,
            preview,
            approvers: for_rules.fold(for_tier, u8::max),
            egress: distinct(rules().flat_map(|rule| rule.egress.iter())),
            credentials: distinct(rules().flat_map(|rule| rule.credentials.iter())),
        })
    }

    /// The line with the previewed command swapped, so that a `cd` or a variable before it still holds.
    fn preview(&self, line: &str) -> Option<Vec<String>> {
        let [(command, preview)] = self.previews.as_slice() else { return None };
        let spelt = text::shell_line(command);
        if line.trim() != spelt && line.matches(&spelt).count() == 1 {
            return Some(super::argv(&[line.replace(&spelt, &text::shell_line(preview))]));
        }
        if self.simple_commands <= 1 { Some(preview.clone()) } else { None }
    }

    /// Records that `part` of the command `does` something. The coding profile may lower a high finding.
    pub fn note(&mut self, risk: Risk, reach: Reach, part: &str, does: &str) {
        self.footprint.risk = self.footprint.risk.max(risk);
        match risk {
            Risk::Medium if self.is_remote => {
                self.record(Risk::High, part, &format!("{does} on another machine"))
            }
            Risk::High if self.may_lower(reach) => self.record_lowered(reach, part, does),
            _ => self.record(risk, part, does),
        }
    }

    /// Records what a statement or a request does to the current target. The coding profile may lower even
    /// a critical finding here, because a checkpoint holds all that a target inside the guest has stored.
    pub fn note_effect(&mut self, risk: Risk, effect: Effect, part: &str, does: &str) {
        let can_leave = self.surroundings.has_egress || !self.surroundings.forwarded_ports.is_empty();
        let stays_at_target = match effect {
            Effect::Data => true,
            Effect::Message => !can_leave || matches!(self.target, Target::File(_)),
            Effect::Elsewhere => false,
        };
        if risk >= Risk::High && stays_at_target && self.may_lower(self.target.reach()) {
            self.footprint.risk = self.footprint.risk.max(risk);
            self.record_lowered(self.target.reach(), part, does);
        } else {
            self.note(risk, Reach::Anywhere, part, does);
        }
    }

    /// Records a high finding that changes only what the current target stores.
    pub fn note_data_change(&mut self, part: &str, does: &str) {
        self.note_effect(Risk::High, Effect::Data, part, does);
    }

    fn may_lower(&self, reach: Reach) -> bool {
        self.profile == Profile::Coding && reach != Reach::Anywhere && !self.is_remote
    }

    fn record_lowered(&mut self, reach: Reach, part: &str, does: &str) {
        let is_in_workspace = match reach {
            Reach::Workspace => true,
            Reach::Directory => self.directories.iter().all(|directory| paths::is_in_workspace(directory)),
            Reach::Guest | Reach::Anywhere => false,
        };
        self.needs_full_snapshot |= !is_in_workspace;
        self.record(Risk::Medium, part, &format!("{does}, which the coding profile allows inside the guest"));
    }

    fn record(&mut self, risk: Risk, part: &str, does: &str) {
        self.needs_full_snapshot |= risk >= Risk::Medium && self.is_in_container && !self.is_remote;
        if self.worst.as_ref().is_none_or(|(worst, _)| risk > *worst) {
            let part = (self.surroundings.hide)(&part.replace(UNKNOWN, "$…"));
            let reason = format!("`{}` {does}", text::shorten(part.trim(), 60));
            self.worst = Some((risk, text::escape(&reason).into_owned()));
        }
    }

    pub fn unseen(&mut self, reach: Reach, part: &str) {
        self.note(Risk::High, reach, part, "runs code that cannot be seen into");
    }

    /// Notes every pattern that is found in `text`, and says whether there was one.
    pub fn search(&mut self, place: Place, text: &str, part: Option<&str>) -> bool {
        let patterns = self.policy.patterns(place);
        let matches: Vec<(&Pattern, String)> =
            patterns.filter_map(|pattern| Some((pattern, pattern.find_in(text)?))).collect();
        if matches.iter().any(|(pattern, _)| pattern.effect == Some(Effect::Elsewhere)) {
            self.target = Target::Elsewhere;
        }
        for (pattern, found) in &matches {
            let part = part.unwrap_or(found);
            let reach = match (pattern.local, pattern.effect) {
                (Local::No, Some(effect)) => {
                    self.note_effect(pattern.risk, effect, part, &pattern.reason);
                    continue;
                }
                (Local::Guest | Local::Directory, _) if place == Place::Path => paths::location(text),
                (local, _) => local.into(),
            };
            self.note(pattern.risk, reach, part, &pattern.reason);
        }
        !matches.is_empty()
    }

    /// Rates a command or a line on its own. It does not inherit the target of the client that runs it, and
    /// what it does is not part of that program's footprint.
    pub fn on_its_own(&mut self, bytes: usize, rate: impl FnOnce(&mut Self) -> Stream) -> Stream {
        let target = std::mem::replace(&mut self.target, Target::Elsewhere);
        let footprint = std::mem::replace(&mut self.footprint, Footprint::NONE);
        let output = self.descend(bytes, rate);
        self.target = target;
        self.footprint = footprint;
        output
    }

    /// Whether rating may go on after `check`. The first limit that is passed becomes the refusal.
    pub fn allow(&mut self, check: Result<()>) -> bool {
        if let Err(refusal) = check {
            self.refusal.get_or_insert(refusal);
        }
        self.refusal.is_none()
    }

    pub fn spend(&mut self, bytes: usize) -> bool {
        self.work += bytes + 16;
        self.allow(if self.work > limits::MAX_WORK { Err(limits::too_much()) } else { Ok(()) })
    }

    /// Goes one level down, into `bytes` of text.
    pub fn descend(&mut self, bytes: usize, rate: impl FnOnce(&mut Self) -> Stream) -> Stream {
        let depth = if self.depth >= limits::MAX_DEPTH { Err(limits::too_deep()) } else { Ok(()) };
        if !self.allow(depth) || !self.spend(bytes) {
            return Stream::Unknown;
        }
        self.depth += 1;
        let output = rate(self);
        self.depth -= 1;
        if self.spend(output.text().len()) { output } else { Stream::Unknown }
    }
}

fn distinct<'a>(items: impl Iterator<Item = &'a String>) -> Vec<String> {
    let mut seen = std::collections::HashSet::new();
    items.filter(|item| seen.insert(*item)).cloned().collect()
}
