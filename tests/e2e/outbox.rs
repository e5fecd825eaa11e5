//! Mail that cannot be delivered at once.

use serde_json::json;
use tailpost_tailnet::sim::Link;

use crate::assert_has;
use crate::support::{World, eventually};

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
        laptop.rows("outbox flush")[0]["error"] == "the node is no longer on the tailnet"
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
