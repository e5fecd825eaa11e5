//! What may be sent to a source's chat.

use tailpost_config::{AgentName, Config};
use tailpost_protocol::{Code, Result};

use super::draft::Draft;

/// In UTF-16 units, which is never fewer than Telegram counts.
const LONGEST: usize = 4096;

/// Checks that a draft may go to a source's chat, and gives its text in parts that Telegram takes.
pub(crate) fn parts(config: &Config, name: &str, draft: &Draft, is_request: bool) -> Result<Vec<String>> {
    let source = config.sources.get(name).filter(|source| source.chat_id.is_some());
    let source = source.ok_or_else(|| {
        Code::NotFound.because(format!(
            "source:{name} is not a Telegram source with a chat_id, so nothing can be sent to it"
        ))
    })?;
    let sender =
        draft.from_agent.clone().or_else(|| config.self_agent.clone()).unwrap_or_else(AgentName::operator);
    if source.agent.as_ref() != Some(&sender) {
        return Err(Code::Forbidden
            .because(format!("@{sender} may not write to source:{name}"))
            .hint(format!("only sources.{name}.agent may")));
    }
    if !draft.files.is_empty() || !draft.ext().is_empty() || is_request || draft.text.trim().is_empty() {
        return Err(Code::Usage.because("a chat takes plain text, and nothing else"));
    }
    let (mut parts, mut rest) = (Vec::new(), draft.text.as_str());
    while !rest.is_empty() {
        let mut units = 0;
        let over = rest.char_indices().find(|(_, c)| {
            units += c.len_utf16();
            units > LONGEST
        });
        let end = over.map_or(rest.len(), |(end, _)| {
            rest[..end].rfind('\n').filter(|at| *at > end / 2).map_or(end, |at| at + 1)
        });
        parts.extend(Some(rest[..end].to_owned()).filter(|part| !part.trim().is_empty()));
        rest = &rest[end..];
    }
    Ok(parts)
}
