//! Every address that we print is valid input, and means the same.
#![no_main]

use tailpost_config::Dest;

libfuzzer_sys::fuzz_target!(|typed: &str| {
    if let Ok(dest) = typed.parse::<Dest>() {
        assert_eq!(dest.to_string().parse(), Ok(dest));
    }
});
