//! Text and JSON that an argument gives, or points to.

use std::io::Read;

use serde_json::value::RawValue;
use tailpost_config::text;
use tailpost_node::api::content::is_blank;
use tailpost_protocol::{Code, Result, envelope, json};
use tailpost_store::Mailbox;

/// Endless input is refused at the limit.
fn read_limited(mailbox: &Mailbox, source: impl Read, name: &str) -> Result<String> {
    let (config, mut bytes) = (mailbox.config(), Vec::new());
    let too_large = || envelope::too_large(&config).hint("send it with --file");
    let most = text::most_bytes(config.max_msg_bytes);
    if source.take(most.saturating_add(1)).read_to_end(&mut bytes)? as u64 > most {
        return Err(too_large());
    }
    let text = text::decode(&bytes)
        .map_err(|why| Code::Usage.because(format!("{name} is {why}")).hint("send other data with --file"))?;
    if text.len() > config.max_msg_bytes { Err(too_large()) } else { Ok(text.into()) }
}

/// The text itself, or standard input for `-`.
pub fn read_text(mailbox: &Mailbox, text: &str) -> Result<String> {
    if text == "-" { read_limited(mailbox, std::io::stdin(), "standard input") } else { Ok(text.into()) }
}

/// JSON itself, or `@FILE`. It is kept as written, so that no number changes.
pub fn read_json(mailbox: &Mailbox, flag: &str, argument: &str) -> Result<Box<RawValue>> {
    let text = match argument.strip_prefix('@') {
        Some("-") => read_text(mailbox, "-")?,
        Some(path) => read_limited(
            mailbox,
            fs_err::File::open(path).map_err(|error| Code::Usage.because(error))?,
            path,
        )?,
        None => argument.into(),
    };
    let checked = json::check(&text).and_then(|()| RawValue::from_string(envelope::one_line(&text)));
    checked.map_err(|error| {
        Code::Usage
            .because(format!("{flag} is not JSON that can be kept: {}", text::json_error(&error, &text)))
    })
}

/// A message's or a result's text. An empty pipe is a command that has failed, whatever else goes with it.
pub fn read_content(mailbox: &Mailbox, argument: &str) -> Result<String> {
    let text = read_text(mailbox, argument)?;
    if argument == "-" && is_blank(&text) {
        return Err(Code::Usage
            .because("standard input is empty, so nothing was sent or recorded")
            .hint("check the command that was to write it"));
    }
    Ok(text)
}
