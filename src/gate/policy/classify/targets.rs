//! Works out whether the database or server that a client talks to is inside the guest.
//!
//! A snapshot can undo a change only there. In doubt a target counts as being elsewhere.

use super::command::Call;
use super::judge::{Judge, Reach, UNKNOWN};
use super::rule::Connects;
use crate::model::PROXY_PORT;

/// Where the statements or requests that are being rated take effect.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Target {
    /// A database file. Unlike a server, it cannot pass anything on.
    File(Reach),
    LocalServer,
    Elsewhere,
}

impl Target {
    pub fn reach(self) -> Reach {
        match self {
            Self::File(reach) => reach,
            Self::LocalServer => Reach::Guest,
            Self::Elsewhere => Reach::Anywhere,
        }
    }

    pub fn server(is_local: bool) -> Self {
        if is_local { Self::LocalServer } else { Self::Elsewhere }
    }
}

/// Every host and port that a command names for its server. All of them must be local, so it does not
/// matter which one the client prefers.
#[derive(Default)]
struct Address<'a> {
    hosts: Vec<&'a str>,
    ports: Vec<&'a str>,
}

impl<'a> Address<'a> {
    /// Adds `host` or `host:port`.
    fn add_host(&mut self, text: &'a str) {
        match text.rsplit_once(':') {
            Some((host, port)) if !text.ends_with(']') && text != "::1" => {
                // HTTPie reads `:8000` as `localhost:8000`.
                self.hosts.push(if host.is_empty() { "localhost" } else { host });
                self.ports.push(port);
            }
            _ => self.hosts.push(text),
        }
    }

    fn add_url(&mut self, url: &'a str) {
        let rest = split_scheme(url).1;
        let authority = rest.split(['/', '?', '#']).next().unwrap_or_default();
        match authority.rsplit_once('@') {
            Some((user, host)) if !user.contains([UNKNOWN, '\\', '{']) => self.add_host(host),
            _ => self.add_host(authority),
        }
    }

    /// Adds a database's URL or PostgreSQL's `key=value` settings. Returns false if they may name a
    /// server in some way that cannot be followed.
    fn add_connection_string(&mut self, text: &'a str) -> bool {
        let mut settings = text;
        if text.contains("://") {
            self.add_url(text);
            settings = text.split_once('?').map_or("", |(_, query)| query);
        }
        for (key, value) in settings.split([' ', '&']).filter_map(|setting| setting.split_once('=')) {
            match key {
                "host" | "hostaddr" => self.hosts.push(value),
                "port" => self.ports.push(value),
                "" | "service" | "replicaSet" | "proxyHost" => return false,
                _ => {}
            }
        }
        !text.contains(UNKNOWN)
    }
}

/// A URL's scheme, which is `http` if it has none, and what follows the scheme.
fn split_scheme(url: &str) -> (&str, &str) {
    match url.split_once("://") {
        Some((scheme, rest)) if scheme.chars().all(|c| c.is_ascii_alphanumeric() || c == '+') => {
            (scheme, rest)
        }
        _ => ("http", url),
    }
}

fn is_loopback(host: &str) -> bool {
    matches!(host, "localhost" | "127.0.0.1" | "0.0.0.0" | "[::1]" | "::1")
}

impl Judge<'_> {
    pub fn is_local_url(&self, url: &str) -> bool {
        let mut address = Address::default();
        address.add_url(url);
        let scheme = if url.contains("://") { Some(split_scheme(url).0) } else { None };
        let usual_ports: &[u16] = match scheme {
            Some("http" | "ws") => &[80],
            Some("https" | "wss") => &[443],
            // Without a scheme, the client chooses one.
            None => &[80, 443],
            // The usual port of another scheme may be any of those that are forwarded.
            Some(_) => self.surroundings.forwarded_ports,
        };
        self.is_local(&address, usual_ports)
    }

    fn is_local(&self, address: &Address, usual_ports: &[u16]) -> bool {
        let stays = |port: u16| port != PROXY_PORT && !self.surroundings.forwarded_ports.contains(&port);
        // A host that is named without a port gets the usual one.
        let may_use_usual_port = address.ports.len() < address.hosts.len();
        !self.is_rerouted
            && !address.hosts.is_empty()
            && address.hosts.iter().all(|host| is_loopback(host))
            && address.ports.iter().all(|port| port.parse().is_ok_and(stays))
            && (!may_use_usual_port || usual_ports.iter().all(|port| stays(*port)))
    }

    /// Remembers a mention of a variable that can send a connection to another place than its address says.
    pub fn notice_routing(&mut self, name: &str) {
        let variables = &self.policy.words().routing_variables;
        self.is_rerouted |= variables.iter().any(|variable| variable.eq_ignore_ascii_case(name));
    }

    /// The database that a client is told to use.
    pub fn target_of(&mut self, call: &Call) -> Target {
        let Some(connects) = call.rule.connects else { return Target::Elsewhere };
        let args = &call.args;
        let mut address = Address::default();
        let mut connection_strings = call.operands().to_vec();
        let (port_flag, usual_port) = match connects {
            Connects::File => {
                let path = call.operands().first().unwrap_or(&":memory:");
                return Target::File(self.reach_of_database(path));
            }
            Connects::Postgres => {
                connection_strings.extend(args.values(&["-d", "--dbname"]));
                ("-p", 5432)
            }
            Connects::Mysql => ("-P", 3306),
            Connects::Redis => {
                // The operands are a statement, but a first one that is unknown may expand to flags.
                if call.operands().first().is_some_and(|first| first.contains(UNKNOWN)) {
                    return Target::Elsewhere;
                }
                connection_strings = args.values(&["-u"]);
                if connection_strings.is_empty() && args.values(&["-h"]).is_empty() {
                    address.hosts.push("localhost");
                }
                ("-p", 6379)
            }
            Connects::Mongo => {
                for operand in call.operands() {
                    let is_address = operand.contains(['/', ':', '.']) && !operand.ends_with(".js");
                    if is_address && !operand.contains("://") {
                        address.add_url(operand);
                    }
                }
                ("--port", 27017)
            }
        };
        for host in args.values(&["-h", "--host"]) {
            address.add_host(host);
        }
        address.ports.extend(args.values(&[port_flag, "--port"]));
        let is_understood = connection_strings.into_iter().all(|text| address.add_connection_string(text));
        let goes_further =
            args.all.iter().any(|arg| arg.starts_with("--ssh") || arg.starts_with("--cluster"));
        Target::server(is_understood && !goes_further && self.is_local(&address, &[usual_port]))
    }

    pub fn reach_of_database(&mut self, path: &str) -> Reach {
        match path {
            ":memory:" => Reach::Directory,
            // A URI may name a file anywhere, or a service.
            _ if path.contains(':') => Reach::Anywhere,
            _ => self.reach_of(path),
        }
    }

    /// Records that the client's later statements may change a further file.
    pub fn widen_target(&mut self, further: Reach) {
        self.target = match self.target {
            Target::File(reach) => Target::File(reach.max(further)),
            _ if further == Reach::Anywhere => Target::Elsewhere,
            server => server,
        };
    }
}
