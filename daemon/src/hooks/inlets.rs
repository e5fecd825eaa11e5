//! A source with its secrets, read afresh for each delivery, so that a change applies to the very next one.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use tailpost_config::{Config, Source};
use tailpost_node::outside::secret;
use tailpost_protocol::Result;
use tailpost_store::mailbox::lock;

use crate::server::Server;

/// A source, as the config and its secrets' files have it right now.
#[derive(Clone)]
pub(super) struct Inlet {
    pub name: String,
    pub source: Source,
    pub secrets: Vec<String>,
}

/// The source that a path ends with, even if the rest of it is wrong.
pub(super) fn meant_source(config: &Config, path: &str) -> Option<(String, Source)> {
    let name = last_part(path);
    Some((name.into(), config.sources.get(name)?.clone()))
}

/// What one look at the disk found for a path.
pub(super) struct Look {
    began: Instant,
    pub config: Arc<Config>,
    pub inlet: Option<Inlet>,
}

type LastLook = Arc<tokio::sync::Mutex<Option<Arc<Look>>>>;

/// Deliveries for one source that wait at the same time share a look, since each costs a trip to another thread.
#[derive(Default)]
pub(super) struct Inlets(Mutex<HashMap<String, LastLook>>);

impl Inlets {
    pub async fn look(&self, server: &Server, path: &str) -> Result<Arc<Look>> {
        let arrived = Instant::now();
        // Only the config's own names are kept, so that a stranger cannot grow the map.
        let config = server.here.last_config();
        let shared = match config.sources.get_key_value(last_part(path)) {
            Some((name, _)) => lock(&self.0).entry(name.clone()).or_default().clone(),
            None => LastLook::default(),
        };
        let mut last = shared.lock().await;
        if let Some(look) = last.as_ref().filter(|look| look.began > arrived) {
            return Ok(look.clone());
        }
        let path = path.to_owned();
        let look = server.on_disk(move |here| {
            let began = Instant::now();
            let config = here.config();
            let inlet = meant_source(&config, &path).map(|(name, source)| Inlet {
                secrets: secret::secrets_of(here, &source),
                name,
                source,
            });
            Ok(Arc::new(Look { began, config, inlet }))
        });
        Ok(last.insert(look.await?).clone())
    }
}

pub(super) fn last_part(path: &str) -> &str {
    path.trim_end_matches('/').rsplit('/').next().unwrap_or_default()
}
