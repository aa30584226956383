//! Interpreters and database clients: finds the code that they are given, and rates it in its language.

use super::command::Call;
use super::judge::{Judge, Reach, Stream, UNKNOWN};
use super::paths::is_standard_input;
use super::processes::Depth;
use super::rule::{Connects, Language, Operands, Place};
use super::targets::Target;
use crate::model::Risk;

/// Calls through which a program hands a string to a shell.
const SPAWNS: [&str; 7] = ["system", "popen", "exec", "spawn", "subprocess", "getline", "passthru"];
/// Calls that delete the whole tree at the path that they are given.
const RECURSIVE_DELETES: [&str; 4] = ["rmtree", "rmSync", "rm_rf", "rm_r"];
const SQLITE_CONNECT: &str = "sqlite3.connect";

/// Whether code in `language` is sent to a database, and not run by the program itself.
fn is_for_database(language: Language) -> bool {
    !matches!(language, Language::Shell | Language::Program | Language::Sed | Language::Awk)
}

impl Judge<'_> {
    pub fn interpreter(&mut self, language: Language, call: &Call) {
        self.target = self.target_of(call);
        self.given_code(language, call);
        if call.rule.connects == Some(Connects::File)
            && self.footprint.risk >= Risk::High
            && let Some(database) = call.operands().first()
        {
            self.touch(database);
        }
        self.target = Target::Elsewhere;
    }

    /// Finds the code that a call is given in its flags, operands and input, and rates it.
    fn given_code(&mut self, language: Language, call: &Call) {
        let rule = call.rule;
        let name = call.name.as_str();
        let mut code: Vec<String> = call.args.values(&rule.code).into_iter().map(String::from).collect();
        let mut files = call.args.values(&rule.script);
        let is_given = !code.is_empty() || !files.is_empty();
        let operands = call.operands().iter().map(|operand| operand.to_string());
        match (rule.operands, call.inner) {
            (Some(Operands::Script), [line, rest @ ..])
                if language == Language::Shell && call.args.find(&["-c"]).is_some() =>
            {
                self.bind_arguments(rest.get(1..).unwrap_or_default());
                self.apart(|judge| judge.line(line, call.input));
                return;
            }
            (Some(Operands::Script), [path, rest @ ..]) if !is_given && !is_standard_input(path) => {
                if call.args.find(&["-s"]).is_some() {
                    self.code_from(language, call.input, name);
                }
                self.script(language, path, rest);
                return self.feed(call.input, name);
            }
            (Some(Operands::Code), _) if !is_given => code.extend(operands.take(1)),
            (Some(Operands::Database), _) => code.extend(operands.skip(1)),
            (Some(Operands::Statement), _) if operands.len() > 0 => {
                code.push(operands.collect::<Vec<String>>().join(" "));
            }
            _ if language == Language::Mongo => {
                files.extend(call.operands().iter().filter(|operand| operand.ends_with(".js")))
            }
            _ => {}
        }
        for text in &code {
            self.code(language, text, name);
        }
        for path in files.iter().filter(|path| !is_standard_input(path)) {
            self.script(language, path, &[]);
        }
        let has_none = code.is_empty() && files.is_empty();
        let is_client = is_for_database(language);
        if has_none || is_client || files.iter().any(|path| is_standard_input(path)) {
            self.code_from(language, call.input, name);
        }
        if has_none && *call.input == Stream::Empty {
            self.note(Risk::High, self.reach_of_code(language), name, "runs whatever it is sent");
        }
    }

    /// How far code in `language` is taken to reach when it cannot be seen into.
    fn reach_of_code(&self, language: Language) -> Reach {
        if is_for_database(language) { self.target.reach() } else { Reach::Directory }
    }

    /// Rates the input of a script that cannot be seen into, since the script may run that input.
    fn feed(&mut self, input: &Stream, owner: &str) {
        match input {
            Stream::Files(paths) => paths.iter().for_each(|path| self.name_script(path)),
            Stream::Text(text) => self.sql_if_it_looks_so(text, owner),
            _ => {}
        }
    }

    pub fn code_from(&mut self, language: Language, input: &Stream, owner: &str) {
        match input {
            Stream::Empty => {}
            Stream::Text(text) => self.code(language, text, owner),
            Stream::Files(paths) => paths.iter().for_each(|path| self.script(language, path, &[])),
            Stream::Unknown if is_for_database(language) => {
                self.unseen(self.target.reach().max(Reach::Guest), owner)
            }
            Stream::Names(_) | Stream::Unknown => self.unseen(Reach::Anywhere, owner),
        }
    }

    pub fn script(&mut self, language: Language, path: &str, arguments: &[String]) {
        let key = self.likely_path(path);
        // The file's content is taken out while it is rated, since a script may run itself.
        if let Some(content) = self.written.remove(&key) {
            let is_other = content.text().starts_with("#!")
                && !content.text().lines().take(1).any(|line| line.ends_with("sh"));
            self.descend(0, |judge| {
                judge.code_from(if is_other { Language::Program } else { language }, &content, path);
                Stream::Empty
            });
            self.written.insert(key, content);
        }
        if path.ends_with("/bin/activate") && language == Language::Shell {
            self.name_script(path);
            return self.note(Risk::Medium, Reach::Guest, path, "enters a project's environment");
        }
        if !path.starts_with("/dev/") {
            self.name_script(path);
        }
        let reach = if path.contains("://") { Reach::Anywhere } else { self.reach_of_code(language) };
        self.note(Risk::High, reach, path, "is a script that cannot be seen into");
        self.judge_names(path, [path]);
        self.judge_arguments(path, arguments);
    }

    fn code(&mut self, language: Language, text: &str, owner: &str) {
        if !self.spend(text.len()) {
            return;
        }
        if text.contains(UNKNOWN) && language != Language::Sed {
            let reach = match language {
                Language::Program | Language::Awk => Reach::Directory,
                _ if is_for_database(language) => self.target.reach().max(Reach::Guest),
                _ => Reach::Anywhere,
            };
            self.unseen(reach, owner);
        }
        match language {
            Language::Shell => {
                self.line(text, &Stream::Empty);
            }
            Language::Sql | Language::Postgres | Language::Mysql | Language::Sqlite => {
                self.sql(language, text, owner)
            }
            Language::Program => self.program(text, owner),
            Language::Awk => {
                let (bare, literals) = strings(text);
                let has_effects = self.search(Place::Awk, &bare, Some(owner));
                literals.iter().for_each(|literal| self.read(literal, Depth::File));
                if bare.contains("system") || bare.replace("||", "").contains('|') {
                    self.embedded(
                        text,
                        owner,
                        bare.contains("system") || bare.contains("getline") || bare.contains("print"),
                    );
                }
                // In a program that only prints, `>` is a comparison.
                if has_effects {
                    for path in text.split('>').skip(1).filter_map(|after| after.split('"').nth(1)) {
                        self.touch(path);
                    }
                }
            }
            Language::Sed => self.sed(text, owner),
            Language::Mongo => {
                let (bare, _) = strings(text);
                let writes_out = text.contains("$out") || text.contains("$merge");
                if !self.search(Place::Mongo, &bare, None) || writes_out || !self.only_calls_readers(&bare) {
                    self.note_data_change(owner, "runs code that may change the database");
                }
            }
            Language::Redis => {
                for line in text.lines().map(str::trim).filter(|line| !line.is_empty()) {
                    if !self.search(Place::Redis, line, None) {
                        self.note_data_change(line.split(' ').next().unwrap_or(line), "changes a data store");
                    }
                }
            }
        }
    }

    /// Rates what can be recognised in the code of a general language.
    fn program(&mut self, text: &str, owner: &str) {
        self.unseen(Reach::Directory, owner);
        let does_more = self.search(Place::Program, text, None);
        for call in RECURSIVE_DELETES {
            for path in literal_arguments(text, call) {
                let reach = self.reach_of(path);
                self.note(Risk::High, reach, &format!("{call} {path}"), "deletes recursively");
            }
        }
        for literal in strings(text).1 {
            self.read(&literal, Depth::File);
        }
        let target = std::mem::replace(&mut self.target, Target::Elsewhere);
        let sqlite_connections = text.matches(SQLITE_CONNECT).count();
        if sqlite_connections > 0 {
            // The program can compute the name of its file, so only a full snapshot is sure to hold it.
            self.unseen(Reach::Guest, owner);
            // The SQL in its strings is for SQLite only if it connects to nothing else.
            if !does_more && text.to_lowercase().matches("connect(").count() <= sqlite_connections {
                let files = literal_arguments(text, SQLITE_CONNECT).map(|path| self.reach_of_database(path));
                self.target = Target::File(files.fold(Reach::Guest, Reach::max));
            }
        }
        self.embedded(text, owner, SPAWNS.iter().any(|call| text.contains(call)));
        self.target = target;
    }

    fn only_calls_readers(&self, code: &str) -> bool {
        let mut calls: Vec<&str> = code.split('(').collect();
        calls.pop();
        calls.iter().all(|before| {
            let name =
                before.trim_end().rsplit(|c: char| !c.is_ascii_alphanumeric()).next().unwrap_or_default();
            let call = format!("{name}(");
            self.policy
                .patterns(Place::Mongo)
                .any(|pattern| pattern.risk == Risk::Low && pattern.find.find(&call).is_some())
        })
    }

    /// Rates the shell lines and the SQL that a program holds in its strings.
    fn embedded(&mut self, text: &str, owner: &str, spawns: bool) {
        let (_, strings) = strings(text);
        for (index, string) in strings.iter().enumerate() {
            self.sql_if_it_looks_so(string, owner);
            let program = string.split_whitespace().next().unwrap_or_default();
            if spawns
                && self.spend(256)
                && !self.policy.rules_for(super::paths::file_name(program)).is_empty()
            {
                if string.contains(' ') {
                    self.line(string, &Stream::Empty);
                } else {
                    // A program's name alone starts an argument list, which the next strings continue.
                    self.command(&strings[index..strings.len().min(index + 12)], &Stream::Empty);
                }
            }
        }
    }

    /// Steps through a sed script, since only a command's position tells `w` and `e` from text.
    fn sed(&mut self, script: &str, owner: &str) {
        let mut rest = script;
        while let Some(command) = rest.chars().next() {
            rest = &rest[command.len_utf8()..];
            let (line, next_line) = rest.split_once('\n').unwrap_or((rest, ""));
            match command {
                '/' => rest = past(rest, '/'),
                's' | 'y' | '\\' => {
                    let Some(delimiter) = rest.chars().next() else { return };
                    rest = past(&rest[delimiter.len_utf8()..], delimiter);
                    if command != '\\' {
                        rest = past(rest, delimiter)
                            .trim_start_matches(|c: char| "gpiImM".contains(c) || c.is_ascii_digit());
                    }
                }
                'e' => {
                    self.note(Risk::High, Reach::Anywhere, &format!("{owner} e"), "runs text as a command");
                    self.line(line, &Stream::Empty);
                    rest = next_line;
                }
                'w' | 'W' => {
                    self.write(line.trim(), &format!("{owner} w"), &Stream::Unknown);
                    rest = next_line;
                }
                'a' | 'i' | 'c' | 'r' | 'R' | '#' => rest = next_line,
                ':' | 'b' | 't' | 'T' => rest = rest.trim_start_matches(|c| c != ';' && c != '\n'),
                UNKNOWN if script.len() == 1 => self.unseen(Reach::Directory, owner),
                _ => {}
            }
        }
    }
}

/// The first argument of each call to `function` in `code`, where that argument is a plain string.
fn literal_arguments<'a>(code: &'a str, function: &'a str) -> impl Iterator<Item = &'a str> {
    code.split(function).skip(1).filter_map(|after| {
        let quoted = after.trim_start_matches(['(', ' ']).strip_prefix(['"', '\'', '`'])?;
        quoted.split(['"', '\'', '`']).next()
    })
}

/// What follows the first `delimiter` that is not escaped.
fn past(text: &str, delimiter: char) -> &str {
    let mut chars = text.chars();
    while let Some(c) = chars.next().filter(|c| *c != delimiter) {
        if c == '\\' {
            chars.next();
        }
    }
    chars.as_str()
}

/// Returns the code with its strings emptied, and those strings.
fn strings(code: &str) -> (String, Vec<String>) {
    let mut bare = String::new();
    let mut strings = Vec::new();
    let mut rest = code;
    while let Some(start) = rest.find(['"', '\'', '`']) {
        let quote = char::from(rest.as_bytes()[start]);
        let inside = &rest[start + 1..];
        bare += &rest[..start];
        bare += "\"\"";
        rest = past(inside, quote);
        let string = &inside[..inside.len() - rest.len()];
        strings.push(super::words::unescape(string.strip_suffix(quote).unwrap_or(string)));
    }
    (bare + rest, strings)
}
