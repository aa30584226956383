//! An HTTP request from a guest, as an approver reads it. Every text here is raw: escape it before showing it.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use super::units::Size;
use super::{Destination, Host, Risk, text};

/// How much of a body is shown, once it is laid out.
const LONGEST_SHOWN_BODY: usize = 64 << 10;
/// Deeper JSON is indented no further, so that its layout stays in proportion to its size.
const DEEPEST_INDENT: usize = 16;

/// What a request rule looks at.
pub struct RequestTarget {
    /// Every host that the request may be for: by its head, by its TLS name, and by where its connection leads.
    pub hosts: Vec<Destination>,
    /// Its method, and any that it gives as an override.
    pub methods: Vec<String>,
    /// As it was sent, without the query.
    pub path: String,
}

/// Why a request is held, and on what terms.
pub struct RequestRating {
    /// The host that the rule matched.
    pub host: Host,
    pub risk: Risk,
    pub reason: String,
    /// Zero leaves it to the tier.
    pub approvers: u8,
    pub compensate: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct HttpRequest {
    pub method: String,
    pub url: String,
    /// The headers that say what the request means, by their names in lower case. An approval is bound to these,
    /// and to no others.
    pub headers: BTreeMap<String, String>,
    /// The `host:port` that the guest connected to, if that is not the URL's.
    pub via: Option<String>,
    /// JSON is indented, and a form has a line for each field.
    pub body: String,
    pub body_bytes: u64,
    /// Says what is missing from `body` and why.
    pub missing: Option<String>,
    /// How many bytes of the URL, the headers and the body were redacted.
    pub hidden_bytes: u64,
}

impl HttpRequest {
    /// The name by which a decider fetches the whole body, as one does a script.
    pub const BODY_NAME: &str = "body";

    pub fn line(&self) -> String {
        format!("{} {}", self.method, self.url)
    }

    /// Lays a body out according to the request's `content-type`.
    pub fn with_body(mut self, body: &[u8]) -> Self {
        self.body_bytes = body.len() as u64;
        let content_type =
            self.headers.get("content-type").map(|kind| kind.to_lowercase()).unwrap_or_default();
        self.body = match str::from_utf8(body) {
            Ok(json) if is_json_structure(json) => lay_out_json(json),
            Ok(form) if content_type.starts_with("application/x-www-form-urlencoded") => lay_out_form(form),
            Ok(other) => other[..other.ceil_char_boundary(LONGEST_SHOWN_BODY + 1)].into(),
            Err(_) => {
                self.missing = Some("it is not all text, and the other bytes are shown as \u{fffd}".into());
                String::from_utf8_lossy(&body[..body.len().min(LONGEST_SHOWN_BODY + 1)]).into_owned()
            }
        };
        if self.body.len() > LONGEST_SHOWN_BODY {
            self.body.truncate(self.body.floor_char_boundary(LONGEST_SHOWN_BODY));
            self.missing = Some(format!("only the start of its {} is shown", Size(self.body_bytes)));
        }
        self
    }
}

fn is_json_structure(text: &str) -> bool {
    text.trim_start().starts_with(['{', '[']) && serde_json::from_str::<IgnoredAny>(text).is_ok()
}

/// Changes only the white space of valid JSON. Parsing it and printing it again would hide a repeated key, and
/// round long numbers.
fn lay_out_json(json: &str) -> String {
    let mut shown = String::new();
    let mut depth = 0;
    let mut is_in_string = false;
    let mut is_escaped = false;
    let mut has_just_opened = false;
    let new_line = |depth: usize| format!("\n{}", "  ".repeat(depth.min(DEEPEST_INDENT)));
    for character in json.chars() {
        if shown.len() > LONGEST_SHOWN_BODY {
            break;
        }
        if is_in_string {
            shown.push(character);
            is_in_string = is_escaped || character != '"';
            is_escaped = !is_escaped && character == '\\';
            continue;
        }
        if character.is_ascii_whitespace() {
            continue;
        }
        let closes = matches!(character, '}' | ']');
        if closes {
            depth -= 1;
        }
        // An empty object or array stays on one line.
        if closes != has_just_opened {
            shown += &new_line(depth);
        }
        shown.push(character);
        has_just_opened = matches!(character, '{' | '[');
        match character {
            '{' | '[' => depth += 1,
            ',' => shown += &new_line(depth),
            ':' => shown.push(' '),
            '"' => is_in_string = true,
            _ => {}
        }
    }
    shown
}

/// Line ends are spelt out, so that a value cannot pass for a further field.
fn lay_out_form(form: &str) -> String {
    let mut shown = String::new();
    for (name, value) in form_urlencoded::parse(form.as_bytes()) {
        if shown.len() > LONGEST_SHOWN_BODY {
            break;
        }
        if !shown.is_empty() {
            shown.push('\n');
        }
        shown += &format!("{} = {}", text::escape(&name), text::escape(&value));
    }
    shown
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::Value;

    use super::*;
    use crate::model::mutation::{edits, mutate};

    fn shown(content_type: &str, body: &[u8]) -> HttpRequest {
        let headers = [("content-type".into(), content_type.into())].into();
        HttpRequest { headers, ..HttpRequest::default() }.with_body(body)
    }

    #[test]
    fn json_is_indented_and_loses_no_repeated_key_or_digit() {
        let body = br#"{"amount":1,"to":["a,\"{",{}],"amount":123456789012345678901234567890}"#;
        let expected = r#"{
  "amount": 1,
  "to": [
    "a,\"{",
    {}
  ],
  "amount": 123456789012345678901234567890
}"#;
        assert_eq!(shown("application/json", body).body, expected);
    }

    #[test]
    fn a_form_has_one_line_for_each_field_whatever_its_values_hold() {
        let form =
            shown("application/x-www-form-urlencoded; charset=utf-8", b"amount=4000&note=a+b%0Aamount+%3D+1");
        assert_eq!(form.body, "amount = 4000\nnote = a b\\namount = 1");
    }

    #[test]
    fn a_body_that_is_not_shown_whole_says_so() {
        let deep = ["[".repeat(100_000), "]".repeat(100_000)].concat();
        for body in [&vec![b'a'; LONGEST_SHOWN_BODY + 1][..], deep.as_bytes(), b"\x1f\x8b\x08"] {
            let request = shown("", body);
            assert!(request.missing.is_some() && request.body.len() <= LONGEST_SHOWN_BODY);
        }
        assert_eq!(shown("", &vec![b'a'; LONGEST_SHOWN_BODY]).missing, None);
    }

    proptest! {
        #![proptest_config(crate::model::seeded(2000))]

        #[test]
        fn json_means_the_same_once_it_is_laid_out(edits in edits()) {
            let body = mutate(br#"{"a": [1, {"b\\": "\"}, "}, []], "c":{ }}"#, &edits);
            let laid_out = shown("application/json", &body).body;
            if let Ok(value) = serde_json::from_slice::<Value>(&body) {
                prop_assert_eq!(serde_json::from_str::<Value>(&laid_out).unwrap(), value);
            }
        }
    }
}
