//! A send, as one transaction: its request key, and an envelope for each route.

use std::time::Duration;

use serde_json::json;
use sha2::{Digest, Sha256};
use tailpost_config::{AgentName, Config, Time};
use tailpost_protocol::envelope::{Asking, Attached, Transport};
use tailpost_protocol::outbox::{Route, Target};
use tailpost_protocol::{Code, Envelope, Hint, MessageId, Result, bug, new_token};
use tailpost_store::Tx;
use tailpost_store::keys::Keyed;
use tailpost_store::outbox::{Entry, Letter};

use super::chat::parts;
use super::draft::{Draft, Tracking};

pub(super) struct Order {
    pub routes: Vec<Route>,
    /// The address, if it is a tag, whose nodes may differ from one send to the next.
    pub tag: Option<String>,
    pub agent: Option<String>,
    pub draft: Draft,
    pub reply_to: Option<MessageId>,
    /// Makes it a tracked request.
    pub tracking: Option<Tracking>,
    pub files: Option<Attached>,
}

impl Order {
    /// Gives the entries, and whether they are those of an earlier send with the same key.
    pub fn place(&self, tx: &mut Tx<'_>, config: &Config, now: Time) -> Result<(Vec<Entry>, bool)> {
        let Some(key) = &self.draft.key else { return Ok((self.post(tx, config, now)?, false)) };
        let owner = self
            .draft
            .from_agent
            .clone()
            .or_else(|| config.self_agent.clone())
            .unwrap_or_else(AgentName::operator);
        let digest = self.digest()?;
        match tx.keyed(owner.as_str(), key)? {
            Some(first) if first.digest == digest || self.draft.keep_first => {
                Ok((first.ids.iter().map(|id| tx.find_entry(id.as_str())).collect::<Result<_>>()?, true))
            }
            Some(first) => Err(Code::RequestKeyConflict
                .because(format!("@{owner} has used the key '{key}' for another recipient or content"))
                .hint(Hint::NewKey)
                .details(json!({"requestKey": key, "id": first.ids.first()}))),
            None => {
                let entries = self.post(tx, config, now)?;
                let ids = entries.iter().map(|entry| entry.id().clone()).collect();
                tx.add_key(owner.as_str(), key, &Keyed { digest, ids })?;
                Ok((entries, false))
            }
        }
    }

    fn post(&self, tx: &mut Tx<'_>, config: &Config, now: Time) -> Result<Vec<Entry>> {
        if let [route @ Route { target: Target::Source(name), .. }] = self.routes.as_slice() {
            let parts = parts(config, name, &self.draft, self.tracking.is_some())?;
            let letter =
                |part| Envelope { text: Some(part), ..envelope(config, route, None, self, now) }.into();
            return parts.into_iter().map(|part| tx.post(config, route, letter(part), now)).collect();
        }
        let each = |route: &Route| {
            let envelope = envelope(config, route, self.agent.clone(), self, now);
            // Uploaded files are not needed once the request is delivered.
            let own = |files: Attached| {
                let (ttl, linger) =
                    if envelope.is_pull() { (Duration::ZERO, None) } else { (files.ttl, files.linger) };
                Attached { token: new_token(), ttl, linger, ..files }
            };
            let files = self.files.clone().map(own);
            let notify = self.tracking.is_some_and(|tracking| tracking.notify);
            tx.post(config, route, Letter { envelope, files, notify }, now)
        };
        self.routes.iter().map(each).collect()
    }

    /// A hash of the recipient and the content, which does not depend on the order of a payload's keys.
    fn digest(&self) -> Result<String> {
        let draft = &self.draft;
        let machine = self
            .tag
            .clone()
            .or_else(|| self.routes.first().map(|route| format!("{}:{}", route.target, route.port)));
        let files: Vec<_> = self
            .files
            .iter()
            .flat_map(|attached| &attached.files)
            .map(|file| (&file.name, &file.sha256))
            .collect();
        let mut content = json!([
            machine,
            self.agent,
            draft.text,
            draft.kind.as_deref().unwrap_or("text"),
            draft.wake.unwrap_or_default(),
            self.reply_to,
            serde_json::to_value(draft.ext()).map_err(bug)?,
            files,
        ]);
        content.sort_all_objects();
        Ok(data_encoding::HEXLOWER.encode(&Sha256::digest(content.to_string())))
    }
}

/// The courier fills in `from` and `to`, once it knows what the peer understands.
fn envelope(config: &Config, route: &Route, agent: Option<String>, order: &Order, now: Time) -> Envelope {
    let (draft, ext) = (&order.draft, order.draft.ext());
    let from_agent = draft.from_agent.clone().or_else(|| config.self_agent.clone());
    // On this machine a reply always has an inbox to go to.
    let from_agent = from_agent.or_else(|| (route.target == Target::Local).then(AgentName::operator));
    let request = order.tracking.map(|tracking| Asking {
        timeout_seconds: tracking.timeout_seconds.unwrap_or(Tracking::USUAL_SECONDS),
        reply_port: config.port,
        transport: (tracking.transport == Some(Transport::Pull) && route.target != Target::Local)
            .then_some(Transport::Pull),
        uploads: None,
    });
    // A deadline counts from `ts`, which has no fraction. Rounding down would cut the time allowed.
    let ts = (now + Duration::from_millis(if request.is_some() { 999 } else { 0 })).whole_seconds();
    Envelope {
        ts,
        kind: Some(
            draft.kind.as_deref().unwrap_or(if request.is_some() { "request" } else { "text" }).into(),
        ),
        request,
        ext: (!ext.is_empty()).then(|| Box::new(ext)),
        text: Some(draft.text.clone()),
        reply_to: order.reply_to.clone(),
        wake: draft.wake,
        agent,
        from_agent: from_agent.map(|name| name.to_string()),
        ..Envelope::new(now)
    }
}
