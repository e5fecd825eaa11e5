//! Whatever a peer calls its files, each gets a name of its own, inside the folder.
#![no_main]

use std::collections::HashSet;
use std::path::{Component, Path};

use tailpost_config::text;
use tailpost_protocol::envelope::MOST_FILES;
use tailpost_protocol::file_names::{local_names, wire_name, wire_names};

libfuzzer_sys::fuzz_target!(|list: &str| {
    let names: Vec<&str> = list.split(',').take(MOST_FILES).collect();
    let local = local_names(names.iter().map(ToString::to_string));
    for name in &local {
        assert!(Path::new(name).components().eq([Component::Normal(name.as_ref())]), "{name:?}");
        assert!(
            name.len() <= 255 && !name.contains(text::is_active) && !name.ends_with(['.', ' ']),
            "{name:?}"
        );
    }
    assert_eq!(local.iter().map(|name| name.to_lowercase()).collect::<HashSet<_>>().len(), names.len());

    // A receiver refuses an upload whose name is not safe as it stands, or is given twice.
    let sent = wire_names(names.iter().copied());
    assert!(sent.iter().all(|name| *name == wire_name(name)), "{sent:?}");
    assert_eq!(sent.iter().collect::<HashSet<_>>().len(), names.len());
});
