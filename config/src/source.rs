//! The keys of `sources.NAME`: where work comes from outside the tailnet.

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};

use crate::adapter::{NOT_A_VARIABLE, is_variable};
use crate::{AgentName, Dest, Invalid, Rule, Secret, UserPath};

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::Display, strum::EnumString,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum SourceKind {
    Github,
    Gitea,
    Forgejo,
    Cairn,
    /// Any program that posts {key, title, payload}.
    #[serde(alias = "json")]
    Generic,
    Telegram,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Source {
    #[serde(rename = "type")]
    pub kind: SourceKind,
    /// The owner-only file with the webhook's secret, or the bot's token. Two may be listed during a rotation.
    #[serde(default, deserialize_with = "one_or_many", skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "OneOrMany<UserPath>")]
    pub secret_file: Vec<UserPath>,
    /// The same, as a variable of the daemon's.
    #[serde(default, deserialize_with = "one_or_many", skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "OneOrMany<String>")]
    pub secret_env: Vec<String>,
    /// The logins, or for Telegram the user ids, whose events are routed. Anyone else's are quarantined. "*" is
    /// everyone.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub authors: Vec<String>,
    /// Logins that are agents, each with its address. An agent's own events are not routed back to it.
    #[serde(default, skip_serializing_if = "IndexMap::is_empty")]
    pub accounts: IndexMap<String, Dest>,
    /// For a generic source: the peers that may post without a secret.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub allow: Vec<Rule>,
    /// For Cairn: the only server that bodies are fetched from. For Telegram: a Bot API server of your own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub server: Option<String>,
    /// For Cairn: the tags that exist, such as "lane:m". Any other with a listed prefix is quarantined.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tags: Vec<String>,
    /// For Telegram: the one chat that is forwarded. Write to the bot, and it tells you the id.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub chat_id: Option<i64>,
    /// For Telegram: the one agent that may write to the chat.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub agent: Option<AgentName>,
    /// Replaces `wake_rate` for this source.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub wake_rate: Option<u32>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "a string, or a list of strings")]
#[schemars(inline)]
enum OneOrMany<T> {
    One(T),
    Many(Vec<T>),
}

fn one_or_many<'de, D: Deserializer<'de>, T: Deserialize<'de>>(value: D) -> Result<Vec<T>, D::Error> {
    Ok(match OneOrMany::deserialize(value)? {
        OneOrMany::One(only) => vec![only],
        OneOrMany::Many(all) => all,
    })
}

impl SourceKind {
    /// The logins in what someone has typed, which may be a list, in quotes, or with `@` before each.
    pub fn logins(self, typed: &str) -> Result<Vec<String>, Invalid> {
        let logins: Vec<String> = typed
            .split(|c: char| c == ',' || c == ';' || (c.is_whitespace() && self != Self::Cairn))
            .map(|word| word.trim().trim_matches(['"', '\'', '“', '”', '‘', '’']).trim_start_matches('@'))
            .filter(|login| !login.is_empty())
            .map(Into::into)
            .collect();
        if !logins.is_empty() && logins.iter().all(|login| login == "*" || self.could_have(login)) {
            return Ok(logins);
        }
        let wanted = match self {
            Self::Telegram => "a Telegram user's id, which is a number; `tailpost events show` gives it",
            _ => "a login: give it as the service shows it, with no address or pattern",
        };
        Err(Invalid::new(format!("'{typed}' is not {wanted}")))
    }

    fn could_have(self, login: &str) -> bool {
        match self {
            Self::Telegram => login.parse::<i64>().is_ok(),
            // Cairn's actors come from its identity provider, and may be e-mail addresses.
            Self::Cairn | Self::Generic => !login.contains('*'),
            Self::Github | Self::Gitea | Self::Forgejo => {
                login.chars().all(|c| c.is_ascii_alphanumeric() || "-_.[]".contains(c))
            }
        }
    }
}

impl Source {
    pub fn secrets(&self) -> impl Iterator<Item = Secret<'_>> {
        self.secret_file.iter().map(Secret::File).chain(self.secret_env.iter().map(|name| Secret::Env(name)))
    }

    /// Whether its secret vouches only for the service, and not for whoever wrote there.
    fn needs_authors(&self) -> bool {
        !matches!(self.kind, SourceKind::Generic | SourceKind::Telegram)
    }

    /// Whether it takes the word of whoever has this login.
    pub fn trusts(&self, login: &str) -> bool {
        self.authors.is_empty() || self.authors.iter().any(|it| it == "*" || it.eq_ignore_ascii_case(login))
    }

    /// A Telegram group with no `authors`. Only a group's id is negative.
    pub fn is_open_group(&self) -> bool {
        self.chat_id.is_some_and(|chat| chat < 0) && self.authors.is_empty()
    }

    pub(crate) fn fault(&self) -> Option<&'static str> {
        let is = |kind| self.kind == kind;
        let is_web = |url: &String| url.starts_with("https://") || url.starts_with("http://");
        [
            (
                self.secrets().count() == 0 && self.allow.is_empty(),
                "it needs secret_file or secret_env: no source is unauthenticated",
            ),
            (!self.secret_env.iter().all(|name| is_variable(name)), NOT_A_VARIABLE),
            (self.secrets().count() > 2, "at most two secrets are valid at once"),
            (
                self.needs_authors() && self.authors.is_empty(),
                "it needs authors: a valid signature does not vouch for who wrote",
            ),
            (is(SourceKind::Generic) && !self.authors.is_empty(), "a generic source has no authors"),
            (!self.allow.is_empty() && !is(SourceKind::Generic), "allow is for a generic source"),
            (is(SourceKind::Cairn) && self.server.is_none(), "it needs server, the URL of your Cairn"),
            (!self.server.iter().all(is_web), "server must start with https:// or http://"),
            (
                !is(SourceKind::Telegram) && (self.chat_id.is_some() || self.agent.is_some()),
                "chat_id and agent are for Telegram",
            ),
        ]
        .into_iter()
        .find_map(|(holds, fault)| holds.then_some(fault))
    }
}
