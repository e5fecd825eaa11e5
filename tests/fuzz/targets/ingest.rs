//! A delivery that is accepted can be stored, read back, and shown to a rule.
#![no_main]

use std::sync::LazyLock;

use tailpost_config::routing::Router;
use tailpost_config::{Config, SourceKind};
use tailpost_mailbox::ingest::{Delivered, Event};

static ROUTER: LazyLock<Router> = LazyLock::new(|| {
    let config =
        r#"{"routes": [{"id": "r", "expr": ".source == \"s\" and has(\"payload\")", "action": "drop"}]}"#;
    Router::new(&Config::parse(config).unwrap().routes).unwrap()
});

libfuzzer_sys::fuzz_target!(|delivery: &str| {
    let (name, body) = delivery.split_once('\n').unwrap_or(("", delivery));
    for kind in [SourceKind::Github, SourceKind::Cairn, SourceKind::Generic, SourceKind::Telegram] {
        let Ok(Delivered { event, payload, .. }) = Delivered::parse("s", kind, name, body.as_bytes()) else {
            continue;
        };
        assert_eq!(serde_json::from_str::<Event>(&serde_json::to_string(&event).unwrap()).unwrap(), event);
        assert!(ROUTER.trace(&event.with_payload(&payload), drop)[0].matched);
    }
});
