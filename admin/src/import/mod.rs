//! `import`: brings over a Yobiru home, and only reads it.

mod settings;

use std::collections::HashMap;
use std::path::Path;

use serde::Serialize;
use serde_json::Value;
use tailpost_config::access::{self, Refused};
use tailpost_config::wake::PeerCap;
use tailpost_config::{Config, Holder, Host, Membership, NodeId, Principal, Rule, Time, WakeLevel, text};
use tailpost_node::LocalNode;
use tailpost_node::files::{self, snapshot_file};
use tailpost_protocol::envelope::{Attached, Snapped};
use tailpost_protocol::outbox::Target;
use tailpost_protocol::request::Direction;
use tailpost_protocol::{Code, Error, MessageId, Result, new_token};
use tailpost_store::home::{make_dir, private, sync_dir};
use tailpost_store::import::{Change, Ledger, OldRecord, OldRequest};
use tailpost_store::inbox::Message;
use tailpost_tailnet::{Netmap, Node};

/// What a Yobiru home has that is brought over, or that only a running Yobiru needs.
const ACCOUNTED_FOR: [&str; 6] =
    ["inbox", "outbox", "requests", "config.json", "sessions.json", "maintenance.json"];

#[derive(Debug, Default, Serialize)]
pub struct Imported {
    pub messages: u32,
    pub requests: u32,
    pub unsent_responses: u32,
    pub files: u32,
    pub sessions: u32,
    /// Messages and requests of an earlier import that have since changed under Yobiru.
    pub updated: u32,
    /// What became of the config.
    pub translated: Vec<String>,
    /// Peers that have written here, and that the rules would now refuse or wake less.
    pub stricter: Vec<String>,
    /// What has no place here.
    pub left_behind: Vec<String>,
    /// What could not be brought over, and why. A later run tries these again.
    pub skipped: Vec<String>,
}

struct Import<'a> {
    here: &'a LocalNode,
    folder: &'a Path,
    netmap: Netmap,
    /// Each with the highest wake level that Yobiru gave it.
    peers: Vec<(Principal, WakeLevel)>,
    /// Of messages that are still open here. They wait for the ledger, since a request is acked after its result.
    acks: HashMap<MessageId, Time>,
    /// Our id for each one in the records.
    ids: HashMap<NodeId, NodeId>,
    /// The response that made each offer, by its token.
    responses: HashMap<String, MessageId>,
    /// What this run has added or updated, so that nothing counts twice.
    changed: HashMap<MessageId, Change>,
    done: Imported,
}

/// Comes before `home` is opened, which would make it, and write in it.
pub fn check_folder(folder: &Path, home: Option<&Path>) -> Result<()> {
    let is_home = ["inbox", "config.json", "requests"].iter().any(|name| folder.join(name).exists());
    if !is_home || folder.join("state/tailpost.db").exists() {
        return Err(Code::NotFound
            .because(format!("{} is not a Yobiru home", folder.display()))
            .hint("that is usually ~/.tailmsg"));
    }
    if home.is_some_and(|home| home.canonicalize().ok() == folder.canonicalize().ok()) {
        return Err(Code::Usage
            .because("Yobiru's home cannot be tailpost's too")
            .hint("name another folder with --home or TAILPOST_HOME, or name none"));
    }
    Ok(())
}

/// A second run brings only what is new or has changed.
pub async fn import(here: &LocalNode, folder: &Path) -> Result<Imported> {
    check_folder(folder, Some(here.home.path()))?;
    // The config comes first, since it may say where tailscaled is.
    let done = Imported { translated: settings::import_config(here, folder).await?, ..Imported::default() };
    // Yobiru knew most peers only by name, and mail must be stored under the node that it came from.
    let netmap = here.last_netmap().await?;

    let mut import = Import {
        here,
        folder,
        netmap,
        peers: Vec::new(),
        acks: HashMap::new(),
        ids: HashMap::new(),
        responses: HashMap::new(),
        changed: HashMap::new(),
        done,
    };
    import.inbox().await?;
    import.ledger().await?;
    import.later_acks().await?;
    import.offers().await?;
    import.sessions().await?;
    import.name_the_rest()?;
    import.done.updated = import.changed.values().map(|change| u32::from(*change == Change::Updated)).sum();
    let config = here.config();
    import.done.stricter =
        import.peers.iter().filter_map(|(peer, woke)| stricter(&config, peer, *woke)).collect();
    Ok(import.done)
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
            Host::Node(id) => Ok(self.ids.get(&id).cloned().unwrap_or(id)),
            _ => found.ok_or_else(|| {
                Code::UnknownPeer
                    .because(format!("Tailscale does not know {name}; import again when it does"))
            }),
        }
    }

    fn behind(&self, id: &NodeId) -> Option<&Node> {
        self.netmap.peers.iter().find(|node| node.id.unmarked() == id.unmarked())
    }

    /// `None` if the id that Yobiru stored has since passed to another node.
    fn our_id(&self, then: Holder) -> Option<NodeId> {
        let Some(node) = self.behind(&then.id) else { return Some(then.id) };
        let now = node.holder();
        // With no time of registration, only a new name together with a new owner tells another node.
        let is_other = now.created.is_none() && then.changes_in(&now) == 2;
        let is_same = !is_other && now.recognised(std::slice::from_ref(&then), Time::now()).id == then.id;
        is_same.then(|| node.id.clone())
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
        let id = match &old.stable_id {
            Some(id) => self.our_id(Holder {
                id: id.clone(),
                dns_name: dns_name.clone(),
                user: old.user.clone().unwrap_or_default(),
                tags: old.tags.clone(),
                created: None,
                machine: None,
                met_at: Some(record.received.at),
            }),
            None => self.node_named(&old.node).ok(),
        };
        let id = id.unwrap_or_else(|| NodeId(format!("unknown {}", old.node)));
        self.ids.extend(old.stable_id.clone().map(|theirs| (theirs, id.clone())));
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
        let (peer, acked_at) = (self.principal(&record), record.acked_at);
        let (message, change) =
            self.here.change(move |tx, config, _| tx.import_message(config, &record, peer.clone())).await?;
        self.done.messages += u32::from(change == Change::Added);
        self.count(message.id(), change);
        self.acks
            .extend(acked_at.filter(|_| message.acked_at.is_none()).map(|at| (message.id().clone(), at)));
        self.received_files(&message).await
    }

    fn count(&mut self, id: &MessageId, change: Change) {
        if change != Change::Nothing {
            self.changed.entry(id.clone()).or_insert(change);
        }
    }

    async fn later_acks(&mut self) -> Result<()> {
        for (id, at) in std::mem::take(&mut self.acks) {
            let typed = id.to_string();
            let acked = self.here.change(move |tx, config, _| {
                let message = tx.find_message(&typed)?;
                tx.import_ack(config, &message, at)
            });
            if self.note(format!("the ack of {id}"), acked.await)? == Some(true) {
                self.count(&id, Change::Updated);
            }
        }
        Ok(())
    }

    fn name_the_rest(&mut self) -> Result<()> {
        let mut rest = entries(self.folder)?;
        rest.sort();
        for path in rest {
            let why = match path.file_name().unwrap_or_default().to_string_lossy().as_ref() {
                name if ACCOUNTED_FOR.contains(&name) || name.rsplit('.').next() == Some("lock") => continue,
                "codex-bridge.json" => "put ours in its place with `tailpost codex-bridge install --replace`",
                "claude-visible" => "put ours in its place with `tailpost claude-bridge install --replace`",
                _ => "it is not copied, so keep it if an adapter uses it",
            };
            self.done.left_behind.push(format!("{}: {why}", path.display()));
        }
        Ok(())
    }

    async fn received_files(&mut self, message: &Message) -> Result<()> {
        let (envelope, id) = (&message.envelope, message.id().as_str());
        let old_names = envelope.offered().iter().map(|file| (file.name.as_deref().unwrap_or(&file.url), ""));
        let old_names =
            old_names.chain(envelope.uploads().iter().map(|file| (file.name.as_str(), file.token.as_str())));
        let mut all = true;
        for (file, (name, token)) in envelope.attachments().iter().zip(old_names) {
            let to = self.here.home.message_dir(message.id()).join("files").join(&file.name);
            let fetched = self
                .folder
                .join("inbox")
                .join(id)
                .join("files")
                .join(tailpost_protocol::file_names::wire_name(name));
            for from in [fetched, self.folder.join("requests/uploads").join(id).join(token)] {
                self.done.files += u32::from(copy_new(&from, &to)?);
            }
            all &= to.exists();
        }
        if all && !message.files_fetched {
            files::fetch(self.here, message, &|_| {}).await?;
        }
        Ok(())
    }

    async fn ledger(&mut self) -> Result<()> {
        let ledger = Ledger::read(&self.folder.join("requests/ledger.sqlite3"), &self.here.home)?;
        for request in ledger.requests {
            let what = format!("the request {}", request.id);
            let stored = self.request(request).await;
            self.note(what, stored)?;
        }
        for (table, rows) in ledger.other_tables {
            self.done.left_behind.push(match table.as_str() {
                "pull_staging" => {
                    format!(
                        "{} still being uploaded: its asker can resume it",
                        text::count(rows, "pull request")
                    )
                }
                _ => format!(
                    "{} of the ledger's table {table}: tailpost has no such thing",
                    text::count(rows, "row")
                ),
            });
        }
        Ok(())
    }

    async fn request(&mut self, request: OldRequest) -> Result<()> {
        self.responses.extend(request.offers());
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
        if let Some(node) = peer.as_ref().and_then(|id| self.behind(id))
            && request.is_unsent()
            && node.name() != request.peer
        {
            let why = format!("it is for {}, and {} has that id now", request.peer, node.name());
            return Err(Code::UnknownPeer.because(why));
        }
        let (id, inputs) = (request.id.clone(), request.unsent_uploads()?);
        let sources: Vec<_> = inputs
            .iter()
            .map(|(token, _)| self.folder.join("requests/sending").join(id.as_str()).join(token))
            .collect();
        let is_known = self
            .here
            .read(|db| Ok(db.request(&id, Direction::Outgoing)?.is_some() || db.offer_of(&id)?.is_some()))?;
        if let Some(peer) = peer.as_ref().filter(|_| !inputs.is_empty() && !is_known) {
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
        let acked_at = self.acks.get(&id).copied();
        let imported = self.here.change(move |tx, config, now| match &peer {
            Some(peer) => tx.import_outgoing(config, &request, peer, now),
            None => tx.import_incoming(config, &request, acked_at, now),
        });
        let imported = imported.await?;
        self.done.requests += u32::from(imported.change == Change::Added);
        self.done.unsent_responses += imported.queued;
        self.count(&id, imported.change);
        for id in responses {
            if let Some(response) = self.here.read(|db| db.message(&id))? {
                self.received_files(&response).await?;
            }
        }
        Ok(())
    }

    /// Files that Yobiru still offers keep their URLs.
    async fn offers(&mut self) -> Result<()> {
        for folder in entries(&self.folder.join("outbox"))? {
            let stored = async {
                let meta: Value =
                    serde_json::from_slice(&fs_err::read(folder.join("meta.json"))?).map_err(not_yobirus)?;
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
                    (file, folder.join("files").join(tailpost_protocol::file_names::wire_name(name)))
                };
                let files = meta["files"].as_object().into_iter().flatten().map(file).collect();
                let token: String = folder.file_name().unwrap_or_default().to_string_lossy().into();
                if expires.is_some_and(|at| at <= Time::now())
                    || self.here.read(|db| db.offer_by_token(&token))?.is_some()
                {
                    return Ok(());
                }
                // Yobiru files a response's offer under its request's id, so several may have the same.
                let id = self.responses.get(&token).cloned().map_or_else(|| text(&meta["id"]).parse(), Ok)?;
                let id = if self.here.read(|db| db.offer_of(&id))?.is_some() {
                    MessageId::new(Time::now())
                } else {
                    id
                };
                self.offer(&id, &self.node_named(&text(&meta["to"]))?, token, files, expires).await?;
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
        expires: Option<Time>,
    ) -> Result<()> {
        let snapshot = new_token();
        for (index, (_, source)) in files.iter().enumerate() {
            if !copy_new(source, &snapshot_file(&self.here.home, &snapshot, index))? {
                return Err(Code::NotFound.because(format!("{} is missing", source.display())));
            }
            self.done.files += 1;
        }
        let attached = Attached {
            snapshot,
            token,
            files: files.into_iter().map(|(file, _)| file).collect(),
            ttl: expires.map_or_default(|at| at.since(Time::now())),
            linger: None,
        };
        let (id, target) = (id.clone(), Target::Node(to.clone()));
        self.here.write(move |tx| tx.import_offer(&id, &target, &attached, expires)).await
    }
}

#[expect(clippy::needless_pass_by_value, reason = "it is given to `map_err`")]
fn not_yobirus(error: serde_json::Error) -> Error {
    Code::BadFile.because(format!("it is not JSON as Yobiru writes it: {error}"))
}
