//! Egress rules, and the decision whether a guest may reach a host.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::sync::LazyLock;

use ipnet::IpNet;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Error, Result, Timestamp, text};

/// A host as a guest or an operator names it, normalised so that equal hosts compare equal.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize)]
#[serde(try_from = "String")]
pub enum Host {
    Name(String),
    Address(IpAddr),
}

impl FromStr for Host {
    type Err = Error;

    fn from_str(host: &str) -> Result<Self> {
        let bare = host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(host);
        let name = host.strip_suffix('.').unwrap_or(host);
        let is_label = |label: &str| {
            (1..=63).contains(&label.len())
                && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        };
        match bare.parse::<IpAddr>().or_else(|_| name.parse::<Ipv4Addr>().map(IpAddr::V4)) {
            Ok(address) => Ok(Self::Address(address.to_canonical())),
            _ if name.len() <= 253 && name.split('.').all(is_label) => Ok(Self::Name(name.to_lowercase())),
            _ => Err(Error::invalid(format!("{} is not a host name or an address", text::quote(host)))),
        }
    }
}

impl Host {
    pub fn is_loopback(&self) -> bool {
        match self {
            Self::Name(name) => name == "localhost",
            Self::Address(address) => address.is_loopback(),
        }
    }

    pub fn is_name(&self) -> bool {
        matches!(self, Self::Name(_))
    }

    /// Without the brackets that an IPv6 address has in a URL.
    pub fn bare(&self) -> String {
        match self {
            Self::Name(name) => name.clone(),
            Self::Address(address) => address.to_string(),
        }
    }
}

impl TryFrom<String> for Host {
    type Error = Error;

    fn try_from(host: String) -> Result<Self> {
        host.parse()
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => f.write_str(name),
            Self::Address(IpAddr::V4(address)) => address.fmt(f),
            Self::Address(IpAddr::V6(address)) => write!(f, "[{address}]"),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Destination {
    pub host: Host,
    pub port: u16,
}

impl From<SocketAddr> for Destination {
    fn from(address: SocketAddr) -> Self {
        Self { host: Host::Address(address.ip().to_canonical()), port: address.port() }
    }
}

impl FromStr for Destination {
    type Err = Error;

    fn from_str(destination: &str) -> Result<Self> {
        let (host, port) = destination.rsplit_once(':').ok_or_else(|| Error::invalid("it has no port"))?;
        Ok(Self { host: host.parse()?, port: parse_port(port)? })
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
enum Hosts {
    /// Every name and every public address.
    Any,
    /// The names below a domain. The string starts with a dot.
    Subdomains(String),
    One(Host),
    Block(IpNet),
}

/// `HOST:PORT`. HOST is a name, `*.DOMAIN`, `*`, an address or a CIDR block; PORT is a number, a range or
/// `*`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct EgressRule {
    hosts: Hosts,
    ports: RangeInclusive<u16>,
}

impl From<Destination> for EgressRule {
    fn from(Destination { host, port }: Destination) -> Self {
        Self { hosts: Hosts::One(host), ports: port..=port }
    }
}

pub(super) fn parse_port(port: &str) -> Result<u16> {
    let number = port.parse().ok().filter(|number| *number > 0);
    number.ok_or_else(|| Error::invalid(format!("{} is not a port from 1 to 65535", text::quote(port))))
}

fn parse_hosts(hosts: &str) -> Result<Hosts> {
    if hosts.contains(':') && !hosts.starts_with('[') {
        return Err(Error::invalid("an IPv6 address needs brackets, and a URL is no host"));
    }
    if hosts.contains('/') {
        let block = hosts.replace(['[', ']'], "").parse::<IpNet>();
        return block
            .map(|block| Hosts::Block(block.trunc()))
            .map_err(|_| Error::invalid(format!("{} is not a CIDR block", text::quote(hosts))));
    }
    if hosts == "*" {
        return Ok(Hosts::Any);
    }
    match hosts.strip_prefix("*.").map(str::parse).transpose()? {
        Some(Host::Name(domain)) => Ok(Hosts::Subdomains(format!(".{domain}"))),
        _ => hosts.parse().map(Hosts::One),
    }
}

impl FromStr for EgressRule {
    type Err = Error;

    fn from_str(rule: &str) -> Result<Self> {
        let parse = || {
            let (hosts, ports) =
                rule.trim().rsplit_once(':').ok_or_else(|| Error::invalid("it has no port"))?;
            if ports.starts_with("//") {
                return Err(Error::invalid("a URL is no host"));
            }
            let ports = match ports.split_once('-') {
                Some((first, last)) => parse_port(first)?..=parse_port(last)?,
                None if ports == "*" => 1..=u16::MAX,
                None => parse_port(ports).map(|port| port..=port)?,
            };
            if ports.is_empty() {
                return Err(Error::invalid("its range of ports runs backwards"));
            }
            Ok(Self { hosts: parse_hosts(hosts)?, ports })
        };
        parse().map_err(|error| {
            error
                .context(format!("{} is not an egress rule", text::quote(rule)))
                .hint("HOST:PORT, such as pypi.org:443, '*.debian.org:80' or '10.0.0.0/8:*'")
        })
    }
}

impl fmt::Display for EgressRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.hosts {
            Hosts::Any => f.write_str("*"),
            Hosts::Subdomains(domain) => write!(f, "*{domain}"),
            Hosts::One(host) => host.fmt(f),
            Hosts::Block(IpNet::V4(block)) => block.fmt(f),
            Hosts::Block(IpNet::V6(block)) => write!(f, "[{block}]"),
        }?;
        match (*self.ports.start(), *self.ports.end()) {
            (1, u16::MAX) => f.write_str(":*"),
            (first, last) if first == last => write!(f, ":{first}"),
            (first, last) => write!(f, ":{first}-{last}"),
        }
    }
}

impl TryFrom<String> for EgressRule {
    type Error = Error;

    fn try_from(rule: String) -> Result<Self> {
        rule.parse()
    }
}

impl From<EgressRule> for String {
    fn from(rule: EgressRule) -> Self {
        rule.to_string()
    }
}

impl EgressRule {
    /// Also reads a host alone, which stands for all of its ports.
    pub fn with_optional_port(rule: &str) -> Result<Self> {
        let has_port = rule.rsplit(']').next().is_some_and(|end| end.contains(':'));
        let parsed = if has_port { rule.parse() } else { format!("{rule}:*").parse() };
        parsed.map_err(|_| {
            Error::invalid(format!("{} is not a host", text::quote(rule)))
                .hint("HOST or HOST:PORT, and not a URL")
        })
    }

    /// Its host, unless it is a pattern for many.
    pub fn only_host(&self) -> Option<&Host> {
        if let Hosts::One(host) = &self.hosts { Some(host) } else { None }
    }

    pub fn is_for_any_host(&self) -> bool {
        self.hosts == Hosts::Any
    }

    pub fn is_for_addresses(&self) -> bool {
        matches!(self.hosts, Hosts::Block(_) | Hosts::One(Host::Address(_)))
    }

    pub fn covers_port(&self, port: u16) -> bool {
        self.ports.contains(&port)
    }

    pub fn covers(&self, to: &Destination) -> bool {
        self.ports.contains(&to.port)
            && match (&self.hosts, &to.host) {
                (Hosts::Any, Host::Name(_)) => true,
                (Hosts::Any, Host::Address(address)) => is_public(*address),
                (Hosts::Subdomains(domain), Host::Name(name)) => name.ends_with(domain),
                (Hosts::Block(block), Host::Address(address)) => block.contains(address),
                (Hosts::One(host), asked) => host == asked,
                (Hosts::Subdomains(_) | Hosts::Block(_), _) => false,
            }
    }
}

/// Whether any rule covers the destination as the guest named it. A name that none covers is never resolved.
pub fn may_ask_for(rules: &[EgressRule], to: &Destination) -> bool {
    rules.iter().any(|rule| rule.covers(to))
}

/// Whether `address`, which `to` resolved to, may be dialled.
pub fn may_dial(rules: &[EgressRule], to: &Destination, address: IpAddr) -> bool {
    may_ask_for(rules, to)
        && (is_public(address) || may_ask_for(rules, &SocketAddr::new(address, to.port).into()))
}

/// Whether a rule names the destination, and does not merely allow every host.
pub fn is_named(rules: &[EgressRule], to: &Destination) -> bool {
    rules.iter().any(|rule| !rule.is_for_any_host() && rule.covers(to))
}

/// Private, shared, loopback, link-local, multicast, reserved and tunnelling blocks, and Azure's host
/// address.
static NOT_PUBLIC: LazyLock<Vec<IpNet>> = LazyLock::new(|| {
    let blocks = "0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 168.63.129.16/32 169.254.0.0/16 172.16.0.0/12 \
        192.0.0.0/24 192.0.2.0/24 192.88.99.0/24 192.168.0.0/16 198.18.0.0/15 198.51.100.0/24 203.0.113.0/24 \
        224.0.0.0/3 ::/3 4000::/2 8000::/1 2001::/23 2001:db8::/32 2002::/16 3fff::/20";
    blocks.split_whitespace().map(|block| block.parse().expect("a CIDR block")).collect()
});

pub fn is_public(address: IpAddr) -> bool {
    match address.to_canonical() {
        // NAT64 leads to the IPv4 address in the last four bytes.
        IpAddr::V6(address) if address.segments()[..6] == [0x64, 0xff9b, 0, 0, 0, 0] => {
            is_public(Ipv4Addr::from_bits(address.to_bits() as u32).into())
        }
        address => !NOT_PUBLIC.iter().any(|block| block.contains(&address)),
    }
}

/// A destination that a guest asked for and did not get.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RefusedEgress {
    pub host: String,
    pub port: u16,
    pub reason: String,
    /// The rule that it lacks.
    pub rule: EgressRule,
    pub count: u64,
    pub last_at: Timestamp,
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn to(destination: &str) -> Destination {
        destination.parse().unwrap()
    }

    fn rules(rules: &str) -> Vec<EgressRule> {
        rules.split_whitespace().map(|rule| rule.parse().unwrap()).collect()
    }

    #[test]
    fn a_rule_covers_its_hosts_and_ports_and_no_look_alike() {
        let rules = rules("PyPI.org.:443 *.debian.org:80-81 10.1.2.3/16:* [fd00::/8]:22");
        for allowed in
            "pypi.org:443 PYPI.ORG.:443 a.b.debian.org:81 10.1.9.9:1 [::ffff:10.1.0.1]:7 [fd00::1]:22"
                .split(' ')
        {
            assert!(may_ask_for(&rules, &to(allowed)), "{allowed}");
        }
        let refused = "pypi.org:80 a.pypi.org:443 pypi.org.example:443 debian.org:80 xdebian.org:80 \
            a.debian.org:82 10.2.0.1:1 10.1.0.1.example:1 [fe00::1]:22";
        for refused in refused.split(' ') {
            assert!(!may_ask_for(&rules, &to(refused)), "{refused}");
        }
    }

    #[test]
    fn an_address_that_is_not_public_needs_a_rule_that_names_it() {
        let inner = "0.0.0.0 10.0.0.1 100.64.0.1 127.0.0.2 169.254.169.254 172.31.255.255 192.168.1.1 224.0.0.1 \
            255.255.255.255 :: ::1 ::10.0.0.1 ::ffff:127.0.0.1 64:ff9b::a9fe:a9fe 64:ff9b:1::1 2001::1 2002:a00:1:: \
            fc00::1 fd00:ec2::254 fe80::1 ff02::1";
        let wide = rules("*:* app.example:80");
        let name = to("app.example:80");
        for address in inner.split(' ').map(|address| address.parse::<IpAddr>().unwrap()) {
            let literal = Destination::from(SocketAddr::new(address, 80));
            assert!(!may_ask_for(&wide, &literal) && !may_dial(&wide, &name, address), "{address}");
            let only_the_address = vec![EgressRule::from(literal)];
            assert!(!may_dial(&only_the_address, &name, address), "{address}");
            assert!(may_dial(&[wide.clone(), only_the_address].concat(), &name, address), "{address}");
        }
        for address in
            "8.8.8.8 172.32.0.1 100.128.0.1 ::ffff:8.8.8.8 64:ff9b::808:808 2606:4700::1".split(' ')
        {
            assert!(may_dial(&wide, &name, address.parse().unwrap()), "{address}");
        }
    }

    #[test]
    fn a_malformed_rule_is_refused_with_its_cause() {
        let causes = [
            ("pypi.org", "no port"),
            ("https://pypi.org", "a URL"),
            ("pypi.org:0", "not a port"),
            ("pypi.org:9-1", "backwards"),
            ("::1:80", "brackets"),
            ("a*.org:80", "not a host name"),
            ("10.0.0.0/33:80", "CIDR"),
        ];
        for (rule, cause) in causes {
            assert!(rule.parse::<EgressRule>().unwrap_err().message.contains(cause), "{rule}");
        }
    }

    proptest! {
        #![proptest_config(crate::model::seeded(1024))]

        #[test]
        fn whatever_reads_as_a_rule_is_stored_as_the_same_rule(
            rule in r"(\*\.?)?(\[?[0-9a-fA:.]{0,8}(/[0-9]{1,2})?\]?|[0-9](\.[0-9]){3}(\.|/[0-9])?|\PC{0,4}):(\*|[0-9-]{1,5})",
        ) {
            if let Ok(rule) = rule.parse::<EgressRule>() {
                prop_assert_eq!(rule.to_string().parse(), Ok(rule));
            }
        }
    }
}
