//! Text as Windows and word processors save it.

use serde_json::json;
use tailpost_testkit::World;

use super::{open_hub, write};
use crate::assert_has;
use crate::claims::{office, row};
use crate::crew::{SECRET, fields, issue, mail};
use crate::worker::work;

/// UTF-8 with a mark, and UTF-16 both ways round.
fn saved(text: &str) -> [Vec<u8>; 3] {
    let marked = format!("\u{feff}{text}");
    let wide = |bytes: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(bytes).collect();
    [wide(u16::to_le_bytes), wide(u16::to_be_bytes), marked.clone().into()]
}

#[test]
fn standard_input_and_payload_files_give_the_clean_text() {
    let desk = World::new().node("desk", |_| {});
    for (text, payload) in saved("déployer 🦀").into_iter().zip(saved(r#"{"é": 1}"#)) {
        std::fs::write(desk.world.path("payload.json"), payload).unwrap();
        assert_eq!(desk.run_with_input("send localhost - --payload @payload.json", &text).code, Some(0));
        let envelope = &desk.json(&format!("show {}", desk.rows("inbox").pop().unwrap()["id"]))["envelope"];
        assert_eq!(
            (&envelope["text"], &envelope["ext"]["payload"]),
            (&json!("déployer 🦀"), &json!({"é": 1}))
        );
    }
    // The limit is on the text, not on how it was saved.
    assert_eq!(desk.run_with_input("send localhost -", &saved(&"a".repeat(200_000))[0]).code, Some(0));
    for unclear in [&b"d\xe9ployer"[..], b"g\0o\0"] {
        assert_has(desk.run_with_input("send localhost -", unclear).stderr, "UTF-16");
    }
    assert_has(desk.run("send localhost hi --payload '{“a”: 1}'").stderr, "curly quotes");
}

#[test]
fn a_config_can_be_read_edited_and_rolled_back() {
    let desk = World::new().node("desk", |_| {});
    let path = desk.home.join("config.json");
    for config in saved("{\"agents\": {\"zoë\": {}}}\r\n") {
        std::fs::write(&path, config).unwrap();
        desk.ok("agents add other --apply");
        assert_eq!(desk.rows("agents").len(), 2);
        desk.ok("config rollback --apply");
        assert_eq!(desk.rows("agents").iter().map(|it| fields(it, "agent")).collect::<Vec<_>>(), ["zoë"]);
    }
    for (config, words) in [("{“agents”: {}}".as_bytes(), "curly quotes"), (b"{} // zo\xeb", "not UTF-8")]
    {
        std::fs::write(&path, config).unwrap();
        assert_has(desk.run("config check").stderr, words);
    }
}

#[test]
fn secrets_hook_bodies_and_route_test_files_are_read_alike() {
    let hub = open_hub(|_| {});
    for (place, secret) in saved(&format!("{SECRET}\r\n")).into_iter().enumerate() {
        std::fs::write(hub.home.join("secret"), secret).unwrap();
        let body = &saved(&issue("octocat", &format!("é{place}")).to_string())[place];
        hub.deliver("gh", "issues", body);
        write(&hub, "event.json", body);
        assert_eq!(hub.json("route test event.json --source gh")["event"]["title"], format!("é{place}"));
    }
    assert_eq!(mail(&hub, 3, "title"), ["é0", "é1", "é2"]);
    for (body, words) in [("{“a”: 1}".as_bytes(), "curly quotes"), (b"\"\xe9\"", "not UTF-8")] {
        hub.try_send(&hub.signed("gh", "ping", SECRET, body)).unwrap().assert_refused(400, words);
    }
    std::fs::write(hub.home.join("secret"), b"s\0e\0").unwrap();
    assert_has(hub.finding("source_secret").unwrap(), "UTF-16");
}

#[test]
fn a_workers_output_is_its_result_however_it_is_encoded() {
    let solo = office(&json!({}));
    for output in saved("réussi") {
        std::fs::write(solo.home.join("output"), output).unwrap();
        let id = solo.id("send @a go");
        solo.ok(&work("--drain --complete-on-exit", "cat output"));
        assert_eq!(row(&solo, &id)["outcome"]["text"], "réussi");
    }
}
