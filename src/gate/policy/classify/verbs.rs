//! The fallback for commands that no rule spells out: what their own words say that they do.

use super::command::Call;
use super::judge::{Judge, Reach, UNKNOWN};
use super::paths::file_name;
use super::policy::{Policy, Words};
use super::rule::{Effect, List, Naming};
use crate::model::Risk;

const SOUNDS_CRITICAL: &str = "says that it deletes records or infrastructure, moves money or sends messages";

/// Splits a name into its words: `db:dropAll_now.sh` is `db`, `drop`, `all`, `now` and `sh`.
fn parts(name: &str) -> Vec<String> {
    let mut spaced = String::new();
    let mut follows_lower = false;
    for c in name.chars() {
        if follows_lower && c.is_ascii_uppercase() {
            spaced.push(' ');
        }
        follows_lower = c.is_ascii_lowercase();
        spaced.push(if c.is_ascii_alphabetic() { c.to_ascii_lowercase() } else { ' ' });
    }
    spaced.split_whitespace().map(String::from).collect()
}

fn any_of(list: &List, parts: &[String]) -> bool {
    parts.iter().any(|part| list.has(part))
}

/// What a name with these parts says about a script or a function that a database is given.
fn effect_of(words: &Words, parts: &[String]) -> Effect {
    let raises = |words: &Words, part: &str| {
        [&words.critical, &words.critical_nouns, &words.removes, &words.reaches_out]
            .iter()
            .any(|list| list.has(part))
    };
    let built_in = Policy::builtin();
    let mut effect = Effect::Data;
    for part in parts.iter().filter(|part| raises(words, part) && !words.only_data.has(part)) {
        // A word that the user added is never lowered, unless the user also lists it in `only_data`.
        if !raises(built_in.words(), part) {
            return Effect::Elsewhere;
        }
        effect = Effect::Message;
    }
    effect
}

impl Judge<'_> {
    /// Whether the verbs settle the tier, so that the rule's own does not apply.
    pub fn judge_verbs(&mut self, naming: Naming, call: &Call) -> bool {
        if naming == Naming::Task {
            // After `--` come the task's own arguments, and a check's are only the names of tests.
            let is_check = call.operands().first().is_some_and(|task| self.only_checks(task));
            let end = call.args.all.iter().position(|arg| is_check && arg == "--").unwrap_or(usize::MAX);
            let count = call
                .args
                .positions
                .iter()
                .skip(call.rule.command.words.len())
                .filter(|at| **at < end)
                .count();
            self.judge_names(
                &call.name,
                call.operands()[..count].iter().copied().filter(|operand| !operand.contains(['=', '/'])),
            );
            if call.operands().first().is_some_and(|task| task.contains(UNKNOWN)) {
                self.unseen(Reach::Directory, &call.name);
            }
            return false;
        }
        let words = self.policy.words();
        let mut part = call.name.clone();
        let mut reads = None;
        let mut is_settled = false;
        let mut names_the_critical = false;
        for operand in call.operands().iter().take(6).filter(|operand| !operand.contains(['/', '=', ' '])) {
            part = format!("{part} {operand}");
            for word in operand.split(':') {
                let parts = parts(word);
                names_the_critical |= !is_settled && any_of(&words.critical_nouns, &parts);
                let head = parts.get(..1).unwrap_or_default();
                // Past the verb come names, and only one that is itself a verb is suspect.
                let suspects = if is_settled && parts.len() > 1 { &[] } else { parts.as_slice() };
                if any_of(&words.reads, head) && !is_settled {
                    reads = Some(part.clone());
                    is_settled = true;
                } else if any_of(&words.critical, suspects) || any_of(&words.removes, suspects) {
                    self.note(Risk::Critical, Reach::Anywhere, &part, SOUNDS_CRITICAL);
                    return false;
                } else if is_settled {
                    continue;
                } else if word.contains(UNKNOWN) || any_of(&words.changes, &parts) {
                    reads = None;
                    is_settled = true;
                } else if any_of(&words.may_read, head) {
                    reads = Some(part.clone());
                }
            }
        }
        if names_the_critical && reads.is_none() {
            self.note(Risk::Critical, Reach::Anywhere, &part, SOUNDS_CRITICAL);
        }
        let Some(part) = reads else { return false };
        self.note(Risk::Low, Reach::Anywhere, &part, "only reads");
        true
    }

    /// Whether a name says that it only checks or reads. `test_delete.py`, `delete.test.js` and
    /// `list-refunds` do, but `check-and-delete` and `delete_test_users.py` do not.
    fn only_checks(&self, name: &str) -> bool {
        let words = self.policy.words();
        let name = file_name(name);
        let stem = name.rsplit_once('.').map(|(stem, _)| parts(stem)).unwrap_or_default();
        let parts = parts(name);
        let starts_so = parts.first().is_some_and(|first| words.checks.has(first) || words.reads.has(first));
        let goes_on =
            parts.iter().any(|part| matches!(part.as_str(), "and" | "then" | "deploy" | "publish" | "push"));
        (starts_so && !goes_on) || stem.last().is_some_and(|last| matches!(last.as_str(), "test" | "spec"))
    }

    /// Raises the tier of a script, task or function whose name says what it does.
    pub fn judge_names<'a>(&mut self, owner: &str, names: impl IntoIterator<Item = &'a str>) {
        let words = self.policy.words();
        for name in names.into_iter().filter(|name| !name.contains(' ')) {
            let parts = parts(file_name(name));
            if self.only_checks(name) {
                continue;
            }
            let part = if owner == name { name.to_owned() } else { format!("{owner} {name}") };
            let is_database =
                parts.iter().any(|part| matches!(part.as_str(), "db" | "database" | "migrate" | "schema"));
            if any_of(&words.critical, &parts)
                || any_of(&words.critical_nouns, &parts)
                || (is_database && any_of(&words.removes, &parts))
            {
                self.note_effect(Risk::Critical, effect_of(words, &parts), &part, SOUNDS_CRITICAL);
            } else if any_of(&words.reaches_out, &parts) && !any_of(&words.checks, &parts[parts.len() - 1..])
            {
                let does = "says that it migrates, deploys or publishes";
                self.note_effect(Risk::High, effect_of(words, &parts), &part, does);
            }
        }
    }

    /// Rates what is given to code that cannot be seen: its subcommands and flags, and any address or SQL.
    pub fn judge_arguments(&mut self, owner: &str, arguments: &[String]) {
        let subcommands = arguments.iter().filter(|argument| !argument.starts_with('-')).take(3);
        let flags = arguments.iter().filter(|argument| argument.starts_with("--"));
        let names =
            subcommands.chain(flags).map(String::as_str).filter(|name| !name.contains(['.', '/', '=']));
        self.judge_names(owner, names);
        for argument in arguments {
            if argument.contains("://") && !self.is_local_url(argument) {
                self.note(Risk::High, Reach::Anywhere, owner, "is given an address outside the guest");
            }
            self.sql_if_it_looks_so(argument, owner);
        }
    }

    pub fn unknown_program(&mut self, path: &str, arguments: &[String]) {
        self.note(Risk::High, Reach::Directory, path, "is not a known program");
        self.judge_names(path, [path]);
        self.judge_arguments(path, arguments);
    }

    pub fn unknown_subcommand(&mut self, program: &str, arguments: &[String], operands: &[&str]) {
        if matches!(arguments, [only] if matches!(only.as_str(), "--version" | "--help" | "-v" | "-V" | "version" | "help"))
        {
            return self.note(Risk::Low, Reach::Guest, program, "only prints its help or version");
        }
        let part = format!("{program} {}", operands.first().unwrap_or(&""));
        self.note(Risk::High, Reach::Anywhere, &part, "is not a known use of this program");
        self.judge_arguments(program, arguments);
    }
}
