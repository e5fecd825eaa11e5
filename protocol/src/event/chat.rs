//! A Telegram message as an event.

use serde_json::Value;

use super::{Event, found, text};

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
    let author = id_of(sender).unwrap_or_default();
    let origin = &message["forward_origin"];
    let original =
        ["sender_user", "sender_chat", "chat"].map(|key| &origin[key]).into_iter().find(|it| !it.is_null());
    let writer = original.map_or_else(|| origin.is_null().then(|| author.clone()), id_of);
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
        kind: if is_forward {
            "chat_forward"
        } else if said.is_empty() {
            "chat_service"
        } else {
            "chat"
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

pub fn id_of(user_or_chat: &Value) -> Option<String> {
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
pub fn moved(message: &Value) -> Option<(i64, i64)> {
    let chat = message["chat"]["id"].as_i64()?;
    let to = message["migrate_to_chat_id"].as_i64().map(|to| (chat, to));
    to.or(message["migrate_from_chat_id"].as_i64().map(|from| (from, chat)))
}
