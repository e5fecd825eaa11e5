//! A rule that is written back to the config means what was typed.
#![no_main]

use tailpost_config::{Rule, text};

libfuzzer_sys::fuzz_target!(|typed: &str| {
    if let Ok(rule) = typed.parse::<Rule>() {
        assert!(!rule.terms().is_empty() && !rule.to_string().contains(text::is_active));
        assert_eq!(rule.to_string().parse(), Ok(rule));
    }
});
