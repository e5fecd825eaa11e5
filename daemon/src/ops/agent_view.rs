//! The limits on a model that acts as one agent: whose mail it sees, and which files it may send.

use std::path::{Path, PathBuf};

use tailpost_config::AgentName;
use tailpost_mailbox::inbox::Message;
use tailpost_mailbox::{Code, Result};

use crate::App;

impl App {
    /// A message, if it is this agent's.
    pub fn own_message(&self, agent: &AgentName, id: &str) -> Result<Message> {
        let message = self.message(id).ok().filter(|message| message.to.agent.as_ref() == Some(agent));
        message.ok_or_else(|| {
            Code::NotFound
                .because(format!("@{agent} has no one message with the id '{id}'"))
                .hint("the result of a request has an id of its own, which request_status gives")
        })
    }

    /// Fails if what the agent writes must not leave it.
    pub fn require_replies(&self, agent: Option<&AgentName>) -> Result<()> {
        match agent.filter(|_| !self.config().agent(agent).allow_replies) {
            Some(agent) => Err(Code::RepliesDisabled
                .because(format!("@{agent} has allow_replies off, so it only reads"))
                .hint("only the machine's owner can change that, in the config")),
            None => Ok(()),
        }
    }

    /// The real paths of files and folders that an agent may attach: under `workdir` or its `file_roots`, and neither ours nor a secret.
    pub fn attachable(&self, agent: &AgentName, workdir: &Path, paths: &[PathBuf]) -> Result<Vec<PathBuf>> {
        let config = self.config();
        let configured = config
            .agent(Some(agent))
            .file_roots
            .iter()
            .map(|root| root.resolve(self.home.path()))
            .collect::<Vec<_>>();
        let roots: Vec<_> = configured
            .iter()
            .map(PathBuf::as_path)
            .chain([workdir])
            .filter_map(|root| root.canonicalize().ok())
            .collect();
        let secrets = config.secret_files().map(|path| path.resolve(self.home.path()));
        let ours: Vec<_> = secrets
            .chain([self.home.path().into(), self.home.config()])
            .filter_map(|path| path.canonicalize().ok())
            .collect();
        let check = |path: &PathBuf| {
            let real = workdir.join(path).canonicalize().ok();
            let is_allowed = |real: &PathBuf| {
                roots.iter().any(|root| real.starts_with(root))
                    && !ours.iter().any(|own| real.starts_with(own))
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
                    .because(format!(
                        "{} has a secret, or files of tailpost's own, inside it",
                        path.display()
                    ))
                    .hint("attach the files or folders below it that you need"));
            }
            Ok(real)
        };
        paths.iter().map(check).collect()
    }
}
