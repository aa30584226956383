//! Rates one program with its arguments: picks the rules that apply, and does what they say.

use super::args::Args;
use super::judge::{Judge, Reach, Stream, UNKNOWN};
use super::paths::file_name;
use super::processes::Depth;
use super::rule::{Language, Local, Operands, Rule, Runs, Writes};
use super::words::{assignment, unescape};
use crate::model::Risk;

const SYSTEM_DIRECTORIES: [&str; 8] = [
    "/bin/",
    "/sbin/",
    "/usr/bin/",
    "/usr/sbin/",
    "/usr/local/",
    "/usr/lib/",
    "/snap/bin/",
    "/opt/homebrew/bin/",
];
const TOOL_DIRECTORIES: [&str; 6] =
    ["node_modules/.bin/", "venv/bin/", "vendor/bin/", ".cargo/bin/", ".local/bin/", "go/bin/"];
const PROJECT_LAUNCHERS: [&str; 7] =
    ["gradlew", "mvnw", "manage.py", "artisan", "configure", "bin/rails", "bin/rake"];
/// Words that only a shell runs, so that they are never looked up on the `PATH`.
const SHELL_BUILTINS: &str = ". : alias bg break builtin cd command continue declare dirs disown enable eval exec \
    exit export fg getopts hash help history jobs let local mapfile popd pushd read readarray readonly return set \
    shift shopt source times trap type typeset ulimit umask unalias unset wait";
/// Programs that a shell has built in, but that any other caller looks up on the `PATH`.
const ALSO_BUILT_IN: [&str; 8] = ["[", "echo", "false", "kill", "printf", "pwd", "test", "true"];

/// A command, seen through one rule.
pub struct Call<'a> {
    pub rule: &'a Rule,
    /// The program and its subcommands, for reasons.
    pub name: String,
    /// The program's own arguments, without those of a command or script that it runs.
    pub args: Args<'a>,
    /// The command or script that it runs, with its arguments.
    pub inner: &'a [String],
    pub input: &'a Stream,
}

impl<'a> Call<'a> {
    fn new(program: &str, all: &'a [String], rules: &[&Rule], rule: &'a Rule, input: &'a Stream) -> Self {
        let takes_value = |flag: &str| rule.takes_value(flag) || takes_value_anywhere(rules, flag);
        let mut args = Args::parse(all, takes_value);
        let words = rule.command.words.len();
        let own_operands =
            (words + usize::from(rule.skip)).saturating_sub(usize::from(rule.runs == Some(Runs::Launcher)));
        let mut inner: &[String] = &[];
        if (rule.runs.is_some_and(|runs| runs != Runs::Find) || rule.operands == Some(Operands::Script))
            && let Some(&start) = args.positions.get(own_operands)
        {
            args = Args::parse(&all[..start], takes_value);
            inner = &all[start..];
        }
        let name = [program].into_iter().chain(args.operands.iter().copied().take(words));
        Self { rule, name: name.collect::<Vec<&str>>().join(" "), args, inner, input }
    }

    /// The operands after the subcommands.
    pub fn operands(&self) -> &[&'a str] {
        self.args.operands.get(self.rule.command.words.len()..).unwrap_or_default()
    }

    /// The part of the command that meets the rule's conditions, if they are met.
    fn trigger(&self) -> Option<String> {
        let Self { rule, args, .. } = self;
        let mut part = self.name.clone();
        if !rule.flags.is_empty() {
            let is_safer = rule.instead && rule.risk <= Some(Risk::Medium);
            let exact = || args.find_exact(rule.flags.iter().map(String::as_str));
            part = format!("{part} {}", if is_safer { exact()? } else { args.find(&rule.flags)? });
        }
        if let Some(expression) = &rule.args {
            let found = expression.find(&args.all.join(" "))?;
            if rule.flags.is_empty() && !part.contains(&found) {
                let program = part.split(' ').next().unwrap_or_default();
                let repeats = args.operands.first().is_some_and(|first| found.starts_with(first));
                part = format!("{} {found}", if repeats { program } else { &part });
            }
        }
        let is_exempt = args.find_exact(rule.unless.iter().map(String::as_str)).is_some();
        if is_exempt { None } else { Some(part) }
    }

    fn asks_for_help(&self) -> bool {
        let Some((last, before)) = self.args.all.split_last() else { return false };
        // To `rm` and its like, `-help` is four flags.
        let only_subcommands = (last != "-help" || self.rule.verbs.is_some())
            && !before.iter().any(|arg| arg.starts_with('-'))
            && (self.operands().is_empty() || self.rule.verbs == Some(super::rule::Naming::Service));
        self.inner.is_empty()
            && ((matches!(last.as_str(), "--help" | "-help") && only_subcommands)
                || (last == "--version" && before.is_empty()))
    }

    fn written_paths(&self) -> &[&'a str] {
        let operands = self.operands();
        match self.rule.writes {
            None => &[],
            Some(Writes::All) => operands,
            Some(Writes::Last) => &operands[operands.len().saturating_sub(1)..],
            Some(Writes::AfterFirst) => operands.get(1..).unwrap_or_default(),
        }
    }
}

/// Whether `flag` takes a value before any subcommand, as a plain rule for the bare program declares.
/// Otherwise the letters of a password would be read as flags.
fn without_attached_value<'a>(rules: &[&Rule], arg: &'a str) -> &'a str {
    match arg.get(..2) {
        Some(flag) if rules.iter().any(|rule| rule.attached.has(flag)) => flag,
        _ => arg,
    }
}

fn takes_value_anywhere(rules: &[&Rule], flag: &str) -> bool {
    rules.iter().any(|rule| rule.command.words.is_empty() && !rule.is_conditional() && rule.takes_value(flag))
}

impl<'p> Judge<'p> {
    /// Rates an exact argument list whose program is found on the `PATH`, and returns what it prints.
    pub fn command(&mut self, argv: &[String], input: &Stream) -> Stream {
        self.name_program(argv);
        self.rate_command(argv, input)
    }

    /// Rates a command that a shell runs, and returns what it prints.
    pub fn shell_command(&mut self, argv: &[String], input: &Stream) -> Stream {
        if argv.first().is_some_and(|name| !ALSO_BUILT_IN.contains(&name.as_str())) {
            self.name_program(argv);
        }
        self.rate_command(argv, input)
    }

    /// Lists a command's program among those that are looked up on the guest's `PATH`.
    pub fn name_program(&mut self, argv: &[String]) {
        let Some(name) = argv.first() else { return };
        let is_bare = !name.is_empty() && !name.contains(['/', UNKNOWN, '*', '?', '{']);
        let is_builtin = SHELL_BUILTINS.split(' ').any(|builtin| builtin == name);
        if is_bare && !is_builtin && !self.is_remote && !self.is_in_container {
            self.programs.push(name.clone());
        }
    }

    /// Rates an argument list without listing its program, and returns what it prints.
    pub fn rate_command(&mut self, argv: &[String], input: &Stream) -> Stream {
        let Some((path, all)) = argv.split_first() else { return Stream::Empty };
        self.on_its_own(argv.iter().map(String::len).sum::<usize>() + super::limits::COMMAND_WORK, |judge| {
            let mut program = file_name(path);
            if program.contains([UNKNOWN, '*', '?', '{']) || (program.contains('[') && program.len() > 2) {
                judge.note(Risk::High, Reach::Anywhere, path, "names its program only when it runs");
                judge.judge_names(path, all.iter().take(2).map(String::as_str));
                return Stream::Unknown;
            }
            let mut rules = judge.policy.rules_for(program);
            if rules.is_empty() {
                // python3.12 and gcc-14 are python and gcc.
                program = program.trim_end_matches(|c: char| c.is_ascii_digit() || ".-".contains(c));
                rules = judge.policy.rules_for(program);
            }
            if matches!(program, "env" | "unset") {
                all.iter().for_each(|name| judge.notice_routing(name));
            }
            judge.locate(path, all, &rules);
            let output = judge.apply_rules(program, argv, &rules, input);
            judge.builtin(program, all, input).unwrap_or(output)
        })
    }

    /// Rates a program that is named by a path. A file in the workspace is not the system's program,
    /// whatever it is called.
    fn locate(&mut self, path: &str, all: &[String], rules: &[&Rule]) {
        let is_installed =
            SYSTEM_DIRECTORIES.iter().any(|directory| path.starts_with(directory)) && !path.contains("..");
        if !path.contains('/') || is_installed {
            return;
        }
        let is_tool = TOOL_DIRECTORIES.iter().any(|directory| path.contains(directory))
            || PROJECT_LAUNCHERS.iter().any(|launcher| path.ends_with(launcher));
        if rules.iter().any(|rule| rule.is_users && rule.risk.is_some()) {
            self.name_script(path);
        } else if is_tool && !rules.is_empty() {
            self.name_script(path);
            self.note(Risk::Medium, Reach::Guest, path, "runs one of the project's tools");
        } else {
            self.script(Language::Shell, path, all);
        }
    }

    fn apply_rules(&mut self, program: &str, argv: &[String], rules: &[&'p Rule], input: &Stream) -> Stream {
        let all: Vec<String> =
            argv[1..].iter().map(|arg| without_attached_value(rules, arg).into()).collect();
        let all = all.as_slice();
        let mut operands = Args::parse(all, |flag| takes_value_anywhere(rules, flag)).operands;
        // The toolchain in `cargo +nightly test` is not a subcommand.
        let all = if program == "cargo" && all.first().is_some_and(|first| first.starts_with('+')) {
            operands.remove(0);
            &all[1..]
        } else {
            all
        };
        let mut calls = Vec::new();
        for &rule in rules.iter().filter(|rule| rule.command.has_words(&operands)) {
            let call = Call::new(program, all, rules, rule, input);
            if let Some(part) = call.trigger() {
                self.matched.push(rule);
                calls.push((call, part));
            }
        }
        self.offer_preview(argv, &calls);
        let main = main_rule(&calls);
        match main.map(|index| &calls[index].0) {
            Some(call) if call.asks_for_help() && !call.rule.is_users => {
                self.note(Risk::Low, Reach::Guest, &call.name, "only prints its help or version");
                self.touch_working_directory();
                return Stream::Unknown;
            }
            Some(_) => {}
            None if rules.iter().all(|rule| rule.risk.is_none()) => self.unknown_program(&argv[0], all),
            None => self.unknown_subcommand(program, all, &operands),
        }
        let user = main.map(|index| calls[index].0.rule).filter(|rule| rule.is_users);
        // A user's rule changes a program's tier, but what that program is given to run is still read.
        let built_in =
            calls.iter().enumerate().filter(|(_, (call, _))| !call.rule.is_users && is_main(call.rule));
        let reader = built_in.max_by_key(|(_, (call, _))| rank(call.rule)).map(|(index, _)| index);
        let moves = calls.iter().any(|(call, _)| !call.args.values(&call.rule.chdir).is_empty());
        let directories = moves.then(|| self.directories.clone());
        let mut output = None;
        for (index, (call, part)) in calls.iter().enumerate() {
            let rule = call.rule;
            let is_overridden =
                |user: &Rule| !rule.is_users && rule.flags.iter().any(|flag| user.flags.has(flag));
            let is_rated = main == Some(index)
                || (!is_main(rule) && !user.is_some_and(is_overridden))
                || (rule.is_users && user.is_none());
            if is_rated {
                self.rate_call(call, part);
            } else if let Some(naming) = rule.verbs
                && reader == Some(index)
                && user.is_some_and(|user| user.command.words.len() <= rule.command.words.len())
            {
                // A rule for all of `kubectl` says nothing of `kubectl delete`.
                self.judge_verbs(naming, call);
            }
            if is_rated || reader == Some(index) {
                output = self.look_inside(call).or(output);
            } else if rule.command.words.is_empty() {
                self.follow_flags(call);
            }
        }
        let matching: Vec<&Call> = calls.iter().map(|(call, _)| call).collect();
        self.read_arguments(program, all, &matching);
        self.touch_working_directory();
        if let Some(directories) = directories {
            self.directories = directories;
        }
        // A filter may pass its input on, changed in ways that cannot be known.
        output.unwrap_or_else(|| match input {
            Stream::Text(text) => Stream::Text(format!("{text}\n\0\n")),
            _ => Stream::Unknown,
        })
    }

    fn rate_call(&mut self, call: &Call, part: &str) {
        let Some(risk) = call.rule.risk else { return };
        if call.rule.verbs.is_some_and(|naming| self.judge_verbs(naming, call)) {
            return;
        }
        let passes_on = call.rule.runs.is_some_and(|runs| runs != Runs::Find) && !call.inner.is_empty();
        if risk == Risk::Low && passes_on {
            return;
        }
        let mut reach = Reach::from(call.rule.local);
        if call.rule.local != Local::No {
            reach = call.written_paths().iter().map(|path| self.reach_of(path)).max().unwrap_or(reach);
        }
        let does = call.rule.reason.clone().unwrap_or_else(|| match risk {
            _ if call.rule.is_users => format!("is rated {risk} by the policy file"),
            Risk::Low => "only reads".into(),
            Risk::Medium => "changes local files".into(),
            Risk::High => "makes a change that is hard to undo".into(),
            Risk::Critical => "deletes records or infrastructure".into(),
        });
        self.note(risk, reach, part, &does);
    }

    fn follow_flags(&mut self, call: &Call) {
        for directory in call.args.values(&call.rule.chdir) {
            self.change_directory(directory);
        }
        for line in call.args.values(&call.rule.shell) {
            self.line(line.trim_start_matches("exec="), call.input);
        }
        for path in call.args.values(&call.rule.output) {
            self.write(path, &format!("{} {path}", call.name), &Stream::Unknown);
        }
        if call.rule.language.is_none() {
            call.args.values(&call.rule.script).iter().for_each(|path| self.name_script(path));
        }
    }

    fn look_inside(&mut self, call: &Call) -> Option<Stream> {
        self.follow_flags(call);
        call.written_paths().iter().for_each(|path| self.touch(path));
        if let Some(client) = call.rule.http {
            self.request(client, call);
        }
        if let Some(language) = call.rule.language {
            self.interpreter(language, call);
        }
        call.rule.runs.map(|runs| self.wrapper(runs, call))
    }

    fn offer_preview(&mut self, argv: &[String], calls: &[(Call, String)]) {
        let offers = calls.iter().map(|(call, _)| call).filter(|call| !call.rule.preview.is_empty());
        let Some(call) = offers.max_by_key(|call| (call.rule.is_users, rank(call.rule))) else { return };
        let words = call.args.positions.get(..call.rule.command.words.len()).unwrap_or_default();
        let before = words.first().copied().unwrap_or(0);
        let after = words.last().map_or(0, |last| last + 1);
        let is_kept = |arg: &&String| !call.rule.preview_drops.has(arg.split('=').next().unwrap_or(arg));
        let preview = call.rule.preview.iter().flat_map(|word| match word.as_str() {
            "{program}" => &argv[..1],
            "{command}" => argv,
            "{before}" => &call.args.all[..before],
            "{after}" => &call.args.all[after..],
            _ => std::slice::from_ref(word),
        });
        let preview: Vec<String> = preview.filter(is_kept).cloned().collect();
        if !self.is_remote && !preview.iter().any(|word| word.contains(UNKNOWN)) {
            self.previews.push((argv.to_vec(), preview));
        }
    }

    /// Follows the few programs that change the shell's state, or whose output can be foreseen.
    fn builtin(&mut self, program: &str, all: &[String], input: &Stream) -> Option<Stream> {
        let operands = Args::parse(all, |_| false).operands;
        match program {
            "cd" => self.change_directory(operands.first().unwrap_or(&"~")),
            "pushd" => {
                self.pushed_directories.push(self.likely_path("."));
                self.change_directory(operands.first().unwrap_or(&"-"));
            }
            "popd" => {
                if let Some(directory) = self.pushed_directories.pop() {
                    self.change_directory(&directory);
                }
            }
            "dd" => {
                for path in operands.iter().filter_map(|operand| operand.strip_prefix("of=")) {
                    self.touch(path);
                }
                return None;
            }
            // Listing another process's private files is harmless, but what gets their names may read them.
            "ls" => {
                let private = operands.iter().find(|path| self.is_private_path(path, Depth::File))?;
                return Some(Stream::Text(format!("{private}\n\0\n")));
            }
            "export" | "declare" | "typeset" | "local" | "readonly" => {
                operands
                    .iter()
                    .filter_map(|operand| assignment(operand))
                    .for_each(|(name, value)| self.assign(name, value));
            }
            "alias" => {
                for (_, line) in operands.iter().filter_map(|operand| operand.split_once('=')) {
                    self.line(line, &Stream::Empty);
                }
            }
            "read" => {
                for name in operands {
                    self.assign(name, input.text().lines().next().unwrap_or("\0"));
                }
            }
            "trap" => {
                if let Some(line) = operands.first().filter(|line| **line != "-") {
                    self.line(line, input);
                }
            }
            "echo" => {
                let words: Vec<&str> =
                    all.iter().map(String::as_str).skip_while(|word| is_echo_flag(word)).collect();
                return Some(Stream::Text(unescape(&words.join(" ")) + "\n"));
            }
            "printf" => return Some(Stream::Text(printed(all))),
            "cat" if operands.iter().all(|operand| *operand == "-") => return Some(input.clone()),
            "cat" => {
                return Some(
                    input.clone().then(Stream::Files(operands.into_iter().map(String::from).collect())),
                );
            }
            "tee" => {
                operands.iter().for_each(|path| self.write(path, &format!("tee {path}"), input));
                return Some(input.clone());
            }
            "pwd" => return Some(Stream::Text(".\n".into())),
            "true" | ":" | "set" | "sleep" | "test" | "[" => {}
            _ => return None,
        }
        Some(Stream::Empty)
    }
}

/// Whether a rule competes to be the one that rates the command, rather than adding to that one.
fn is_main(rule: &Rule) -> bool {
    rule.risk.is_some() && (!rule.is_conditional() || rule.instead || rule.is_users)
}

fn rank(rule: &Rule) -> impl Ord + use<> {
    (rule.command.precision(), rule.is_users, rule.is_conditional(), rule.risk)
}

fn main_rule(calls: &[(Call, String)]) -> Option<usize> {
    (0..calls.len())
        .filter(|index| is_main(calls[*index].0.rule))
        .max_by_key(|index| rank(calls[*index].0.rule))
}

fn is_echo_flag(word: &str) -> bool {
    word.strip_prefix('-')
        .is_some_and(|letters| !letters.is_empty() && letters.chars().all(|c| "neE".contains(c)))
}

/// What `printf` prints. It repeats its format until the values are used up.
fn printed(all: &[String]) -> String {
    let mut values = all.iter().skip_while(|arg| *arg == "--").map(|arg| unescape(arg)).peekable();
    let format = values.next().unwrap_or_default();
    let mut text = String::new();
    loop {
        let mut pieces = format.split('%');
        text += pieces.next().unwrap_or_default();
        for piece in pieces {
            text += &values.next().unwrap_or_default();
            text += piece.split_once(|c: char| c.is_ascii_alphabetic()).map_or(piece, |(_, rest)| rest);
        }
        if values.peek().is_none() || !format.contains('%') {
            return text;
        }
        if text.len() > super::limits::MAX_COMMAND_BYTES {
            return text + "\n\0";
        }
    }
}
