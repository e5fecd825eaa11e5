//! File names from other machines, made safe for this one.

use std::collections::HashSet;

use tailpost_config::text;
use unicode_normalization::UnicodeNormalization;

/// File systems allow 255. The rest is room for the mark of a repeat.
const LONGEST_BYTES: usize = 240;

/// tailmsg v1's "safe name".
pub fn wire_name(name: &str) -> String {
    let last = name.rsplit(['/', '\\']).next().unwrap_or_default();
    let plain = last.replace(|c| c < ' ' || "<>:\"|?*".contains(c), "_");
    let short = text::prefix(plain.trim_start_matches('.').trim(), 200);
    if short.is_empty() { "file".into() } else { short.into() }
}

/// Safe names for a message's files, with `_` before each repeat.
pub fn wire_names<'a>(names: impl IntoIterator<Item = &'a str>) -> Vec<String> {
    let mut taken = HashSet::new();
    let unique = |name: &str| {
        // Trimming a space can uncover a dot, which the receiver would trim in its turn.
        let name = wire_name(wire_name(name).trim_start_matches(|c: char| c == '.' || c.is_whitespace()));
        let mut marked = (0..200)
            .map(|marks| text::prefix(&format!("{}{name}", "_".repeat(marks)), 200).trim().to_owned());
        marked.find(|name| taken.insert(name.clone())).unwrap_or(name)
    };
    names.into_iter().map(unique).collect()
}

/// Names that stay in their folder, and differ from each other, on Linux, macOS and Windows alike.
pub fn local_names(names: impl IntoIterator<Item = String>) -> Vec<String> {
    let mut taken = HashSet::new();
    let unique = |name: String| {
        let name = portable(&name);
        let mark = |repeat| match repeat {
            0 => name.clone(),
            1 => format!("_{name}"),
            _ => format!("_{repeat}_{name}"),
        };
        (0..=u16::MAX)
            .map(mark)
            .find(|name| taken.insert(name.nfd().collect::<String>().to_uppercase().to_lowercase()))
            .unwrap_or(name.clone())
    };
    names.into_iter().map(unique).collect()
}

fn portable(name: &str) -> String {
    let name = wire_name(name).replace(text::is_active, "_");
    let (stem, extension) = match name.rfind('.').filter(|dot| name.len() - dot <= 16) {
        Some(dot) => name.split_at(dot),
        None => (name.as_str(), ""),
    };
    let short = [&stem[..stem.floor_char_boundary(LONGEST_BYTES - extension.len())], extension].concat();
    // Windows drops final dots and spaces, and treats these names as devices whatever follows the dot.
    let short = short.trim_matches(['.', ' ']);
    let base = short.split('.').next().unwrap_or_default().trim_end().to_uppercase();
    let is_port = (base.starts_with("COM") || base.starts_with("LPT"))
        && base.chars().skip(3).map(char::is_numeric).eq([true]);
    match short {
        "" => "file".into(),
        _ if is_port || ["CON", "PRN", "AUX", "NUL", "CONIN$", "CONOUT$"].contains(&base.as_str()) => {
            format!("_{short}")
        }
        _ => short.into(),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn awkward_names_become_plain_ones() {
        let names =
            ["../../x", "C:\\a\\X", "x", "nul.txt", "COM1", " ..", "a\u{202e}b.", "com10"].map(String::from);
        assert_eq!(local_names(names), ["x", "_X", "_2_x", "_nul.txt", "_COM1", "file", "a_b", "com10"]);
        assert_eq!(local_names([format!("{}.pdf", "報".repeat(90))]), [format!("{}.pdf", "報".repeat(78))]);
        assert_eq!(wire_names([".env", "a/env", "env"]), ["env", "_env", "__env"]);
        assert_eq!(wire_names([". . . .", ". . . . a"]), ["file", "a"]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7766), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn every_name_is_one_distinct_component(names in proptest::collection::vec("[aA./\\\\ 報\\x00é]{0,4}|報{90,300}", 0..30)) {
            let local = local_names(names.clone());
            for name in &local {
                let parts: Vec<_> = std::path::Path::new(name).components().collect();
                prop_assert!(matches!(parts[..], [std::path::Component::Normal(_)]) && name.len() <= 255, "{name:?}");
            }
            prop_assert_eq!(local.iter().map(|name| name.to_lowercase()).collect::<HashSet<_>>().len(), names.len());
            for name in wire_names(names.iter().map(String::as_str)) {
                prop_assert_eq!(&wire_name(&name), &name);
            }
        }
    }
}
