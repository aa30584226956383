//! The state of one classification: the worst finding so far, and what the shell would know by now.

use std::collections::HashMap;
use std::rc::Rc;

use brush_parser::ast::FunctionBody;

use super::policy::{Policy, Profile};
use super::rule::{Place, Rule};
use super::{Verdict, limits};
use crate::gate::secrets::patterns::redact;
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

/// Whether an effect stays inside the guest.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Reach {
    Guest,
    Anywhere,
}

impl Reach {
    pub fn guest_if(is_local: bool) -> Self {
        if is_local { Self::Guest } else { Self::Anywhere }
    }
}

pub struct Judge<'p> {
    pub policy: &'p Policy,
    profile: Profile,
    worst: Option<(Risk, String)>,
    refusal: Option<Error>,
    depth: usize,
    work: usize,
    /// Set while rating a command that runs on another machine.
    pub is_remote: bool,
    /// Every directory that may be the current one, the likeliest last.
    pub directories: Vec<String>,
    /// Likely values. They can raise a tier, but are never trusted to keep it low.
    pub variables: HashMap<String, String>,
    /// A function's body is absent while it is being rated.
    pub functions: HashMap<String, Option<Rc<FunctionBody>>>,
    /// What this command itself puts in files.
    pub written: HashMap<String, Stream>,
    pub scripts: Vec<String>,
    pub matched: Vec<&'p Rule>,
    /// Commands with a preview, and that preview.
    pub previews: Vec<(Vec<String>, Vec<String>)>,
    pub simple_commands: usize,
}

impl<'p> Judge<'p> {
    pub fn new(policy: &'p Policy, profile: Profile) -> Self {
        Self {
            policy,
            profile,
            worst: None,
            refusal: None,
            depth: 0,
            work: 0,
            is_remote: false,
            directories: vec![".".into()],
            variables: HashMap::new(),
            functions: HashMap::new(),
            written: HashMap::new(),
            scripts: Vec::new(),
            matched: Vec::new(),
            previews: Vec::new(),
            simple_commands: 0,
        }
    }

    pub fn rate(mut self, command: &[String]) -> Result<Verdict> {
        let line = if super::argv(command) == command {
            self.command(command, &Stream::Empty);
            text::shell_line(command)
        } else {
            self.line(&command[0], &Stream::Empty);
            command[0].clone()
        };
        let preview = self.preview(&line);
        if let Some(refusal) = self.refusal {
            return Err(refusal);
        }
        let (risk, reason) = self.worst.unwrap_or((Risk::Low, "it runs no program".into()));
        let rules = || self.matched.iter();
        Ok(Verdict {
            risk,
            reason,
            scripts: distinct(self.scripts.iter()),
            preview,
            approvers: rules().filter_map(|rule| rule.approvers).map(|it| it.0).max().unwrap_or(0),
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
        (self.simple_commands <= 1).then(|| preview.clone())
    }

    /// Records that `part` of the command `does` something.
    pub fn note(&mut self, risk: Risk, reach: Reach, part: &str, does: &str) {
        let (risk, place) = match risk {
            Risk::Medium if self.is_remote => (Risk::High, " on another machine"),
            Risk::High if reach == Reach::Guest && self.profile == Profile::Coding && !self.is_remote => {
                (Risk::Medium, ", which the coding profile allows inside the guest")
            }
            _ => (risk, ""),
        };
        if self.worst.as_ref().is_none_or(|(worst, _)| risk > *worst) {
            let part = redact(&part.replace(UNKNOWN, "$…")).into_owned();
            let reason = format!("`{}` {does}{place}", text::shorten(part.trim(), 60));
            self.worst = Some((risk, text::escape(&reason).into_owned()));
        }
    }

    pub fn unseen(&mut self, reach: Reach, part: &str) {
        self.note(Risk::High, reach, part, "runs code that cannot be seen into");
    }

    /// Notes every pattern that is found in `text`, and says whether there was one.
    pub fn search(&mut self, place: Place, text: &str, part: Option<&str>) -> bool {
        let mut is_found = false;
        for pattern in self.policy.patterns(place) {
            let Some(found) = pattern.find.find(text) else { continue };
            if pattern.unless.as_ref().is_none_or(|unless| unless.find(text).is_none()) {
                self.note(
                    pattern.risk,
                    Reach::guest_if(pattern.local),
                    part.unwrap_or(&found),
                    &pattern.reason,
                );
                is_found = true;
            }
        }
        is_found
    }

    /// Whether to go on. The first limit that is passed becomes the answer.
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
