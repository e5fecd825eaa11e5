//! Other people's text: reading it, showing it safely, and guessing what a typo meant.

use std::borrow::Cow;
use std::fmt::{self, Display};
use std::marker::PhantomData;
use std::str::FromStr;

use serde::de;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("not UTF-8 text, nor UTF-16 with a byte order mark")]
pub struct NotText;

/// The text in a file, a pipe or a body, without its byte order mark. No text has a NUL.
pub fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, NotText> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    if is_malformed || text.contains('\0') { Err(NotText) } else { Ok(text) }
}

/// The most that text of this length can take as it is saved. UTF-16 may double it, and adds a mark.
pub fn most_bytes(length: usize) -> u64 {
    (length as u64).saturating_mul(2).saturating_add(2)
}

/// A syntax error in `code`, which names a word processor's quotes if there are any.
pub fn syntax_error(error: impl Display, code: &str) -> String {
    if code.contains(['“', '”', '„', '‘', '’']) {
        return format!("{error}; it has curly quotes, and only a straight one (\") starts or ends a string");
    }
    error.to_string()
}

/// The same for JSON, where only the line at fault counts.
pub fn json_error(error: &serde_json::Error, json: &str) -> String {
    let line = json.lines().nth(error.line().saturating_sub(1)).filter(|_| !error.is_data());
    syntax_error(error, line.unwrap_or_default())
}

/// Whether a terminal would obey this character, or reorder the text around it.
pub fn is_active(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// One line that is safe to print: active characters are spelled out.
pub fn printable(text: &str) -> Cow<'_, str> {
    if !text.contains(is_active) {
        return Cow::Borrowed(text);
    }
    let mut shown = String::with_capacity(text.len() + 8);
    for c in text.chars() {
        if is_active(c) {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    Cow::Owned(shown)
}

/// The first `limit` code points.
pub fn prefix(text: &str, limit: usize) -> &str {
    text.char_indices().nth(limit).map_or(text, |(end, _)| &text[..end])
}

/// The candidate that `typed` most resembles, if any is close.
pub fn nearest<'a>(typed: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let typed = prefix(typed, 100).to_lowercase();
    candidates
        .into_iter()
        .map(|name| (strsim::jaro_winkler(&typed, &name.to_lowercase()), name))
        .filter(|(score, _)| *score > 0.75)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, name)| name)
}

/// `a, b, c`.
pub fn list<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

/// `1 message`, `2 messages`.
pub fn count(n: impl Display, noun: &str) -> String {
    let n = n.to_string();
    format!("{n} {noun}{}", if n == "1" { "" } else { "s" })
}

/// `: the reason`, to follow a state, or nothing.
pub fn because(reason: Option<&String>) -> String {
    reason.map_or_default(|reason| format!(": {reason}"))
}

/// Reads a JSON string through `FromStr`, without copying it first.
pub fn deserialize_parsed<'de, T, D>(deserializer: D) -> Result<T, D::Error>
where
    T: FromStr<Err: Display>,
    D: de::Deserializer<'de>,
{
    struct Parsed<T>(PhantomData<T>);

    impl<T: FromStr<Err: Display>> de::Visitor<'_> for Parsed<T> {
        type Value = T;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a string")
        }

        fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
            text.parse().map_err(E::custom)
        }
    }

    deserializer.deserialize_str(Parsed(PhantomData))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_and_bidi_controls_are_spelled_out() {
        assert_eq!(printable("a\u{1b}[2J\u{9b}\u{202e}b\n秘"), "a\\u{1b}[2J\\u{9b}\\u{202e}b\\n秘");
    }

    #[test]
    fn a_byte_order_mark_says_how_text_is_read_and_nothing_else_is_guessed() {
        for saved in [&b"a\xc3\xa9"[..], b"\xef\xbb\xbfa\xc3\xa9", b"\xff\xfea\0\xe9\0", b"\xfe\xff\0a\0\xe9"]
        {
            assert_eq!(decode(saved).unwrap(), "aé");
        }
        for other in [&b"a\xe9"[..], b"a\0b\0", b"\xff\xfea", b"\xff\xfe\0\0a\0\0\0"] {
            assert_eq!(decode(other), Err(NotText));
        }
    }

    #[test]
    fn only_a_close_name_is_suggested() {
        assert_eq!(nearest("codx", ["claude", "codex"]), Some("codex"));
        assert_eq!(nearest("zzz", ["claude", "codex"]), None);
    }
}
