//! The one rule of ARCHITECTURE.md that cargo does not enforce: no circle of imports among sibling modules.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

type Module = Vec<String>;
type Imports = BTreeMap<Module, BTreeSet<Module>>;

fn read_modules(folder: &Path, parent: &[String], sources: &mut BTreeMap<Module, String>) {
    for entry in std::fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        let name = path.file_stem().unwrap().to_str().unwrap();
        let mut module = parent.to_vec();
        if !["mod", "lib", "main"].contains(&name) {
            module.push(name.into());
        }
        if path.is_dir() {
            read_modules(&path, &module, sources);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            let source = std::fs::read_to_string(&path).unwrap();
            let product = source.split("#[cfg(test)]\nmod tests {").next().unwrap();
            sources.entry(module).or_default().push_str(product);
        }
    }
}

/// Each path in a source that starts with `crate::` or `super::`, from the crate's root.
fn paths_in(source: &str, module: &[String]) -> Vec<Module> {
    let mut paths = Vec::new();
    for (at, _) in source.match_indices("crate::").chain(source.match_indices("super::")) {
        if source[..at].ends_with(':') {
            continue;
        }
        let rest = &source[at..];
        let end = rest.find(|c: char| !c.is_alphanumeric() && c != '_' && c != ':').unwrap();
        let group = rest[end..].strip_prefix('{').map_or("", |group| group.split('}').next().unwrap());
        for last in group.split(',') {
            let mut path = module.to_vec();
            for part in format!("{}{}", &rest[..end], last.trim()).split("::") {
                match part {
                    "crate" => path.truncate(1),
                    "super" => drop(path.pop()),
                    _ => path.push(part.into()),
                }
            }
            paths.push(path);
        }
    }
    paths
}

/// The siblings that each module, or anything inside it, imports from.
fn imports(sources: &BTreeMap<Module, String>) -> Imports {
    let mut imports = Imports::new();
    for (module, source) in sources {
        for path in paths_in(source, module) {
            let Some(fork) = module.iter().zip(&path).position(|(ours, theirs)| ours != theirs) else {
                continue;
            };
            imports.entry(module[..=fork].to_vec()).or_default().insert(path[..=fork].to_vec());
        }
    }
    imports
}

/// The modules that are in a circle, or import from one.
fn tangled(mut imports: Imports) -> Vec<String> {
    while let Some(leaf) = imports
        .iter()
        .find(|(_, used)| used.iter().all(|module| !imports.contains_key(module)))
        .map(|(leaf, _)| leaf)
    {
        imports.remove(&leaf.clone());
    }
    imports.keys().map(|module| module.join("::")).collect()
}

#[test]
fn no_modules_import_each_other_in_a_circle() {
    let mut sources = BTreeMap::new();
    for entry in std::fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("..")).unwrap() {
        let entry = entry.unwrap();
        if entry.path().join("src").is_dir() {
            read_modules(
                &entry.path().join("src"),
                &[entry.file_name().into_string().unwrap()],
                &mut sources,
            );
        }
    }
    assert_eq!(tangled(imports(&sources)), [""; 0]);

    sources.get_mut(&["store", "intake"].map(String::from)[..]).unwrap().push_str("use crate::{Tx, outbox};");
    assert!(tangled(imports(&sources)).contains(&"store::outbox".into()));
}
