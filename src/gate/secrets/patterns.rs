//! Hides secrets and card numbers in text that is about to be stored or sent. It takes linear time.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::LazyLock;

use regex::bytes::{Regex, RegexBuilder};

const HIDDEN: &str = "[redacted]";
/// A shorter secret would also be found in innocent words.
const SHORTEST_KNOWN: usize = 6;
const MOST_KNOWN: usize = 64;

/// A quoted string or a bare word. A reference such as `$TOKEN` is no secret, and tells the reader something.
const VALUE: &str = r#"(?:\\?"([^"$\n][^"\n]*?)\\?"|'([^'\n]+)'|["']?([^\s"'\\$&;=({\[<][^\s"'&;]*))"#;
const NAME: &str = r"(?:pass(?:word|wd|phrase)|[_-]pass|_pwd|secret|token|credentials?|(?:api|access|secret|private|account|auth|signing|encryption|master|license)[_-]?key|(?-i:_KEY)|[_-]auth|\bcv[cv])";

/// In each, the group that takes part in a match is the secret.
static SECRETS: LazyLock<Vec<Regex>> = LazyLock::new(|| {
    let sources = [
        r"(?s)-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(.+?)(?:-----END |\z)".to_owned(),
        r#"://[^\s/:@"']*:([^\s/"'$][^\s/"']*)@"#.to_owned(),
        r"://([\w-]{20,})@".to_owned(),
        r#"\bauthorization\\?["']?\s*[:=]\s*\\?["']?(?:(?:bearer|basic|token|digest|bot|apikey) +(?:\$|([^\s"'\\]+))|([^\s"'\\$]+))"#.to_owned(),
        r"\bbearer +([\w.~+/=-]{12,})".to_owned(),
        r#"\b(?:set-)?cookie: *([^\n"']+)"#.to_owned(),
        format!(r#"{NAME}(?:[_-](?:id|key|base|value))?\\?["']?\]?[ \t]*[:=][ \t]*{VALUE}"#),
        format!(r"(?:^|\s)--?(?:[\w-]*{NAME}|pass|auth|oauth2-bearer)[ \t]+(?:-|{VALUE})"),
        format!(r"\b(?:aws_secret_access_key|aws_session_token|requirepass)[ \t]+{VALUE}"),
        r"\b(?:password|identified by) +'([^'\n]+)'".to_owned(),
        r#"[?&;](?:key|sig|signature|x-amz-signature|pwd|pass|auth)=([^\s&;"'$]+)"#.to_owned(),
        r#"(?:^|\s)(?:-u|--user|--proxy-user)[ =]?["']?[^\s:"']*:([^\s"'$/\d][^\s"']*|\d+[^\s"'\d][^\s"']*)"#.to_owned(),
        format!(r"\b(?:mysql\w*|mariadb[\w-]*)\b[^\n|;&]{{0,200}}? (?-i:-p){VALUE}"),
        format!(r"\b(?:sshpass|docker login|podman login|az login|mongo\w*|sqlcmd)\b[^\n|;&]{{0,200}}? -p ?{VALUE}"),
        format!(r"\b(?:redis|valkey)-cli\b[^\n|;&]{{0,200}}? (?:-a|auth) {VALUE}"),
        r"hooks\.slack\.com/\w+/([\w/]+)|discord(?:app)?\.com/api/webhooks/([\w/-]+)|/bot(\d+:[\w-]{20,})".to_owned(),
        r"(?-i)\b((?:[sr]k_(?:live|test)_|whsec_)[\w+/=]{6,}|(?:gh[pousr]_|github_pat_|npm_|hf_|dop_v1_|shpat_|torpor_)[A-Za-z0-9]{16,}\w*|(?:glpat-|xox[abeprs]-|xapp-)[\w-]{10,}|(?:sk-|pypi-|AIza|ya29\.|hvs\.)[\w-]{20,}|(?:AKIA|ASIA)[A-Z0-9]{16}|SG\.[\w-]{16,}\.[\w-]{16,}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*)".to_owned(),
    ];
    let build = |source: &String| RegexBuilder::new(source).unicode(false).case_insensitive(true).build();
    sources.iter().map(|source| build(source).expect("the patterns for secrets are valid")).collect()
});

/// Also hides particular secrets, which a command may print with nothing around them to give them away.
#[derive(Default)]
pub struct Redactor(Vec<String>);

impl Redactor {
    /// Learns the secrets that can be recognised in these texts.
    pub fn knowing(texts: impl IntoIterator<Item = String>) -> Self {
        let secrets_of = |text: String| {
            Vec::from_iter(find(&text).into_iter().filter_map(|it| text.get(it).map(String::from)))
        };
        Self::default().with(texts.into_iter().flat_map(secrets_of))
    }

    pub fn with(mut self, secrets: impl IntoIterator<Item = String>) -> Self {
        let telling = secrets.into_iter().filter(|it| it.len() >= SHORTEST_KNOWN && it != HIDDEN);
        self.0.extend(telling.take(MOST_KNOWN));
        self
    }

    pub fn hide(&self, text: &str) -> String {
        let known =
            self.0.iter().flat_map(|secret| text.match_indices(secret)).map(|(at, it)| at..at + it.len());
        cover(text, find(text).into_iter().chain(known).collect()).into_owned()
    }
}

pub fn redact(text: &str) -> Cow<'_, str> {
    cover(text, find(text))
}

fn find(text: &str) -> Vec<Range<usize>> {
    let mut secrets = cards(text.as_bytes());
    for pattern in SECRETS.iter() {
        let groups = pattern.captures_iter(text.as_bytes());
        secrets.extend(groups.filter_map(|groups| Some(groups.iter().skip(1).flatten().next()?.range())));
    }
    secrets
}

fn cover(text: &str, mut secrets: Vec<Range<usize>>) -> Cow<'_, str> {
    if secrets.is_empty() {
        return Cow::Borrowed(text);
    }
    secrets.sort_by_key(|secret| secret.start);
    let (mut shown, mut done) = (String::with_capacity(text.len()), 0);
    for secret in secrets {
        let start = text.floor_char_boundary(secret.start);
        if start > done || shown.is_empty() {
            shown += &text[done..start];
            shown += HIDDEN;
        }
        done = done.max(text.ceil_char_boundary(secret.end));
    }
    Cow::Owned(shown + &text[done..])
}

/// Runs of 13 to 19 digits, whole or in groups, that start as a card does and pass the Luhn check.
fn cards(text: &[u8]) -> Vec<Range<usize>> {
    let is_joined = |at: usize| text.get(at).is_some_and(u8::is_ascii_alphanumeric);
    let mut cards = Vec::new();
    for start in 0..text.len() {
        let is_fraction = start > 1 && text[start - 1] == b'.' && text[start - 2].is_ascii_digit();
        if !matches!(text[start], b'2'..=b'6') || (start > 0 && is_joined(start - 1)) || is_fraction {
            continue;
        }
        let (mut digits, mut group) = (Vec::new(), 0);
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
    let terms = digits.iter().rev().enumerate().map(|(at, &it)| if at % 2 == 1 { doubled(it) } else { it });
    // Cards that start with 2 have 16 digits, which spares timestamps such as 20260102150405.
    (digits[0] != 2 || (digits.len() == 16 && digits[1] >= 2)) && terms.map(u32::from).sum::<u32>() % 10 == 0
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn secrets_are_hidden_and_the_rest_is_kept() {
        // Each `«…»` is a secret. Token shapes are put together here so that scanners do not take them for real.
        let tokens = ["sk_live_", "ghp_", "xoxb-", "glpat-", "sk-proj-", "whsec_"]
            .map(|prefix| format!("use «{prefix}{}» here", "a1B2".repeat(6)));
        let cases = [
            "psql postgres://app:«p@ss:wörd»@db:5432/shop -c 'select 1'",
            "redis-cli -u redis://:«hunter2»@cache",
            "curl -H 'Authorization: Bearer «abc.def»' -H \"X-Api-Key: «k123»\" https://example.com",
            "curl -H 'authorization: Basic «dXNlcjpwdw==»' -u admin:«hunter2» example.com/?key=«k1»&page=2",
            "PGPASSWORD=«hunter2» AWS_SECRET_ACCESS_KEY='«a b/c»' STRIPE_KEY=\"«x»\" make",
            "tool --password «hunter2» --api-key=«k» --token \"«a b»\" --verbose",
            "mysql -u root -p«hunter2» shop",
            "sshpass -p «hunter2» ssh -p 22 host",
            "redis-cli -h cache -a «hunter2» ping",
            r#"{"user": "a", "password": "«hunter2»", "client_secret":"«s»"}"#,
            r#"-d "{\"password\": \"«hunter2»\"}""#,
            "ALTER ROLE app PASSWORD '«hunter2»'",
            "-----BEGIN RSA PRIVATE KEY-----«\nabc\ndef\n»-----END RSA PRIVATE KEY----- after",
            "cut short: -----BEGIN PRIVATE KEY-----«\nabc»",
            "cards «4242424242424242», «4242 4242 4242 4242» 12 and «3782-822463-10005».",
            "order 1182 «5555555555554444» card[cvc]=«123»",
        ];
        for case in cases.into_iter().chain(tokens.iter().map(String::as_str)) {
            let parts = case.split(['«', '»']).enumerate();
            let expected: String = parts.map(|(at, part)| if at % 2 == 1 { HIDDEN } else { part }).collect();
            assert_eq!(redact(&case.replace(['«', '»'], "")), expected);
        }
    }

    #[test]
    fn ordinary_text_is_left_alone() {
        for text in [
            "git clone ssh://git@example.com:22/a.git && mkdir -p out && docker run -u 1000:1000 -p 80:80 app",
            "curl -H \"Authorization: Bearer $TOKEN\" https://example.com:8443/a@b",
            "PGPASSWORD=$SECRET psql -p 5432; docker login --password-stdin; mysql -p shop",
            "4242424242424241 1703481468000 20260102150405 0.4242424242424242 a4242424242424242",
            "max_tokens=100 sort --key=2 PWD=/workspace 3 passed, the token expired",
        ] {
            assert!(matches!(redact(text), Cow::Borrowed(_)), "{}", redact(text));
        }
    }

    proptest! {
        #![proptest_config(crate::model::seeded(256))]

        #[test]
        fn a_secret_is_hidden_whatever_surrounds_it(before in "\\PC{0,30}", after in "\\PC{0,30}") {
            let shown = redact(&format!("{before} TOKEN=hunter2 4242424242424242 {after}")).into_owned();
            prop_assert!(!shown.contains("hunter2") && !shown.contains("4242424242424242"), "{shown}");
        }
    }
}
