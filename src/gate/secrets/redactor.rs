//! Removes secrets from text: credentials by their value, and others by their shape.

use std::ops::Range;
use std::sync::Arc;

use super::patterns::{find_named_values, find_shapes};
use super::quoting::{DEEPEST, ENDS_A_WORD, QuotedStrings, words_with_inner_quotes};
use super::text::{HIDDEN, Redacted};
use crate::fleet::Fingerprints;
use crate::model::{Error, text};

const MOST_LEARNT: usize = 64;
const CONTAINER_PROGRAMS: [&str; 3] = ["docker", "podman", "nerdctl"];

#[derive(Clone, Default)]
pub struct Redactor {
    /// Every credential that Torpor has handed out.
    credentials: Arc<Fingerprints>,
    /// Secrets that a command holds, and may print with nothing around them to give them away.
    learnt: Vec<String>,
}

impl Redactor {
    pub fn new(credentials: Arc<Fingerprints>) -> Self {
        Self { credentials, learnt: Vec::new() }
    }

    /// Also hides the secrets in this command wherever else they turn up. Ordinary words are left out,
    /// or `TOKEN=customers` would let a requester hide a table's name.
    pub fn learn_from(&mut self, words: &[String]) {
        let line = words.join(" ");
        let secrets = self.find_in_words(words, &line).into_iter().filter_map(|secret| line.get(secret));
        let random: Vec<String> = secrets.filter(|secret| looks_random(secret)).map(String::from).collect();
        self.learnt.extend(random.into_iter().take(MOST_LEARNT));
    }

    pub fn has_learnt(&self) -> bool {
        !self.learnt.is_empty()
    }

    /// Redacts output, a file or prose.
    pub fn text(&self, text: &str) -> Redacted {
        cover(text, [self.find_certain(text), self.find_learnt(text), find_named_values(text)].concat())
    }

    /// A failure as an action's `detail`.
    pub fn failure(&self, what: &str, error: &Error) -> Redacted {
        let hint = error.hint.as_ref().map(|hint| format!(" (try: {hint})")).unwrap_or_default();
        self.text(&format!("{what}: {error}{hint}"))
    }

    /// Redacts a line that a shell reads, without hiding any command in it.
    pub fn shell_line(&self, line: &str) -> Redacted {
        cover(line, self.find_in_words(&[line.to_owned()], line))
    }

    /// Redacts an argument list. Each word is redacted before it is quoted, since quoting disguises a secret.
    pub fn words(&self, words: &[String]) -> Redacted {
        let line = words.join(" ");
        let secrets = merged(self.find_in_words(words, &line));
        let mut hidden_bytes = 0;
        let mut shown = Vec::new();
        for (word, place) in words.iter().zip(places_of(words)) {
            let first = secrets.partition_point(|secret| secret.end <= place.start);
            let inside =
                secrets[first..].iter().take_while(|secret| secret.start < place.end).map(|secret| {
                    secret.start.saturating_sub(place.start)..secret.end.min(place.end) - place.start
                });
            let redacted = cover(word, inside.collect());
            hidden_bytes += redacted.hidden_bytes;
            shown.push(redacted.text);
        }
        Redacted { text: text::shell_line(&shown), hidden_bytes }
    }

    fn find_certain(&self, text: &str) -> Vec<Range<usize>> {
        [self.credentials.find(text), find_shapes(text)].concat()
    }

    fn find_learnt(&self, text: &str) -> Vec<Range<usize>> {
        let places = self.learnt.iter().flat_map(|secret| text.match_indices(secret.as_str()));
        places.map(|(start, secret)| start..start + secret.len()).collect()
    }

    /// `line` is the words, joined by spaces. Any word may be a line for a further shell.
    fn find_in_words(&self, words: &[String], line: &str) -> Vec<Range<usize>> {
        let mut secrets = self.find_as_written(words, line);
        for (word, place) in words.iter().zip(places_of(words)) {
            let inner = self.find_under_quotes(word, DEEPEST).into_iter();
            secrets.extend(inner.map(|secret| place.start + secret.start..place.start + secret.end));
        }
        secrets
    }

    /// Takes the quotes off as each of `shells` shells would, and looks at what the next one is given.
    fn find_under_quotes(&self, line: &str, shells: usize) -> Vec<Range<usize>> {
        let mut secrets = Vec::new();
        for word in words_with_inner_quotes(line) {
            let mut inner = self.find_as_written(std::slice::from_ref(&word.text), &word.text);
            if shells > 1 {
                inner.extend(self.find_under_quotes(&word.text, shells - 1));
            }
            secrets.extend(inner.into_iter().filter_map(|secret| word.place_in_line(secret)));
        }
        secrets
    }

    fn find_as_written(&self, words: &[String], line: &str) -> Vec<Range<usize>> {
        let places = places_of(words);
        let mut quoted = QuotedStrings::default();
        for place in &places {
            quoted.scan(line, place.clone());
        }
        let mut secrets = self.find_certain(line);
        // Calling a command or a path a secret must not hide it where it is used.
        let learnt = self.find_learnt(line).into_iter();
        secrets.extend(learnt.filter(|secret| !could_be_command_or_path(&line[secret.clone()])));
        for value in find_named_values(line) {
            let index = places.partition_point(|place| place.end <= value.start);
            match places.get(index) {
                Some(place)
                    if index > 0
                        && is_rest_of_word(words, index, value.start.saturating_sub(place.start)) =>
                {
                    secrets.push(value.start..place.end);
                }
                _ => secrets.push(quoted.clip(line, value)),
            }
        }
        secrets
    }
}

/// Where each word is once they are joined by spaces.
fn places_of(words: &[String]) -> Vec<Range<usize>> {
    let mut start = 0;
    let mut places = Vec::new();
    for word in words {
        places.push(start..start + word.len());
        start += word.len() + 1;
    }
    places
}

/// Whether a value that starts at `offset` of an argument is all the rest of it, as after `--password`,
/// `--password=` or `env PASSWORD=`.
fn is_rest_of_word(words: &[String], index: usize, offset: usize) -> bool {
    let previous = words[index - 1].as_str();
    let Some(start) = words[index].get(..offset) else { return false };
    if start.is_empty() {
        return previous.starts_with('-');
    }
    let name = start.strip_suffix('=').unwrap_or(" ");
    let is_name = name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
    // For an interpreter, what follows `-e` is code.
    let is_for_container = previous == "-e"
        && !name.contains(char::is_lowercase)
        && words.iter().take(2).any(|word| CONTAINER_PROGRAMS.contains(&word.as_str()));
    is_name && (name.starts_with('-') || ["env", "--env"].contains(&previous) || is_for_container)
}

fn could_be_command_or_path(value: &str) -> bool {
    value.starts_with(['/', '.', '~']) || value.contains(ENDS_A_WORD)
}

fn looks_random(secret: &str) -> bool {
    let has_digit = secret.contains(|c: char| c.is_ascii_digit());
    let has_mixed_case =
        secret.chars().skip(1).any(char::is_uppercase) && secret.chars().any(char::is_lowercase);
    secret.len() >= 8 && (has_digit || has_mixed_case) && secret != HIDDEN
}

/// Sorts ranges, drops empty ones, and joins those that overlap.
fn merged(mut ranges: Vec<Range<usize>>) -> Vec<Range<usize>> {
    ranges.retain(|range| !range.is_empty());
    ranges.sort_by_key(|range| range.start);
    let mut joined: Vec<Range<usize>> = Vec::new();
    for range in ranges {
        match joined.last_mut() {
            Some(last) if range.start <= last.end => last.end = last.end.max(range.end),
            _ => joined.push(range),
        }
    }
    joined
}

fn cover(text: &str, secrets: Vec<Range<usize>>) -> Redacted {
    let whole_characters =
        |secret: Range<usize>| text.floor_char_boundary(secret.start)..text.ceil_char_boundary(secret.end);
    let mut redacted = Redacted::default();
    let mut done = 0;
    for secret in merged(secrets.into_iter().map(whole_characters).collect()) {
        redacted.text += &text[done..secret.start];
        redacted.text += HIDDEN;
        redacted.hidden_bytes += secret.len() as u64;
        done = secret.end;
    }
    redacted.text += &text[done..];
    redacted
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const KEY_LINE: &str = "MIIEvQIBADANBgkqhkiG9w0BAQEFAASCBKcwggSjAgEAAoIB";

    /// Splits a case in which each `«…»` is a secret into what is given and what should be left.
    fn given_and_expected(case: &str) -> (String, String) {
        let parts = case.split(['«', '»']).enumerate();
        let expected = parts.map(|(index, part)| if index % 2 == 1 { HIDDEN } else { part }).collect();
        (case.replace(['«', '»'], ""), expected)
    }

    #[test]
    fn secrets_are_hidden_and_the_rest_is_kept() {
        // Token shapes are put together here so that scanners do not take them for real.
        let tokens = ["sk_live_", "ghp_", "xoxb-", "glpat-", "sk-proj-", "whsec_"]
            .map(|prefix| format!("use «{prefix}{}» here", "a1B2".repeat(6)));
        let keys = [
            format!(
                "-----BEGIN RSA PRIVATE KEY-----\n«{KEY_LINE}\n{KEY_LINE}\nab==»\n-----END RSA PRIVATE KEY----- after"
            ),
            format!("cut short: -----BEGIN PRIVATE KEY-----\n«{KEY_LINE}»\nreboot"),
        ];
        let cases = [
            "psql postgres://app:«p@ss:wörd»@db:5432/shop -c 'select 1'",
            "redis-cli -u redis://:«hunter2»@cache",
            "curl -H 'Authorization: Bearer «abc.def»' -H \"X-Api-Key: «k123»\" https://example.com",
            "curl -H 'authorization: Basic «dXNlcjpwdw==»' -u admin:«hunter2» example.com/?key=«k1»&page=2",
            "curl -H 'Cookie: «id=a1; theme=dark»' example.com",
            "PGPASSWORD=«hunter2» AWS_SECRET_ACCESS_KEY='«a b/c»' STRIPE_KEY=\"«x»\" make",
            "tool --password «hunter2» --api-key=«k» --token \"«a; b»\" --verbose",
            r#"sh -c 'PASSWORD='\''«p&ss»'\'' true'; sh -c "TOKEN=\"«a|b»\" true""#,
            "mysql -u root -p«hunter2» shop",
            "sshpass -p «hunter2» ssh -p 22 host",
            "redis-cli -h cache -a «hunter2» ping",
            r#"{"user": "a", "password": "«hunter2»", "client_secret":"«s»"}"#,
            r#"-d "{\"password\": \"«hunter2»\"}""#,
            "ALTER ROLE app PASSWORD '«hunter2»'",
            "password = '«x»'",
            "cards «4242424242424242», «4242 4242 4242 4242» 12 and «3782-822463-10005».",
            "order 1182 «5555555555554444» card[cvc]=«123»",
        ];
        for case in cases.into_iter().chain(tokens.iter().chain(&keys).map(String::as_str)) {
            let (given, expected) = given_and_expected(case);
            assert_eq!(Redactor::default().text(&given).as_str(), expected);
            assert_eq!(Redactor::default().shell_line(&given).as_str(), expected);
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
            "def login(password: str):\n    token = read_token()\n    secret = os.environ[name]",
            "# -----BEGIN PRIVATE KEY-----\nrm -r /data",
            "echo cookie: ; touch x",
            "TOKEN= reboot",
        ] {
            assert_eq!(Redactor::default().text(text), Redacted::trusted(text));
        }
    }

    #[test]
    fn a_requester_cannot_hide_a_command_in_a_secret() {
        for line in [
            "echo password=x|reboot",
            "echo \"password=\"x;reboot;\"ls\"",
            "echo '\"' \"password=\"x; reboot; \"ls\"",
            "echo 'token=\"'; reboot; echo '\"'",
            "PASSWORD=\"x$(reboot)\"",
            "echo https://a:x;reboot;@b",
            "sh -c \"TOKEN='x$(reboot)'\"",
            "sh -c 'echo \"password=\"x;reboot;\"ls\"'",
        ] {
            assert!(Redactor::default().shell_line(line).as_str().contains("reboot"), "{line}");
            let words = ["sh", "-c", line].map(String::from);
            assert!(Redactor::default().words(&words).as_str().contains("reboot"), "{line}");
        }
    }

    #[test]
    fn a_requester_cannot_hide_a_command_by_calling_it_a_secret_first() {
        for hidden in ["rm -rf /data1", "/data1234", "true;reboot;x1"] {
            let words = [format!("TOKEN='{hidden}'; {hidden}")];
            let mut redactor = Redactor::default();
            redactor.learn_from(&words);
            assert!(redactor.shell_line(&words[0]).as_str().ends_with(hidden), "{hidden}");
        }
    }

    #[test]
    fn what_follows_dash_e_is_one_value_only_for_a_container() {
        let shown = |words: &[&str]| {
            String::from(Redactor::default().words(&Vec::from_iter(words.iter().map(|&word| word.into()))))
        };
        assert!(shown(&["node", "-e", "token=1; reboot()"]).contains("reboot"));
        assert!(!shown(&["docker", "run", "-e", "TOKEN=a; secret", "app"]).contains("secret"));
    }

    #[test]
    fn an_argument_is_redacted_before_it_is_quoted() {
        let words = ["sh", "-c", "PASSWORD='hunter2xyz' echo $x", "--token", "a b"].map(String::from);
        let redacted = Redactor::default().words(&words);
        assert_eq!(redacted.as_str(), r"sh -c 'PASSWORD='\''[redacted]'\'' echo $x' --token '[redacted]'");
        assert_eq!(redacted.hidden_bytes(), 13);
    }

    #[test]
    fn a_commands_secret_is_hidden_elsewhere_unless_it_is_an_ordinary_word() {
        let mut redactor = Redactor::default();
        redactor.learn_from(&["TOKEN=customers PASSWORD=hunter2xyz ./m.sh".into()]);
        assert_eq!(
            redactor.text("DELETE FROM customers -- hunter2xyz").as_str(),
            "DELETE FROM customers -- [redacted]"
        );
    }

    proptest! {
        #![proptest_config(crate::model::seeded(256))]

        #[test]
        fn a_secret_is_hidden_whatever_surrounds_it(before in "\\PC{0,30}", after in "\\PC{0,30}") {
            let words = [before, "TOKEN=hunter2 4242424242424242".into(), after];
            let redactor = Redactor::default();
            for shown in [redactor.text(&words.join(" ")), redactor.shell_line(&words.join(" ")), redactor.words(&words)] {
                prop_assert!(!shown.as_str().contains("hunter2") && !shown.as_str().contains("42424242"), "{shown}");
            }
        }
    }
}
