//! The manual agrees with the binary.

use std::path::{Path, PathBuf};

use tailpost_testkit::World;

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

fn pages() -> Vec<(PathBuf, String)> {
    let docs = root().join("docs").read_dir().unwrap().map(|entry| entry.unwrap().path());
    let paths = docs.chain([root().join("README.md")]);
    paths.map(|path| (path.clone(), std::fs::read_to_string(path).unwrap())).collect()
}

#[test]
fn the_references_are_current() {
    let server = World::new().node("server", |_| {});
    for page in ["cli", "config"] {
        let saved = std::fs::read_to_string(root().join(format!("docs/{page}.md"))).unwrap();
        assert!(
            saved == server.ok(&format!("generate {page}")),
            "run: tailpost generate {page} > docs/{page}.md"
        );
    }
}

#[test]
fn every_link_leads_to_a_file() {
    for (path, text) in pages() {
        let targets = text.split("](").skip(1).filter_map(|rest| rest.split([')', '#']).next());
        for target in targets.filter(|target| {
            Path::new(target).extension().is_some_and(|it| it == "md") && !target.contains("://")
        }) {
            assert!(path.with_file_name(target).exists(), "{} links to {target}", path.display());
        }
    }
}

/// `--help` at the end makes the parser check every word before it, and run nothing.
#[test]
fn every_command_shown_has_real_subcommands_and_flags() {
    let (server, mut checked) = (World::new().node("server", |_| {}), 0);
    for (path, text) in pages() {
        let text = text.replace("\\\n", "");
        let blocks = text.split("```sh\n").skip(1).filter_map(|rest| rest.split("```").next());
        for line in blocks.flat_map(str::lines).filter_map(|line| line.strip_prefix("tailpost ")) {
            let line =
                [" | ", " &", " #", " -- ", " > "].iter().fold(line, |it, end| it.split(end).next().unwrap());
            if !line.contains('$') {
                let output = server.run(&format!("{line} --help"));
                assert_eq!(output.code, Some(0), "{}: {line}\n{}", path.display(), output.stderr);
                checked += 1;
            }
        }
    }
    assert!(checked > 50, "only {checked} commands were found");
}
