//! A config is refused with a place in it, or can be used, and reads back the same.
#![no_main]

use tailpost_config::{Time, lint};

libfuzzer_sys::fuzz_target!(|text: &str| {
    match tailpost_routes::parse_config(text) {
        Err(error) => assert!((1..=text.len() + 1).contains(&error.line)),
        Ok(config) => {
            let now = Time::from_millis(1_798_903_296_000);
            assert!(config.quiet_hours.as_ref().is_none_or(|quiet| !quiet.contains(quiet.over_at(now))));
            assert!(
                config.wake_backoff(u32::MAX) >= config.wake_backoff(1) && !config.hook_timeout().is_zero()
            );
            let again = tailpost_routes::parse_config(&serde_json::to_string(&config).unwrap()).unwrap();
            assert_eq!(lint::warnings(&again), lint::warnings(&config));
        }
    }
});
