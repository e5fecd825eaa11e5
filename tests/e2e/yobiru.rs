//! A strict tailmsg v1 peer that closes each connection, and how tailpost gets on with it.

use serde_json::{Value, json};
use tailpost_testkit::http::{Mock, Reply, json_response, response};
use tailpost_testkit::{Machine, SUFFIX, World, eventually};

use crate::assert_has;

pub struct Yobiru {
    pub machine: Machine,
    pub mock: Mock,
}

/// Why version 1 would refuse an envelope, written from its specification and not from our parser.
pub fn v1_fault(envelope: &Value, receiver: &str) -> Option<String> {
    let unlisted = |value: &Value, listed: &str| {
        value
            .as_object()?
            .iter()
            .find(|(key, value)| value.is_null() || !listed.split(' ').any(|k| k == *key))
            .map(|(key, _)| key.clone())
    };
    let items = |value: &Value| value.as_array().cloned().unwrap_or_default();
    let from = envelope["from"].as_str().unwrap_or_default();
    let is_pull = envelope["request"]["transport"] == "pull";
    unlisted(envelope, "v id reply_to from to ts kind text wake agent from_agent fetch request response")
        .or_else(|| unlisted(&envelope["request"], "timeout_seconds reply_port transport uploads"))
        .or_else(|| unlisted(&envelope["response"], "state seq"))
        .or_else(|| {
            items(&envelope["request"]["uploads"])
                .iter()
                .find_map(|u| unlisted(u, "token name sha256 size mime"))
        })
        .or_else(|| {
            items(&envelope["fetch"]).iter().find_map(|f| unlisted(f, "url sha256 size name mime expires"))
        })
        .or_else(|| {
            items(&envelope["fetch"])
                .iter()
                .find(|f| !f["url"].as_str().unwrap().starts_with(&format!("http://{from}:")))
                .map(|_| "url".into())
        })
        .or_else(|| (envelope["ts"].as_str().is_none_or(|ts| ts.len() != 20)).then(|| "ts".into()))
        .or_else(|| (envelope["to"] != receiver).then(|| "to".into()))
        .or_else(|| {
            (if is_pull { !from.starts_with("node:") } else { !from.ends_with(SUFFIX) })
                .then(|| "from".into())
        })
}

impl Yobiru {
    pub fn start(world: &World, name: &str) -> Self {
        Self::with(world, name, |_| None)
    }

    /// `special` may answer a valid request in place of the usual acceptance.
    pub fn with(
        world: &World,
        name: &str,
        special: impl Fn(&Reply) -> Option<Vec<u8>> + Send + Sync + 'static,
    ) -> Self {
        let machine = world.node(name, |_| {});
        let node = machine.dns_name();
        let mock = Mock::start(machine.port(), move |request| {
            let envelope = request.json();
            if let Some(key) =
                request.target.starts_with("POST").then(|| v1_fault(&envelope, &node)).flatten()
            {
                return json_response(400, &json!({"ok": false, "error": format!("bad {key}")}));
            }
            special(request).unwrap_or_else(|| match request.target.as_str() {
                "GET /info" => {
                    let capabilities = ["request-lifecycle-v1", "request-pull-v1"];
                    json_response(
                        200,
                        &json!({"ok": true, "product": "yobiru", "node": node, "capabilities": capabilities}),
                    )
                }
                "POST /msg" => json_response(202, &json!({"ok": true, "id": envelope["id"]})),
                _ => json_response(404, &json!({"ok": false, "error": "not found"})),
            })
        });
        Self { machine, mock }
    }

    pub fn messages(&self) -> Vec<Value> {
        self.mock.seen("POST /msg").iter().map(Reply::json).collect()
    }
}

#[test]
fn a_backlog_goes_one_by_one_and_retries_are_unchanged() {
    let world = World::new();
    let failures = std::sync::atomic::AtomicU8::new(0);
    let old = Yobiru::with(&world, "old", move |request| {
        let fail =
            request.target == "POST /msg" && failures.fetch_add(1, std::sync::atomic::Ordering::SeqCst) == 0;
        fail.then(|| response(500, "", b""))
    });
    let laptop = world.daemon("laptop", &json!({}));
    world.net.set_link("laptop", &old.machine.name, tailpost_tailnet::sim::Link::Blocked);
    world.net.update("old", |node| node.online = false);
    laptop.ok("send old/秘書 one --wake now --as codex");
    laptop.ok("send old/秘書 two");
    laptop.ok("send old other");
    world.net.set_link("laptop", "old", tailpost_tailnet::sim::Link::Open);
    world.net.update("old", |node| node.online = true);

    eventually("all three", || laptop.rows("outbox --state delivered").len() == 3);
    let posts = old.mock.seen("POST");
    assert_eq!(
        old.messages().iter().map(|m| m["text"].clone()).collect::<Vec<_>>(),
        ["one", "other", "one", "two"]
    );
    assert_eq!(posts[0].body, posts[2].body);
    assert_has(laptop.ok("send old three"), "does not say whether anyone was woken");
}

#[test]
fn a_stray_web_server_does_not_count_as_a_delivery() {
    let world = World::new();
    let _web = Yobiru::with(&world, "web", |_| Some(response(200, "", b"<html>hello</html>")));
    let sent = world.node("laptop", |_| {}).json("send web hello");
    assert_eq!(sent["state"], "queued");
    assert_has(&sent["error"], "not a receipt");
}
