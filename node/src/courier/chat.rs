//! One request that carries a parcel to a source's chat.

use std::time::Duration;

use serde_json::{Value, json};
use tailpost_config::Source;
use tailpost_protocol::outbox::Verdict;
use tailpost_protocol::{Envelope, Result, Sender, unreadable_json};
use tailpost_store::Mailbox;
use tailpost_store::outbox::Parcel;

use super::exchanged::Exchanged;
use crate::outside::secret;
use crate::outside::telegram::call;

pub(super) async fn exchange(mailbox: &Mailbox, name: &str, parcel: &Parcel) -> Result<Exchanged> {
    let envelope: Envelope = serde_json::from_str(&parcel.json).map_err(unreadable_json)?;
    let (verdict, asked_for) = match secret::find_source(mailbox, name) {
        Ok(source) => send(mailbox, name, &source, &envelope, parcel.chat).await?,
        Err(gone) => (Verdict::Refused(gone.to_string()), None),
    };
    // Telegram's limits are the bot's, whichever chat it writes to.
    Ok(Exchanged {
        verdicts: vec![verdict],
        reached: true,
        is_particular: false,
        asked_for,
        stops_line: true,
    })
}

/// One attempt, and the wait that Telegram has asked for.
async fn send(
    mailbox: &Mailbox,
    name: &str,
    source: &Source,
    envelope: &Envelope,
    stranger: Option<i64>,
) -> Result<(Verdict, Option<Duration>)> {
    let chat = stranger.or(mailbox.read(|db| db.chat_of(name, source))?);
    // No parse_mode, so the text stays text.
    let mut params = json!({"chat_id": chat, "text": envelope.text()});
    if let Some(topic) = topic_that_asked(mailbox, name, envelope) {
        params["message_thread_id"] = topic;
    }
    let mut sent = call(mailbox, source, "sendMessage", &params).await;
    if let Some((from, to)) = chat.zip(sent.as_ref().err().and_then(|setback| setback.moved_to))
        && stranger.is_none()
    {
        let name = name.to_owned();
        mailbox.change(move |tx, config, now| tx.move_chat(config, &name, (from, to), now)).await?;
        params["chat_id"] = to.into();
        sent = call(mailbox, source, "sendMessage", &params).await;
    }
    Ok(match sent {
        Ok(_) => (Verdict::Delivered(None), None),
        Err(setback) if setback.unsent || matches!(setback.status, Some(401 | 404)) => {
            (Verdict::Later(setback.error), None)
        }
        Err(setback) => (Verdict::of_failure(setback.status.unwrap_or(500), setback.error), setback.wait),
    })
}

fn topic_that_asked(mailbox: &Mailbox, name: &str, reply: &Envelope) -> Option<Value> {
    let asked = mailbox.read(|db| reply.reply_to.as_ref().map_or(Ok(None), |id| db.message(id))).ok()??;
    let is_from_this_chat = matches!(&asked.sender, Sender::Source(source) if source == name);
    asked.envelope.ext.filter(|_| is_from_this_chat)?.origin?.get("topic").cloned()
}
