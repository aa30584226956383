//! The filter language of the console and the verbs. `docs/filters.md` describes it.
//!
//! A filter is parsed against the keys of what it will be applied to, so a slip is an error and never
//! an empty list or, after a `!`, a full one.

use std::time::Duration;

use super::units::{Size, Span};
use super::{Context, Error, Result, text};

pub const LONGEST_FILTER: usize = 1000;

/// Something that a filter can ask about.
#[derive(Debug, Clone, Copy)]
pub struct Key {
    /// Its name, and then any others that it answers to.
    pub names: &'static [&'static str],
    pub kind: Kind,
}

impl Key {
    pub const fn new(names: &'static [&'static str], kind: Kind) -> Self {
        Self { names, kind }
    }

    pub fn name(&self) -> &'static str {
        self.names[0]
    }
}

#[derive(Debug, Clone, Copy)]
pub enum Kind {
    /// `key:text` matches a part of it, and so does a term with no key.
    Searched,
    /// `key:text` matches a part of it.
    Text,
    /// `key:text` matches only the whole of it.
    Whole,
    /// It is one of these words, and `key:text` matches those that begin with the text.
    Word(fn() -> Vec<&'static str>),
    Number,
    Percent,
    Size,
    /// It can be compared with a size, or with a percentage of its limit.
    SizeOrPercent,
    Duration,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Value {
    /// A term holds if it holds for any of them.
    Texts(Vec<String>),
    /// A count, a percentage, a number of bytes or a number of seconds.
    Number(f64),
    Used {
        bytes: u64,
        percent: Option<f64>,
    },
    /// No comparison holds.
    Absent,
}

impl Value {
    pub fn text(text: impl ToString) -> Self {
        Self::Texts(vec![text.to_string()])
    }

    pub fn texts(texts: impl IntoIterator<Item = impl ToString>) -> Self {
        Self::Texts(texts.into_iter().map(|text| text.to_string()).collect())
    }

    pub fn number(number: Option<f64>) -> Self {
        number.map_or(Self::Absent, Self::Number)
    }

    pub fn duration(duration: Option<Duration>) -> Self {
        Self::number(duration.map(|duration| duration.as_secs_f64()))
    }
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Filter {
    /// One of them must hold, unless there are none. Each holds if all of its terms do.
    alternatives: Vec<Vec<Term>>,
}

#[derive(Debug, Clone, PartialEq)]
struct Term {
    is_negated: bool,
    /// One of them must hold.
    conditions: Vec<Condition>,
}

#[derive(Debug, Clone, PartialEq)]
struct Condition {
    key: &'static str,
    test: Test,
}

#[derive(Debug, Clone, PartialEq)]
enum Test {
    Contains(String),
    BeginsWith(String),
    Is(String),
    Amount(Operator, f64),
    Percent(Operator, f64),
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Operator {
    Matches,
    Equal,
    Less,
    AtMost,
    Greater,
    AtLeast,
}

/// Those that begin with another one come first.
const OPERATORS: [(&str, Operator); 6] = [
    ("<=", Operator::AtMost),
    (">=", Operator::AtLeast),
    ("<", Operator::Less),
    (">", Operator::Greater),
    ("=", Operator::Equal),
    (":", Operator::Matches),
];

/// One of the choices within a term. Its text before any quotation mark is `bare`, and the rest is `quoted`.
#[derive(Debug, Default)]
struct Choice {
    bare: String,
    quoted: Option<String>,
}

impl Filter {
    pub fn parse(written: &str, keys: &[Key]) -> Result<Self> {
        if written.len() > LONGEST_FILTER {
            return Err(Error::invalid(format!("a filter is at most {LONGEST_FILTER} bytes long")));
        }
        let words = split(&written.to_lowercase())?;
        if words.is_empty() {
            return Ok(Self::default());
        }
        let mut alternatives = Vec::new();
        for words in words.split(|word| is_or(word)) {
            let words = words.iter().filter(|word| !is_bare(word, "and"));
            let terms: Vec<Term> = words.map(|word| parse_term(word, keys)).collect::<Result<_>>()?;
            if terms.is_empty() {
                return Err(Error::invalid("\"or\" and \"and\" need a term on each side"));
            }
            alternatives.push(terms);
        }
        Ok(Self { alternatives })
    }

    pub fn is_empty(&self) -> bool {
        self.alternatives.is_empty()
    }

    /// `read` is given the name of a key.
    pub fn matches(&self, read: impl Fn(&str) -> Value) -> bool {
        let holds = |term: &Term| {
            term.conditions.iter().any(|condition| condition.test.holds(&read(condition.key)))
                != term.is_negated
        };
        self.is_empty() || self.alternatives.iter().any(|terms| terms.iter().all(holds))
    }

    /// Whether a term asks for this word of a key, by name or by its beginning.
    pub fn asks_for(&self, key: &str, word: &str) -> bool {
        let wanted = self.alternatives.iter().flatten().filter(|term| !term.is_negated);
        let conditions = wanted.flat_map(|term| &term.conditions);
        let mut tests = conditions.filter(|condition| condition.key == key).map(|condition| &condition.test);
        tests.any(|test| !matches!(test, Test::Contains(_)) && test.holds(&Value::text(word)))
    }
}

impl Test {
    fn holds(&self, value: &Value) -> bool {
        match (self, value) {
            (Self::Contains(part), Value::Texts(texts)) => {
                texts.iter().any(|text| text.to_lowercase().contains(part))
            }
            (Self::BeginsWith(start), Value::Texts(texts)) => {
                texts.iter().any(|text| text.starts_with(start))
            }
            (Self::Is(whole), Value::Texts(texts)) => texts.iter().any(|text| text.to_lowercase() == *whole),
            (Self::Amount(operator, limit), Value::Number(number)) => operator.compare(*number, *limit),
            (Self::Amount(operator, limit), Value::Used { bytes, .. }) => {
                operator.compare(*bytes as f64, *limit)
            }
            (Self::Percent(operator, limit), Value::Used { percent: Some(percent), .. }) => {
                operator.compare(*percent, *limit)
            }
            _ => false,
        }
    }
}

impl Operator {
    fn compare(self, actual: f64, limit: f64) -> bool {
        match self {
            Self::Matches | Self::Equal => actual.round() == limit.round(),
            Self::Less => actual < limit,
            Self::AtMost => actual <= limit,
            Self::Greater => actual > limit,
            Self::AtLeast => actual >= limit,
        }
    }
}

/// Cuts a filter into words at spaces, and each word into choices at `|` and `,`, except within quotes.
fn split(written: &str) -> Result<Vec<Vec<Choice>>> {
    let mut words = Vec::new();
    let mut word: Vec<Choice> = Vec::new();
    let mut open_quote = None;
    for character in written.chars() {
        if open_quote.is_none() && character.is_whitespace() {
            words.extend(Some(std::mem::take(&mut word)).filter(|word| !word.is_empty()));
            continue;
        }
        let mut choice = word.pop().unwrap_or_default();
        match (character, open_quote) {
            ('|' | ',', None) => word.push(std::mem::take(&mut choice)),
            ('"' | '\'', None) => {
                open_quote = Some(character);
                choice.quoted.get_or_insert_default();
            }
            (_, Some(quote)) if character == quote => open_quote = None,
            _ => choice.quoted.as_mut().unwrap_or(&mut choice.bare).push(character),
        }
        word.push(choice);
    }
    if open_quote.is_some() {
        return Err(Error::invalid("a quotation mark in the filter is not closed"));
    }
    words.extend(Some(word).filter(|word| !word.is_empty()));
    Ok(words)
}

fn is_bare(word: &[Choice], text: &str) -> bool {
    word.iter().all(|choice| choice.bare == text && choice.quoted.is_none())
}

/// A `|` by itself is a word whose choices are all empty.
fn is_or(word: &[Choice]) -> bool {
    is_bare(word, "or") || is_bare(word, "")
}

fn parse_term(choices: &[Choice], keys: &[Key]) -> Result<Term> {
    let mut term = Term { is_negated: false, conditions: Vec::new() };
    // A choice without a key has that of the choice before it, as in `state:failed|expired`.
    let mut subject = None;
    for (position, choice) in choices.iter().enumerate() {
        let mut bare = choice.bare.as_str();
        if position == 0
            && let Some(rest) = bare.strip_prefix('!')
        {
            term.is_negated = true;
            bare = rest;
        }
        if let Some(start) = bare.find([':', '=', '<', '>']) {
            let (mut name, rest) = bare.split_at(start);
            if position == 0
                && let Some(before) = name.strip_suffix('!')
            {
                term.is_negated = !term.is_negated;
                name = before;
            }
            let key = find_key(name, keys)?;
            let found =
                OPERATORS.iter().find_map(|(sign, operator)| Some((rest.strip_prefix(sign)?, *operator)));
            let (operand, operator) = found.unwrap_or((rest, Operator::Matches));
            subject = Some((key, operator));
            bare = operand;
        }
        // Read as text, the slips in `!a,!b` and `!ns==a` would match nothing, and so their opposites everything.
        if let Some(sign) = bare.chars().next().filter(|sign| "!=<>:".contains(*sign)) {
            return Err(Error::invalid(format!("a value begins with \"{sign}\""))
                .hint("one sign in each term, or quotation marks"));
        }
        let operand = format!("{bare}{}", choice.quoted.as_deref().unwrap_or_default());
        match subject {
            Some((key, operator)) => {
                let test = parse_test(key, operator, &operand).context(key.name())?;
                term.conditions.push(Condition { key: key.name(), test });
            }
            None if operand.is_empty() => return Err(Error::invalid("a term of the filter is empty")),
            None => term.conditions.extend(search(&operand, keys)),
        }
    }
    Ok(term)
}

/// A term with no key is looked for in the keys that are searched or hold a word.
fn search<'a>(part: &'a str, keys: &'a [Key]) -> impl Iterator<Item = Condition> + 'a {
    let searched = keys.iter().filter(|key| matches!(key.kind, Kind::Searched | Kind::Word(_)));
    searched.map(|key| Condition { key: key.name(), test: Test::Contains(part.to_owned()) })
}

pub fn find_key(name: &str, keys: &[Key]) -> Result<Key> {
    if let Some(key) = keys.iter().find(|key| key.names.contains(&name)) {
        return Ok(*key);
    }
    if name.is_empty() {
        return Err(
            Error::invalid("a comparison has no key before it").hint("no spaces within a term, as in cpu>50")
        );
    }
    let names = Vec::from_iter(keys.iter().map(Key::name));
    let hint = text::nearest(name, names.iter().copied()).map_or_else(|| names.join(", "), String::from);
    Err(Error::invalid(format!("there is no key {}", text::quote(name))).hint(hint))
}

fn parse_test(key: Key, operator: Operator, operand: &str) -> Result<Test> {
    if operand.is_empty() {
        return Err(Error::invalid("a value is missing"));
    }
    let amount = |amount: f64| Test::Amount(operator, amount);
    match (key.kind, operator) {
        (Kind::Searched | Kind::Text, Operator::Matches) => Ok(Test::Contains(operand.into())),
        (Kind::Searched | Kind::Text | Kind::Whole, Operator::Matches | Operator::Equal) => {
            Ok(Test::Is(operand.into()))
        }
        (Kind::Word(words), Operator::Matches | Operator::Equal) => {
            let test = if operator == Operator::Equal {
                Test::Is(operand.into())
            } else {
                Test::BeginsWith(operand.into())
            };
            if !test.holds(&Value::texts(words())) {
                return Err(Error::invalid(format!(
                    "{} is not one of {}",
                    text::quote(operand),
                    words().join(", ")
                )));
            }
            Ok(test)
        }
        (Kind::Searched | Kind::Text | Kind::Whole | Kind::Word(_), _) => {
            Err(Error::invalid("text is neither less nor greater").hint(format!("{}:TEXT", key.name())))
        }
        (Kind::Number, _) => parse_number(operand).map(amount),
        (Kind::Percent, _) => parse_number(operand.strip_suffix('%').unwrap_or(operand)).map(amount),
        (Kind::SizeOrPercent, _) if operand.ends_with('%') => {
            Ok(Test::Percent(operator, parse_number(operand.trim_end_matches('%'))?))
        }
        // `disk>90` would otherwise mean 90 bytes, and match every VM.
        (Kind::SizeOrPercent, _) if parse_number(operand).is_ok_and(|number| number != 0.0) => {
            Err(Error::invalid(format!("{operand} has no unit")).hint(format!("{operand}% or {operand}MiB")))
        }
        (Kind::Size | Kind::SizeOrPercent, _) => operand.parse().map(|Size(bytes)| amount(bytes as f64)),
        (Kind::Duration, _) => operand.parse().map(|Span(duration)| amount(duration.as_secs_f64())),
    }
}

fn parse_number(operand: &str) -> Result<f64> {
    let number = operand.parse::<f64>().ok().filter(|number| number.is_finite());
    number.ok_or_else(|| Error::invalid(format!("{} is not a number", text::quote(operand))))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const KEYS: [Key; 6] = [
        Key::new(&["name"], Kind::Searched),
        Key::new(&["state"], Kind::Word(|| vec!["running", "failed", "removed"])),
        Key::new(&["ns", "namespace"], Kind::Whole),
        Key::new(&["cpu"], Kind::Percent),
        Key::new(&["disk"], Kind::SizeOrPercent),
        Key::new(&["expires"], Kind::Duration),
    ];

    fn read(key: &str) -> Value {
        match key {
            "name" => Value::text("Coder-17 a:b"),
            "state" => Value::text("running"),
            "ns" => Value::text("team2"),
            "cpu" => Value::Number(72.0),
            "disk" => Value::Used { bytes: 3 << 30, percent: Some(95.0) },
            _ => Value::Absent,
        }
    }

    fn holds(written: &str) -> bool {
        Filter::parse(written, &KEYS).unwrap().matches(read)
    }

    #[test]
    fn terms_compare_combine_and_negate() {
        let hold = [
            "",
            "coder",
            "CODER runn",
            "state:run",
            "state=running",
            "namespace:team2",
            "cpu>50",
            "cpu>=72%",
            "disk>90%",
            "disk>2GiB",
            "!expires<12h",
            "state:failed|running",
            "state:failed,running",
            "cpu<5|disk>90%",
            "cpu<5 or disk>90%",
            "cpu<5 | coder",
            "coder and cpu>50",
            "state!=failed",
            "'17 a:b'",
            "name:\"a:b\"",
        ];
        for written in hold {
            assert!(holds(written), "{written}");
        }
        let fail = [
            "ns:team",
            "name=coder",
            "cpu<50",
            "disk<90%",
            "expires<12h",
            "expires>12h",
            "coder cpu<5",
            "team2",
            "!state:failed|running",
            "cpu<5 or state:failed",
        ];
        for written in fail {
            assert!(!holds(written), "{written}");
        }
    }

    #[test]
    fn a_slip_is_an_error_that_names_it() {
        for (written, named) in [
            ("stat:running", "no key \"stat\""),
            ("!state:runing", "\"runing\" is not one of"),
            ("disk>90", "no unit"),
            ("expires<soon", "not a duration"),
            ("cpu>nan", "not a number"),
            ("cpu > 50", "no key before it"),
            ("name>a", "neither less nor greater"),
            ("state:", "missing"),
            ("!", "empty"),
            ("!coder,!web", "begins with \"!\""),
            ("!ns==prod", "begins with \"=\""),
            ("coder or", "each side"),
            ("'coder", "not closed"),
            (&"a".repeat(LONGEST_FILTER + 1), "at most"),
        ] {
            let error = Filter::parse(written, &KEYS).unwrap_err();
            assert!(error.message.contains(named), "{written}: {error}");
        }
        assert_eq!(Filter::parse("stat:running", &KEYS).unwrap_err().hint.as_deref(), Some("state"));
    }

    #[test]
    fn only_a_term_with_its_key_asks_for_a_word() {
        let asks = |written| Filter::parse(written, &KEYS).unwrap().asks_for("state", "removed");
        assert_eq!(
            ["state:removed", "cpu>1 or state:rem", "!state:removed", "e"].map(asks),
            [true, true, false, false]
        );
    }

    proptest! {
        #![proptest_config(crate::model::seeded(1024))]

        #[test]
        fn any_text_is_refused_or_matched_without_a_panic(written in "(cpu|disk|state|or|[!:=<>|,'\" %é]|[0-9a-z]){0,12}") {
            if let Ok(filter) = Filter::parse(&written, &KEYS) {
                filter.matches(read);
                prop_assert_eq!(filter.is_empty(), written.trim().is_empty());
            }
        }

        #[test]
        fn the_operators_are_those_of_logic(a in "cpu[<>][0-9]{2}", b in "disk[<>][0-9]{2}%|state:(running|failed)") {
            prop_assert_eq!(holds(&format!("!{a}")), !holds(&a));
            prop_assert_eq!(holds(&format!("{a} {b}")), holds(&a) && holds(&b));
            prop_assert_eq!(holds(&format!("{a} or {b}")), holds(&a) || holds(&b));
            prop_assert_eq!(holds(&format!("!{a}|{b}")), !holds(&a) && !holds(&b));
        }
    }
}
