//! How an agent is woken, as the config describes it.

use std::fmt;
use std::path::{Path, PathBuf};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A path. A leading `~` is the user's home directory, and a relative path starts in tailpost's home.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct UserPath(pub String);

impl UserPath {
    pub fn resolve(&self, home: &Path) -> PathBuf {
        match (Path::new(&self.0).strip_prefix("~"), std::env::home_dir()) {
            (Ok(rest), Some(user_home)) => user_home.join(rest),
            _ => home.join(&self.0),
        }
    }
}

/// Where a secret is read from, each time that it is needed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Secret<'a> {
    Env(&'a str),
    File(&'a UserPath),
}

impl<'a> Secret<'a> {
    fn either(env: Option<&'a String>, file: Option<&'a UserPath>) -> Option<Self> {
        env.map(|name| Self::Env(name)).or(file.map(Self::File))
    }
}

/// People paste the secret itself where its variable's name belongs, so the text is not repeated.
pub(crate) const NOT_A_VARIABLE: &str =
    "an _env key takes a variable's name (letters, digits and _), not its value";

pub(crate) fn is_variable(name: &str) -> bool {
    !name.is_empty() && name.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_')
}

impl fmt::Display for Secret<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Env(name) => write!(f, "${name}"),
            Self::File(path) => f.write_str(&path.0),
        }
    }
}

/// What runs when a message may wake an agent `now`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::IntoStaticStr)]
#[serde(tag = "type", rename_all = "kebab-case", deny_unknown_fields)]
#[strum(serialize_all = "kebab-case")]
pub enum Adapter {
    /// Runs a program, with no shell.
    Exec {
        /// The program and its arguments. The record's path is added as the last one.
        argv: Vec<String>,
    },
    /// Posts a short notice to a URL.
    Webhook(Webhook),
    /// Queues a marker into one Codex thread.
    Codex(CodexBridge),
    /// Wakes an open Claude Code session, or launches one.
    Claude(ClaudeBridge),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CodexBridge {
    /// The thread's UUID.
    pub thread_id: String,
    /// The app-server, as unix://PATH. Default: the daemon that Codex's sessions share.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub remote: Option<String>,
    /// Codex's own folder. Default: ~/.codex.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub codex_home: Option<UserPath>,
    /// The program. Default: codex, from PATH.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub codex_path: Option<UserPath>,
}

impl CodexBridge {
    pub fn socket(&self) -> Option<&Path> {
        self.remote.as_ref()?.strip_prefix("unix://").map(Path::new)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ClaudeBridge {
    /// The program.
    pub claude_path: UserPath,
    /// Where launched sessions run.
    pub workdir: UserPath,
    /// The most sessions that are launched in an hour.
    #[serde(default = "usual_launches")]
    pub launches_per_hour: u32,
}

fn usual_launches() -> u32 {
    20
}

impl ClaudeBridge {
    pub fn new(claude_path: UserPath, workdir: UserPath) -> Self {
        Self { claude_path, workdir, launches_per_hour: usual_launches() }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Webhook {
    /// The variable that holds the URL.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub url_env: Option<String>,
    /// The owner-only file that holds the URL.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub url_file: Option<UserPath>,
    /// The variable that holds the key.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret_env: Option<String>,
    /// The owner-only file that holds the key.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret_file: Option<UserPath>,
    /// The header that carries the key. Default: Authorization.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub header: Option<String>,
    /// The word before the key. Default: Bearer. Empty sends the bare key.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scheme: Option<String>,
}

impl Webhook {
    pub fn url(&self) -> Option<Secret<'_>> {
        Secret::either(self.url_env.as_ref(), self.url_file.as_ref())
    }

    pub fn secret(&self) -> Option<Secret<'_>> {
        Secret::either(self.secret_env.as_ref(), self.secret_file.as_ref())
    }
}

impl Adapter {
    pub fn kind(&self) -> &'static str {
        self.into()
    }

    /// What is wrong with it that its JSON types cannot say.
    pub(crate) fn fault(&self) -> Option<&'static str> {
        match self {
            Self::Exec { argv } => {
                argv.first().is_none_or(String::is_empty).then_some("argv must name a program")
            }
            Self::Codex(bridge)
                if bridge.remote.is_some() && !bridge.socket().is_some_and(Path::is_absolute) =>
            {
                Some("remote is unix:// and an absolute path")
            }
            Self::Codex(CodexBridge { thread_id: id, .. }) => {
                let is_uuid = id.split('-').map(str::len).eq([8, 4, 4, 4, 12])
                    && id.bytes().all(|b| b == b'-' || b.is_ascii_hexdigit());
                (!is_uuid).then_some("thread_id must be a UUID")
            }
            Self::Claude(_) => None,
            Self::Webhook(hook) if hook.url_env.is_some() == hook.url_file.is_some() => {
                Some("a webhook needs exactly one of url_env and url_file")
            }
            Self::Webhook(hook)
                if !hook.url_env.iter().chain(&hook.secret_env).all(|name| is_variable(name)) =>
            {
                Some(NOT_A_VARIABLE)
            }
            Self::Webhook(hook) => (hook.secret_env.is_some() && hook.secret_file.is_some())
                .then_some("a webhook takes secret_env or secret_file, not both"),
        }
    }
}

impl fmt::Display for Adapter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exec { argv } => write!(f, "exec {}", argv.join(" ")),
            Self::Codex(bridge) => write!(f, "the Codex thread {}", bridge.thread_id),
            Self::Claude(bridge) => write!(f, "Claude Code in {}", bridge.workdir.0),
            Self::Webhook(hook) => {
                f.write_str("webhook")?;
                hook.url().map_or(Ok(()), |url| write!(f, " to the URL in {url}"))
            }
        }
    }
}
