//! Nothing empty is sent or recorded: that is what a failed command or an unset variable leaves behind.

use tailpost_protocol::{Code, Result};

/// A file that is saved empty may still hold a byte order mark.
pub fn is_blank(text: &str) -> bool {
    text.chars().all(|c| c.is_whitespace() || c == '\u{feff}')
}

/// `has_more` is whether something besides the text says anything, such as a file.
pub(super) fn require_content(text: &str, has_more: bool) -> Result<()> {
    if is_blank(text) && !has_more {
        return Err(Code::Usage
            .because("the text is empty, so nothing was sent or recorded")
            .hint("give a text; if a command was to write it, check that command"));
    }
    Ok(())
}
