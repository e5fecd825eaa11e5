//! A handoff's text, which Cairn's webhook leaves out.

use std::time::Duration;

use reqwest::Url;
use serde_json::Value;
use tailpost_config::Source;
use tailpost_mailbox::files::MOST_FILES;
use tailpost_mailbox::{Code, Result};

use crate::wake::webhook::{client_for, network_code};

const LARGEST: usize = 4 << 20;

/// The payload gives only the artifact's id. Its `url` is never followed.
pub(super) async fn body(source: &Source, payload: &str) -> Result<String> {
    let artifact = serde_json::from_str::<Value>(payload)?["data"].take();
    let id = artifact["id"].as_str().unwrap_or_default();
    if artifact["share_type"] != "bundle" {
        return get(source, &[id, "body"], LARGEST).await;
    }
    // A bundle has no body of its own.
    let listing: Value = serde_json::from_str(&get(source, &[id], LARGEST).await?)
        .map_err(|_| Code::BadFile.because("Cairn's list of the bundle's files is not JSON"))?;
    let mut parts = Vec::new();
    for name in listing["members"]
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(|member| member["name"].as_str())
        .take(MOST_FILES)
    {
        let room = LARGEST.saturating_sub(parts.iter().map(String::len).sum());
        let path: Vec<&str> = [id, "members"].into_iter().chain(name.split('/')).collect();
        parts.push(format!("--- {name}\n{}", get(source, &path, room).await?));
    }
    Ok(parts.join("\n"))
}

async fn get(source: &Source, path: &[&str], largest: usize) -> Result<String> {
    let bad = |why: &str| Code::BadFile.because(format!("the handoff's body cannot be fetched: {why}"));
    let away = |why: &str| Code::Unreachable.because(format!("Cairn cannot be reached: {why}"));
    if path.iter().any(|step| ["", ".", ".."].contains(step)) {
        return Err(bad("its id or a member's name is not valid"));
    }
    let mut url =
        Url::parse(source.server.as_deref().unwrap_or_default()).map_err(|_| bad("server is not a URL"))?;
    url.path_segments_mut()
        .map_err(|()| bad("server is not a URL"))?
        .pop_if_empty()
        .extend(["v1", "artifacts"])
        .extend(path);
    let request =
        client_for(&url).await.map_err(|code| bad(&code))?.get(url).timeout(Duration::from_secs(10));
    let mut response = request.send().await.map_err(|error| away(network_code(&error)))?;
    match response.status().as_u16() {
        200 => {}
        status @ (408 | 429 | 500..) => return Err(away(&format!("HTTP {status}"))),
        status => return Err(bad(&format!("HTTP {status}"))),
    }
    let mut bytes = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(|error| away(network_code(&error)))? {
        bytes.extend(chunk);
        if bytes.len() > largest {
            return Err(bad("it is over 4 MiB"));
        }
    }
    Ok(String::from_utf8_lossy(&bytes).into())
}
