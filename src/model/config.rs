//! The configuration file's keys and defaults.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::header::HeaderValue;
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::units::{DAY, GIB, Idle, Limit, MIB, Size, Span};
use super::{Destination, EgressRule, Host, Name};
use super::{Error, Result, text};

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub backend: super::BackendChoice,
    pub backends: super::BackendsConfig,
    pub defaults: Defaults,
    pub store: StoreConfig,
    pub pool: PoolConfig,
    pub archive: super::ArchiveConfig,
    pub retention: RetentionConfig,
    pub timeouts: Timeouts,
    pub idle: IdleConfig,
    pub memory: super::memory::MemoryConfig,
    pub prices: Option<super::Prices>,
    /// Rules for every VM in a namespace.
    pub egress: BTreeMap<Name, Vec<EgressRule>>,
    pub network: NetworkConfig,
    pub forks: ForksConfig,
    pub credentials: BTreeMap<super::Name, super::CredentialConfig>,
    pub gate: GateConfig,
    pub console: ConsoleConfig,
    /// Saved filters and orders, for the console and `ls`.
    pub views: BTreeMap<Name, super::vm_filter::SavedView>,
    pub access: super::AccessConfig,
    pub e2b: super::E2bConfig,
    pub metrics: super::MetricsConfig,
    pub quotas: BTreeMap<super::QuotaKey, super::Quota>,
    pub webhooks: BTreeMap<super::Name, super::WebhookConfig>,
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Defaults {
    pub memory: Size,
    pub cpus: u8,
    pub disk: Size,
    pub retain: Limit,
    pub idle: Idle,
    pub checkpoint_every: Limit,
}

impl Default for Defaults {
    fn default() -> Self {
        Self {
            memory: Size(256 * MIB),
            cpus: 1,
            disk: Size(4 * GIB),
            retain: Limit::After(30 * DAY),
            idle: Idle::After(Duration::from_secs(300)),
            checkpoint_every: Limit::Never,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct IdleConfig {
    /// Workloads that use more of one CPU than this are busy.
    pub cpu_percent: u8,
    /// How long a silent connection that awaits a reply keeps its VM awake.
    pub reply_patience: Span,
    /// The most that a guest can ask for with one `keep-awake`.
    pub longest_keep_awake: Span,
    /// The idle time of a VM with `--idle auto`.
    pub auto_sleep_after: Span,
    /// How long such a VM stays on standby after it has fallen asleep.
    pub auto_standby_for: Span,
}

impl Default for IdleConfig {
    fn default() -> Self {
        Self {
            cpu_percent: 5,
            reply_patience: Span(Duration::from_secs(900)),
            longest_keep_awake: Span(DAY),
            auto_sleep_after: Span(Duration::from_secs(26)),
            auto_standby_for: Span(Duration::from_secs(660)),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct StoreConfig {
    pub warm_budget: Size,
    /// Free space that a capture leaves untouched, so that guests and the catalog can still write.
    pub reserve: Size,
    /// Space that is set aside for running guests to write to when the disk fills, until they are paused.
    pub guest_reserve: Size,
    /// On Firecracker, a cold guest with more memory in use than this wakes before it is all unpacked.
    pub page_lazily_above: Size,
    /// Disk for the prefetch files, which hold what such a guest touches first.
    pub prefetch_budget: Size,
    /// The most that a workspace snapshot holds.
    pub workspace_limit: Size,
}

impl Default for StoreConfig {
    fn default() -> Self {
        Self {
            warm_budget: Size(8 * GIB),
            reserve: Size(32 * MIB),
            guest_reserve: Size(64 * MIB),
            page_lazily_above: Size(32 * MIB),
            prefetch_budget: Size(GIB),
            workspace_limit: Size(2 * GIB),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PoolConfig {
    /// The most VMM processes that wait for a wake.
    pub vmms: u8,
    /// The most memory that they hold together.
    pub memory: Size,
    /// The most freshly booted guests that the cache keeps for new VMs to start from.
    pub templates: u8,
}

impl Default for PoolConfig {
    fn default() -> Self {
        Self { vmms: 16, memory: Size(64 * MIB), templates: 8 }
    }
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RetentionConfig {
    /// The longest finite retention.
    pub maximum: Span,
    pub allow_forever: bool,
    /// How long an expired VM can be recovered.
    pub grace: Span,
    /// How long a removed VM can be recovered.
    pub removed: Span,
}

impl Default for RetentionConfig {
    fn default() -> Self {
        Self { maximum: Span(365 * DAY), allow_forever: true, grace: Span(7 * DAY), removed: Span(DAY) }
    }
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Timeouts {
    /// How long a new guest may take to answer for the first time.
    pub boot: Span,
    /// How long a guest's agent may take over any later request.
    pub guest: Span,
    /// How long each wake or sleep hook may run.
    pub hook: Span,
}

impl Default for Timeouts {
    fn default() -> Self {
        let seconds = |count| Span(Duration::from_secs(count));
        Self { boot: seconds(60), guest: seconds(30), hook: seconds(30) }
    }
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct GateConfig {
    /// The policy file, in place of `policy.toml` in the home. A relative path starts beside the
    /// configuration file.
    pub policy: Option<PathBuf>,
    pub dry_run_timeout: Span,
    /// How long the approval of a request or a connection waits for a client that has gone to try again.
    pub retry_window: Span,
    /// This limit and the next two apply to each VM.
    pub requests_per_minute: u32,
    pub open_actions: usize,
    /// How many workspace snapshots are kept from medium actions, and how many from the guest's own requests.
    pub checkpoints: usize,
    /// How long the records of low and medium actions are kept.
    pub journal: Span,
    /// How long the records of critical actions are kept. It is never less than twice `retention.maximum`.
    pub critical_records: Span,
}

impl Default for GateConfig {
    fn default() -> Self {
        Self {
            policy: None,
            dry_run_timeout: Span(Duration::from_secs(120)),
            retry_window: Span(Duration::from_secs(600)),
            requests_per_minute: 600,
            open_actions: 32,
            checkpoints: 100,
            journal: Span(30 * DAY),
            critical_records: Span(7 * 365 * DAY),
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct NetworkConfig {
    /// Names that the host resolves itself.
    pub hosts: BTreeMap<Host, IpAddr>,
    /// More roots, in PEM, for the TLS connections that the host makes.
    pub ca_file: Option<PathBuf>,
    pub upstream_proxy: Option<UpstreamProxy>,
    /// Destinations that the host reaches without the upstream proxy.
    pub direct: Vec<EgressRule>,
    /// The namespaces in which a connection that no rule allows waits for an approval.
    pub ask: Vec<Name>,
    /// The file of the authority that guests trust, in place of `authority.pem` in the home.
    pub authority: Option<PathBuf>,
}

/// An HTTP proxy, from `http://[USER:PASSWORD@]HOST[:PORT]`.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct UpstreamProxy {
    pub at: Destination,
    /// The value of `Proxy-Authorization`.
    pub authorization: Option<HeaderValue>,
}

impl TryFrom<String> for UpstreamProxy {
    type Error = Error;

    /// No error quotes the URL, which may hold a password.
    fn try_from(url: String) -> Result<Self> {
        let unusable =
            || Error::invalid("the upstream proxy is not of the form http://[USER:PASSWORD@]HOST:PORT");
        let url = reqwest::Url::parse(&url).ok().filter(|url| url.scheme() == "http").ok_or_else(unusable)?;
        let host = url.host_str().unwrap_or_default().parse()?;
        let mut authorization = None;
        if !url.username().is_empty() {
            let login = format!("{}:{}", url.username(), url.password().unwrap_or_default());
            let encoded = BASE64_STANDARD.encode(Vec::from_iter(percent_decode_str(&login)));
            let mut value = HeaderValue::try_from(format!("Basic {encoded}")).map_err(|_| unusable())?;
            value.set_sensitive(true);
            authorization = Some(value);
        }
        Ok(Self { at: Destination { host, port: url.port().unwrap_or(80) }, authorization })
    }
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ForksConfig {
    /// The namespaces whose egress rules still apply to a new fork. Elsewhere a fork starts with no egress.
    pub keep_egress: Vec<Name>,
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ConsoleConfig {
    /// A built-in theme's name, or a theme file's path.
    pub theme: Option<String>,
    /// From a command's name to the key that runs it.
    pub keys: BTreeMap<String, String>,
    /// Whether the console takes clicks and the wheel. Without that, the terminal selects text as usual.
    pub mouse: bool,
}

impl Default for ConsoleConfig {
    fn default() -> Self {
        Self { theme: None, keys: BTreeMap::new(), mouse: true }
    }
}

/// Reads any of Torpor's TOML files. An error names the line and, for a misspelt key, the nearest valid one.
pub fn parse_toml<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let source = text::decode(bytes)?;
    let at_its_line = |error: &toml::de::Error| {
        let before = error.span().and_then(|span| source.get(..span.start)).unwrap_or_default();
        let line = before.matches('\n').count() + 1;
        Error::invalid(format!("line {line}: {}", text::shorten(error.message().trim(), 300)))
    };
    let document = toml::Deserializer::parse(&source).map_err(|error| at_its_line(&error))?;
    T::deserialize(document).map_err(|error| match nearest_valid_name(&error) {
        Some(name) => at_its_line(&error).hint(format!("`{name}`")),
        None => at_its_line(&error),
    })
}

/// The valid key or word that is closest to a refused one. serde offers the names only in its
/// message: the refused one first and then any valid ones, each in backticks.
fn nearest_valid_name(error: &toml::de::Error) -> Option<&str> {
    let mut names = error.message().split('`').skip(1).step_by(2);
    text::nearest(names.next()?, names)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_saved_on_windows_reads_like_a_clean_one() {
        let clean: Config = parse_toml(b"[defaults]\nmemory = \"512MB\"\nretain = \"5m\"\n").unwrap();
        let messy = "\u{feff}[defaults]\r\nmemory = \"512 MB\"\r\nretain = \"5 min\"\r\n";
        let utf16: Vec<u8> = messy.encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert_eq!(clean.defaults.memory, Size(512_000_000));
        assert_eq!(parse_toml(messy.as_bytes()), Ok(clean.clone()));
        assert_eq!(parse_toml(&utf16), Ok(clean));
    }

    const SAMPLE: &str = include_str!("../../assets/config.toml");

    #[test]
    fn the_sample_as_shipped_changes_nothing() {
        assert_eq!(parse_toml(SAMPLE.as_bytes()), Ok(Config::default()));
    }

    /// Learns each table's keys from the error for an unknown one, so no list here can fall behind.
    #[test]
    fn the_sample_shows_every_key_with_a_valid_value() {
        let is_example = |rest: &&str| rest.starts_with(|c: char| c.is_ascii_lowercase() || c == '[');
        let uncommented =
            SAMPLE.lines().map(|line| line.strip_prefix('#').filter(is_example).unwrap_or(line));
        let lines = Vec::from_iter([""].into_iter().chain(uncommented));
        parse_toml::<Config>(lines.join("\n").as_bytes()).unwrap();

        let is_header = |line: &&str| line.starts_with('[');
        let headers = lines.iter().copied().filter(is_header).map(|header| header.trim_start_matches('['));
        let paths = Vec::from_iter(headers.filter_map(|header| header.split(']').next()));
        // Tables of one type show its keys between them, since some keys exclude others.
        let mut shown = BTreeMap::<Vec<String>, Vec<&str>>::new();
        for (at, header) in lines.iter().enumerate().filter(|(at, line)| *at == 0 || is_header(line)) {
            let probed = [&lines[..=at], &["no_such_key = 0"], &lines[at + 1..]].concat().join("\n");
            let Err(error) = toml::from_str::<Config>(&probed) else { panic!("{header} takes any key") };
            let Some(valid) = error.message().strip_prefix("unknown field `no_such_key`") else { continue };
            let keys =
                shown.entry(valid.split('`').skip(1).step_by(2).map(String::from).collect()).or_default();
            let own = lines[at + 1..].iter().take_while(|line| !is_header(line));
            keys.extend(own.filter_map(|line| Some(line.split_once(" = ")?.0)));
            let path = header.trim_start_matches('[').split(']').next().unwrap();
            let below = paths.iter().filter_map(|table| {
                if at == 0 { Some(*table) } else { table.strip_prefix(path)?.strip_prefix('.') }
            });
            keys.extend(below.filter_map(|table| table.split('.').next()));
        }
        assert!(shown.len() > 10);
        let missing =
            shown.iter().flat_map(|(valid, keys)| valid.iter().filter(|key| !keys.contains(&key.as_str())));
        assert_eq!(Vec::from_iter(missing), [""; 0], "assets/config.toml lacks these keys");
    }

    #[test]
    fn a_misspelt_key_names_its_line_and_the_nearest_key() {
        let error = parse_toml::<Config>(b"\n[store]\nwarm_budgte = \"1GiB\"\n").unwrap_err();
        assert!(error.message.starts_with("line 3: unknown field `warm_budgte`"), "{error}");
        assert_eq!(error.hint.as_deref(), Some("`warm_budget`"));
    }

    #[test]
    fn a_fault_that_is_no_misspelling_suggests_no_name() {
        for source in ["[store\n", "a = [1 2]", "a = \"\\q\"", "[defaults]\ncpus = 300", "[webhooks.a]"] {
            assert_eq!(parse_toml::<Config>(source.as_bytes()).unwrap_err().hint, None, "{source}");
        }
    }
}
