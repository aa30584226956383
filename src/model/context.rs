//! Contexts: the other hosts that a client knows, and how each is reached.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use reqwest::Url;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Error, Host, Name, Result, text};

/// The context that always exists, and stands for this machine's own fleet.
pub const LOCAL_CONTEXT: &str = "local";
const USUAL_PORT: u16 = 7420;

/// Where an orchestrator on another machine is reached.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum RemoteUrl {
    Https {
        host: Host,
        port: u16,
    },
    /// Only ever a loopback address.
    Http {
        host: Host,
        port: u16,
    },
    Ssh {
        user: Option<String>,
        host: Host,
        port: Option<u16>,
    },
}

impl FromStr for RemoteUrl {
    type Err = Error;

    fn from_str(written: &str) -> Result<Self> {
        let unusable = |why: &str| {
            Error::invalid(format!("{} {why}", text::quote(written)))
                .hint("https://HOST:7420, or ssh://USER@HOST")
        };
        let url = Url::parse(written.trim()).map_err(|_| unusable("is not a URL"))?;
        // This one is not quoted, so that the password stays out of logs.
        if url.password().is_some() {
            return Err(
                Error::invalid("the URL holds a password").hint("a token in TORPOR_TOKEN, or an SSH key")
            );
        }
        if !matches!(url.path(), "" | "/") || url.query().is_some() || url.fragment().is_some() {
            return Err(unusable("has more than a host and a port"));
        }
        let host: Host = url.host_str().unwrap_or_default().parse().map_err(|_| unusable("names no host"))?;
        let user = Some(url.username().to_owned()).filter(|user| !user.is_empty());
        let is_plain = |word: &str| {
            !word.starts_with('-') && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_.:".contains(c))
        };
        if !is_plain(&host.bare()) || !user.as_deref().is_none_or(is_plain) {
            return Err(unusable("has a user or a host that could be taken for an option"));
        }
        // A URL forgets a port that is its scheme's own.
        let names_port = url.port_or_known_default().filter(|port| {
            url.port().is_some() || written.trim().trim_end_matches('/').ends_with(&format!(":{port}"))
        });
        let port = names_port.unwrap_or(USUAL_PORT);
        match url.scheme() {
            "ssh" => Ok(Self::Ssh { user, host, port: url.port() }),
            "https" | "http" if user.is_some() => Err(unusable("names a user, where a token says who calls")),
            "https" => Ok(Self::Https { host, port }),
            "http" if host.is_loopback() => Ok(Self::Http { host, port }),
            "http" => Err(unusable("would send a token in the clear; plain HTTP is for loopback only")),
            _ => Err(unusable("is neither https nor ssh")),
        }
    }
}

impl fmt::Display for RemoteUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Https { host, port } => write!(f, "https://{host}:{port}"),
            Self::Http { host, port } => write!(f, "http://{host}:{port}"),
            Self::Ssh { user, host, port } => {
                let user = user.as_ref().map(|user| format!("{user}@")).unwrap_or_default();
                let port = port.map(|port| format!(":{port}")).unwrap_or_default();
                write!(f, "ssh://{user}{host}{port}")
            }
        }
    }
}

impl TryFrom<String> for RemoteUrl {
    type Error = Error;

    fn try_from(url: String) -> Result<Self> {
        url.parse()
    }
}

impl From<RemoteUrl> for String {
    fn from(url: RemoteUrl) -> Self {
        url.to_string()
    }
}

/// The SHA-256 digest of a certificate, as `sha256:` and hexadecimal digits. OpenSSL's form is read too.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
pub struct Fingerprint(String);

impl Fingerprint {
    pub fn of(certificate: &[u8]) -> Self {
        let digest = ring::digest::digest(&ring::digest::SHA256, certificate);
        Self(format!("sha256:{}", text::hex(digest.as_ref())))
    }
}

impl FromStr for Fingerprint {
    type Err = Error;

    fn from_str(written: &str) -> Result<Self> {
        let digits = written.trim().to_lowercase().trim_start_matches("sha256:").replace(':', "");
        if digits.len() != 64 || !digits.bytes().all(|digit| digit.is_ascii_hexdigit()) {
            return Err(Error::invalid(format!("{} is not a SHA-256 fingerprint", text::quote(written)))
                .hint("what torpor status prints on that host"));
        }
        Ok(Self(format!("sha256:{digits}")))
    }
}

impl TryFrom<String> for Fingerprint {
    type Error = Error;

    fn try_from(fingerprint: String) -> Result<Self> {
        fingerprint.parse()
    }
}

impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Where an orchestrator can be reached from other machines.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Addresses {
    /// What its webhooks tell approvers to use.
    pub url: String,
    pub api: Option<Listening>,
    pub e2b: Option<Listening>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Listening {
    pub address: std::net::SocketAddr,
    /// That of the certificate which it shows.
    pub fingerprint: Fingerprint,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ContextEntry {
    pub url: RemoteUrl,
    /// The URL that the host gives for itself in webhooks.
    pub announced_url: Option<RemoteUrl>,
    /// The only certificate that is accepted. Without one, the system's roots must vouch for the host.
    pub fingerprint: Option<Fingerprint>,
    pub token: Option<String>,
}

/// Leaves the token out.
impl fmt::Debug for ContextEntry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ContextEntry").field("url", &self.url).finish_non_exhaustive()
    }
}

/// The context that a client has chosen.
#[derive(Debug, Clone, PartialEq)]
pub struct Remote {
    /// The context's name, or its URL if it has none.
    pub name: String,
    pub entry: ContextEntry,
    /// Whether `TORPOR_TOKEN` may have been meant for it. It was not if a message or the console chose it.
    pub takes_token_variable: bool,
}

/// What `contexts.toml` holds.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Contexts {
    pub current: Option<Name>,
    pub contexts: BTreeMap<Name, ContextEntry>,
}

impl Contexts {
    /// `choice` is a context's name or a URL. The answer is `None` for this machine's own fleet.
    pub fn find(&self, choice: &str) -> Result<Option<Remote>> {
        if choice == LOCAL_CONTEXT {
            return Ok(None);
        }
        if choice.contains("://") {
            return self.find_by_url(choice.parse()?).map(Some);
        }
        match self.contexts.iter().find(|(name, _)| name.as_str() == choice) {
            Some((name, entry)) => {
                Ok(Some(Remote { name: name.to_string(), entry: entry.clone(), takes_token_variable: true }))
            }
            None => {
                let nearest = text::nearest(choice, self.contexts.keys().map(Name::as_str));
                Err(Error::not_found(format!("there is no context {}", text::quote(choice)))
                    .hint(nearest.unwrap_or("torpor context ls")))
            }
        }
    }

    /// The user gave this URL, so it needs no context. One that has it lends its pin and its token.
    pub fn at_url(&self, url: RemoteUrl) -> Remote {
        let known = self.contexts.values().find(|entry| entry.url == url).cloned();
        let name = url.to_string();
        let entry =
            known.unwrap_or(ContextEntry { url, announced_url: None, fingerprint: None, token: None });
        Remote { name, entry, takes_token_variable: true }
    }

    /// A URL comes from a message, so it is never given a token unless a context has it.
    fn find_by_url(&self, url: RemoteUrl) -> Result<Remote> {
        let having = |has_url: &dyn Fn(&ContextEntry) -> bool| {
            Vec::from_iter(self.contexts.iter().filter(|(_, entry)| has_url(entry)))
        };
        // What a host says of itself must not draw requests away from another that really has the URL.
        let mut found = having(&|entry| entry.url == url);
        if let Some(current) = found.iter().find(|(name, _)| Some(*name) == self.current.as_ref()) {
            found = vec![*current];
        } else if found.is_empty() {
            found = having(&|entry| entry.announced_url.as_ref() == Some(&url));
        }
        match (found.as_slice(), &url) {
            ([(name, entry)], _) => {
                Ok(Remote { name: name.to_string(), entry: (*entry).clone(), takes_token_variable: false })
            }
            ([(first, _), (second, _), ..], _) => {
                Err(Error::conflict(format!("{url} could be the context {first} or {second}"))
                    .hint("its name"))
            }
            ([], RemoteUrl::Ssh { .. }) => Ok(Remote {
                name: url.to_string(),
                entry: ContextEntry { url, announced_url: None, fingerprint: None, token: None },
                takes_token_variable: false,
            }),
            ([], _) => Err(Error::not_found(format!("no context has the URL {url}"))
                .hint(format!("TORPOR_TOKEN=... torpor context add NAME {url}"))),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_url_is_read_as_people_write_it() {
        for (written, meant) in [
            ("https://Torpor.example.com/", "https://torpor.example.com:7420"),
            ("https://torpor.example.com:443", "https://torpor.example.com:443"),
            (" http://localhost:8000 ", "http://localhost:8000"),
            ("http://[::1]", "http://[::1]:7420"),
            ("ssh://dana@host:2222", "ssh://dana@host:2222"),
            ("ssh://host", "ssh://host"),
        ] {
            assert_eq!(written.parse::<RemoteUrl>().unwrap().to_string(), meant);
        }
    }

    #[test]
    fn a_url_cannot_leak_a_token_or_become_an_option_of_ssh() {
        for written in [
            "http://192.0.2.1",
            "http://localhost.example.com",
            "ssh://-oProxyCommand",
            "ssh://-l@host",
            "ssh://a;b@host",
            "host:7420",
        ] {
            assert!(written.parse::<RemoteUrl>().is_err(), "{written}");
        }
        assert!(!"https://a:hunter2@host".parse::<RemoteUrl>().unwrap_err().message.contains("hunter2"));
    }

    #[test]
    fn a_host_cannot_claim_the_url_of_another_context() {
        let entry = |url: &str, announced: &str| ContextEntry {
            url: url.parse().unwrap(),
            announced_url: announced.parse().ok(),
            fingerprint: None,
            token: None,
        };
        let contexts = Contexts {
            current: "liar".parse().ok(),
            contexts: [
                ("liar".parse().unwrap(), entry("https://liar.test", "https://real.test")),
                ("real".parse().unwrap(), entry("https://real.test", "https://inner.test")),
            ]
            .into(),
        };
        for url in ["https://real.test", "https://inner.test:7420"] {
            assert_eq!(contexts.find(url).unwrap().unwrap().name, "real");
        }
        assert!(contexts.find("https://unknown.test").is_err());
    }

    proptest! {
        #![proptest_config(crate::model::seeded(1024))]

        #[test]
        fn a_url_is_refused_or_reads_back_the_same(written in "(https?|ssh)://[a-c0-9@:.\\[\\]/-]{0,14}") {
            if let Ok(url) = written.parse::<RemoteUrl>() {
                prop_assert_eq!(url.to_string().parse::<RemoteUrl>().unwrap(), url);
            }
        }
    }
}
