//! Walks the syntax of a shell line, and hands each simple command on with the input that it would get.

use std::rc::Rc;

use brush_parser::ast::{
    AndOr, AssignmentValue, Command, CommandPrefixOrSuffixItem as Item, CompoundCommand, CompoundList,
    ExtendedTestExpr, FunctionBody, IoFileRedirectKind as Kind, IoFileRedirectTarget as Target, IoRedirect,
    ProcessSubstitutionKind, RedirectList, SimpleCommand,
};
use brush_parser::{ParserOptions, Token, parse_tokens, uncached_tokenize_str};

use super::judge::{Judge, Reach, Stream, UNKNOWN, UNKNOWN_TEXT};
use super::limits;
use super::processes::Depth;
use super::words::{alternatives, assignment};
use crate::model::Risk;

impl Judge<'_> {
    /// Rates a shell line, and returns what it prints.
    pub fn line(&mut self, line: &str, input: &Stream) -> Stream {
        self.on_its_own(line.len(), |judge| {
            if !judge.allow(limits::check_line(line)) {
                return Stream::Unknown;
            }
            if let Some(output) = judge.parsed(line, input) {
                return output;
            }
            judge.salvage(line);
            // A shell runs each complete line before it meets the broken one.
            let heads = line.rmatch_indices(['\n', ';']).map(|(at, _)| &line[..at]);
            heads.take(8).find_map(|head| judge.parsed(head, input));
            Stream::Unknown
        })
    }

    fn parsed(&mut self, line: &str, input: &Stream) -> Option<Stream> {
        let options = ParserOptions::default();
        // The tokenizer never returns if the text ends on the line of a `<<''`.
        let line = &format!("{line}\n\n");
        // The parser unwraps in places. An oversized descriptor is turned away first, and the rest is caught.
        let tokenize = || uncached_tokenize_str(line, &options.tokenizer_options());
        let tokens: Vec<Token> = std::panic::catch_unwind(tokenize).ok()?.ok()?;
        if !self.allow(limits::check_tokens(&tokens)) {
            return Some(Stream::Unknown);
        }
        let is_huge = |word: &str| word.bytes().all(|c| c.is_ascii_digit()) && word.parse::<i32>().is_err();
        if tokens.windows(2).any(|pair| is_huge(pair[0].to_str()) && pair[1].to_str().starts_with(['<', '>']))
        {
            return None;
        }
        let program = std::panic::catch_unwind(|| parse_tokens(&tokens, &options)).ok()?.ok()?;
        Some(self.lists(&program.complete_commands, input))
    }

    fn lists<'a>(&mut self, lists: impl IntoIterator<Item = &'a CompoundList>, input: &Stream) -> Stream {
        let mut output = Stream::Empty;
        for chain in lists.into_iter().flat_map(|list| &list.0).map(|item| &item.0) {
            let rest = chain.additional.iter().map(|(AndOr::And(pipeline) | AndOr::Or(pipeline))| pipeline);
            for pipeline in std::iter::once(&chain.first).chain(rest) {
                let last = pipeline.seq.iter().fold(input.clone(), |piped, stage| self.stage(stage, piped));
                output = output.then(last);
            }
        }
        output
    }

    fn stage(&mut self, command: &Command, input: Stream) -> Stream {
        if !self.spend(input.text().len()) {
            return Stream::Unknown;
        }
        match command {
            Command::Simple(simple) => self.simple(simple, input),
            Command::Compound(compound, redirects) => {
                self.redirected(listed(redirects), input, |judge, input| judge.compound(compound, input))
            }
            Command::ExtendedTest(test, redirects) => {
                self.redirected(listed(redirects), input, |judge, _| {
                    judge.test(&test.expr);
                    Stream::Empty
                })
            }
            Command::Function(function) => {
                self.call(&function.fname.value, Rc::new(function.body.clone()), Stream::Empty);
                Stream::Empty
            }
        }
    }

    fn call(&mut self, name: &str, body: Rc<FunctionBody>, input: Stream) -> Stream {
        self.functions.insert(name.to_owned(), None);
        let output = self.descend(0, |judge| {
            judge.redirected(listed(&body.1), input, |judge, input| judge.compound(&body.0, input))
        });
        self.functions.insert(name.to_owned(), Some(body));
        output
    }

    fn compound(&mut self, compound: &CompoundCommand, input: &Stream) -> Stream {
        match compound {
            CompoundCommand::BraceGroup(group) => self.lists([&group.list], input),
            CompoundCommand::Subshell(subshell) => self.apart(|judge| judge.lists([&subshell.list], input)),
            CompoundCommand::Coprocess(coprocess) => self.stage(&coprocess.body, Stream::Unknown),
            CompoundCommand::WhileClause(repeat) | CompoundCommand::UntilClause(repeat) => {
                self.lists([&repeat.0, &repeat.1.list], input)
            }
            CompoundCommand::IfClause(branch) => {
                let others = branch
                    .elses
                    .iter()
                    .flatten()
                    .flat_map(|clause| clause.condition.iter().chain([&clause.body]));
                self.lists([&branch.condition, &branch.then].into_iter().chain(others), input)
            }
            CompoundCommand::CaseClause(case) => {
                for word in case.cases.iter().flat_map(|item| &item.patterns).chain([&case.value]) {
                    self.expand(&word.value);
                }
                self.lists(case.cases.iter().filter_map(|item| item.cmd.as_ref()), input)
            }
            CompoundCommand::ForClause(each) => {
                let words = each.values.iter().flatten();
                let mut values: Vec<String> = words.map(|word| self.expand(&word.value).likely()).collect();
                values.resize(values.len().clamp(1, 4), UNKNOWN_TEXT.into());
                values.iter().fold(Stream::Empty, |output, value| {
                    self.assign(&each.variable_name, value);
                    output.then(self.lists([&each.body.list], input))
                })
            }
            CompoundCommand::ArithmeticForClause(each) => {
                for expression in [&each.initializer, &each.condition, &each.updater].into_iter().flatten() {
                    self.arithmetic(&expression.value);
                }
                self.lists([&each.body.list], input)
            }
            CompoundCommand::Arithmetic(arithmetic) => {
                let expression = &arithmetic.expr.value;
                self.arithmetic(expression);
                // To a POSIX shell `((a b))` is a command in two subshells.
                let first =
                    expression.split(|c: char| c.is_whitespace() || c == ';').find(|word| !word.is_empty());
                let is_program = |word: &str| word.contains('/') || !self.policy.rules_for(word).is_empty();
                if first.is_some_and(is_program) || !expression.contains(|c| "=<>+*%$".contains(c)) {
                    return self.line(expression, input);
                }
                Stream::Empty
            }
        }
    }

    fn test(&mut self, test: &ExtendedTestExpr) {
        match test {
            ExtendedTestExpr::And(left, right) | ExtendedTestExpr::Or(left, right) => {
                self.test(left);
                self.test(right);
            }
            ExtendedTestExpr::Not(inner) | ExtendedTestExpr::Parenthesized(inner) => self.test(inner),
            ExtendedTestExpr::UnaryTest(_, word) => {
                self.expand(&word.value);
            }
            ExtendedTestExpr::BinaryTest(_, left, right) => {
                self.expand(&left.value);
                self.expand(&right.value);
            }
        }
    }

    fn simple(&mut self, simple: &SimpleCommand, input: Stream) -> Stream {
        self.simple_commands += 1;
        let name = simple.word_or_name.clone().map(Item::Word);
        let prefix = simple.prefix.iter().flat_map(|prefix| &prefix.0);
        let mut certain = Vec::new();
        let mut likely = Vec::new();
        let mut redirects = Vec::new();
        for item in prefix.chain(&name).chain(simple.suffix.iter().flat_map(|suffix| &suffix.0)) {
            match item {
                Item::IoRedirect(redirect) => redirects.push(redirect),
                Item::AssignmentWord(assigned, word) if certain.is_empty() => {
                    self.simple_commands += 1;
                    let whole = match &assigned.value {
                        AssignmentValue::Scalar(_) => self.expand(&word.value),
                        AssignmentValue::Array(_) => self.expand_document(&word.value),
                    };
                    if let Some((name, value)) = assignment(&whole.likely()) {
                        self.assign(name, value);
                    }
                }
                Item::Word(word) | Item::AssignmentWord(_, word) => {
                    for alternative in alternatives(&word.value) {
                        let expanded = self.expand(&alternative);
                        likely.extend(expanded.likely_fields());
                        certain.push(expanded.certain);
                    }
                }
                Item::ProcessSubstitution(kind, subshell) => {
                    let fed =
                        if matches!(kind, ProcessSubstitutionKind::Write) { &input } else { &Stream::Empty };
                    let output = self.lists([&subshell.list], fed);
                    let path = format!("/dev/fd/{}", 63 + self.written.len());
                    self.written.insert(path.clone(), output);
                    likely.push(path.clone());
                    certain.push(path);
                }
            }
        }
        self.redirected(redirects, input, |judge, input| {
            if let Some(output) = judge.function(&likely, input) {
                return output;
            }
            let output = judge.shell_command(&certain, input);
            if likely == certain {
                return output;
            }
            let previews = judge.previews.len();
            let guessed = judge.shell_command(&likely, input);
            judge.previews.truncate(previews);
            match guessed {
                Stream::Text(text) if output.text().contains(UNKNOWN) => Stream::Text(text + "\n\0\n"),
                _ => output,
            }
        })
    }

    /// Rates a call to a function that the line defined, unless a known program may be what runs.
    fn function(&mut self, argv: &[String], input: &Stream) -> Option<Stream> {
        let (name, arguments) = argv.split_first()?;
        let Some(body) = self.functions.get(name)?.clone() else {
            self.note(Risk::High, Reach::Anywhere, name, "is a function that calls itself");
            return None;
        };
        self.bind_arguments(arguments);
        let output = self.call(name, body, input.clone());
        // The definition may sit in a branch that is never taken.
        if self.policy.rules_for(name).is_empty() { Some(output) } else { None }
    }

    pub fn bind_arguments(&mut self, arguments: &[String]) {
        for (index, argument) in arguments.iter().take(9).enumerate() {
            self.variables.insert((index + 1).to_string(), argument.clone());
        }
        self.variables.insert("@".into(), arguments.join(" "));
    }

    fn redirected(
        &mut self,
        redirects: Vec<&IoRedirect>,
        mut input: Stream,
        rate: impl FnOnce(&mut Self, &Stream) -> Stream,
    ) -> Stream {
        let mut files = Vec::new();
        let mut readers = Vec::new();
        for redirect in redirects {
            let read = match redirect {
                IoRedirect::HereDocument(_, document) if document.requires_expansion => {
                    self.expand_document(&document.doc.value).stream()
                }
                IoRedirect::HereDocument(_, document) => Stream::Text(document.doc.value.clone()),
                IoRedirect::HereString(_, word) => self.expand(&word.value).stream(),
                IoRedirect::File(_, _, Target::Fd(_)) => continue,
                IoRedirect::File(_, Kind::Read, Target::ProcessSubstitution(_, subshell)) => {
                    self.lists([&subshell.list], &Stream::Empty)
                }
                IoRedirect::File(_, _, Target::ProcessSubstitution(_, subshell)) => {
                    readers.push(&subshell.list);
                    continue;
                }
                IoRedirect::File(_, Kind::Read, Target::Filename(word)) => {
                    let path = self.expand(&word.value).likely();
                    if path.starts_with("/dev/tcp/") || path.starts_with("/dev/udp/") {
                        self.touch(&path);
                    }
                    self.read(&path, Depth::File);
                    if path == "/dev/null" { Stream::Empty } else { Stream::Files(vec![path]) }
                }
                IoRedirect::File(_, kind, Target::Duplicate(word)) => {
                    let target = self.expand(&word.value);
                    if matches!(kind, Kind::DuplicateInput) {
                        input = input.then(Stream::Unknown);
                    } else if !target.certain.chars().all(|c| c.is_ascii_digit() || c == '-') {
                        files.push(target);
                    }
                    continue;
                }
                IoRedirect::File(_, _, Target::Filename(word)) | IoRedirect::OutputAndError(word, _) => {
                    files.push(self.expand(&word.value));
                    continue;
                }
            };
            // Whichever descriptor it is for, the program may read it.
            input = input.then(read);
        }
        let output = rate(self, &input);
        for file in files {
            let likely = file.likely();
            self.write(&likely, &format!("> {likely}"), &output);
            if likely != file.certain {
                self.touch(&file.certain);
                self.note(Risk::Medium, Reach::Guest, &format!("> {}", file.certain), "writes a file");
            }
        }
        self.lists(readers, &output);
        output
    }
}

fn listed(redirects: &Option<RedirectList>) -> Vec<&IoRedirect> {
    redirects.iter().flat_map(|list| &list.0).collect()
}
