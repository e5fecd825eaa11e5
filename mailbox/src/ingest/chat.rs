//! A Telegram chat: its messages as events, where it has moved to, and the answer to any other chat.

use serde_json::{Value, json};
use tailpost_config::{Config, Source, SourceKind, Time};

use super::Event;
use super::normalise::{found, text};
use crate::outbox::{Route, Target};
use crate::{Db, Envelope, Result, Tx};

/// A flood of strangers must not make a bot answer without end.
const MOST_STRANGERS: i64 = 1000;

const MEDIA: [&str; 15] = [
    "photo",
    "voice",
    "audio",
    "video",
    "video_note",
    "document",
    "sticker",
    "location",
    "contact",
    "poll",
    "checklist",
    "dice",
    "game",
    "story",
    "paid_media",
];

pub(super) fn event(message: &Value) -> Event {
    // `from` is then a stand-in that all chats share.
    let sender = if message["sender_chat"].is_null() { &message["from"] } else { &message["sender_chat"] };
    let author = id(sender).unwrap_or_default();
    let origin = &message["forward_origin"];
    let original =
        ["sender_user", "sender_chat", "chat"].map(|key| &origin[key]).into_iter().find(|it| !it.is_null());
    let writer = original.map_or_else(|| origin.is_null().then(|| author.clone()), id);
    let is_forward = writer.as_ref() != Some(&author);

    let entities = ["entities", "caption_entities"].map(|key| &message[key]);
    let entities: Vec<_> = entities.into_iter().filter_map(Value::as_array).flatten().collect();
    let is_command =
        !is_forward && entities.iter().any(|it| it["type"] == "bot_command" && it["offset"] == 0);
    let mut said = with_links(&text(message, &["/text", "/caption"]), &entities);
    said.push_str(rich_text(&message["rich_message"]).trim_end());
    if let Some(what) = MEDIA.iter().find(|key| said.is_empty() && !message[key].is_null()) {
        said = format!("({what}, with no text)");
    }
    let mut event = Event {
        // Only `chat` is the author's own word. What has no text is Telegram's, such as a member joining.
        kind: match () {
            () if is_forward => "chat_forward",
            () if said.is_empty() => "chat_service",
            () => "chat",
        }
        .into(),
        action: if is_command { "command" } else { "message" }.into(),
        author,
        url: entities.iter().find_map(|entity| found(entity, &["/url"])).unwrap_or_default().into(),
        text: said,
        ..Event::default()
    };
    event.add("message_id", Some(message["message_id"].clone()));
    event.add("is_command", Some(is_command));
    // A chain of replies has a thread's id too, but nothing can be sent to that.
    event.add("topic", message["message_thread_id"].as_i64().filter(|_| message["is_topic_message"] == true));
    event.add("moved_to", moved(message).map(|(_, to)| to));
    event.add("writer", writer.filter(|writer| !writer.is_empty()));
    if is_forward {
        let name = original.map_or_else(|| text(origin, &["/sender_user_name"]), name);
        event.title = format!("Forwarded from {name}");
        // An agent may read only the text.
        event.text = format!("{}:\n> {}", event.title, event.text.replace('\n', "\n> "));
        event.add("writer_name", Some(name));
    }
    event
}

fn id(user_or_chat: &Value) -> Option<String> {
    user_or_chat["id"].as_i64().map(|id| id.to_string())
}

fn name(user_or_chat: &Value) -> String {
    let names =
        ["/title", "/first_name", "/last_name"].map(|key| found(user_or_chat, &[key]).map(String::from));
    let handle = found(user_or_chat, &["/username"]).map(|handle| format!("(@{handle})"));
    names.into_iter().chain([handle]).flatten().collect::<Vec<_>>().join(" ")
}

/// Puts each link that hides behind words after them. Telegram counts places in UTF-16 units.
fn with_links(said: &str, entities: &[&Value]) -> String {
    let link = |entity: &&Value| {
        let end = entity["offset"].as_u64()?.checked_add(entity["length"].as_u64()?)?;
        Some((end, found(entity, &["/url"])?.to_owned()))
    };
    let mut links: Vec<_> = entities.iter().filter_map(link).collect();
    links.sort();
    let (mut links, mut whole, mut units) = (links.into_iter().peekable(), String::new(), 0);
    for c in said.chars() {
        whole.push(c);
        units += c.len_utf16() as u64;
        while let Some((_, url)) = links.next_if(|(end, _)| *end <= units) {
            whole.extend([" (", &url, ")"]);
        }
    }
    whole
}

/// A rich message has blocks in place of `text`.
fn rich_text(part: &Value) -> String {
    match part {
        Value::String(words) => words.clone(),
        Value::Array(parts) => parts.iter().map(rich_text).collect(),
        Value::Object(_) => {
            let words = ["summary", "text", "alternative_text", "expression", "caption"]
                .map(|key| rich_text(&part[key]));
            let link = found(part, &["/url"]).map(|url| format!(" ({url})"));
            let blocks =
                ["blocks", "items", "cells"].into_iter().filter_map(|key| part[key].as_array()).flatten();
            let lines = blocks.map(|block| format!("{}\n", rich_text(block).trim_end()));
            words.into_iter().chain(link).chain(lines).collect()
        }
        _ => String::new(),
    }
}

/// The old id and the new, if this says that a group has become a supergroup. Both chats get such a notice.
fn moved(message: &Value) -> Option<(i64, i64)> {
    let chat = message["chat"]["id"].as_i64()?;
    let to = message["migrate_to_chat_id"].as_i64().map(|to| (chat, to));
    to.or(message["migrate_from_chat_id"].as_i64().map(|from| (from, chat)))
}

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
            id(&message["from"]).filter(|_| chat < 0).map(|user| format!(", and your user id is {user}"));
        let text = format!(
            "This chat's id is {chat}{}. Nothing is forwarded from it unless it is the source's chat_id.",
            user.unwrap_or_default()
        );
        let greeting = Envelope {
            text: Some(text),
            agent: Some(chat.to_string()),
            kind: Some("greeting".into()),
            ..Envelope::new(now)
        };
        let route = Route { target: Target::Source(source.into()), port: 0 };
        self.queue_response(config, &route, &greeting, &greeting.to_json(), now)
    }
}
