//! What a run has left behind, as its message's result.

use std::path::{Path, PathBuf};

use tailpost_config::{Config, text};
use tailpost_node::api::outcome::Response;
use tailpost_node::files::{Folder, Stray, Strays, stray};
use tailpost_protocol::Result;
use tailpost_protocol::envelope::{MOST_FILES, RequestState};
use tailpost_store::home::{Keep, replace_file};
use tailpost_store::mailbox::read_text;

/// Standard output as the result's text. Output that is too long for a message, or not text, goes as a file.
/// `error` is how the run failed, if it did.
pub(super) fn collect(config: &Config, run_folder: &Path, error: Option<&str>) -> Result<Response> {
    let stdout = run_folder.join("stdout");
    let mut files = result_files(config, run_folder)?;
    // A file's name is in its offer twice, and once of those percent-encoded.
    let offers: usize = files.iter().map(|path| 512 + 4 * path.file_name().unwrap_or_default().len()).sum();
    let room = config.max_msg_bytes.saturating_sub(1024 + offers);
    let text = (fs_err::metadata(&stdout)?.len() <= text::most_bytes(room))
        .then(|| read_text(&stdout).ok())
        .flatten();
    let text = text.filter(|text| serde_json::json!(text).to_string().len() <= room).unwrap_or_else(|| {
        files.push(stdout);
        "The output is in the file stdout.".into()
    });
    let (state, text) = match error {
        None => (RequestState::Completed, text),
        Some(error) => (RequestState::Failed, format!("{error}\n{text}").trim_end().into()),
    };
    // The exit status is the result, and many programs succeed in silence.
    Ok(Response { text, files, strays: Strays::LeaveOut, ..Response::new(state, None) })
}

/// What is in `$TAILPOST_RESULT_FILES`. The work is done, so what cannot travel is named instead of refused.
fn result_files(config: &Config, run_folder: &Path) -> Result<Vec<PathBuf>> {
    let root = fs_err::canonicalize(run_folder.join("files"))?;
    let mut names =
        fs_err::read_dir(&root)?.map(|entry| Ok(entry?.file_name())).collect::<Result<Vec<_>>>()?;
    names.sort();
    let (mut files, mut strays) = (Vec::new(), Vec::new());
    // Two places are kept for the output, and for the list of what was left out.
    if names.len() + 2 > MOST_FILES {
        files.push(root.clone());
    } else {
        for name in names {
            match stray(&root, name.as_ref())? {
                Some(stray) => strays.push(stray),
                None if !root.join(&name).exists() => {
                    strays.push(Stray { path: name.into(), why: "a symlink that leads to nothing" });
                }
                None => files.push(root.join(name)),
            }
        }
    }
    for path in files.iter().filter(|path| path.is_dir()) {
        let Folder { name, strays: inner, .. } = Folder::list(path, config)?;
        strays.extend(inner.into_iter().map(|stray| Stray { path: name.join(&stray.path), ..stray }));
    }
    if !strays.is_empty() {
        let lines: Vec<_> = strays.iter().map(|it| format!("{}: {}\n", it.path.display(), it.why)).collect();
        replace_file(
            files.push_mut(run_folder.join("left-out.txt")),
            lines.concat().as_bytes(),
            Keep::AsCopy,
        )?;
    }
    Ok(files)
}
