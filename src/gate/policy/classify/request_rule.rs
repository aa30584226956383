//! A policy's `[[request]]` rules, which rate an HTTP request by its host, method and path.
//!
//! Servers differ in how they read a path. A rule applies if it matches any of those readings, and the worst
//! rule stands, so no spelling of a request is rated lower than its plainest one.

use percent_encoding::percent_decode;
use regex::bytes::{Regex, RegexBuilder};
use serde::Deserialize;

use super::rule::{Approvers, List};
use crate::model::{EgressRule, Error, RequestRating, RequestTarget, Result, Risk, text};

/// A proxy in front of a server, and the server, may each decode a path.
const MOST_DECODINGS: usize = 4;
/// A rule with a misspelt method would hold nothing, so only these are taken.
const METHODS: &str = "* GET HEAD POST PUT PATCH DELETE OPTIONS TRACE QUERY PURGE LINK UNLINK \
    COPY MOVE LOCK UNLOCK MKCOL PROPFIND PROPPATCH REPORT SEARCH";

#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "Keys")]
pub struct RequestRule {
    pub host: EgressRule,
    /// Empty stands for all, here and in `paths`.
    methods: Vec<String>,
    paths: Vec<Regex>,
    risk: Risk,
    reason: String,
    approvers: u8,
    compensate: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Keys {
    host: String,
    #[serde(default)]
    method: List,
    #[serde(default)]
    path: List,
    risk: Risk,
    reason: Option<String>,
    approvers: Option<Approvers>,
    compensate: Option<String>,
}

impl TryFrom<Keys> for RequestRule {
    type Error = Error;

    fn try_from(keys: Keys) -> Result<Self> {
        let is_method = |word: &str| METHODS.split(' ').any(|method| method.eq_ignore_ascii_case(word));
        if let Some(word) = keys.method.iter().find(|word| !is_method(word)) {
            return Err(Error::invalid(format!("{} is not a method, such as POST", text::quote(word))));
        }
        let compensate = keys.compensate.filter(|line| !line.trim().is_empty());
        if keys.risk == Risk::Critical && compensate.is_none() {
            return Err(Error::invalid(
                "a critical request rule needs `compensate`, with the command that undoes it",
            ));
        }
        if keys.risk < Risk::High && (keys.approvers.is_some() || compensate.is_some()) {
            return Err(Error::invalid(
                "only a high or critical request is held, and so has approvers or a compensation",
            ));
        }
        Ok(Self {
            host: EgressRule::with_optional_port(&keys.host)?,
            methods: if keys.method.has("*") { Vec::new() } else { keys.method.to_vec() },
            paths: keys.path.iter().map(|pattern| compile(pattern)).collect::<Result<_>>()?,
            risk: keys.risk,
            reason: keys.reason.unwrap_or_else(|| format!("policy has a rule for requests to {}", keys.host)),
            approvers: keys.approvers.map_or(0, |approvers| approvers.0),
            compensate,
        })
    }
}

/// `*` stands for any text, slashes too.
fn compile(pattern: &str) -> Result<Regex> {
    let fault = |why: &str| Error::invalid(format!("the path {} {why}", text::quote(pattern)));
    if !pattern.starts_with(['/', '*']) {
        return Err(fault("does not start with a slash"));
    }
    if pattern.contains('?') {
        return Err(fault("has a query, which rules do not look at"));
    }
    if pattern.contains(['{', '}']) {
        return Err(fault("has braces; write * for a part that varies"));
    }
    let mut source = String::from(if pattern.starts_with('*') { "^.*" } else { "^" });
    for byte in tidy(&decoded(pattern.trim_start_matches('*').as_bytes()), false) {
        source += &if byte == b'*' { ".*".into() } else { format!("\\x{byte:02x}") };
    }
    if pattern.starts_with('*') && !pattern.trim_start_matches('*').starts_with('/') {
        // `tidy` put a slash in front.
        source = source.replacen("\\x2f", "", 1);
    }
    let mut builder = RegexBuilder::new(&format!("{source}/?$"));
    builder.unicode(false).dot_matches_new_line(true).build().map_err(|_| fault("is too long"))
}

fn decoded(path: &[u8]) -> Vec<u8> {
    percent_decode(path).collect()
}

/// In lower case, with single slashes and none at the end, and without the `;parameters` of a segment.
fn tidy(path: &[u8], resolves_dots: bool) -> Vec<u8> {
    let mut segments: Vec<&[u8]> = Vec::new();
    for segment in path.split(|byte| b"/\\".contains(byte)) {
        match segment.split(|byte| *byte == b';').next().unwrap_or_default().trim_ascii() {
            b"" | b"." => {}
            b".." if resolves_dots => drop(segments.pop()),
            name => segments.push(name),
        }
    }
    segments.iter().flat_map(|name| [b"/", *name].concat()).map(|byte| byte.to_ascii_lowercase()).collect()
}

/// Each path that some server would take this one for. Each ends in a slash.
fn readings(path: &str) -> Vec<Vec<u8>> {
    let mut readings = Vec::new();
    let mut path = path.as_bytes().to_vec();
    for _ in 0..=MOST_DECODINGS {
        let cut_short = path.split(|byte| b"\0?#".contains(byte)).next().unwrap_or_default();
        let resolved = tidy(&path, true);
        // A server may resolve the dots before it decodes, and not again after that.
        readings.extend([
            tidy(&path, false),
            tidy(cut_short, true),
            tidy(&decoded(&resolved), false),
            resolved,
        ]);
        path = decoded(&path);
    }
    readings.sort();
    readings.dedup();
    for reading in &mut readings {
        reading.push(b'/');
    }
    readings
}

impl RequestRule {
    fn takes_method(&self, method: &str) -> bool {
        let has = |method: &str| self.methods.iter().any(|own| own.eq_ignore_ascii_case(method));
        // Servers answer HEAD with the code for GET.
        self.methods.is_empty() || has(method) || (method.eq_ignore_ascii_case("HEAD") && has("GET"))
    }

    fn takes_path(&self, reading: &[u8]) -> bool {
        self.paths.is_empty() || self.paths.iter().any(|pattern| pattern.is_match(reading))
    }
}

/// Returns nothing unless a rule makes the request high or critical.
pub fn rate(rules: &[RequestRule], target: &RequestTarget) -> Option<RequestRating> {
    let readings = readings(&target.path);
    let mut worst: Option<RequestRating> = None;
    for rule in rules.iter().filter(|rule| rule.risk >= Risk::High) {
        let Some(to) = target.hosts.iter().find(|to| rule.host.covers(to)) else { continue };
        if !target.methods.iter().any(|method| rule.takes_method(method))
            || !readings.iter().any(|reading| rule.takes_path(reading))
        {
            continue;
        }
        let approvers = worst.as_ref().map_or(0, |worst| worst.approvers).max(rule.approvers);
        let standing = worst.filter(|worst| worst.risk >= rule.risk).unwrap_or_else(|| RequestRating {
            host: to.host.clone(),
            risk: rule.risk,
            reason: rule.reason.clone(),
            approvers,
            compensate: rule.compensate.clone(),
        });
        worst = Some(RequestRating { approvers, ..standing });
    }
    worst
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::super::Policy;
    use super::*;

    const POLICY: &str = r#"
        [[request]]
        host = "Pay.Test"
        method = "POST"
        path = "/v1/refunds*"
        risk = "high"
        [[request]]
        host = "pay.test"
        path = "/v1/*"
        risk = "low"
        [[request]]
        host = "*.test:443"
        method = ["get", "DELETE"]
        path = "/repos/*/keys *.pem"
        risk = "critical"
        compensate = "true"
    "#;

    fn rated(policy: &str, method: &str, to: &str, path: &str) -> Option<Risk> {
        let target = RequestTarget {
            hosts: vec![to.parse().unwrap()],
            methods: vec![method.into()],
            path: path.into(),
        };
        Policy::extended(policy.as_bytes()).unwrap().rate_request(&target).map(|rating| rating.risk)
    }

    #[test]
    fn no_spelling_of_a_path_gets_round_its_rule() {
        let paths = "/v1/refunds /V1/Refunds/ //v1///refunds /v1/./refunds /v1/x/../refunds /../v1/refunds /v1/%72efunds \
            /v1%2Frefunds /v1/%2572efunds /v1\\refunds /v1;a=b/refunds /v1/x/..;/refunds /v1/x/%2e%2e/refunds \
            /v1/refunds/..%2f..%2fsafe /v1/refunds/../../safe /x/../v1/%72efunds/%2e%2e/%2e%2e/safe /v1/%20refunds";
        for path in paths.split_whitespace() {
            assert_eq!(rated(POLICY, "post", "PAY.test.:80", path), Some(Risk::High), "{path}");
        }
        for path in
            ["/repos/a/b/keys", "/repos/a/keys/", "/repos/a/keys%00.txt", "/repos/a/keys%3Fx", "/a/key.pem"]
        {
            assert_eq!(rated(POLICY, "HEAD", "git.test:443", path), Some(Risk::Critical), "{path}");
        }
    }

    #[test]
    fn a_request_that_no_high_rule_matches_is_not_held() {
        for (method, to, path) in [
            ("GET", "pay.test:80", "/v1/refunds"),
            ("POST", "pay.test:80", "/v1/charges"),
            ("POST", "pay.test:80", "/v2/v1/refunds"),
            ("POST", "pay.example:80", "/v1/refunds"),
            ("GET", "git.test:80", "/repos/a/keys"),
            ("GET", "git.test:443", "/repos/a/keys/1"),
        ] {
            assert_eq!(rated(POLICY, method, to, path), None, "{method} {to} {path}");
        }
    }

    #[test]
    fn a_faulty_rule_is_refused_with_its_line_and_cause() {
        for (keys, cause) in [
            ("host = 'https://pay.test'\nrisk = 'high'", "not a host"),
            ("host = 'a'\nrisk = 'critical'", "needs `compensate`"),
            ("host = 'a'\nrisk = 'high'\npath = 'v1'", "slash"),
            ("host = 'a'\nrisk = 'high'\npath = '/a?b'", "query"),
            ("host = 'a'\nrisk = 'high'\nmethod = 'POST,PUT'", "not a method"),
            ("host = 'a'\nrisk = 'high'\nmethod = 'PSOT'", "not a method"),
            ("host = 'a'\nrisk = 'high'\npath = '/v1/{id}'", "braces"),
            ("host = 'a'\nrisk = 'low'\napprovers = 2", "only a high"),
        ] {
            let error = Policy::extended(format!("\n[[request]]\n{keys}").as_bytes()).unwrap_err();
            assert!(error.message.starts_with("line 2") && error.message.contains(cause), "{error}");
        }
    }

    #[test]
    fn the_example_rules_hold_what_they_say_and_let_reads_pass() {
        let examples = include_str!("../../../../examples/request-rules.toml");
        for (request, risk) in [
            ("POST api.stripe.com /v1/refunds", Some(Risk::High)),
            ("POST api.stripe.com /v1/payouts", Some(Risk::Critical)),
            ("GET api.stripe.com /v1/refunds", None),
            ("PUT api.github.com /repos/a/b/pulls/7/merge", Some(Risk::High)),
            ("DELETE api.github.com /repos/a/b", Some(Risk::High)),
            ("POST api.github.com /repos/a/b/issues", None),
            ("POST api.sendgrid.com /v3/mail/send", Some(Risk::High)),
        ] {
            let [method, host, path] = Vec::from_iter(request.split(' '))[..] else { panic!("{request}") };
            assert_eq!(rated(examples, method, &format!("{host}:443"), path), risk, "{request}");
        }
    }

    proptest! {
        #![proptest_config(crate::model::seeded(500))]

        #[test]
        fn encoding_any_bytes_of_a_path_and_padding_it_leaves_its_plain_reading(
            encoded in prop::collection::vec(any::<bool>(), 10),
            padding in prop::sample::select(&["", "/.", "/", "/x/..", "/%2e", "/;x"][..]),
        ) {
            let spell = |(byte, is_encoded): (u8, bool)| if is_encoded { format!("%{byte:02X}") } else { char::from(byte).into() };
            let path = format!("{padding}/{}", String::from_iter("v1/refunds".bytes().zip(encoded).map(spell)));
            prop_assert!(readings(&path).contains(&b"/v1/refunds/".to_vec()), "{path}");
        }
    }
}
