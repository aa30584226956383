//! Rates SQL. Patterns over a statement's tokens find what it changes; only the parser can call it a read.

use sqlparser::ast::Statement;
use sqlparser::dialect::{Dialect, GenericDialect, MySqlDialect, PostgreSqlDialect, SQLiteDialect};
use sqlparser::keywords::Keyword;
use sqlparser::parser::Parser;
use sqlparser::tokenizer::{Token, Tokenizer, Whitespace};

use super::judge::{Judge, Reach, Stream, UNKNOWN};
use super::limits;
use super::rule::{Language, Place};
use super::targets::Target;
use crate::model::{Result, Risk};

const MAX_SQL_NESTING: usize = 12;
/// Takes the place of unknown text, so that the statement around it can still be parsed.
const UNKNOWN_WORD: &str = " unknown ";
const OPENINGS: [&str; 9] = [
    "delete from ",
    "drop table ",
    "drop database ",
    "drop schema ",
    "truncate table ",
    "alter table ",
    "insert into ",
    "create table ",
    "create index ",
];

impl Judge<'_> {
    /// Rates text of no known language, such as an unknown program's argument, if it starts like SQL.
    pub fn sql_if_it_looks_so(&mut self, text: &str, owner: &str) {
        let start = text.trim_start().chars().take(200).collect::<String>().to_lowercase();
        if OPENINGS.iter().any(|opening| start.starts_with(opening))
            || (start.starts_with("update ") && start.contains(" set "))
        {
            self.sql(Language::Sqlite, text, owner);
        }
    }

    pub fn sql(&mut self, language: Language, text: &str, owner: &str) {
        let mut statements = String::new();
        for line in text.lines() {
            if line.trim_start().starts_with(['\\', '.']) {
                self.client_command(language, line.trim(), owner);
            } else {
                statements += line;
            }
            statements.push('\n');
        }
        // MySQL runs what `/*! ... */` holds.
        let statements = statements.replace(UNKNOWN, UNKNOWN_WORD).replace("/*!", " ").replace("/*M!", " ");
        // Dialects disagree on where a string or a comment ends, so an unknown one is read in two ways.
        let dialects: &[&dyn Dialect] = match language {
            Language::Postgres => &[&PostgreSqlDialect {}],
            Language::Mysql => &[&MySqlDialect {}],
            Language::Sqlite => &[&SQLiteDialect {}],
            _ => &[&GenericDialect {}, &MySqlDialect {}],
        };
        self.descend(statements.len(), |judge| {
            dialects.iter().for_each(|dialect| judge.statements(language, *dialect, &statements, owner));
            Stream::Empty
        });
    }

    fn client_command(&mut self, language: Language, line: &str, owner: &str) {
        let (name, rest) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
        if !self.search(Place::Client, line, Some(name)) {
            self.note(Risk::High, Reach::Anywhere, name, "is a client command that may change something");
            self.target = Target::Elsewhere;
        }
        // With more than a database's name, `\c` may connect to another server.
        if matches!(name, "\\c" | "\\connect") && rest.trim().contains([' ', '\t', '=', ':', UNKNOWN]) {
            self.target = Target::Elsewhere;
        }
        self.descend(line.len(), |judge| {
            let path = rest.trim().trim_matches(['\'', '"']);
            match name {
                _ if name.starts_with("\\!") => {
                    judge.line(&line[2..], &Stream::Empty);
                }
                ".shell" | ".system" => {
                    judge.line(rest, &Stream::Empty);
                }
                ".read" | "\\i" | "\\ir" | "\\include" | "\\." => judge.script(language, path, &[]),
                ".output" | ".once" | ".backup" | ".save" | "\\o" => judge.touch(path),
                // More may follow on the same line.
                _ => {
                    if let Some(at) = line[1..].find(['\\', ';']) {
                        judge.sql(language, line[1 + at..].trim_start_matches("\\\\"), owner);
                    }
                }
            }
            Stream::Empty
        });
    }

    fn statements(&mut self, language: Language, dialect: &dyn Dialect, text: &str, owner: &str) {
        let Ok(tokens) = Tokenizer::new(dialect, text).tokenize() else {
            self.note_data_change(owner, "is given SQL that does not parse, so it cannot be seen into");
            for statement in text.split(';') {
                self.search(Place::Sql, &statement.split_whitespace().collect::<Vec<&str>>().join(" "), None);
            }
            return;
        };
        let tokens: Vec<Token> =
            tokens.into_iter().filter(|token| !matches!(token, Token::Whitespace(_))).collect();
        for statement in tokens.split(|token| *token == Token::SemiColon) {
            // From a backslash on, the client is being spoken to: `\G`, `\gexec`, `\! ls`.
            let end =
                statement.iter().position(|token| *token == Token::Backslash).unwrap_or(statement.len());
            if end < statement.len() {
                let command: String = statement[end..].iter().map(|token| format!("{token} ")).collect();
                self.client_command(language, command.replace("\\ ", "\\").trim(), owner);
                if command.contains("gexec") {
                    self.strings(statement, owner);
                }
            }
            if end > 0 && self.spend(end) {
                self.statement(dialect, &statement[..end], owner);
            }
        }
    }

    fn statement(&mut self, dialect: &dyn Dialect, tokens: &[Token], owner: &str) {
        let words = outline(tokens);
        let is_plan = words.starts_with("EXPLAIN ") && !words.contains("ANALY");
        if !self.allow(check_nesting(tokens)) {
            return;
        }
        let parsed = [dialect, &GenericDialect {}].into_iter().find_map(|dialect| {
            let spaced =
                tokens.iter().flat_map(|token| [token.clone(), Token::Whitespace(Whitespace::Space)]);
            Parser::new(dialect).with_tokens(spaced.collect()).parse_statements().ok()
        });
        let is_read = matches!(
            parsed.as_deref(),
            Some([Statement::Query(_) | Statement::Explain { .. } | Statement::ExplainTable { .. }])
        );
        if is_plan && is_read {
            return self.note(Risk::Low, Reach::Anywhere, "EXPLAIN", "only shows a plan");
        }
        if words.starts_with("ATTACH ") || (words.starts_with("VACUUM ") && words.contains(" INTO ")) {
            self.further_database(tokens);
        }
        if !self.search(Place::Sql, &words, None) && !is_read {
            let first = words.split(' ').next().unwrap_or_default();
            match parsed {
                Some(_) => self.note_data_change(first, "may change the database"),
                None => self.note_data_change(first, "does not parse as SQL, so it cannot be seen into"),
            }
        }
        if is_read || words.starts_with("CALL ") || words.starts_with("EXEC") {
            self.routines(tokens);
        }
        // Procedural blocks and prepared statements keep their SQL in strings.
        if ["DO ", "EXEC", "PREPARE "].iter().any(|opening| words.starts_with(opening))
            || words.contains("DBLINK")
        {
            self.strings(tokens, owner);
        }
    }

    /// Follows a statement that opens another database file, which the first string in it names.
    fn further_database(&mut self, tokens: &[Token]) {
        let path = tokens.iter().find_map(|token| match token {
            Token::SingleQuotedString(path) => Some(path),
            Token::Word(word) if word.quote_style.is_some() => Some(&word.value),
            _ => None,
        });
        // Options in brackets can make it a server, and an expression can make it any file.
        let is_computed = tokens.iter().any(|token| matches!(token, Token::LParen | Token::StringConcat));
        let reach = match path {
            Some(path) if !is_computed && !path.contains(UNKNOWN_WORD) => self.reach_of_database(path),
            _ => Reach::Anywhere,
        };
        self.widen_target(reach.max(Reach::Guest));
    }

    fn strings(&mut self, tokens: &[Token], owner: &str) {
        for token in tokens {
            match token {
                Token::DollarQuotedString(body) => self.sql(Language::Postgres, &body.value, owner),
                Token::SingleQuotedString(body) => self.sql(Language::Postgres, body, owner),
                _ => {}
            }
        }
    }

    /// Rates the functions that a statement calls. One that is not known to be pure may do anything, even
    /// inside a SELECT.
    fn routines(&mut self, tokens: &[Token]) {
        for window in tokens.windows(3) {
            let [before, Token::Word(word), Token::LParen] = window else { continue };
            let is_alias = match before {
                Token::Word(previous) => {
                    matches!(
                        previous.keyword,
                        Keyword::AS | Keyword::WITH | Keyword::RECURSIVE | Keyword::INTO
                    )
                }
                other => *other == Token::RParen,
            };
            let name = word.value.to_lowercase();
            let is_pure = |known: &String| {
                known.strip_suffix('*').map_or(*known == name, |head| name.starts_with(head))
            };
            if word.keyword == Keyword::NoKeyword
                && !is_alias
                && !self.policy.words().sql_functions.iter().any(is_pure)
            {
                self.note_data_change(&format!("{name}()"), "is a function that may have side effects");
                self.judge_names(&name, [name.as_str()]);
            }
        }
    }
}

/// The statement's words in capitals, with every string and quoted name reduced to `?`.
fn outline(tokens: &[Token]) -> String {
    let words = tokens.iter().map(|token| match token {
        Token::Word(word) if word.quote_style.is_none() && word.keyword != Keyword::NoKeyword => {
            word.value.to_uppercase()
        }
        Token::Word(word) if word.quote_style.is_none() => word.value.replace("dblink", "DBLINK"),
        Token::LParen | Token::RParen | Token::Comma | Token::Eq | Token::Period | Token::Mul => {
            token.to_string()
        }
        _ => "?".into(),
    });
    words.collect::<Vec<String>>().join(" ")
}

/// Limits a statement's nesting, since the parser tries some constructs twice at each level.
fn check_nesting(tokens: &[Token]) -> Result<()> {
    let mut depth = 0usize;
    let mut prefixes = 0;
    for token in tokens {
        let keyword = if let Token::Word(word) = token { word.keyword } else { Keyword::NoKeyword };
        match (token, keyword) {
            (Token::LParen | Token::LBracket | Token::LBrace, _) | (_, Keyword::CASE) => depth += 1,
            (Token::RParen | Token::RBracket | Token::RBrace, _) | (_, Keyword::END) => {
                depth = depth.saturating_sub(1)
            }
            (_, Keyword::NOT | Keyword::INTERVAL | Keyword::PRIOR) => prefixes += 1,
            (Token::Comma, _) | (_, Keyword::AND | Keyword::OR) => prefixes = 0,
            _ => {}
        }
        if depth + prefixes > MAX_SQL_NESTING {
            return Err(limits::too_deep());
        }
    }
    Ok(())
}
