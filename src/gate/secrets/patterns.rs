//! Recognises secrets and card numbers by their shape. It takes linear time.

use std::ops::Range;
use std::sync::LazyLock;

use regex::bytes::{Regex, RegexBuilder};

/// A quoted string, also within another shell's quotes, or a bare word. A reference such as `$TOKEN` is no
/// secret, and tells the reader something.
const VALUE: &str = r#"(?:'\\''([^'\n]+)'|'"'"'([^'\n]+)'|\\?"([^"$\n][^"\n]*?)\\?"|'([^'\n]+)'|["']?([^\s"'\\$&;=({\[<][^\s"'&;]*))"#;
const NAME: &str = r"(?:pass(?:word|wd|phrase)|[_-]pass|_pwd|secret|token|credentials?|(?:api|access|secret|private|account|auth|signing|encryption|master|license)[_-]?key|(?-i:_KEY)|[_-]auth|\bcv[cv])";
/// What follows a secret's name in a program, where the secret itself is not.
const CODE_WORDS: [&str; 16] = [
    "str",
    "string",
    "bytes",
    "int",
    "bool",
    "any",
    "text",
    "secretstr",
    "none",
    "null",
    "nil",
    "true",
    "false",
    "undefined",
    "required",
    "password",
];

/// Values that only the words before them give away. The group that takes part in a match is the secret.
static NAMED_VALUES: LazyLock<Vec<Regex>> = LazyLock::new(|| {
    compile([
        r#"://[^\s/:@"']*:([^\s/"'$][^\s/"']*)@"#.to_owned(),
        r#"\bauthorization\\?["']?[ \t]*[:=][ \t]*\\?["']?(?:(?:bearer|basic|token|digest|bot|apikey) +(?:\$|([^\s"'\\]+))|([^\s"'\\$]+))"#.to_owned(),
        format!(r#"{NAME}(?:[_-](?:id|key|base|value))?\\?["']?\]?(?:[ \t]*:[ \t]*|[ \t]+=[ \t]*|=){VALUE}"#),
        format!(r"(?:^|\s)--?(?:[\w-]*{NAME}|pass|auth|oauth2-bearer)[ \t]+(?:-|{VALUE})"),
        format!(r"\b(?:aws_secret_access_key|aws_session_token|requirepass)[ \t]+{VALUE}"),
        r"\b(?:password|identified by) +'([^'\n]+)'".to_owned(),
        r#"[?&;](?:key|sig|signature|x-amz-signature|pwd|pass|auth)=([^\s&;"'$]+)"#.to_owned(),
        r#"(?:^|\s)(?:-u|--user|--proxy-user)[ =]?["']?[^\s:"']*:([^\s"'$/\d][^\s"']*|\d+[^\s"'\d][^\s"']*)"#.to_owned(),
        format!(r"\b(?:mysql\w*|mariadb[\w-]*)\b[^\n|;&]{{0,200}}? (?-i:-p){VALUE}"),
        format!(r"\b(?:sshpass|docker login|podman login|az login|mongo\w*|sqlcmd)\b[^\n|;&]{{0,200}}? -p ?{VALUE}"),
        format!(r"\b(?:redis|valkey)-cli\b[^\n|;&]{{0,200}}? (?:-a|auth) {VALUE}"),
    ])
});

/// Secrets whose own shape is so narrow that no command fits into one.
static SHAPES: LazyLock<Vec<Regex>> = LazyLock::new(|| {
    const KEY_START: &str =
        r"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(?:(?:\s|\\[rn])+(?:Proc-Type|DEK-Info): [\w,-]+)*";
    const BREAK: &str = r"(?:\s|\\[rn])";
    const BASE64: &str = "[A-Za-z0-9+/=]";
    const COOKIE: &str = r"[\w.-]+=[\w.%+/=:~-]+";
    compile([
        // A key's lines are long but for its last. One that was cut short has only long ones.
        format!(r"{KEY_START}{BREAK}*((?:{BASE64}{{32,}}{BREAK}*)+{BASE64}*){BREAK}*-----END "),
        format!(r"{KEY_START}{BREAK}*({BASE64}{{32,}}(?:{BREAK}+{BASE64}{{32,}})*)"),
        format!(r"\b(?:set-)?cookie: *({COOKIE}(?:; {COOKIE})*)"),
        r"://([\w-]{20,})@".to_owned(),
        r"\bbearer +([\w.~+/=-]{12,})".to_owned(),
        r"hooks\.slack\.com/\w+/([\w/]+)|discord(?:app)?\.com/api/webhooks/([\w/-]+)|/bot(\d+:[\w-]{20,})".to_owned(),
        r"(?-i)\b((?:[sr]k_(?:live|test)_|whsec_)[\w+/=]{6,}|(?:gh[pousr]_|github_pat_|npm_|hf_|dop_v1_|shpat_|torpor_)[A-Za-z0-9]{16,}\w*|(?:glpat-|xox[abeprs]-|xapp-)[\w-]{10,}|(?:sk-|pypi-|AIza|ya29\.|hvs\.)[\w-]{20,}|(?:AKIA|ASIA)[A-Z0-9]{16}|SG\.[\w-]{16,}\.[\w-]{16,}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*)".to_owned(),
    ])
});

fn compile<const N: usize>(sources: [String; N]) -> Vec<Regex> {
    let build = |source: &String| RegexBuilder::new(source).unicode(false).case_insensitive(true).build();
    sources.iter().map(|source| build(source).expect("the patterns for secrets are valid")).collect()
}

fn find_all(patterns: &[Regex], text: &str) -> Vec<Range<usize>> {
    let matches = patterns.iter().flat_map(|pattern| pattern.captures_iter(text.as_bytes()));
    matches.filter_map(|groups| Some(groups.iter().skip(1).flatten().next()?.range())).collect()
}

/// Values that follow a word such as `password`. In a shell line they may reach too far.
pub fn find_named_values(text: &str) -> Vec<Range<usize>> {
    let mut values = find_all(&NAMED_VALUES, text);
    values.retain(|value| !is_code(text, value));
    values
}

/// Finds keys, tokens and card numbers.
pub fn find_shapes(text: &str) -> Vec<Range<usize>> {
    [find_all(&SHAPES, text), find_cards(text.as_bytes())].concat()
}

/// Whether a bare value is a type, a keyword or a call, as in `password: str` or `token = read_token()`.
fn is_code(text: &str, value: &Range<usize>) -> bool {
    let Some(suspect) = text.get(value.clone()) else { return false };
    let is_spaced = text[..value.start].ends_with([' ', '\t']);
    let name_length =
        suspect.find(|c: char| !c.is_ascii_alphabetic() && !"_.".contains(c)).unwrap_or(suspect.len());
    let (name, rest) = suspect.split_at(name_length);
    let is_keyword = CODE_WORDS.iter().any(|word| word.eq_ignore_ascii_case(name))
        && rest.chars().all(|c| "),:]}".contains(c));
    let is_call = !name.is_empty() && rest.starts_with(['(', '[']);
    is_spaced && (is_keyword || is_call || name.starts_with("self."))
}

/// Runs of 13 to 19 digits, whole or in groups, that start as a card does and pass the Luhn check.
fn find_cards(text: &[u8]) -> Vec<Range<usize>> {
    let is_joined = |at: usize| text.get(at).is_some_and(u8::is_ascii_alphanumeric);
    let mut cards = Vec::new();
    for start in 0..text.len() {
        let is_fraction = start > 1 && text[start - 1] == b'.' && text[start - 2].is_ascii_digit();
        if !matches!(text[start], b'2'..=b'6') || (start > 0 && is_joined(start - 1)) || is_fraction {
            continue;
        }
        let mut digits = Vec::new();
        let mut group = 0;
        for (at, byte) in text.iter().enumerate().skip(start) {
            match byte {
                b'0'..=b'9' if digits.len() < 19 => {
                    digits.push(byte - b'0');
                    group += 1;
                    if digits.len() >= 13 && !is_joined(at + 1) && is_card(&digits) {
                        cards.push(start..at + 1);
                    }
                }
                // Short groups are dates and columns of figures.
                b' ' | b'-' if group >= 4 => group = 0,
                _ => break,
            }
        }
    }
    cards
}

fn is_card(digits: &[u8]) -> bool {
    let doubled = |digit: u8| digit * 2 % 10 + digit / 5;
    let terms = digits
        .iter()
        .rev()
        .enumerate()
        .map(|(place, &digit)| if place % 2 == 1 { doubled(digit) } else { digit });
    // Cards that start with 2 have 16 digits, which spares timestamps such as 20260102150405.
    (digits[0] != 2 || (digits.len() == 16 && digits[1] >= 2)) && terms.map(u32::from).sum::<u32>() % 10 == 0
}
