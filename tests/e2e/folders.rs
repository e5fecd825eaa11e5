//! A folder travels as one tar archive.

use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};
use tailpost_testkit::{Machine, World};

use crate::assert_has;
use crate::claims::office;
use crate::files::entries;
use crate::mcp::Client;
use crate::worker::work;

fn write(path: &Path, text: &str) {
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    std::fs::write(path, text).unwrap();
}

fn read(path: impl AsRef<Path>) -> String {
    std::fs::read_to_string(path).unwrap()
}

fn names(files: &[Value]) -> Vec<&str> {
    files.iter().map(|file| file["name"].as_str().unwrap()).collect()
}

/// Unpacks a fetched file with the system's own tar, and gives the folder that it went into.
fn unpack(machine: &Machine, file: &Value) -> PathBuf {
    let folder = tempfile::tempdir_in(machine.world.path("")).unwrap().keep();
    let tar = Command::new("tar").args(["-xf", file["path"].as_str().unwrap(), "-C"]).arg(&folder).status();
    assert!(tar.unwrap().success());
    folder
}

#[test]
fn a_folder_arrives_whole_and_its_symlinks_stay_inside() {
    let world = World::new();
    let (laptop, server) = (world.daemon("laptop", &json!({})), world.daemon("server", &json!({})));
    let (site, deep) = (world.path("site"), format!("{}/報告 1.txt", "d".repeat(150)));
    for name in [".hidden", "run", "sub/page", &deep] {
        write(&site.join(name), name);
    }
    std::fs::create_dir(site.join("empty")).unwrap();
    std::fs::set_permissions(site.join("run"), PermissionsExt::from_mode(0o700)).unwrap();
    for (target, link) in [
        (PathBuf::from("sub/page"), "down"),
        (site.join("run"), "sub/absolute"),
        ("../../site/run".into(), "sub/round"),
        (site.clone(), "itself"),
    ] {
        symlink(target, site.join(link)).unwrap();
    }
    for line in
        ["send server here --file site/", "request send server here --file site/sub/.. --transport pull"]
    {
        let files = server.rows(&format!("fetch {}", laptop.id(line)));
        assert_eq!(names(&files), ["site.tar"]);
        let copy = unpack(&server, &files[0]).join("site");
        assert_eq!(entries(&copy), entries(&site));
        assert_eq!([read(copy.join(&deep)), read(copy.join("down"))], [&deep, "sub/page"]);
        for link in ["sub/absolute", "sub/round"] {
            assert_eq!(std::fs::read_link(copy.join(link)).unwrap(), Path::new("../run"));
        }
        assert_eq!(copy.join("itself").canonicalize().unwrap(), copy.canonicalize().unwrap());
        assert_ne!(copy.join("run").metadata().unwrap().permissions().mode() & 0o100, 0);
    }
}

#[test]
fn the_same_contents_are_the_same_message_for_a_request_key() {
    let solo = office(&json!({}));
    let files: Vec<_> = (0..30).map(|n| format!("{}/{n}", n % 3)).collect();
    for name in &files {
        write(&solo.world.path("one/site").join(name), name);
    }
    let first = solo.id("send @a here --file one/site --key k");
    for name in files.iter().rev() {
        let path = solo.world.path("other/site").join(name);
        write(&path, name);
        std::fs::File::open(&path).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
        std::fs::set_permissions(&path, PermissionsExt::from_mode(0o600)).unwrap();
    }
    assert_eq!(solo.id("send @a here --file other/site --key k"), first);
    write(&solo.world.path("other/site/0/0"), "changed");
    solo.error("send @a here --file other/site --key k", "request_key_conflict");
}

#[test]
fn what_cannot_travel_is_named_and_nothing_is_sent() {
    let solo = office(&json!({}));
    let (site, odd) = (solo.world.path("site"), solo.world.path("site/sub/odd"));
    write(&site.join("sub/page"), "page");
    write(&solo.world.path("secret"), "secret");
    for target in [solo.world.path("secret"), "../../secret".into(), "../..".into(), "/no/such/file".into()] {
        symlink(target, &odd).unwrap();
        assert_has(
            &solo.error("send @a here --file site", "bad_file")["message"],
            "sub/odd in it is a symlink",
        );
        std::fs::remove_file(&odd).unwrap();
    }
    assert!(Command::new("mkfifo").arg(&odd).status().unwrap().success());
    assert_has(&solo.error("send @a here --file site", "bad_file")["message"], "a pipe");
    std::fs::remove_file(&odd).unwrap();
    assert_has(&solo.error("send @a here --file .", "bad_file")["message"], "own store");
    std::fs::File::create(&odd).unwrap().set_len(1 << 40).unwrap();
    solo.error("send @a here --file site", "too_large");
    assert!(solo.texts().is_empty() && entries(&solo.home.join("outbox")).is_empty());
}

#[test]
fn a_models_limits_on_files_hold_inside_a_folder() {
    let solo = World::new().node("solo", |_| {});
    let sources = json!({"ci": {"type": "generic", "secret_file": "~/project/keys/deep/key"}});
    solo.configure(&json!({"agents": {"a": {}}, "sources": sources}));
    for name in ["project/keys/deep/key", "project/src/main", "project/linked/own", "outside/file"] {
        write(&solo.world.path(name), name);
    }
    symlink("../keys/deep/key", solo.world.path("project/linked/key")).unwrap();
    symlink("../outside", solo.world.path("project/door")).unwrap();
    let mut client = Client::start(&solo, "a");
    let mut send = |path| client.call("send", &json!({"to": "@operator", "text": "see", "files": [path]}));
    assert_eq!(send("src")["sent"][0]["files"], json!(["src.tar"]));
    for barred in [".", "keys", "linked", "door", "../outside", "../solo"] {
        assert_eq!(send(barred)["error"]["code"], "bad_file", "{barred}");
    }
}

#[test]
fn a_runs_result_files_never_strand_it() {
    let solo = office(&json!({}));
    let result = |script: &str| {
        let id = solo.id("request send @a job");
        solo.ok(&work(
            "--drain --complete-on-exit",
            &format!("cd $TAILPOST_RESULT_FILES; {script}; echo built"),
        ));
        let view = solo.json(&format!("request wait {id} --timeout 30s"));
        assert_eq!(view["response"]["text"], "built\n");
        solo.rows(&format!("fetch {}", view["final_response_id"]))
    };
    let files = result(
        "mkdir dist; echo app > dist/app; echo log > log; mkfifo pipe
         ln -s $TAILPOST_HOME/config.json dist/leak; ln -s $TAILPOST_HOME home",
    );
    assert_eq!(names(&files), ["dist.tar", "log", "left-out.txt"]);
    assert_eq!(entries(&unpack(&solo, &files[0]).join("dist")), ["app"]);
    let left_out = read(files[2]["path"].as_str().unwrap());
    assert_eq!(
        left_out.lines().map(|line| line.split(':').next().unwrap()).collect::<Vec<_>>(),
        ["home", "pipe", "dist/leak"]
    );

    let files = result("touch $(seq 150)");
    assert_eq!(names(&files), ["files.tar"]);
    assert_eq!(entries(&unpack(&solo, &files[0]).join("files")).len(), 150);
}
