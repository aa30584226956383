//! A VM's network settings: published ports, fixed forwards and egress, and how requests change them.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::egress::parse_port;
use super::{Destination, EgressRule, Error, Host, Result, SetRequest, text, word_enum};

const MAX_PORTS: usize = 64;
const MAX_RULES: usize = 1024;
/// The port on which the guest's agent offers the proxy.
pub const PROXY_PORT: u16 = 3128;
const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

/// A port of the host that leads to one in the guest. JSON also reads
/// `"[ADDRESS:]HOSTPORT:GUESTPORT[/probe]"`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "PortForm")]
pub struct PublishedPort {
    pub address: IpAddr,
    /// In a request, 0 asks for any free one.
    pub host_port: u16,
    pub guest_port: u16,
    /// Whether its connections are health probes, which neither wake the VM nor keep it awake.
    pub probe: bool,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a port such as \"8080:80\", or an object with host_port and guest_port")]
enum PortForm {
    Text(String),
    Fields { address: Option<IpAddr>, host_port: u16, guest_port: u16, probe: Option<bool> },
}

impl TryFrom<PortForm> for PublishedPort {
    type Error = Error;

    fn try_from(form: PortForm) -> Result<Self> {
        match form {
            PortForm::Text(port) => port.parse(),
            PortForm::Fields { guest_port: 0, .. } => Err(Error::invalid("a guest has no port 0")),
            PortForm::Fields { address, host_port, guest_port, probe } => Ok(Self {
                address: address.unwrap_or(LOOPBACK),
                host_port,
                guest_port,
                probe: probe.unwrap_or(false),
            }),
        }
    }
}

impl PublishedPort {
    pub fn socket(&self) -> SocketAddr {
        SocketAddr::new(self.address, self.host_port)
    }
}

/// `localhost` is read as the address, which needs no resolver and no further rule.
fn parse_host(host: &str) -> Result<Host> {
    if host.eq_ignore_ascii_case("localhost") { Ok(Host::Address(LOOPBACK)) } else { host.parse() }
}

impl FromStr for PublishedPort {
    type Err = Error;

    fn from_str(port: &str) -> Result<Self> {
        let parse = || {
            let plain = port.trim().strip_suffix("/probe");
            let mut parts = plain.unwrap_or(port.trim().trim_end_matches("/tcp")).rsplitn(3, ':');
            let guest_port = parse_port(parts.next().unwrap_or_default())?;
            let host_port = match parts.next().ok_or_else(|| Error::invalid("it names only one port"))? {
                "0" => 0,
                number => parse_port(number)?,
            };
            match parts.next().map_or(Ok(Host::Address(LOOPBACK)), parse_host)? {
                Host::Address(address) => Ok(Self { address, host_port, guest_port, probe: plain.is_some() }),
                Host::Name(name) => Err(Error::invalid(format!("{name} is not an address"))),
            }
        };
        parse().map_err(|error: Error| {
            error
                .context(format!("cannot publish {}", text::quote(port)))
                .hint("[ADDRESS:]HOSTPORT:GUESTPORT[/probe], such as 8080:80")
        })
    }
}

impl fmt::Display for PublishedPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}{}", self.socket(), self.guest_port, if self.probe { "/probe" } else { "" })
    }
}

/// `GUESTPORT:HOST:PORT`: a loopback port in the guest that leads to one destination.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Forward {
    pub guest_port: u16,
    pub to: Destination,
}

impl FromStr for Forward {
    type Err = Error;

    fn from_str(forward: &str) -> Result<Self> {
        let parse = || {
            let parts =
                forward.trim().split_once(':').and_then(|(from, to)| Some((from, to.rsplit_once(':')?)));
            let (from, (host, port)) = parts.ok_or_else(|| Error::invalid("it needs three parts"))?;
            let to = Destination { host: parse_host(host)?, port: parse_port(port)? };
            match parse_port(from)? {
                PROXY_PORT => Err(Error::invalid(format!("port {PROXY_PORT} is the guest's proxy"))),
                guest_port => Ok(Self { guest_port, to }),
            }
        };
        parse().map_err(|error| {
            error
                .context(format!("cannot forward {}", text::quote(forward)))
                .hint("GUESTPORT:HOST:PORT, such as 5432:10.0.0.7:5432")
        })
    }
}

impl fmt::Display for Forward {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.guest_port, self.to)
    }
}

impl TryFrom<String> for Forward {
    type Error = Error;

    fn try_from(forward: String) -> Result<Self> {
        forward.parse()
    }
}

impl From<Forward> for String {
    fn from(forward: Forward) -> Self {
        forward.to_string()
    }
}

word_enum! {
    EgressMode {
        /// Drops the VM's own rules, and shuts its namespace's rules and its forwards.
        Closed = "closed",
        /// Its namespace's rules and its forwards apply, beside its own rules.
        Namespace = "namespace",
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Network {
    pub ports: Vec<PublishedPort>,
    pub forwards: Vec<Forward>,
    pub egress: Vec<EgressRule>,
    /// Whether only `egress` applies, so that neither the namespace's rules nor the forwards open anything.
    pub isolated: bool,
}

impl Network {
    /// The settings that a fork starts with. Even without its parent's egress, its forwards still listen
    /// in its guest, so that an attempt to use one is seen and refused.
    pub fn of_fork(&self, inherit_egress: bool) -> Self {
        if inherit_egress {
            Self { ports: Vec::new(), ..self.clone() }
        } else {
            Self { forwards: self.forwards.clone(), isolated: true, ..Self::default() }
        }
    }

    /// The settings of a fork that keeps its namespace's rules and nothing else. It has no forwards,
    /// because those would be open too.
    pub fn of_fork_in_namespace(&self) -> Self {
        if self.isolated { self.of_fork(false) } else { Self::default() }
    }

    /// Every rule in force.
    pub fn rules(&self, of_namespace: &[EgressRule]) -> Vec<EgressRule> {
        let mut rules = self.egress.clone();
        if !self.isolated {
            rules.extend_from_slice(of_namespace);
            rules.extend(self.forwards.iter().map(|forward| forward.to.clone().into()));
        }
        rules
    }

    /// The settings after a request. Removals come first, so that one request can replace a setting.
    pub fn changed(&self, request: &SetRequest) -> Result<Self> {
        check_counts(request.publish.len(), request.forward.len(), request.allow.len())?;
        let mut next = self.clone();
        for port in &request.unpublish {
            remove(
                &mut next.ports,
                |published| published.host_port == *port,
                format_args!("published port {port}"),
            )?;
        }
        for port in &request.unforward {
            remove(
                &mut next.forwards,
                |forward| forward.guest_port == *port,
                format_args!("forward from port {port}"),
            )?;
        }
        for rule in &request.disallow {
            remove(&mut next.egress, |own| own == rule, format_args!("egress rule {rule} of its own"))?;
        }
        if let Some(mode) = request.egress {
            next.isolated = mode == EgressMode::Closed;
            if next.isolated {
                next.egress.clear();
            }
        }
        for port in &request.publish {
            next.ports.retain(|old| port.host_port == 0 || old.socket() != port.socket());
            next.ports.push(*port);
        }
        for forward in &request.forward {
            match next.forwards.iter().find(|other| other.guest_port == forward.guest_port) {
                None => next.forwards.push(forward.clone()),
                Some(other) if other == forward => {}
                Some(other) => return Err(clash(other, forward, self.forwards.contains(other))),
            }
        }
        let mut allowed = request.allow.clone();
        if next.isolated {
            // An isolated VM's forwards open nothing by themselves, so each new one gets a rule of its own.
            allowed.extend(request.forward.iter().map(|forward| forward.to.clone().into()));
        }
        for rule in allowed {
            if !next.egress.contains(&rule) {
                next.egress.push(rule);
            }
        }
        check_counts(next.ports.len(), next.forwards.len(), next.egress.len())?;
        Ok(next)
    }
}

/// Refuses a second forward from one port. `is_in_force` says that the VM has the first one already.
fn clash(first: &Forward, second: &Forward, is_in_force: bool) -> Error {
    let port = first.guest_port;
    let message = format!("the guest's port {port} cannot lead to both {} and {}", first.to, second.to);
    if is_in_force {
        Error::conflict(message).hint(format!("another guest port, or add --unforward {port} to replace it"))
    } else {
        Error::invalid(message).hint("a guest port for each, or --allow for both hosts")
    }
}

fn check_counts(ports: usize, forwards: usize, rules: usize) -> Result<()> {
    if ports > MAX_PORTS || forwards > MAX_PORTS || rules > MAX_RULES {
        return Err(Error::invalid(format!(
            "a VM has at most {MAX_PORTS} ports, {MAX_PORTS} forwards and {MAX_RULES} egress rules"
        )));
    }
    Ok(())
}

fn remove<T>(list: &mut Vec<T>, matches: impl Fn(&T) -> bool, what: fmt::Arguments) -> Result<()> {
    match list.extract_if(.., |item| matches(item)).count() {
        0 => Err(Error::not_found(format!("it has no {what}"))),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    fn changed(network: &Network, request: serde_json::Value) -> Result<Network> {
        network.changed(&serde_json::from_value(request).unwrap())
    }

    #[test]
    fn a_port_is_on_loopback_unless_an_address_is_given() {
        let read = |port: &str| port.parse::<PublishedPort>().map(|port| port.to_string()).ok();
        assert_eq!(read("8080:80").unwrap(), "127.0.0.1:8080:80");
        assert_eq!(read("0.0.0.0:0:80/tcp").unwrap(), "0.0.0.0:0:80");
        assert_eq!(read(" [::1]:9:9/probe").unwrap(), "[::1]:9:9/probe");
        assert_eq!(["80", "80:0", "70000:80", "web:80:80", "80:80/udp"].map(read), [const { None }; 5]);
    }

    #[test]
    fn a_fork_has_no_rule_until_it_is_given_one_and_then_only_that() {
        let request = json!({ "publish": ["1:1"], "allow": ["a:1"], "forward": ["2:b:2"] });
        let parent = changed(&Network::default(), request).unwrap();
        let shared = ["c:3".parse().unwrap()];
        let rules = |network: &Network| Vec::from_iter(network.rules(&shared).into_iter().map(String::from));
        let fork = parent.of_fork(false);
        let heir = parent.of_fork(true);
        assert_eq!(rules(&heir), ["a:1", "c:3", "b:2"]);
        assert!(rules(&fork).is_empty() && fork.ports.is_empty() && heir.ports.is_empty());
        assert_eq!(rules(&changed(&fork, json!({ "forward": ["4:d:4"] })).unwrap()), ["d:4"]);
        assert_eq!(
            rules(&changed(&parent, json!({ "egress": "closed", "allow": ["e:5"] })).unwrap()),
            ["e:5"]
        );
        assert!(changed(&parent, json!({ "disallow": ["c:3"] })).is_err());
    }

    #[test]
    fn a_forward_never_replaces_another_unasked() {
        let both = changed(&Network::default(), json!({ "forward": ["443:a:443", "443:b:443"] }));
        assert_eq!(both.unwrap_err().message, "the guest's port 443 cannot lead to both a:443 and b:443");
        let first = changed(&Network::default(), json!({ "forward": ["443:a:443", "443:a:443"] })).unwrap();
        assert_eq!(first.forwards.len(), 1);
        assert!(changed(&first, json!({ "forward": ["443:b:443"] })).is_err());
        let replaced = changed(&first, json!({ "unforward": [443], "forward": ["443:b:443"] })).unwrap();
        assert_eq!(replaced.forwards, ["443:b:443".parse().unwrap()]);
    }

    proptest! {
        #![proptest_config(crate::model::seeded(1024))]

        #[test]
        fn whatever_reads_as_a_port_or_a_forward_is_stored_as_the_same(
            words in r"((localhost|\[::1\]|1\.2\.3\.4|[0-9]{1,5}|\PC{0,2}):){1,2}[0-9]{1,5}(/probe)?",
        ) {
            let ports = Vec::from_iter(words.parse());
            let forwards = Vec::from_iter(words.parse());
            let network = Network { ports, forwards, ..Network::default() };
            prop_assert_eq!(serde_json::from_value::<Network>(json!(network)).unwrap(), network);
        }
    }
}
