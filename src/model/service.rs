//! Running as a service: where metrics are served, and what came of a reload.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Error, Result, text};

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct MetricsConfig {
    /// Where to serve metrics. If it is absent, no port is opened.
    pub listen: Option<ListenAddress>,
}

/// A port on loopback, or an address and a port.
#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(try_from = "toml::Value")]
pub struct ListenAddress(pub SocketAddr);

impl TryFrom<toml::Value> for ListenAddress {
    type Error = Error;

    fn try_from(value: toml::Value) -> Result<Self> {
        let written = match value.as_str() {
            Some(text) => text.trim().to_owned(),
            None => value.to_string(),
        };
        let port = written.strip_prefix("localhost:").or(written.strip_prefix(':')).unwrap_or(&written);
        let address = port.parse::<u16>().map(|port| (Ipv4Addr::LOCALHOST, port).into()).or(written.parse());
        address.map(Self).map_err(|_| {
            Error::invalid(format!("{} is not a port, or an IP address and a port", text::quote(&written)))
        })
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Reloaded {
    /// The configuration file that was read. Absent if there is none, so that the defaults apply.
    pub file: Option<PathBuf>,
    /// Keys that were changed, and keep their old values until the orchestrator restarts.
    pub needs_restart: Vec<String>,
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::config::parse_toml;

    #[test]
    fn metrics_stay_on_loopback_unless_an_address_is_named() {
        let read = |value: &str| parse_toml::<MetricsConfig>(format!("listen = {value}").as_bytes());
        let address = |value| read(value).unwrap().listen.unwrap().0.to_string();
        for value in ["9477", "'9477'", "':9477'", "' localhost:9477 '"] {
            assert_eq!(address(value), "127.0.0.1:9477");
        }
        assert_eq!([address("'0.0.0.0:1'"), address("'[::]:1'")], ["0.0.0.0:1", "[::]:1"]);
        for bad in ["70000", "-1", "true", "''", "'example.com:80'", "'127.0.0.1'"] {
            assert!(read(bad).unwrap_err().message.contains("is not a port"), "{bad}");
        }
    }
}
