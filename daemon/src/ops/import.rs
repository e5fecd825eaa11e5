//! `import`: brings over a Yobiru home, and only reads it.

use std::path::Path;

use serde::Serialize;
use serde_json::Value;
use tailpost_config::access::{self, Refused};
use tailpost_config::wake::PeerCap;
use tailpost_config::{Config, Host, Membership, NodeId, Principal, Rule, WakeLevel};
use tailpost_mailbox::files::{Attached, Snapped, new_token};
use tailpost_mailbox::home::{Keep, make_dir, private, replace_file, sync_dir};
use tailpost_mailbox::import::{Ledger, OldRecord, OldRequest};
use tailpost_mailbox::inbox::Message;
use tailpost_mailbox::outbox::Target;
use tailpost_mailbox::{Code, MessageId, Result};
use tailpost_tailnet::Netmap;

use crate::App;
use crate::files::snapshot_file;

#[derive(Debug, Default, Serialize)]
pub struct Imported {
    pub messages: u32,
    pub requests: u32,
    pub unsent_responses: u32,
    pub files: u32,
    /// What became of the config.
    pub translated: Vec<String>,
    /// Peers that have written here, and that the rules would now refuse or wake less.
    pub stricter: Vec<String>,
    /// What was left behind, and why. A later run tries these again.
    pub skipped: Vec<String>,
}

struct Import<'a> {
    app: &'a App,
    folder: &'a Path,
    netmap: Netmap,
    /// Each with the highest wake level that Yobiru gave it.
    peers: Vec<(Principal, WakeLevel)>,
    done: Imported,
}

impl App {
    /// A second run adds only what is new.
    pub async fn import(&self, folder: &Path) -> Result<Imported> {
        let is_home = ["inbox", "config.json", "requests"].iter().any(|name| folder.join(name).exists());
        if !is_home || folder.join("state/tailpost.db").exists() {
            return Err(Code::NotFound
                .because(format!("{} is not a Yobiru home", folder.display()))
                .hint("that is usually ~/.tailmsg"));
        }
        let had_config = self.home.config().exists();
        // The config comes first, since it may say where tailscaled is.
        let translated = self.import_config(folder)?;
        let done = Imported { translated, ..Imported::default() };
        // Yobiru knew most peers only by name, and mail must be stored under the node that it came from.
        let netmap = self.last_netmap().await;
        if netmap.is_err() && !had_config {
            if_there(fs_err::remove_file(self.home.config()))?;
            self.reload_config();
        }
        let netmap = netmap?;
        let mut import = Import { app: self, folder, netmap, peers: Vec::new(), done };
        import.inbox().await?;
        import.ledger().await?;
        import.offers().await?;
        let config = self.config();
        import.done.stricter =
            import.peers.iter().filter_map(|(peer, woke)| stricter(&config, peer, *woke)).collect();
        Ok(import.done)
    }

    fn import_config(&self, folder: &Path) -> Result<Vec<String>> {
        let Some(text) = if_there(fs_err::read(folder.join("config.json")))? else { return Ok(Vec::new()) };
        let bad = |error: &dyn std::fmt::Display| {
            Code::BadConfig.because(format!("Yobiru's config.json cannot be brought over: {error}"))
        };
        let (new, mut notes) =
            tailpost_config::yobiru::translate(serde_json::from_slice(&text).map_err(|error| bad(&error))?);
        let text = format!("{new:#}\n");
        let config = Config::parse(&text).map_err(|error| {
            bad(&error).hint("nothing was imported; correct that key in a copy of the folder")
        })?;
        if !self.home.config().exists() {
            self.install_config(&text)?;
            notes.push(format!("the config is now {}", self.home.config().display()));
        } else if config != *self.config() {
            let aside = self.home.path().join("config.imported.json");
            replace_file(&aside, text.as_bytes(), Keep::Durably)?;
            notes.push(format!(
                "this home has a config, so Yobiru's is in {} for you to merge",
                aside.display()
            ));
        }
        Ok(notes)
    }
}

/// What a peer has lost, and how to give it back. One that `deny` names is meant to be refused.
fn stricter(config: &Config, peer: &Principal, woke: WakeLevel) -> Option<String> {
    let (name, rule, cap) = (peer.name(), Rule::granting(peer), PeerCap::of(config, peer));
    match access::admit(config, peer) {
        Err(Refused::Denied(_)) => None,
        Err(_) => Some(format!("{name}: now refused; `tailpost policy set --allow '{rule}'` admits it")),
        Ok(_) => (cap.max < woke).then(|| {
            format!(
                "{name}: now capped at {}; `tailpost wake-config --peer-max '{rule}={woke}'` lifts that",
                cap.max
            )
        }),
    }
}

fn if_there<T>(read: std::io::Result<T>) -> Result<Option<T>> {
    match read {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(None),
        read => Ok(Some(read?)),
    }
}

fn entries(folder: &Path) -> Result<Vec<std::path::PathBuf>> {
    if_there(fs_err::read_dir(folder))?.into_iter().flatten().map(|entry| Ok(entry?.path())).collect()
}

/// Copies a file unless the copy exists. Gives whether it did.
fn copy_new(from: &Path, to: &Path) -> Result<bool> {
    let (Some(folder), true) = (to.parent(), from.is_file() && !to.exists()) else { return Ok(false) };
    make_dir(folder)?;
    let scratch = folder.join(format!(".{}", new_token()));
    let mut copy = private().open(&scratch)?;
    std::io::copy(&mut fs_err::File::open(from)?, &mut copy)?;
    copy.sync_data().and_then(|()| fs_err::rename(&scratch, to)).and_then(|()| sync_dir(folder))?;
    Ok(true)
}

impl Import<'_> {
    fn note<T>(&mut self, what: impl std::fmt::Display, result: Result<T>) -> Result<Option<T>> {
        match result {
            Err(error) if error.code == Code::DiskFull => Err(error),
            result => Ok(result.inspect_err(|error| self.done.skipped.push(format!("{what}: {error}"))).ok()),
        }
    }

    /// Yobiru knew most peers only by name. The node that has the name now stands in for it.
    fn node_named(&self, name: &str) -> Result<NodeId> {
        let host: Host = name.parse()?;
        let found = self.netmap.peers.iter().find(|node| node.is(&host)).map(|node| node.id.clone());
        match host {
            Host::Node(id) => Ok(id),
            _ => found.ok_or_else(|| {
                Code::UnknownPeer
                    .because(format!("Tailscale does not know {name}; import again when it does"))
            }),
        }
    }

    fn principal(&mut self, record: &OldRecord) -> Principal {
        let (old, own_name) = (&record.received.peer, record.receiver());
        let dns_name = old
            .dns_name
            .clone()
            .unwrap_or_else(|| if old.node.starts_with("node:") { String::new() } else { old.node.clone() });
        let suffix = |name: &str| name.split_once('.').map(|(_, suffix)| suffix.to_owned());
        let membership = match () {
            () if dns_name.is_empty() => Membership::Guest,
            () if dns_name == own_name => Membership::ThisNode,
            () if suffix(&own_name).is_none_or(|own| Some(own) == suffix(&dns_name)) => Membership::Member,
            () => Membership::SharedIn,
        };
        // With no id to be had, the message is kept all the same, under one that no node has.
        let id = old
            .stable_id
            .clone()
            .or_else(|| self.node_named(&old.node).ok())
            .unwrap_or_else(|| NodeId(format!("unknown {}", old.node)));
        let peer = Principal {
            id,
            dns_name,
            ip: old.ip,
            membership,
            user: old.user.clone().unwrap_or_default(),
            tags: old.tags.clone(),
            caps: Vec::new(),
        };
        let woke = record.received.wake.as_ref().map_or(WakeLevel::None, |wake| wake.effective);
        match self.peers.iter_mut().find(|(other, _)| other.id == peer.id) {
            Some(known) => *known = (peer.clone(), woke.max(known.1)),
            None => self.peers.push((peer.clone(), woke)),
        }
        peer
    }

    async fn inbox(&mut self) -> Result<()> {
        let read = |path: &Path| OldRecord::parse(&fs_err::read_to_string(path)?);
        let mut order = Vec::new();
        for path in entries(&self.folder.join("inbox"))?
            .into_iter()
            .filter(|path| path.extension().is_some_and(|e| e == "json"))
        {
            order.extend(self.note(path.display(), read(&path))?.map(|record| (record.received.at, path)));
        }
        order.sort();
        for (_, path) in order {
            let stored = async { self.message(read(&path)?).await }.await;
            self.note(path.display(), stored)?;
        }
        Ok(())
    }

    async fn message(&mut self, record: OldRecord) -> Result<()> {
        let peer = self.principal(&record);
        let (message, is_new) =
            self.app.change(move |tx, config, _| tx.import_message(config, &record, peer.clone())).await?;
        self.done.messages += u32::from(is_new);
        self.received_files(&message).await
    }

    async fn received_files(&mut self, message: &Message) -> Result<()> {
        let (envelope, id) = (&message.envelope, message.id().as_str());
        let old_names = envelope.offered().iter().map(|file| (file.name.as_deref().unwrap_or(&file.url), ""));
        let old_names =
            old_names.chain(envelope.uploads().iter().map(|file| (file.name.as_str(), file.token.as_str())));
        let mut all = true;
        for (file, (name, token)) in envelope.attachments().iter().zip(old_names) {
            let to = self.app.home.message_dir(message.id()).join("files").join(&file.name);
            let fetched = self
                .folder
                .join("inbox")
                .join(id)
                .join("files")
                .join(tailpost_mailbox::files::wire_name(name));
            for from in [fetched, self.folder.join("requests/uploads").join(id).join(token)] {
                self.done.files += u32::from(copy_new(&from, &to)?);
            }
            all &= to.exists();
        }
        if all && !message.files_fetched {
            self.app.fetch(message, &|_| {}).await?;
        }
        Ok(())
    }

    async fn ledger(&mut self) -> Result<()> {
        let Some(ledger) = Ledger::read(&self.folder.join("requests/ledger.sqlite3"), &self.app.home)? else {
            return Ok(());
        };
        for request in ledger.requests {
            let what = format!("the request {}", request.id);
            let stored = self.request(request).await;
            self.note(what, stored)?;
        }
        Ok(())
    }

    async fn request(&mut self, request: OldRequest) -> Result<()> {
        if let Some(record) = request.record.as_deref().filter(|_| request.incoming) {
            // Yobiru may have stopped between its ledger and its inbox file.
            self.message(OldRecord::parse(record)?).await?;
        }
        let pinned = request.record.as_deref().and_then(|record| serde_json::from_str::<Value>(record).ok());
        let pinned = pinned.and_then(|record| {
            record["peer_identity"]
                .as_str()
                .or(record["peer_identity"]["stable_id"].as_str())
                .map(str::to_owned)
        });
        let peer = match (request.incoming, pinned) {
            (true, _) => None,
            (false, Some(id)) if !id.starts_with("node:") => Some(NodeId(id)),
            (false, stable) => Some(self.node_named(stable.as_ref().unwrap_or(&request.peer))?),
        };
        let (id, inputs) = (request.id.clone(), request.unsent_uploads()?);
        let sources: Vec<_> = inputs
            .iter()
            .map(|(token, _)| self.folder.join("requests/sending").join(id.as_str()).join(token))
            .collect();
        if let Some(peer) = peer.as_ref().filter(|_| !inputs.is_empty()) {
            self.offer(
                &id,
                peer,
                new_token(),
                inputs.into_iter().map(|(_, file)| file).zip(sources).collect(),
                None,
            )
            .await?;
        }
        let responses = request.responses_received();
        let added = self
            .app
            .change(move |tx, config, now| tx.import_request(config, &request, peer.clone(), now))
            .await?;
        self.done.requests += u32::from(added.is_some());
        self.done.unsent_responses += added.unwrap_or(0);
        for id in responses {
            if let Some(response) = self.app.read(|db| db.message(&id))? {
                self.received_files(&response).await?;
            }
        }
        Ok(())
    }

    /// Files that Yobiru still offers keep their URLs.
    async fn offers(&mut self) -> Result<()> {
        for folder in entries(&self.folder.join("outbox"))? {
            let stored = async {
                let meta: Value = serde_json::from_slice(&fs_err::read(folder.join("meta.json"))?)?;
                let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
                let expires = meta["expires"]
                    .as_str()
                    .filter(|_| meta["persistent_request"].is_null())
                    .map(str::parse)
                    .transpose()?;
                let file = |(name, item): (&String, &Value)| {
                    let file = Snapped {
                        name: name.clone(),
                        size: item["size"].as_u64().unwrap_or(0),
                        sha256: text(&item["sha256"]),
                        mime: text(&item["mime"]),
                    };
                    (file, folder.join("files").join(tailpost_mailbox::files::wire_name(name)))
                };
                let files = meta["files"].as_object().into_iter().flatten().map(file).collect();
                if expires.is_none_or(|at| at > tailpost_config::Time::now()) {
                    let token = folder.file_name().unwrap_or_default().to_string_lossy().into();
                    self.offer(
                        &text(&meta["id"]).parse()?,
                        &self.node_named(&text(&meta["to"]))?,
                        token,
                        files,
                        expires,
                    )
                    .await?;
                }
                Ok(())
            };
            let stored = stored.await;
            self.note(folder.display(), stored)?;
        }
        Ok(())
    }

    async fn offer(
        &mut self,
        id: &MessageId,
        to: &NodeId,
        token: String,
        files: Vec<(Snapped, std::path::PathBuf)>,
        expires: Option<tailpost_config::Time>,
    ) -> Result<()> {
        if self.app.read(|db| db.offer_of(id))?.is_some() {
            return Ok(());
        }
        let snapshot = new_token();
        for (index, (_, source)) in files.iter().enumerate() {
            if !copy_new(source, &snapshot_file(&self.app.home, &snapshot, index))? {
                return Err(Code::NotFound.because(format!("{} is missing", source.display())));
            }
            self.done.files += 1;
        }
        let attached = Attached {
            snapshot,
            token,
            files: files.into_iter().map(|(file, _)| file).collect(),
            ttl: std::time::Duration::ZERO,
            linger: None,
        };
        let (id, target) = (id.clone(), Target::Node(to.clone()));
        self.app.write(move |tx| tx.import_offer(&id, &target, &attached, expires)).await
    }
}
