//! The limits of size and nesting. The parsers recurse and backtrack, so each is checked before they run.

use brush_parser::Token;

use crate::model::{Error, Result};

pub const MAX_COMMAND_BYTES: usize = 64 << 10;
pub const MAX_POLICY_BYTES: usize = 1 << 20;
/// How deeply commands may nest, through wrappers, substitutions and functions.
pub const MAX_DEPTH: usize = 32;
/// The most bytes that are examined in all. Variables and functions can make a short text very long.
pub const MAX_WORK: usize = 2 << 20;
/// What each command counts for, however short it is.
pub const COMMAND_WORK: usize = 256;
/// The most levels of brackets and blocks. A level that makes a parser backtrack counts as several.
pub const MAX_NESTING: usize = 16;
const MAX_EXPANSIONS: usize = 1024;
const MAX_NEGATIONS: usize = 256;
/// The size of the classifier's stack, which has room for the longest chain that fits in a command. Only
/// the pages that are touched cost memory.
pub const STACK: usize = 128 << 20;

const ADVICE: &str = "put it in a script file and run that";

pub fn too_deep() -> Error {
    Error::invalid("the command is nested too deeply to classify").hint(ADVICE)
}

pub fn too_much() -> Error {
    Error::invalid("the command expands to more than can be classified").hint(ADVICE)
}

pub fn check_size(command: &[String]) -> Result<()> {
    let bytes = command.iter().map(|word| word.len() + 1).sum::<usize>().saturating_sub(1);
    if bytes > MAX_COMMAND_BYTES {
        return Err(Error::invalid(format!("the command is {bytes} bytes long, and the limit is 64 KiB"))
            .hint(ADVICE));
    }
    if command.first().is_none_or(|program| program.trim().is_empty()) {
        return Err(Error::invalid("the command is empty"));
    }
    Ok(())
}

/// Limits a line's expansions, since the tokenizer recurses once for each that is open. All of them are
/// counted, so that quotes cannot mislead the count.
pub fn check_line(line: &str) -> Result<()> {
    let expansions =
        line.as_bytes().windows(2).filter(|pair| matches!(pair, [b'$', b'(' | b'{' | b'['])).count();
    if expansions > MAX_EXPANSIONS { Err(too_much()) } else { Ok(()) }
}

/// The constructs that are open, each with the text that closes it and its weight.
#[derive(Default)]
struct Open(Vec<(&'static str, usize)>);

impl Open {
    fn push(&mut self, closer: &'static str, weight: usize) -> Result<()> {
        self.0.push((closer, weight));
        if self.0.iter().map(|(_, weight)| weight).sum::<usize>() > MAX_NESTING {
            Err(too_deep())
        } else {
            Ok(())
        }
    }

    fn close(&mut self) {
        self.0.pop();
    }

    fn closer(&self) -> &'static str {
        self.0.last().map_or("", |(closer, _)| closer)
    }
}

/// Limits the nesting of a line's blocks. In doubt, a word opens a block and does not close one, so the
/// depth is never underestimated.
pub fn check_tokens(tokens: &[Token]) -> Result<()> {
    if tokens.iter().filter(|token| token.to_str() == "!").count() > MAX_NEGATIONS {
        return Err(too_deep());
    }
    let mut open = Open::default();
    let mut may_open = true;
    let mut may_close = false;
    let mut previous = "";
    for token in tokens {
        let text = token.to_str();
        let is_operator = matches!(token, Token::Operator(..));
        let closes = !text.is_empty() && text == open.closer() && (may_close || matches!(text, ")" | "]]"));
        match text {
            _ if closes => open.close(),
            "(" if is_operator => open.push(")", 2)?,
            "{" if may_open => open.push("}", 1)?,
            "[[" if may_open => open.push("]]", 1)?,
            "if" if may_open => open.push("fi", 1)?,
            "for" | "while" | "until" if may_open => open.push("done", 1)?,
            "case" if may_open => open.push("esac", 3)?,
            "coproc" if may_open => open.push("", 3)?,
            // `name[index]` is parsed along with the line, in case it is an assignment.
            _ if text
                .trim_start_matches(|c: char| c.is_ascii_alphanumeric() || c == '_')
                .starts_with('[') =>
            {
                check_word(text, false)?
            }
            _ => {}
        }
        let ends_command = is_operator && !text.contains(['<', '>']);
        may_open = ends_command
            || super::salvage::is_keyword(text)
            || matches!(previous, "time" | "function" | "coproc");
        may_close = closes || (ends_command && text != "|");
        previous = text;
    }
    Ok(())
}

/// Checks one word, or the body of a here-document, where quotes are plain text.
pub fn check_word(word: &str, is_document: bool) -> Result<()> {
    let mut open = Open::default();
    let mut rest = word.as_bytes();
    while let [byte, tail @ ..] = rest {
        rest = tail;
        let is_text = open.closer() == "\"" || (is_document && open.0.is_empty());
        match (byte, tail) {
            (b'\\', [_, tail @ ..]) => rest = tail,
            _ if open.closer().as_bytes() == [*byte] => open.close(),
            (b'$', [bracket @ (b'(' | b'{' | b'['), tail @ ..]) => {
                rest = tail;
                match bracket {
                    b'(' => open.push(")", 2)?,
                    b'{' => open.push("}", 3)?,
                    _ => open.push("]", 4)?,
                }
            }
            _ if is_text => {}
            (b'"', _) => open.push("\"", 0)?,
            (b'\'', _) => {
                rest = tail.iter().position(|next| *next == b'\'').map_or(tail, |end| &tail[end + 1..])
            }
            (b'(', _) => open.push(")", 2)?,
            (b'[', _) => open.push("]", 3)?,
            _ => {}
        }
    }
    Ok(())
}
