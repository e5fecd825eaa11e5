//! A delivery that is accepted can be stored, read back, shown to a rule, and rid of what strangers wrote.
#![no_main]

use std::sync::LazyLock;

use tailpost_config::{Config, Source, SourceKind};
use tailpost_protocol::event::{Delivered, Event};
use tailpost_routes::Router;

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

        let settings = serde_json::json!({"type": kind, "authors": [event.author]});
        let source: Source = serde_json::from_value(settings).unwrap();
        if !event.strangers(&source).is_empty() {
            let (_, screened) = event.screened(&source, &payload).unwrap();
            let again = Event::of("s", kind, name, &serde_json::from_str(&screened).unwrap());
            assert_eq!(again.strangers(&source), [""; 0]);
        }
    }
});
