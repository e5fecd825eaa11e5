//! The keys of `config.json`. Their doc comments are the schema's descriptions.

use std::borrow::Cow;
use std::fmt;
use std::hash::Hash;
use std::marker::PhantomData;
use std::net::{IpAddr, SocketAddr};
use std::num::{NonZeroU16, NonZeroU32};
use std::time::Duration;

use indexmap::{IndexMap, IndexSet};
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, de};

use crate::routing::RouteRule;
use crate::{Adapter, Agent, AgentName, Period, QuietHours, Rule, Source, UserPath, WakeLevel};

pub const DEFAULT_PORT: u16 = 7766;

/// tailpost's configuration. Every key is optional.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// The schema, for editors.
    #[serde(rename = "$schema", skip_serializing_if = "Option::is_none")]
    pub schema: Option<String>,

    /// Who is admitted without an `allow` rule. If omitted it is `tailnet`, or `allowlist` when `allow` has rules.
    pub access_policy: Option<AccessMode>,
    /// Peers to admit. Guests, shared-in nodes and this node's own address always need a rule here.
    pub allow: Vec<Rule>,
    /// Peers to refuse, whatever else matches.
    pub deny: Vec<Rule>,
    /// Peers that may read `/metrics`.
    pub metrics_allow: Vec<Rule>,

    /// How far each peer may disturb this machine's agents.
    pub wake_policy: WakePolicy,
    /// A daily stretch in which nobody is woken.
    pub quiet_hours: Option<QuietHours>,
    /// How often one sender may wake one agent in an hour. 0 means never.
    pub wake_rate: u32,
    /// Wakes the default agent, unless that has an adapter of its own.
    pub wake_adapter: Option<Adapter>,
    /// Seconds that an adapter may run before it is killed.
    pub hook_timeout_s: f64,
    /// How often a failing adapter is tried in all.
    pub wake_attempts: NonZeroU32,
    /// Seconds before an adapter's second try. Each further wait is twice as long.
    pub wake_backoff_s: f64,

    /// The agent that this machine sends as, unless `--as` says otherwise.
    pub self_agent: Option<AgentName>,
    /// The agent that gets mail which names none.
    pub default_agent: Option<AgentName>,
    /// This machine's agents, by name.
    #[serde(deserialize_with = "distinct_keys")]
    pub agents: IndexMap<AgentName, Agent>,
    /// Roles that exist here even while no agent has them.
    pub roles: Vec<String>,

    /// Where work comes from outside the tailnet, by name.
    pub sources: IndexMap<String, Source>,
    /// Where their events go. The first that matches wins.
    pub routes: Vec<RouteRule>,
    /// Where webhooks are taken, while a source needs that.
    pub ingest_listen: SocketAddr,

    /// The port to listen on, and to dial when an address gives none.
    pub port: NonZeroU16,
    /// Listen on only this one of the node's tailnet addresses.
    pub bind: Option<IpAddr>,
    /// tailscaled's socket, when it is not in the platform's usual place.
    pub tailscale_socket: Option<UserPath>,

    /// If set, the daemon prunes mail that was finished longer ago than this.
    pub retention: Option<Period>,
    /// How long a message may wait in the outbox before it is `expired`.
    pub outbox_give_up: Period,
    /// Hours that sent files stay on offer once the addressee has them: 24 if omitted. Until then they stay
    /// for `outbox_give_up`, or for this if it is set and longer.
    pub outbox_ttl_hours: Option<f64>,
    /// The largest envelope, in bytes.
    pub max_msg_bytes: usize,
    /// The most bytes of files in one message.
    pub max_fetch_bytes: u64,
    /// How many bytes of a message's files the daemon fetches by itself when it arrives.
    pub prefetch_bytes: u64,
    /// The most bytes of pending and archived mail from one sender, and as many again of its files.
    pub max_pending_bytes: u64,
    /// Bytes of disk to keep free. New mail is refused below this.
    pub min_free_bytes: u64,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            schema: None,
            access_policy: None,
            allow: Vec::new(),
            deny: Vec::new(),
            wake_policy: WakePolicy::default(),
            quiet_hours: None,
            wake_rate: 6,
            wake_adapter: None,
            hook_timeout_s: 120.0,
            wake_attempts: const { NonZeroU32::new(3).unwrap() },
            wake_backoff_s: 2.0,
            self_agent: None,
            default_agent: None,
            agents: IndexMap::new(),
            roles: Vec::new(),
            port: const { NonZeroU16::new(DEFAULT_PORT).unwrap() },
            sources: IndexMap::new(),
            routes: Vec::new(),
            ingest_listen: ([127, 0, 0, 1], 7767).into(),
            metrics_allow: Vec::new(),
            retention: None,
            bind: None,
            tailscale_socket: None,
            outbox_give_up: Period::seconds(7 * 86_400),
            outbox_ttl_hours: None,
            max_msg_bytes: 256 << 10,
            max_fetch_bytes: 1 << 30,
            prefetch_bytes: 64 << 20,
            max_pending_bytes: 1 << 30,
            min_free_bytes: 256 << 20,
        }
    }
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::Display, strum::EnumString,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum AccessMode {
    /// Every other node of this tailnet.
    Tailnet,
    /// Nobody.
    Allowlist,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct WakePolicy {
    /// The cap for a peer that no rule matches.
    pub default_max: WakeLevel,
    /// Rules, each with its cap. The first that matches wins.
    #[serde(deserialize_with = "distinct_keys")]
    pub peers: IndexMap<Rule, WakeLevel>,
    /// Wake an agent once for what quiet hours or the rate limit held back, when they allow it.
    pub catch_up: bool,
}

impl Config {
    /// The JSON Schema of `config.json`.
    pub fn json_schema() -> serde_json::Value {
        schemars::schema_for!(Self).to_value()
    }

    pub fn access_mode(&self) -> AccessMode {
        let implied = if self.allow.is_empty() { AccessMode::Tailnet } else { AccessMode::Allowlist };
        self.access_policy.unwrap_or(implied)
    }

    /// Every agent that the config names, in file order.
    pub fn agent_names(&self) -> IndexSet<&AgentName> {
        self.agents.keys().chain(&self.default_agent).chain(&self.self_agent).collect()
    }

    /// An agent's settings, which are the defaults if it has none.
    pub fn agent(&self, name: Option<&AgentName>) -> Cow<'_, Agent> {
        name.and_then(|name| self.agents.get(name)).map_or_else(Cow::default, Cow::Borrowed)
    }

    pub fn knows(&self, name: &AgentName) -> bool {
        self.agents.contains_key(name)
            || [&self.default_agent, &self.self_agent].iter().any(|own| own.as_ref() == Some(name))
            || name.is_operator()
    }

    /// The agent's own adapter, or the top-level one for the default agent.
    pub fn adapter_for(&self, agent: Option<&AgentName>) -> Option<&Adapter> {
        let own = agent.and_then(|name| self.agents.get(name)?.wake_adapter.as_ref());
        let is_default = agent.is_none() || agent == self.default_agent.as_ref();
        own.or(self.wake_adapter.as_ref().filter(|_| is_default))
    }

    /// The adapter for one kind of message.
    pub fn adapter_for_kind(&self, agent: Option<&AgentName>, kind: &str) -> Option<&Adapter> {
        match agent.and_then(|name| self.agents.get(name)) {
            Some(own) if own.excluded_kinds.iter().any(|excluded| excluded == kind) => {
                own.excluded_kind_adapter.as_ref()
            }
            _ => self.adapter_for(agent),
        }
    }

    /// How often one sender may wake an agent in an hour. Where a source and the agent both say, the lower holds.
    pub fn wake_rate_for(&self, source: Option<&str>, agent: Option<&AgentName>) -> u32 {
        let of_source = source.and_then(|name| self.sources.get(name)?.wake_rate);
        of_source.into_iter().chain(self.agent(agent).wake_rate).min().unwrap_or(self.wake_rate)
    }

    /// The files that sources and webhooks read their secrets from.
    pub fn secret_files(&self) -> impl Iterator<Item = &UserPath> {
        let adapters = self.agents.values().map(|agent| &agent.wake_adapter).chain([&self.wake_adapter]);
        let of_adapters = adapters.flat_map(|adapter| match adapter {
            Some(Adapter::Webhook(hook)) => [&hook.url_file, &hook.secret_file],
            _ => [&None; 2],
        });
        of_adapters.flatten().chain(self.sources.values().flat_map(|source| &source.secret_file))
    }

    pub fn hook_timeout(&self) -> Duration {
        Duration::from_secs_f64(self.hook_timeout_s)
    }

    /// The longest that sent files stay on offer, and how long they stay once the addressee has them.
    pub fn offer_lifetimes(&self) -> (Duration, Duration) {
        let set = self.outbox_ttl_hours.map(|hours| Duration::from_secs_f64(hours * 3600.0));
        (self.outbox_give_up.0.max(set.unwrap_or_default()), set.unwrap_or(Duration::from_hours(24)))
    }

    /// The wait after an adapter's `failures`th failure in a row.
    pub fn wake_backoff(&self, failures: u32) -> Duration {
        Duration::from_secs_f64(self.wake_backoff_s) * 2u32.pow(failures.clamp(1, 16) - 1)
    }
}

/// Reads a map, and refuses two spellings of one key, such as `tag:ci` and `Tag:CI`.
fn distinct_keys<'de, D, K, V>(deserializer: D) -> Result<IndexMap<K, V>, D::Error>
where
    D: Deserializer<'de>,
    K: Deserialize<'de> + Eq + Hash + fmt::Display,
    V: Deserialize<'de>,
{
    struct Entries<K, V>(PhantomData<(K, V)>);

    impl<'de, K: Deserialize<'de> + Eq + Hash + fmt::Display, V: Deserialize<'de>> de::Visitor<'de>
        for Entries<K, V>
    {
        type Value = IndexMap<K, V>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("an object")
        }

        fn visit_map<A: de::MapAccess<'de>>(self, mut entries: A) -> Result<Self::Value, A::Error> {
            let mut map = IndexMap::new();
            while let Some((key, value)) = entries.next_entry::<K, V>()? {
                if map.contains_key(&key) {
                    return Err(de::Error::custom(format!("'{key}' is given twice, in two spellings")));
                }
                map.insert(key, value);
            }
            Ok(map)
        }
    }

    deserializer.deserialize_map(Entries(PhantomData))
}
