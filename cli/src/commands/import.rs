//! `import`.

use std::path::Path;

use tailpost_admin::import::check_folder;
use tailpost_config::text;
use tailpost_node::LocalNode;
use tailpost_protocol::{Code, Result};
use tailpost_store::Home;

use crate::print::{Printer, say};

pub async fn run(home: Option<&Path>, folder: &Path, out: &mut Printer) -> Result<()> {
    check_folder(folder, home)?;
    let imported = tailpost_admin::import::import(&LocalNode::open(Home::open(home, true)?)?, folder).await?;
    out.result(&imported, |out, it| {
        let counts = [
            (it.messages, "message"),
            (it.requests, "request"),
            (it.unsent_responses, "unsent response"),
            (it.files, "file"),
            (it.sessions, "session"),
        ];
        say!(out, "Imported {}.", text::list(counts.map(|(count, noun)| text::count(count, noun))));
        if it.updated > 0 {
            say!(out, "Updated {} that had changed since the last import.", text::count(it.updated, "item"));
        }
        for (label, lines) in [
            ("config", &it.translated),
            ("stricter", &it.stricter),
            ("left", &it.left_behind),
            ("skipped", &it.skipped),
        ] {
            for line in lines {
                out.field(label, line);
            }
        }
    });
    match imported.skipped.len() {
        0 => Ok(()),
        left => {
            Err(Code::BadFile.because(format!("{} could not be brought over", text::count(left, "item"))))
        }
    }
}
