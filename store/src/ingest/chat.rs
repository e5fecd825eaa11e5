//! A Telegram chat: its updates, where it has moved to, and the answer to any other chat.

use serde_json::{Value, json};
use tailpost_config::{Config, Source, SourceKind, Time};
use tailpost_protocol::event::Event;
use tailpost_protocol::event::chat::{id_of, moved};
use tailpost_protocol::{Envelope, Result};

use crate::{Db, Tx};

/// A flood of strangers must not make a bot answer without end.
const MOST_STRANGERS: i64 = 1000;

fn move_key(chat: i64) -> String {
    format!("{chat}:moved")
}

impl Db<'_> {
    /// The id that a source's chat has by now. The event of its move is the record, and is never removed.
    pub fn chat_of(&self, name: &str, source: &Source) -> Result<Option<i64>> {
        let Some(chat) = source.chat_id else { return Ok(None) };
        let sql = "SELECT event FROM events WHERE source = ?1 AND key = ?2";
        let notices = self.all_readable(sql, (name, move_key(chat)), |row| row.json::<Event>(0))?;
        Ok(notices.first().and_then(|notice| notice.facts.get("moved_to")?.as_i64()).or(Some(chat)))
    }

    /// Whether a message belongs to the source's chat.
    pub fn is_own_chat(&self, name: &str, source: &Source, message: &Value) -> Result<bool> {
        let chat = moved(message).map(|(from, _)| from).or(message["chat"]["id"].as_i64());
        Ok(chat.is_some() && (chat == source.chat_id || chat == self.chat_of(name, source)?))
    }
}

impl Tx<'_> {
    /// Stores an update of the source's own chat.
    pub fn receive_update(&mut self, config: &Config, name: &str, update: &Value, now: Time) -> Result<()> {
        let message = &update["message"];
        let key = match moved(message) {
            Some((from, _)) => move_key(from),
            // A private chat has the same id for every bot, and each bot numbers its messages anew.
            None => format!("{}:{}:{}", message["chat"]["id"], message["message_id"], message["date"]),
        };
        let event = Event::of(name, SourceKind::Telegram, "", update);
        self.receive_event(config, &key, &event, &update.to_string(), now).map(drop)
    }

    /// Records a move that Telegram has told of in a refusal, as if its notice had come.
    pub fn move_chat(
        &mut self,
        config: &Config,
        name: &str,
        (from, to): (i64, i64),
        now: Time,
    ) -> Result<()> {
        self.receive_update(
            config,
            name,
            &json!({"message": {"chat": {"id": from}, "migrate_to_chat_id": to}}),
            now,
        )
    }

    /// Tells a chat that is not the configured one its id, once.
    pub fn greet_stranger(
        &mut self,
        config: &Config,
        source: &str,
        message: &Value,
        now: Time,
    ) -> Result<()> {
        let Some(chat) = message["chat"]["id"].as_i64() else { return Ok(()) };
        let sql = "INSERT OR IGNORE INTO strangers SELECT ?1, ?2 WHERE (SELECT count(*) FROM strangers WHERE source = ?1) < ?3";
        if self.run(sql, (source, chat, MOST_STRANGERS))? == 0 {
            return Ok(());
        }
        // A group's source needs authors as well.
        let user =
            id_of(&message["from"]).filter(|_| chat < 0).map(|user| format!(", and your user id is {user}"));
        let text = format!(
            "This chat's id is {chat}{}. Nothing is forwarded from it unless it is the source's chat_id.",
            user.unwrap_or_default()
        );
        let greeting = Envelope { text: Some(text), kind: Some("greeting".into()), ..Envelope::new(now) };
        self.queue_greeting(config, source, chat, &greeting, now)
    }
}
