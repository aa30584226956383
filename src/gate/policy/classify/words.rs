//! Expands a shell word as far as can be done without running anything, rating the commands inside it.

use brush_parser::ParserOptions;
use brush_parser::word::{self, WordPiece, WordPieceWithSource};

use super::judge::{Judge, Reach, Stream, UNKNOWN, UNKNOWN_TEXT};
use super::limits;
use crate::model::Risk;

const MAX_ALTERNATIVES: usize = 64;
/// Marks where the shell would split an unquoted value into fields.
const BREAK: char = '\u{1}';

#[derive(Default)]
pub struct Expanded {
    /// The word with every variable and substitution left unknown.
    pub certain: String,
    /// The word with the values that its variables and substitutions probably have.
    likely: String,
}

impl Expanded {
    pub fn likely(&self) -> String {
        self.likely.replace(BREAK, " ")
    }

    pub fn likely_fields(&self) -> Vec<String> {
        if self.likely.contains(BREAK) {
            self.likely.split(BREAK).filter(|field| !field.is_empty()).map(String::from).collect()
        } else {
            vec![self.likely.clone()]
        }
    }

    /// Text to pass on: it says what is likely, and admits when that is not certain.
    pub fn stream(&self) -> Stream {
        let doubt = if self.certain == self.likely { "" } else { "\0\n" };
        Stream::Text(format!("{}\n{doubt}", self.likely()))
    }

    fn push(&mut self, text: &str) {
        self.certain += text;
        self.likely += text;
    }

    fn push_guess(&mut self, guess: &str, is_quoted: bool) {
        self.certain.push(UNKNOWN);
        self.likely.extend(guess.chars().map(|c| if !is_quoted && c.is_whitespace() { BREAK } else { c }));
    }
}

impl Judge<'_> {
    pub fn expand(&mut self, source: &str) -> Expanded {
        self.expand_as(source, false)
    }

    /// Expands text in which quotes mean nothing: a here-document, or arithmetic.
    pub fn expand_document(&mut self, source: &str) -> Expanded {
        self.expand_as(source, true)
    }

    fn expand_as(&mut self, source: &str, is_document: bool) -> Expanded {
        let mut expanded = Expanded::default();
        if !source.contains(['$', '`', '\\', '\'', '"']) {
            expanded.push(source);
        } else if self.spend(source.len()) && self.allow(limits::check_word(source, is_document)) {
            let parse = if is_document { word::parse_heredoc } else { word::parse };
            match std::panic::catch_unwind(|| parse(source, &ParserOptions::default())) {
                Ok(Ok(pieces)) => self.pieces(source, &pieces, is_document, &mut expanded),
                _ => {
                    self.salvage(source);
                    expanded.push(UNKNOWN_TEXT);
                }
            }
        }
        expanded
    }

    fn pieces(&mut self, source: &str, pieces: &[WordPieceWithSource], is_quoted: bool, out: &mut Expanded) {
        for WordPieceWithSource { piece, start_index, end_index } in pieces {
            let spelt = source.get(*start_index..*end_index).unwrap_or(UNKNOWN_TEXT);
            match piece {
                WordPiece::Text(text) => {
                    // The parser takes a substitution that it cannot close for plain text.
                    if text.contains("$(") || (text == "$" && source[*end_index..].starts_with('(')) {
                        self.salvage(source);
                    }
                    out.push(text);
                }
                WordPiece::SingleQuotedText(text) => out.push(text),
                WordPiece::AnsiCQuotedText(text) => out.push(&unescape(text)),
                WordPiece::EscapeSequence(text) => out.push(text.get(1..).unwrap_or("").trim_matches('\n')),
                WordPiece::TildeExpansion(_) => out.push(spelt),
                WordPiece::DoubleQuotedSequence(inner) | WordPiece::GettextDoubleQuotedSequence(inner) => {
                    self.pieces(source, inner, true, out);
                }
                WordPiece::ParameterExpansion(_) => self.parameter(spelt, is_quoted, out),
                WordPiece::CommandSubstitution(line) | WordPiece::BackquotedCommandSubstitution(line) => {
                    let output = self.apart(|judge| judge.line(line, &Stream::Empty));
                    out.push_guess(output.text().trim_end(), is_quoted);
                }
                WordPiece::ArithmeticExpression(expression) => {
                    self.arithmetic(&expression.value);
                    out.push("1");
                }
            }
        }
    }

    fn parameter(&mut self, spelt: &str, is_quoted: bool, out: &mut Expanded) {
        let inner = spelt
            .strip_prefix("${")
            .and_then(|braced| braced.strip_suffix('}'))
            .or(spelt.get(1..))
            .unwrap_or("");
        let end = inner.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(inner.len());
        let (name, operation) = if matches!(inner, "@" | "*") { ("@", "") } else { inner.split_at(end) };
        let mut guess = self.variables.get(name).cloned();
        if operation.ends_with("@P") {
            self.unseen(Reach::Anywhere, spelt);
        }
        if !operation.is_empty() {
            let operand = operation.trim_start_matches([':', '-', '=', '+']);
            let fallback =
                self.descend(operand.len(), |judge| Stream::Text(judge.expand_document(operand).likely()));
            if guess.is_none() && operand.len() < operation.len() {
                guess = Some(fallback.text().trim_matches(['"', '\'']).to_owned());
            }
        }
        match (inner, guess) {
            ("?" | "$" | "#" | "!" | "RANDOM", None) => out.push("1"),
            ("HOME", None) => out.push(self.surroundings.home),
            ("PWD", None) => out.push("."),
            ("IFS", None) => out.push_guess(" ", is_quoted),
            (_, Some(guess)) if self.spend(guess.len()) => out.push_guess(&guess, is_quoted && name != "@"),
            // The name of an address often says whose it is.
            _ if ["URL", "HOOK", "API", "ENDPOINT"].iter().any(|ending| name.ends_with(ending)) => {
                out.push_guess(&format!("{UNKNOWN}{name}"), true)
            }
            _ => out.push(UNKNOWN_TEXT),
        }
    }

    pub fn arithmetic(&mut self, expression: &str) {
        self.descend(expression.len(), |judge| {
            judge.expand_document(expression);
            Stream::Empty
        });
    }

    pub fn assign(&mut self, name: &str, value: &str) {
        self.search(super::rule::Place::Variable, &format!("{name}={value}"), Some(name));
        if self.policy.words().command_variables.has(name) && !value.is_empty() {
            self.line(value, &Stream::Empty);
        }
        // Bash runs a substitution in an array's index when the variable is later used as a number.
        if value.contains("[$(") || value.contains("[`") {
            self.note(Risk::High, Reach::Anywhere, name, "holds a substitution that may run later");
        }
        self.notice_routing(name);
        self.variables.insert(name.to_owned(), value.to_owned());
    }
}

/// Splits `NAME=value` into the name and the value.
pub fn assignment(word: &str) -> Option<(&str, &str)> {
    let (name, value) = word.split_once('=')?;
    let name = name.trim_end_matches('+');
    let is_variable = !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    if is_variable { Some((name, value)) } else { None }
}

/// The words that `a{b,c}` stands for. Only a word without quotes or expansions is taken apart.
pub fn alternatives(word: &str) -> Vec<String> {
    let mut words = vec![word.to_owned()];
    let mut at = 0;
    while !word.contains(['\'', '"', '$', '`', '\\']) && at < words.len() && words.len() < MAX_ALTERNATIVES {
        let current = words[at].clone();
        let parts = current.split_once('}').and_then(|(open, tail)| Some((open.rsplit_once('{')?, tail)));
        match parts.filter(|((_, choices), _)| choices.contains(',')) {
            Some(((head, choices), tail)) => {
                let choices = choices.splitn(MAX_ALTERNATIVES, ',');
                words.splice(at..=at, choices.map(|choice| format!("{head}{choice}{tail}")));
            }
            None => at += 1,
        }
    }
    words
}

/// Works out the backslash escapes of `$'...'` and `printf`.
pub fn unescape(text: &str) -> String {
    let mut plain = String::new();
    let mut rest = text;
    while let Some((before, escape)) = rest.split_once('\\') {
        plain += before;
        let (skip, radix, most) = match escape.chars().next() {
            Some('x') => (1, 16, 2),
            Some('u') => (1, 16, 4),
            Some('U') => (1, 16, 8),
            _ => (0, 8, 3),
        };
        let end = skip + escape[skip..].chars().take(most).take_while(|c| c.is_digit(radix)).count();
        if let Some(c) = u32::from_str_radix(&escape[skip..end], radix).ok().and_then(char::from_u32) {
            plain.push(c);
            rest = &escape[end..];
            continue;
        }
        let mut chars = escape.chars();
        match chars.next() {
            Some('n') => plain.push('\n'),
            Some('t' | 'r') => plain.push(' '),
            Some(c @ ('\\' | '\'' | '"')) => plain.push(c),
            other => plain.extend(['\\'].into_iter().chain(other)),
        }
        rest = chars.as_str();
    }
    plain + rest
}
