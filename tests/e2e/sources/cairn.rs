//! Cairn's bundles, files and comments.

use serde_json::{Value, json};
use tailpost_testkit::http::{Mock, json_response, response};
use tailpost_testkit::merged;

use super::{envelope, open_hub, write};
use crate::assert_has;
use crate::crew::{Hub, fields};

const PNG: &[u8] = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR";

fn screenshot() -> Vec<u8> {
    [PNG, &vec![7; 5 << 20]].concat()
}

fn start() -> (Mock, Hub) {
    let cairn = Mock::start(0, |request| match request.target.trim_start_matches("GET /v1/artifacts/") {
        "listed" => json_response(200, &json!({"members": [{"name": "task.md"}, {"name": "img/shot.png"}]})),
        "unlisted" | "bare" => json_response(200, &json!({"share_type": "bundle"})),
        "GET /unlisted" => {
            response(200, "", br#"<a data-file-name="q&amp;a.md"></a><a data-file-name="icon.png">"#)
        }
        "listed/members/task.md" | "unlisted/members/q&a.md" | "note/body" => response(200, "", b"fix it"),
        "listed/members/img/shot.png" | "image/body" => response(200, "", &screenshot()),
        "unlisted/members/icon.png" => response(200, "", PNG),
        "blank/body" => response(200, "", b" \n"),
        _ => response(404, "", b""),
    });
    let hub = open_hub(|config| {
        config["sources"]["cairn"]["server"] = format!("http://127.0.0.1:{}", cairn.port).into()
    });
    (cairn, hub)
}

fn happening(kind: &str, id: &str, extra: &Value) -> Value {
    let data = json!({"id": id, "title": id, "actor_id": "octocat", "tags": ["handoff"], "url": "https://c.example/1"});
    json!({"kind": kind, "event_id": format!("{kind} {id}"), "data": merged(data, extra)})
}

#[test]
fn text_members_are_text_and_others_are_files() {
    let (_cairn, hub) = start();
    for (id, share_type, text, file) in [
        (
            "listed",
            "bundle",
            "--- task.md\nfix it\n--- img/shot.png\n(attached as the file shot.png)",
            screenshot(),
        ),
        (
            "unlisted",
            "bundle",
            "--- q&a.md\nfix it\n--- icon.png\n(attached as the file icon.png)",
            PNG.into(),
        ),
        ("image", "image", "(attached as the file image)", screenshot()),
    ] {
        let event =
            hub.event("cairn", "", &happening("artifact.created", id, &json!({"share_type": share_type})));
        assert_eq!(envelope(&hub, &event)["text"], text);
        let files = hub.rows(&format!("fetch {}", event["messages"][0]));
        assert!(files.iter().map(|it| std::fs::read(fields(it, "path")).unwrap()).eq([file]), "{id}");
    }
}

#[test]
fn a_handoff_with_nothing_to_give_or_too_much_fails_and_a_dry_run_says_the_same() {
    let (cairn, hub) = start();
    hub.reconfigure(|config| {
        config["max_fetch_bytes"] = 1_000_000.into();
        config["routes"][0]["expr"] = r#".text == "fix it""#.into();
    });
    for (id, share_type, expected) in [
        ("bare", "bundle", "lists no members"),
        ("blank", "markdown", "it is empty"),
        ("image", "image", "too large"),
        ("note", "markdown", "routed"),
    ] {
        let payload = happening("artifact.created", id, &json!({"share_type": share_type}));
        write(&hub, "event.json", payload.to_string());
        let dry = fields(&hub.json("route test event.json --source cairn"), "state reason");
        assert_eq!(dry, fields(&hub.event("cairn", "", &payload), "state reason"));
        assert_has(dry, expected);
    }
    assert_eq!(hub.rows("inbox").len(), 1);
    drop(cairn);
    assert_has(
        fields(&hub.json("route test event.json --source cairn"), "state reason"),
        "new Cairn cannot be reached",
    );
}

#[test]
fn a_comment_has_its_text_and_a_reaction_vouches_for_no_title() {
    let (_cairn, hub) = start();
    let comment = happening("comment.created", "plan", &json!({"comment": {"body": "ship it"}}));
    let event = hub.event("cairn", "", &comment);
    assert_eq!(
        fields(&event, "kind title text url writer"),
        "comment plan ship it https://c.example/1 octocat"
    );
    let reaction = happening("reaction.added", "1", &json!({"title": "LURE", "reaction": {"emoji": "👍"}}));
    let sent = envelope(&hub, &hub.event("cairn", "", &reaction));
    assert!(sent["text"] == "👍" && !sent.to_string().contains("LURE"), "{sent}");
}
