//! `import`.

use tailpost_config::text;
use tailpost_daemon::App;
use tailpost_mailbox::{Code, Result};

use crate::print::{Printer, say};

pub async fn run(app: &App, folder: &std::path::Path, out: &mut Printer) -> Result<()> {
    let imported = app.import(folder).await?;
    out.result(&imported, |out, it| {
        let counts = [
            (it.messages, "message"),
            (it.requests, "request"),
            (it.unsent_responses, "unsent response"),
            (it.files, "file"),
        ];
        say!(out, "Imported {}.", text::list(counts.map(|(count, noun)| text::count(count, noun))));
        for (label, lines) in
            [("config", &it.translated), ("stricter", &it.stricter), ("skipped", &it.skipped)]
        {
            lines.iter().for_each(|line| out.field(label, line));
        }
    });
    match imported.skipped.len() {
        0 => Ok(()),
        left => {
            Err(Code::BadFile.because(format!("{} could not be brought over", text::count(left, "item"))))
        }
    }
}
