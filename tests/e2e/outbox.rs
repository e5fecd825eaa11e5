//! Mail that cannot be delivered at once.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::json;
use tailpost_tailnet::sim::Link;
use tailpost_testkit::http::json_response;
use tailpost_testkit::{World, eventually};

use crate::assert_has;
use crate::files::{offered_path, sha256, write};
use crate::yobiru::Yobiru;

#[test]
fn a_backlog_leaves_in_order_when_its_peer_returns_and_delays_nobody_else() {
    let world = World::new();
    let [laptop, away, near] = ["laptop", "away", "near"].map(|name| world.daemon(name, &json!({})));
    world.net.update("away", |node| node.online = false);
    for text in ["one", "two", "three"] {
        assert_eq!(laptop.json(&format!("send away {text}"))["state"], "queued");
    }
    assert_eq!(laptop.json("send near hello")["state"], "delivered");
    assert_eq!(near.texts(), ["hello"]);

    world.net.update("away", |node| node.online = true);
    eventually("the backlog", || laptop.rows("outbox --state queued").is_empty());
    assert_eq!(away.texts(), ["one", "two", "three"]);
}

#[test]
fn with_no_daemon_send_tries_once_and_flush_tries_again() {
    let world = World::new();
    let (laptop, server) = (world.node("laptop", |_| {}), world.node("server", |_| {}));
    let output = laptop.run("send server one");
    assert_has(&output.stdout, "nothing listens");
    assert_has(&output.stderr, "tailpost serve");
    assert_eq!((output.code, &laptop.rows("outbox")[0]["maybe_delivered"]), (Some(0), &json!(false)));
    assert_eq!(laptop.rows("outbox flush")[0]["queued"], 1);

    // The last known peers are enough to address mail while Tailscale is down.
    world.net.stop("laptop");
    assert_has(&laptop.json("send server two")["error"], "cannot reach tailscaled");
    laptop.start_tailscale();
    server.serve();
    assert_eq!(laptop.rows("outbox flush")[0]["settled"], 2);
    assert_eq!(server.texts(), ["one", "two"]);
}

#[test]
fn a_refused_message_steps_aside_and_can_be_retried() {
    let world = World::new();
    let laptop = world.daemon("laptop", &json!({}));
    let server = world.node("server", |_| {});
    server.configure(&json!({"agents": {"closed": {"accept_from": ["tag:ci"]}}}));
    let ids =
        ["server one", "server/closed two", "server three"].map(|rest| laptop.id(&format!("send {rest}")));
    server.serve();
    laptop.ok("outbox flush");
    assert_eq!(server.texts(), ["one", "three"]);
    let refused = &laptop.rows("outbox --state refused")[0];
    assert_eq!((&refused["id"], &refused["maybe_delivered"]), (&json!(ids[1]), &json!(false)));
    assert_has(&refused["error"], "agents.closed.accept_from");

    laptop.error(&format!("outbox retry {}", ids[1]), "refused");
    server.ok("agents add closed --accept-from laptop --apply");
    assert_eq!(laptop.json(&format!("outbox retry {}", ids[1]))["state"], "delivered");
    laptop.error(&format!("outbox cancel {}", ids[1]), "wrong_state");
}

#[test]
fn cancelled_and_expired_messages_stay_listed_and_are_not_sent() {
    let world = World::new();
    let (laptop, server) = (world.daemon("laptop", &json!({})), world.node("server", |_| {}));
    let cancelled = laptop.id("send server one");
    assert_eq!(laptop.json(&format!("outbox cancel {cancelled}"))["state"], "cancelled");
    laptop.configure(&json!({"outbox_give_up": "200ms"}));
    laptop.run("send server two");
    eventually("the expiry", || laptop.rows("outbox")[1]["state"] == "expired");
    assert_has(&laptop.rows("outbox")[1]["error"], "nothing listens");

    laptop.configure(&json!({}));
    server.serve();
    laptop.ok("send server three");
    eventually("the delivery", || server.texts() == ["three"]);
}

#[test]
fn a_lost_reply_is_doubt_and_the_retry_survives_both_being_renamed() {
    let world = World::new();
    let [laptop, server] = ["laptop", "server"].map(|name| world.daemon(name, &json!({})));
    world.net.set_link("laptop", "server", Link::LosesReplies);
    let sent = laptop.json("send server once");
    assert_eq!((&sent["state"], &sent["maybe_delivered"]), (&json!("queued"), &json!(true)));

    for name in ["laptop", "server"] {
        world.net.update(name, |node| node.dns_name = format!("new-{}", node.dns_name));
    }
    world.net.set_link("laptop", "server", Link::Open);
    eventually("the receipt", || laptop.rows("outbox")[0]["state"] == "delivered");
    eventually("the new name", || laptop.rows("outbox")[0]["to"] == "new-server.example.ts.net");
    assert_eq!(server.texts(), ["once"]);
}

#[test]
fn queued_mail_never_passes_to_a_new_holder_of_the_name_and_address() {
    let world = World::new();
    let laptop = world.daemon("laptop", &json!({}));
    let old = world.net.add("old", |node| node.dns_name = "server.example.ts.net".into()).unwrap();
    laptop.ok("send server secret");
    world.net.remove("old");
    let successor = world.node("server", |node| node.ips = old.ips);
    successor.serve();

    eventually("the verdict", || {
        laptop.rows("outbox flush")[0]["error"].to_string().contains("the node is no longer on the tailnet")
    });
    assert_eq!(laptop.json("send server welcome")["state"], "delivered");
    assert_eq!(successor.texts(), ["welcome"]);
}

#[test]
fn a_sender_over_its_quota_waits_and_keeps_its_order() {
    let world = World::new();
    let (laptop, server) = (world.daemon("laptop", &json!({})), world.node("server", |_| {}));
    server.configure(&json!({"max_pending_bytes": 1000}));
    let long = "x".repeat(450);
    let ids = [&long, &long, "short"].map(|text| laptop.id(&format!("send server {text}")));
    server.serve();
    assert_has(&laptop.rows("outbox flush")[0]["error"], "max_pending_bytes");
    assert_eq!(server.texts().len(), 1);

    server.ok(&format!("ack {}", ids[0]));
    eventually("the rest", || server.texts() == [&long, &long, "short"]);
}

/// A peer that takes pull requests, and keeps its answer to `slow` calls until it is let go.
fn slow_peer(world: &World, slow: &'static str) -> (Yobiru, impl Fn() + use<>) {
    let is_let_go = Arc::new(AtomicBool::new(false));
    let let_go = is_let_go.clone();
    let peer = Yobiru::with(world, "old", move |request| {
        if request.target.starts_with(slow) && request.json()["text"] != "quick" {
            eventually("the test to go on", || is_let_go.load(Ordering::SeqCst));
        }
        match request.target.split('/').collect::<Vec<_>>()[..] {
            ["POST ", "requests", "prepare"] => {
                Some(json_response(201, &json!({"ok": true, "id": request.json()["id"], "committed": false})))
            }
            ["PUT ", "requests", id, "uploads", token] => {
                let (sha256, size) = (sha256(&request.body), request.body.len());
                Some(json_response(
                    201,
                    &json!({"ok": true, "id": id, "token": token, "sha256": sha256, "size": size}),
                ))
            }
            _ => None,
        }
    });
    (peer, move || let_go.store(true, Ordering::SeqCst))
}

#[test]
fn a_receipt_counts_for_its_own_message_even_after_a_prune() {
    let world = World::new();
    let ((old, let_go), laptop) = (slow_peer(&world, "POST /msg"), world.daemon("laptop", &json!({})));
    let first = laptop.id("send old first");
    eventually("the attempt", || old.messages().len() == 1);
    laptop.ok(&format!("outbox cancel {first}"));
    assert_eq!(laptop.json("prune --older-than 0s --apply")["sent"], 1);
    laptop.ok("send old second");
    let_go();
    eventually("the delivery", || laptop.rows("outbox")[0]["state"] == "delivered");
    assert_eq!(old.messages()[1]["text"], "second");
}

#[test]
fn a_pull_request_that_is_cancelled_on_its_way_is_never_committed() {
    for (slow, is_answered) in [("POST /requests/prepare", true), ("PUT", true), ("PUT", false)] {
        let world = World::new();
        let ((old, let_go), laptop) = (slow_peer(&world, slow), world.daemon("laptop", &json!({})));
        write(&world, &[("input", b"data")]);
        let id = laptop.id("request send old deploy --transport pull --file input");
        eventually("the attempt", || old.mock.seen(slow).len() == 1);
        assert_eq!(laptop.json(&format!("outbox cancel {id}"))["maybe_delivered"], false);
        if is_answered {
            let_go();
        }
        laptop.error(&format!("request resume {id}"), "wrong_state");
        laptop.error(&format!("request wait {id}"), "never_ran");
        // An upload that went on would hold this up for a minute.
        laptop.ok("send old quick --wait --until delivered --timeout 40s");
        assert_eq!(old.messages()[0]["text"], "quick");
    }
}

#[test]
fn neither_a_cancelled_result_nor_a_cancelled_messages_files_can_be_collected() {
    let world = World::new();
    let [laptop, server] = ["laptop", "server"].map(|name| world.daemon(name, &json!({"prefetch_bytes": 0})));
    write(&world, &[("secret", b"data")]);
    world.net.set_link("server", "laptop", Link::LosesReplies);
    let doubtful = server.id("send laptop oops --file secret");
    eventually("its arrival", || laptop.texts() == ["oops"]);
    server.ok(&format!("outbox cancel {doubtful}"));
    assert_eq!(laptop.connect(&server).get(&offered_path(&laptop, &doubtful)).status, 404);

    laptop.kill();
    let id = laptop.id("request send server job");
    let result = server.json(&format!("request respond {id} oops"))["response_id"].clone();
    server.ok(&format!("outbox cancel {result}"));
    assert_eq!(laptop.json(&format!("request status {id} --refresh"))["outcome_known"], false);
}

#[test]
fn mail_for_other_agents_passes_what_is_stuck_and_each_agent_keeps_its_order() {
    let world = World::new();
    let (laptop, server) = (world.daemon("laptop", &json!({})), world.node("server", |_| {}));
    server.configure(&json!({"max_pending_bytes": 2000, "default_agent": "codex"}));
    let long = "x".repeat(2000);
    for rest in [&format!("server {long}"), "server/codex behind", "server/pager one", "server/pager two"] {
        laptop.ok(&format!("send {rest}"));
    }
    server.serve();
    laptop.ok("send server/pager three");
    eventually("the pager's mail", || server.texts() == ["one", "two", "three"]);
    assert_has(&laptop.rows("outbox --state queued")[0]["error"], "max_pending_bytes");

    server.configure(&json!({"default_agent": "codex"}));
    laptop.ok("outbox flush");
    eventually("the rest", || server.texts() == ["one", "two", "three", &long[..500], "behind"]);
}

#[test]
fn mail_for_other_agents_passes_an_upload_that_takes_long() {
    let world = World::new();
    let ((old, let_go), laptop) = (slow_peer(&world, "PUT"), world.daemon("laptop", &json!({})));
    write(&world, &[("input", b"data")]);
    laptop.ok("request send old/codex big --transport pull --file input");
    laptop.ok("send old/codex behind");
    laptop.ok("send old/pager quick");
    eventually("the pager's mail", || !old.messages().is_empty());
    let_go();
    eventually("the rest", || old.messages().len() == 3);
    assert_eq!(
        old.messages().iter().map(|it| it["text"].clone()).collect::<Vec<_>>(),
        ["quick", "big", "behind"]
    );
}

#[test]
fn a_reply_goes_to_the_port_of_the_home_that_wrote() {
    let world = World::new();
    let [laptop, server] = ["laptop", "server"].map(|name| world.daemon(name, &json!({})));
    let id = laptop.id("send server question --as lead");
    let address = format!("laptop.example.ts.net:{}/lead", laptop.port());
    assert_has(server.ok(&format!("show {id}")), &address);
    assert_eq!(server.json(&format!("reply {id} answer"))["to"], address);
    assert_eq!(server.json(&format!("reply {id} answer --port 9"))["to"], "laptop.example.ts.net:9/lead");
    let unsaid = laptop.post(&server, &json!({})).json()["id"].clone();
    assert_eq!(server.json(&format!("reply {unsaid} answer"))["to"], "laptop.example.ts.net");
}
