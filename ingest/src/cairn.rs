//! A handoff's text and files, which Cairn's webhook leaves out.

use std::path::{Path, PathBuf};
use std::time::Duration;

use reqwest::Url;
use serde_json::Value;
use tailpost_config::{Config, Source, text};
use tailpost_node::LocalNode;
use tailpost_node::outside::{network_fault, proxied_client};
use tailpost_protocol::envelope::{MOST_FILES, check_total};
use tailpost_protocol::file_names::local_names;
use tailpost_protocol::{Code, Error, Result, unreadable_json};
use tempfile::TempDir;
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;

/// Text past this goes as a file.
const MOST_TEXT: usize = 4 << 20;
/// For a bundle's page, which shows its first member too.
const LONGEST_LISTING: u64 = 32 << 20;
const LONGEST_SILENCE: Duration = Duration::from_secs(10);
const LONGEST_FETCH: Duration = Duration::from_mins(10);

pub(crate) struct Artifact {
    pub text: String,
    pub files: Vec<PathBuf>,
    folder: TempDir,
}

struct Cairn<'a> {
    here: &'a LocalNode,
    config: &'a Config,
    server: &'a str,
}

fn bad(why: impl std::fmt::Display) -> Error {
    Code::BadFile.because(format!("the handoff cannot be fetched: {why}"))
}

/// The payload gives only the artifact's id. Its `url` is never followed.
pub(super) async fn fetch(
    here: &LocalNode,
    config: &Config,
    source: &Source,
    payload: &str,
) -> Result<Artifact> {
    let cairn = Cairn { here, config, server: source.server.as_deref().unwrap_or_default() };
    let artifact = serde_json::from_str::<Value>(payload).map_err(unreadable_json)?["data"].take();
    let id = artifact["id"].as_str().unwrap_or_default();
    let folder = tempfile::tempdir_in(here.home.state())?;
    let (mut handoff, mut total) = (Artifact { text: String::new(), files: Vec::new(), folder }, 0);
    // A bundle has no body of its own.
    let is_bundle = artifact["share_type"] == "bundle";
    let members = if is_bundle {
        cairn.members(id, handoff.folder.path()).await?
    } else {
        vec![artifact["title"].as_str().unwrap_or(id).to_owned()]
    };
    for (member, file_name) in members.iter().zip(local_names(members.clone())) {
        let mut path = vec!["v1", "artifacts", id, if is_bundle { "members" } else { "body" }];
        if is_bundle {
            path.extend(member.split('/'));
            handoff.text.extend([if handoff.text.is_empty() { "--- " } else { "\n--- " }, member, "\n"]);
        }
        let file = handoff.folder.path().join(&file_name);
        let size = cairn.download(&path, &file, |size| check_total(config, total + size)).await?;
        total += size;
        // Cairn serves everything as octet-stream, so only the bytes tell what is text.
        let fits = size <= MOST_TEXT.saturating_sub(handoff.text.len()) as u64;
        let bytes = if fits { Some(fs_err::tokio::read(&file).await?) } else { None };
        if let Some(Ok(words)) = bytes.as_deref().map(text::decode) {
            handoff.text.push_str(&words);
        } else {
            handoff.text.extend(["(attached as the file ", &file_name, ")"]);
            handoff.files.push(file);
        }
    }
    if handoff.text.trim().is_empty() { Err(bad("it is empty")) } else { Ok(handoff) }
}

impl Cairn<'_> {
    /// Where the API does not list a bundle's members, only its page does.
    async fn members(&self, id: &str, folder: &Path) -> Result<Vec<String>> {
        let listing: Value = serde_json::from_str(&self.read(&["v1", "artifacts", id], folder).await?)
            .map_err(|_| bad("what Cairn says of the bundle is not JSON"))?;
        let names: Vec<String> = match listing["members"].as_array() {
            Some(members) => {
                members.iter().filter_map(|member| member["name"].as_str()).map(Into::into).collect()
            }
            None => names_on_page(&self.read(&[id], folder).await.map_err(|error| match error.code {
                Code::BadFile => bad("Cairn lists no members of the bundle, and has no page for it"),
                _ => error,
            })?),
        };
        match names.len() {
            0 => Err(bad("Cairn lists no members of the bundle")),
            1..=MOST_FILES => Ok(names),
            _ => Err(bad(format!("the bundle has more than {MOST_FILES} members"))),
        }
    }

    async fn read(&self, path: &[&str], folder: &Path) -> Result<String> {
        let file = tempfile::NamedTempFile::new_in(folder)?.into_temp_path();
        let check = |size| {
            if size > LONGEST_LISTING { Err(bad("the list of its members is too long")) } else { Ok(()) }
        };
        self.download(path, &file, check).await?;
        Ok(text::decode(&fs_err::tokio::read(&file).await?).map_err(bad)?.into())
    }

    fn url(&self, path: &[&str]) -> Result<Url> {
        if path.iter().any(|step| ["", ".", ".."].contains(step)) {
            return Err(bad("its id or a member's name is not valid"));
        }
        let mut url = Url::parse(self.server).map_err(|_| bad("server is not a URL"))?;
        url.path_segments_mut().map_err(|()| bad("server is not a URL"))?.pop_if_empty().extend(path);
        Ok(url)
    }

    /// Gives the size. `check` is asked of the size that is announced, and of each that is reached.
    async fn download(&self, path: &[&str], to: &Path, check: impl Fn(u64) -> Result<()>) -> Result<u64> {
        let url = self.url(path)?;
        let away = |why: &str| Code::Unreachable.because(format!("Cairn cannot be reached: {why}"));
        let (silent, lost) = (|_| away("timeout"), |error| away(&network_fault(&url, &error)));
        let request = proxied_client(&url).await.map_err(bad)?.get(url.clone()).timeout(LONGEST_FETCH);
        let mut response = timeout(LONGEST_SILENCE, request.send()).await.map_err(silent)?.map_err(lost)?;
        match response.status().as_u16() {
            200 => {}
            status @ (408 | 429 | 500..) => return Err(away(&format!("HTTP {status}"))),
            status => return Err(bad(format!("HTTP {status}"))),
        }
        let announced = response.content_length().unwrap_or_default();
        check(announced)?;
        self.here.home.check_space(announced, self.config.min_free_bytes)?;
        let (mut file, mut size) = (fs_err::tokio::File::create(to).await?, 0);
        while let Some(chunk) =
            timeout(LONGEST_SILENCE, response.chunk()).await.map_err(silent)?.map_err(lost)?
        {
            size += chunk.len() as u64;
            check(size)?;
            if size > announced {
                self.here.home.check_space(chunk.len() as u64, self.config.min_free_bytes)?;
            }
            file.write_all(&chunk).await?;
        }
        file.flush().await?;
        Ok(size)
    }
}

/// Each member's row has its name in an attribute, escaped as Go's templates do it.
fn names_on_page(page: &str) -> Vec<String> {
    let escapes =
        [("&#34;", "\""), ("&#39;", "'"), ("&#43;", "+"), ("&lt;", "<"), ("&gt;", ">"), ("&amp;", "&")];
    let unescape =
        |name: &str| escapes.iter().fold(name.to_owned(), |name, (from, to)| name.replace(from, to));
    let mut names = Vec::new();
    let attributes = page.split("data-file-name=\"").skip(1).filter_map(|rest| Some(rest.split_once('"')?.0));
    for name in attributes.map(unescape) {
        if names.len() <= MOST_FILES && !names.contains(&name) {
            names.push(name);
        }
    }
    names
}
