//! Who may do what. Every operation asks here, and no door decides any of it.

use std::path::{Path, PathBuf};

use tailpost_config::AgentName;
use tailpost_protocol::request::{Direction, Request};
use tailpost_protocol::work::State;
use tailpost_protocol::{Code, Hint, Result};
use tailpost_store::Mailbox;
use tailpost_store::inbox::Message;
use tailpost_store::mailbox::lock;

use super::Actor;
use crate::{Api, clock};

impl Api {
    fn agent(&self) -> Option<&AgentName> {
        match &self.actor {
            Actor::Operator { .. } => None,
            Actor::Agent { name, .. } => Some(name),
        }
    }

    pub(super) fn require_operator(&self) -> Result<()> {
        match self.agent() {
            Some(name) => {
                Err(Code::Forbidden
                    .because(format!("only this machine's owner may do that, and not @{name}")))
            }
            None => Ok(()),
        }
    }

    /// The agent that an operation is about. An agent can name only itself.
    pub(super) fn agent_for(&self, named: Option<AgentName>) -> Result<Option<AgentName>> {
        match (self.agent(), named) {
            (Some(own), Some(other)) if *own != other => {
                Err(Code::Forbidden.because(format!("@{own} may not act as @{other}")))
            }
            (Some(own), _) => Ok(Some(own.clone())),
            (None, named) => Ok(named),
        }
    }

    /// A received message that the actor may see.
    pub(super) fn message(&self, id: &str) -> Result<Message> {
        let found = self.here.read(|db| db.find_message(id));
        let Some(agent) = self.agent() else { return found };
        found.ok().filter(|message| message.to.agent.as_ref() == Some(agent)).ok_or_else(|| {
            Code::NotFound
                .because(format!("@{agent} has no one message with the id '{id}'"))
                .hint(Hint::UseResultId(None))
        })
    }

    /// A request that the actor may see: for an agent, one that was put to it, or else one that it has made.
    pub(super) fn request_of(&self, id: &str, direction: Option<Direction>) -> Result<Request> {
        let Some(agent) = self.agent() else { return self.here.read(|db| db.find_request(id, direction)) };
        if direction != Some(Direction::Outgoing)
            && let Ok(message) = self.message(id)
        {
            return self.here.read(|db| db.find_request(message.id().as_str(), Some(Direction::Incoming)));
        }
        self.here.read(|db| {
            let request = db.find_request(id, direction)?;
            let asker = db.entry(&request.id)?.and_then(|entry| entry.envelope.from_agent);
            if request.direction == Direction::Outgoing && asker.as_deref() == Some(agent.as_str()) {
                return Ok(request);
            }
            Err(Code::NotFound.because(format!("@{agent} has no request with the id '{id}'")))
        })
    }

    /// A message to act on, with the token that was given, or else this session's while that holds the claim.
    pub(super) async fn held(&self, id: &str, given: Option<String>) -> Result<(Message, Option<String>)> {
        let message = self.message(id)?;
        let holds = |token: &String| message.work.as_ref().is_some_and(|work| work.holds(token));
        let token = given.or_else(|| lock(&self.tokens).get(message.id()).cloned().filter(holds));
        if token.is_some() || message.state != State::Claimed {
            return Ok((message, token));
        }
        // The claim may have lapsed with no daemon to notice. Its own holder is never judged by that.
        clock::catch_up_if_able(&self.here).await;
        Ok((self.message(id)?, None))
    }

    /// The paths, if the actor may send them.
    pub(super) fn files(&self, paths: Vec<PathBuf>) -> Result<Vec<PathBuf>> {
        match &self.actor {
            Actor::Operator { .. } => Ok(paths),
            Actor::Agent { name, workdir } => attachable(&self.here, name, workdir, &paths),
        }
    }

    /// Fails if what the agent writes must not leave it.
    pub(super) fn require_replies(&self, agent: Option<&AgentName>) -> Result<()> {
        match agent.filter(|_| !self.here.config().agent(agent).allow_replies) {
            Some(agent) => Err(Code::RepliesDisabled
                .because(format!("@{agent} has allow_replies off, so it only reads"))
                .hint("only the machine's owner can change that, in the config")),
            None => Ok(()),
        }
    }

    /// The agent that the actor is, or is running for.
    pub(super) fn run_agent(&self) -> Option<&AgentName> {
        match &self.actor {
            Actor::Operator { run_agent } => run_agent.as_ref(),
            Actor::Agent { name, .. } => Some(name),
        }
    }

    /// In whose name a message goes out, unless that is the `self_agent`. An agent that only reads sends nothing:
    /// not in its own name, and not from its run in another's.
    pub(super) fn sender(&self, named: Option<AgentName>) -> Result<Option<AgentName>> {
        self.require_replies(self.run_agent())?;
        let sender = self.agent_for(named)?.or_else(|| self.run_agent().cloned());
        match &sender {
            Some(agent) => self.require_replies(Some(agent))?,
            None => self.require_replies(self.here.config().self_agent.as_ref()).map_err(|off| {
                off.owner_hint("it is this machine's self_agent; a person writes with `--as operator`")
            })?,
        }
        Ok(sender)
    }
}

/// The real paths of files and folders that an agent may attach: under `workdir` or its `file_roots`, and neither ours nor a secret.
fn attachable(
    mailbox: &Mailbox,
    agent: &AgentName,
    workdir: &Path,
    paths: &[PathBuf],
) -> Result<Vec<PathBuf>> {
    let config = mailbox.config();
    let configured = config
        .agent(Some(agent))
        .file_roots
        .iter()
        .map(|root| root.resolve(mailbox.home.path()))
        .collect::<Vec<_>>();
    let roots: Vec<_> = configured
        .iter()
        .map(PathBuf::as_path)
        .chain([workdir])
        .filter_map(|root| root.canonicalize().ok())
        .collect();
    let secrets = config.secret_files().map(|path| path.resolve(mailbox.home.path()));
    let ours: Vec<_> = secrets
        .chain([mailbox.home.path().into(), mailbox.home.config()])
        .filter_map(|path| path.canonicalize().ok())
        .collect();
    let check = |path: &PathBuf| {
        let real = workdir.join(path).canonicalize().ok();
        let is_allowed = |real: &PathBuf| {
            roots.iter().any(|root| real.starts_with(root)) && !ours.iter().any(|own| real.starts_with(own))
        };
        let real = real.filter(is_allowed).ok_or_else(|| {
                Code::BadFile.because(format!(
                    "{} is missing, is outside the working directory and @{agent}'s file_roots, or is a secret or one of tailpost's own",
                    path.display()
                ))
            })?;
        // No symlink in a folder is followed, so only what really lies below it can leave with it.
        if ours.iter().any(|own| own.starts_with(&real)) {
            return Err(Code::BadFile
                .because(format!("{} has a secret, or files of tailpost's own, inside it", path.display()))
                .hint("attach the files or folders below it that you need"));
        }
        Ok(real)
    };
    paths.iter().map(check).collect()
}
