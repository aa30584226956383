//! The entries of a policy file. Each checks itself as it is read, so that a fault carries its line.

use std::fmt;

use regex::bytes::{Regex, RegexBuilder};
use serde::Deserialize;

use crate::model::{Risk, text};

/// A list of words, written as an array or as one string with spaces between its items.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(from = "Spelling")]
pub struct List(Vec<String>);

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or an array of strings")]
enum Spelling {
    Spaced(String),
    Array(Vec<String>),
}

impl From<Spelling> for List {
    fn from(spelling: Spelling) -> Self {
        match spelling {
            Spelling::Spaced(items) => Self(items.split_whitespace().map(String::from).collect()),
            Spelling::Array(items) => Self(items),
        }
    }
}

impl List {
    pub fn has(&self, item: &str) -> bool {
        self.0.iter().any(|listed| listed == item)
    }

    pub fn extend(&mut self, more: Self) {
        self.0.extend(more.0);
    }
}

impl std::ops::Deref for List {
    type Target = [String];

    fn deref(&self) -> &[String] {
        &self.0
    }
}

/// Declares a list whose every item must pass a check.
macro_rules! checked_list {
    ($name:ident, $expected:literal, $check:expr) => {
        #[derive(Debug, Clone, Default, Deserialize)]
        #[serde(try_from = "List")]
        pub struct $name(List);

        impl TryFrom<List> for $name {
            type Error = String;

            fn try_from(list: List) -> Result<Self, String> {
                let check: fn(&str) -> bool = $check;
                match list.iter().find(|item| !check(item)) {
                    Some(item) => Err(format!("{} is not {}", text::quote(item), $expected)),
                    None => Ok(Self(list)),
                }
            }
        }

        impl std::ops::Deref for $name {
            type Target = List;

            fn deref(&self) -> &List {
                &self.0
            }
        }
    };
}

checked_list!(Flags, "a flag, such as -f or --force", |flag| flag.len() > 1 && flag.starts_with('-'));
checked_list!(Endpoints, "a host and a port, such as db.example.com:5432", |endpoint| {
    endpoint.rsplit_once(':').is_some_and(|(host, port)| {
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || ".-_*:[]".contains(c);
        !host.is_empty() && host.chars().all(is_allowed) && port.parse::<u16>().is_ok_and(|port| port > 0)
    })
});
checked_list!(Credentials, "a credential's name", |name| {
    name.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
});

#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(try_from = "i64")]
pub struct Approvers(pub u8);

impl TryFrom<i64> for Approvers {
    type Error = String;

    fn try_from(count: i64) -> Result<Self, String> {
        match count {
            1 | 2 => Ok(Self(count as u8)),
            _ => Err(format!("approvers must be 1 or 2, not {count}")),
        }
    }
}

/// A regular expression over ASCII that ignores case.
#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct Expression(Regex);

impl TryFrom<String> for Expression {
    type Error = String;

    fn try_from(source: String) -> Result<Self, String> {
        let built = RegexBuilder::new(&source).unicode(false).case_insensitive(true).build();
        built.map(Self).map_err(|error| {
            let error = error.to_string();
            let cause = error.lines().last().unwrap_or_default().trim_start_matches("error: ");
            format!("{} is not a regular expression: {cause}", text::quote(&source))
        })
    }
}

impl Expression {
    pub fn find(&self, text: &str) -> Option<String> {
        self.0.find(text.as_bytes()).map(|found| String::from_utf8_lossy(found.as_bytes()).trim().to_owned())
    }
}

/// A program and its subcommands, each with alternatives: `npm|pnpm run|run-script`.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(try_from = "String")]
pub struct Selector {
    pub programs: Vec<String>,
    pub words: Vec<Vec<String>>,
}

impl TryFrom<String> for Selector {
    type Error = String;

    fn try_from(source: String) -> Result<Self, String> {
        let mut words: Vec<Vec<String>> = Vec::new();
        let mut is_continued = false;
        for word in source.split_whitespace() {
            let choices = word.split('|').filter(|choice| !choice.is_empty()).map(String::from);
            match words.last_mut() {
                Some(last) if is_continued || word.starts_with('|') => last.extend(choices),
                _ => words.push(choices.collect()),
            }
            is_continued = word.ends_with('|');
        }
        if words.first().is_none_or(Vec::is_empty) {
            return Err("command must name a program".into());
        }
        if let Some(flag) = words.iter().flatten().find(|word| word.starts_with('-')) {
            return Err(format!("{} is a flag: it belongs in `flags`, not in `command`", text::quote(flag)));
        }
        // Programs are matched by file name, wherever they are installed.
        let programs = words.remove(0).iter().map(|path| super::paths::file_name(path).to_owned()).collect();
        Ok(Self { programs, words })
    }
}

impl Selector {
    pub fn has_program(&self, program: &str) -> bool {
        self.programs.iter().any(|choice| wildcard(choice, program))
    }

    pub fn has_words(&self, operands: &[&str]) -> bool {
        self.words.len() <= operands.len()
            && self
                .words
                .iter()
                .zip(operands)
                .all(|(any, word)| any.iter().any(|choice| wildcard(choice, word)))
    }

    /// How specific the selector is: its number of subcommands, then the number that are not wildcards.
    pub fn precision(&self) -> (usize, usize) {
        (self.words.len(), self.words.iter().filter(|any| any.iter().all(|choice| choice != "*")).count())
    }
}

fn wildcard(pattern: &str, word: &str) -> bool {
    match pattern.split_once('*') {
        Some((head, tail)) => word.strip_prefix(head).is_some_and(|rest| rest.ends_with(tail)),
        None => pattern == word,
    }
}

/// How a wrapper takes the command that it runs.
#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Runs {
    Command,
    /// Its operands, joined, go to a shell.
    Line,
    /// It fetches a package and runs the program of that name.
    Package,
    /// The last subcommand is itself a program with rules, as in `python manage.py`.
    Launcher,
    /// It adds arguments from its input.
    Xargs,
    Find,
}

#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Language {
    Shell,
    /// Any general language: it cannot be seen into, but some of what it does can be recognised.
    Program,
    Sql,
    Postgres,
    Mysql,
    Sqlite,
    Redis,
    Mongo,
    Sed,
    Awk,
}

/// What an interpreter's or a client's operands are.
#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Operands {
    /// A file of code, then that code's own arguments.
    Script,
    /// Code, then data files.
    Code,
    /// A database, then code.
    Database,
    /// One statement, word by word.
    Statement,
}

/// Which operands are paths that the program changes.
#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Writes {
    All,
    Last,
    AfterFirst,
}

#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Client {
    Curl,
    Wget,
    Httpie,
    /// `gh api` and its like.
    Api,
}

#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Naming {
    /// The first verb among the operands decides, and one that reads makes the command low.
    Service,
    /// The operands name a project's tasks, which can only raise the tier.
    Task,
}

/// Whether an effect stays inside the guest, so that the coding profile rates it medium.
#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(try_from = "toml::Value")]
pub enum Local {
    #[default]
    No,
    /// Written `true`. Unless the command names the paths that it changes, they may be anywhere in the guest.
    Guest,
    /// Written `"directory"`. The effect stays under the working directory, or at the paths that are named.
    Directory,
}

impl TryFrom<toml::Value> for Local {
    type Error = &'static str;

    fn try_from(value: toml::Value) -> Result<Self, Self::Error> {
        match value {
            toml::Value::Boolean(false) => Ok(Self::No),
            toml::Value::Boolean(true) => Ok(Self::Guest),
            toml::Value::String(word) if word == "directory" => Ok(Self::Directory),
            _ => Err("local must be true, false or \"directory\""),
        }
    }
}

/// How a database client is told where its database is.
#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Connects {
    /// The first operand is a database file.
    File,
    Postgres,
    Mysql,
    Redis,
    Mongo,
}

/// What a program reads at the paths among its arguments, if it is not just those files.
#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Reads {
    /// It opens none of them.
    Nothing,
    /// It reads every file below them.
    Trees,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Rule {
    pub command: Selector,
    /// The rule applies only if the command has one of these flags.
    pub flags: Flags,
    /// The rule applies only if the command has none of these flags.
    pub unless: Flags,
    /// The rule applies only if this is found in the arguments, joined by spaces.
    pub args: Option<Expression>,
    /// A rule with conditions adds to the plain rule for its command, unless it stands instead of it.
    pub instead: bool,

    pub risk: Option<Risk>,
    pub reason: Option<String>,
    pub local: Local,

    /// Flags that take a value.
    pub values: Flags,
    /// Short flags that take a value only if it is attached, as mysql's `-p` does.
    pub attached: Flags,
    pub runs: Option<Runs>,
    /// Operands that come before the wrapped command.
    pub skip: u8,
    /// The wrapped command runs on another machine.
    pub remote: bool,
    /// The wrapped command runs in a container, whose files and programs are its own.
    pub container: bool,
    /// Flags whose value is a shell line.
    pub shell: Flags,
    /// Flags whose value is a directory to work in.
    pub chdir: Flags,
    /// Flags whose value is a file to write.
    pub output: Flags,
    pub writes: Option<Writes>,
    pub reads: Option<Reads>,
    /// The first operand is a pattern to search for. With no other, the working directory is searched.
    pub searches: bool,
    pub connects: Option<Connects>,
    pub language: Option<Language>,
    /// Flags whose value is code in that language.
    pub code: Flags,
    /// Flags whose value is a file of code or of input.
    pub script: Flags,
    pub operands: Option<Operands>,
    pub http: Option<Client>,
    pub verbs: Option<Naming>,

    pub preview: List,
    /// Flags that the preview command does not accept.
    pub preview_drops: Flags,
    pub approvers: Option<Approvers>,
    pub egress: Endpoints,
    pub credentials: Credentials,

    #[serde(skip)]
    pub is_users: bool,
}

impl Rule {
    pub fn is_conditional(&self) -> bool {
        !self.flags.is_empty() || !self.unless.is_empty() || self.args.is_some()
    }

    pub fn takes_value(&self, flag: &str) -> bool {
        [&self.values, &self.shell, &self.chdir, &self.output, &self.code, &self.script]
            .iter()
            .any(|flags| flags.has(flag))
    }

    fn fault(&self) -> Option<&'static str> {
        let lists: [&[String]; 6] =
            [&self.preview, &self.egress, &self.credentials, &self.shell, &self.output, &self.script];
        let has_settings = self.approvers.is_some()
            || self.reads.is_some()
            || self.searches
            || lists.iter().any(|list| !list.is_empty());
        let looks_inside =
            self.runs.is_some() || self.language.is_some() || self.http.is_some() || self.verbs.is_some();
        if self.command.programs.is_empty() {
            Some("a rule needs a `command`")
        } else if self.risk.is_none() && looks_inside {
            Some("a rule that says how to read a command needs a `risk`, the least it can be rated")
        } else if self.risk.is_none() && !has_settings && self.values.is_empty() {
            Some("this rule does nothing: give it a `risk`")
        } else if self.language.is_none() && (self.operands.is_some() || !self.code.is_empty()) {
            Some("`code` and `operands` need a `language`")
        } else if self.language.is_none() && self.connects.is_some() {
            Some("`connects` needs a `language`")
        } else {
            None
        }
    }
}

/// A rule whose keys agree with each other.
pub struct Checked(pub Rule);

impl<'de> Deserialize<'de> for Checked {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // Failing inside the visitor is what gives the error this table's line, not the first table's.
        struct Visitor;
        impl<'de> serde::de::Visitor<'de> for Visitor {
            type Value = Checked;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a [[rule]] table")
            }

            fn visit_map<A: serde::de::MapAccess<'de>>(self, map: A) -> Result<Checked, A::Error> {
                let rule = Rule::deserialize(serde::de::value::MapAccessDeserializer::new(map))?;
                rule.fault().map_or(Ok(Checked(rule)), |fault| Err(serde::de::Error::custom(fault)))
            }
        }
        deserializer.deserialize_map(Visitor)
    }
}

/// The kind of text that a pattern is looked for in.
#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Place {
    /// An absolute path that is written.
    Path,
    /// `NAME=value`.
    Variable,
    /// One statement's words, without its strings and comments.
    Sql,
    /// A line that a database client handles itself, such as `.read` or `\copy`.
    Client,
    /// `METHOD URL`.
    Request,
    Body,
    Program,
    Redis,
    Mongo,
    Awk,
}

/// What a statement or a request does to the database or server that gets it. This decides whether the
/// coding profile lowers it when that database or server is inside the guest.
#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Effect {
    /// It changes only what is stored there, so it is lowered.
    Data,
    /// A server may pass it on, as with money or mail. It is lowered only if nothing can leave the guest.
    Message,
    /// It makes the client or server reach further, so neither it nor what follows it is lowered.
    Elsewhere,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pattern {
    #[serde(rename = "in")]
    pub place: Place,
    pub find: Expression,
    pub unless: Option<Expression>,
    pub risk: Risk,
    pub reason: String,
    #[serde(default)]
    pub local: Local,
    pub effect: Option<Effect>,
}

impl Pattern {
    /// The part of `text` that the pattern finds, unless its exception is found too.
    pub fn find_in(&self, text: &str) -> Option<String> {
        let found = self.find.find(text)?;
        let is_exempt = self.unless.as_ref().is_some_and(|unless| unless.find(text).is_some());
        if is_exempt { None } else { Some(found) }
    }
}
