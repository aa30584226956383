//! The configuration's `[credentials]`: where a secret comes from, who may use it, and how it is handed over.

use std::path::PathBuf;
use std::time::Duration;

use hyper::header::{HeaderName, HeaderValue};
use serde::Deserialize;

use super::units::Span;
use super::{Destination, EgressRule, Error, Name, Result, text};

/// One `[credentials.NAME]` of the configuration. Nothing else can say where a secret comes from.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(try_from = "CredentialKeys")]
pub struct CredentialConfig {
    pub source: CredentialSource,
    /// The namespaces that may use it, where `*` stands for all.
    namespaces: Vec<String>,
    pub timeout: Span,
    /// Whether it is granted only to approved actions, and never to a whole VM.
    pub actions_only: bool,
    /// If set, guests get a placeholder, and the host adds the secret to their requests.
    pub inject: Option<Injection>,
}

/// Which requests the host adds a secret to, and where in them.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(try_from = "InjectionKeys")]
pub struct Injection {
    to: EgressRule,
    pub header: HeaderName,
    /// The header's text before the secret.
    before: String,
    after: String,
}

impl Injection {
    pub fn is_for(&self, to: &Destination) -> bool {
        self.to.covers(to)
    }

    pub fn header_value(&self, secret: &[u8]) -> Result<HeaderValue> {
        let value =
            HeaderValue::from_bytes(&[self.before.as_bytes(), secret, self.after.as_bytes()].concat());
        let mut value = value.map_err(|_| Error::invalid("it holds a character that a header cannot"))?;
        value.set_sensitive(true);
        Ok(value)
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct InjectionKeys {
    host: String,
    port: Option<u16>,
    header: Option<String>,
    value: Option<String>,
}

impl TryFrom<InjectionKeys> for Injection {
    type Error = Error;

    fn try_from(keys: InjectionKeys) -> Result<Self> {
        let to = match keys.port {
            Some(port) => format!("{}:{port}", keys.host).parse()?,
            None => EgressRule::with_optional_port(&keys.host)?,
        };
        if to.only_host().is_none() {
            return Err(Error::invalid("a secret is injected for one host, and not for a pattern"));
        }
        let name = keys.header.unwrap_or("Authorization".into());
        let header: HeaderName = name
            .parse()
            .map_err(|_| Error::invalid(format!("{} is not a header's name", text::quote(&name))))?;
        if ["host", "content-length", "transfer-encoding", "connection"].contains(&header.as_str()) {
            return Err(Error::invalid(format!("the header {name} cannot carry a secret")));
        }
        let usual = if header == "authorization" { "Bearer {}" } else { "{}" };
        let value = keys.value.unwrap_or(usual.into());
        let (before, after) = value
            .split_once("{}")
            .ok_or_else(|| Error::invalid("the value needs {} in the place of the secret"))?;
        let injection = Self { to, header, before: before.into(), after: after.into() };
        injection.header_value(b"")?;
        Ok(injection)
    }
}

#[derive(Debug, Clone, PartialEq)]
pub enum CredentialSource {
    /// A shell line that prints the secret.
    Command(String),
    File(PathBuf),
}

impl CredentialConfig {
    pub fn is_open_to(&self, namespace: &Name) -> bool {
        self.namespaces.iter().any(|allowed| allowed == "*" || allowed == namespace.as_str())
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct CredentialKeys {
    command: Option<String>,
    file: Option<PathBuf>,
    namespaces: Option<Vec<String>>,
    timeout: Option<Span>,
    #[serde(default)]
    actions_only: bool,
    inject: Option<Injection>,
}

impl TryFrom<CredentialKeys> for CredentialConfig {
    type Error = Error;

    fn try_from(keys: CredentialKeys) -> Result<Self> {
        let source = match (keys.command, keys.file) {
            (Some(command), None) => CredentialSource::Command(command),
            (None, Some(file)) => CredentialSource::File(file),
            _ => return Err(Error::invalid("a credential has either `command` or `file`")),
        };
        let namespaces = keys.namespaces.unwrap_or_else(|| vec![Name::default().to_string()]);
        for namespace in namespaces.iter().filter(|namespace| *namespace != "*") {
            namespace.parse::<Name>()?;
        }
        let timeout = keys.timeout.unwrap_or(Span(Duration::from_secs(10)));
        Ok(Self { source, namespaces, timeout, actions_only: keys.actions_only, inject: keys.inject })
    }
}

#[cfg(test)]
mod tests {
    use crate::model::config::{Config, parse_toml};

    #[test]
    fn a_credential_has_one_source_and_is_closed_to_namespaces_that_it_does_not_name() {
        let read = |keys: &str| parse_toml::<Config>(format!("[credentials.token]\n{keys}").as_bytes());
        for bad in ["", "file = 'a'\ncommand = 'b'", "file = 'a'\nnamespaces = ['a b']"] {
            assert!(read(bad).is_err(), "{bad}");
        }
        let opens = |keys: &str| {
            let credential = read(keys).unwrap().credentials.pop_first().unwrap().1;
            ["default", "team"].map(|namespace| credential.is_open_to(&namespace.parse().unwrap()))
        };
        assert_eq!(opens("file = 'a'"), [true, false]);
        assert_eq!(opens("file = 'a'\nnamespaces = ['team']"), [false, true]);
        assert_eq!(opens("file = 'a'\nnamespaces = ['*']"), [true, true]);
    }

    #[test]
    fn a_key_is_injected_for_one_host_into_a_header_that_can_carry_it() {
        let read = |inject: &str| {
            let config = parse_toml::<Config>(
                format!("[credentials.k]\nfile = 'a'\ninject = {{ {inject} }}").as_bytes(),
            );
            config.map(|mut config| config.credentials.pop_first().unwrap().1.inject.unwrap())
        };
        let covers = |inject: &str, host: &str, port| {
            read(inject).unwrap().is_for(&super::Destination { host: host.parse().unwrap(), port })
        };
        assert!(
            covers("host = 'API.test.'", "api.test", 8443) && !covers("host = 'api.test'", "a.api.test", 443)
        );
        for one_port in ["host = 'api.test:443'", "host = 'api.test', port = 443"] {
            assert!(covers(one_port, "api.test", 443) && !covers(one_port, "api.test", 80));
        }
        assert_eq!(read("host = 'a', header = 'X-Key'").unwrap().header_value(b"k").unwrap(), "k");
        assert_eq!(read("host = 'a'").unwrap().header_value(b"k").unwrap(), "Bearer k");
        assert!(read("host = 'a'").unwrap().header_value(b"k\r\nHost: b").is_err());
        for (inject, cause) in [
            ("host = '*.test'", "one host"),
            ("host = 'https://a.test'", "not a host"),
            ("host = 'a', header = 'a b'", "not a header"),
            ("host = 'a', header = 'Host'", "cannot carry"),
            ("host = 'a', value = 'Bearer'", "{}"),
        ] {
            assert!(read(inject).unwrap_err().message.contains(cause), "{inject}");
        }
    }
}
