//! What becomes of nodes: ids that are given out again, keys that expire, and nodes that are no peers.

use serde_json::{Value, json};
use tailpost_tailnet::sim::SimNode;
use tailpost_testkit::{Machine, World, eventually};

use crate::assert_has;

const FIRST: &str = "2026-01-02T03:04:05.123456789Z";
const REBUILT: &str = "2027-01-02T03:04:05.5+01:00";

fn numbered(id: &str, user: &str, created: &str) -> impl FnOnce(&mut SimNode) {
    move |node| (node.id, node.user, node.created) = (id.into(), user.into(), Some(created.into()))
}

fn sent_row(machine: &Machine, id: &str) -> Value {
    machine.rows("outbox").into_iter().find(|row| row["id"] == id).unwrap()
}

/// A server that node 2 may wake and node 3 may not write to, and those two.
fn before_the_rebuild() -> [Machine; 3] {
    let world = World::new();
    let machines = [("server", "1"), ("laptop", "2"), ("pest", "3")]
        .map(|(name, id)| world.node(name, numbered(id, "alice", FIRST)));
    machines[0].configure(&json!({"deny": ["node:33"], "wake_policy": {"peers": {"node:32": "now"}}}));
    machines[0].serve();
    machines
}

/// Bob's machine becomes node 2, at the laptop's old address, and the laptop becomes node 3.
fn rebuild(laptop: &Machine) -> Machine {
    let (world, old) = (&laptop.world, laptop.world.net.node("laptop"));
    let ips = world.net.node("pest").ips;
    world.net.remove("pest");
    world.net.update("laptop", |node| {
        numbered("3", "alice", REBUILT)(node);
        node.ips = ips;
    });
    let stranger = world.node("stranger", |node| {
        numbered("2", "bob", REBUILT)(node);
        node.ips = old.ips;
    });
    stranger.serve();
    stranger
}

#[test]
fn a_node_that_gets_anothers_id_gets_none_of_its_mail_files_or_requests() {
    let [server, laptop, _] = before_the_rebuild();
    let asked = laptop.id("request send server/operator 'a question' --transport pull");
    std::fs::write(server.world.path("private.txt"), "private").unwrap();
    let waiting = server.id("send laptop private --file private.txt");
    let token: String = server.store().query_row("SELECT token FROM offers", [], |row| row.get(0)).unwrap();
    let stranger = rebuild(&laptop);

    eventually("the mail to be held", || {
        server.ok("outbox flush");
        sent_row(&server, &waiting)["error"].to_string().contains("another machine, stranger")
    });
    assert_has(&sent_row(&server, &waiting)["to"], "laptop.example.ts.net");
    assert_eq!(stranger.connect(&server).get(&format!("/f/{token}/private.txt")).status, 404);
    assert_eq!(stranger.connect(&server).get(&format!("/requests/{asked}")).status, 404);
    assert_has(server.finding("node_replaced").unwrap(), "1 message for laptop");
    assert_has(&server.json(&format!("why {waiting}"))["next"], "--to MACHINE");
    assert_has(server.log(), "an id has passed to another node");
    assert_has(server.error("send node:32 private", "unknown_peer"), "before it became stranger");

    // It is a peer like any other, over push and pull.
    assert_eq!(server.json("send stranger welcome")["state"], "delivered");
    assert_eq!(stranger.texts(), ["welcome"]);
    for transport in ["push", "pull"] {
        let id = stranger.id(&format!("request send server/operator 'and mine' --transport {transport}"));
        server.ok(&format!("reply {id} yours"));
        assert_eq!(stranger.json(&format!("request wait {id}"))["state"], "completed");
    }

    laptop.serve();
    assert_eq!(laptop.json("whoami")["stable_name"], "node:33");
    assert_eq!(server.json(&format!("outbox retry {waiting} --to laptop"))["state"], "delivered");
    assert_has(laptop.ok(&format!("fetch {waiting}")), "private.txt");
    assert_eq!(server.finding("node_replaced"), None);
}

#[test]
fn neither_a_right_nor_a_denial_passes_with_an_id() {
    let [server, laptop, pest] = before_the_rebuild();
    let wake =
        |peer: &Machine| peer.post(&server, &json!({"wake": "now"})).json()["wake"]["effective"].clone();
    assert_eq!([wake(&laptop), wake(&pest)], [json!("now"), Value::Null]);
    server.kill();
    let stranger = rebuild(&laptop);
    server.serve();
    assert_eq!([wake(&stranger), wake(&laptop)], ["batch", "batch"]);
    let found = server.finding("rule_matches_nobody").unwrap();
    assert_has(&found, "\"node:33\" in deny matches nobody: it was for pest");
    assert_has(&found, "it was for laptop.example.ts.net, and that id now belongs to stranger");

    server.error("policy set --deny node:32 --apply", "unknown_peer");
    server.ok("policy set --deny stranger --apply");
    assert_eq!([wake(&stranger), wake(&laptop)], [Value::Null, json!("batch")]);
}

#[test]
fn a_machine_key_tells_nodes_apart_where_only_whois_has_one() {
    let world = World::new();
    let (server, _laptop) = (world.node("server", |_| {}), world.node("laptop", |_| {}));
    let whois = |node: &mut SimNode, key: &str| {
        let about =
            json!({"StableID": node.id, "Name": node.dns_name, "Machine": key, "Addresses": [node.ips[0]]});
        node.whois = Some(json!({"Node": about, "UserProfile": {"LoginName": node.user}}));
    };
    world.net.update("laptop", |node| whois(node, "mkey:aa"));
    let waiting = server.id("send laptop private");
    let old = world.net.node("laptop");
    world.net.remove("laptop");
    let stranger = world.node("stranger", |node| {
        (node.id, node.ips) = (old.id, old.ips);
        whois(node, "mkey:bb");
    });
    stranger.serve();
    assert_eq!(server.json("send stranger welcome")["state"], "delivered");
    server.ok("outbox flush");
    assert_has(&sent_row(&server, &waiting)["error"], "another machine");
    assert_eq!(stranger.texts(), ["welcome"]);
}

#[test]
fn mail_is_not_moved_while_its_addressee_is_there() {
    let [server, ..] = before_the_rebuild();
    let waiting = server.id("send laptop private");
    server.error(&format!("outbox retry {waiting} --to pest"), "wrong_state");
    assert_has(&sent_row(&server, &waiting)["to"], "laptop");
}

#[test]
fn mail_for_a_node_whose_key_has_expired_waits_for_its_login() {
    let world = World::new();
    let (server, laptop) = (world.daemon("server", &json!({})), world.daemon("laptop", &json!({})));
    world.net.update("laptop", |node| node.expired = true);
    let sent = server.json("send laptop waited");
    assert_eq!(sent["state"], "queued");
    assert_has(&sent["error"], "key has expired");
    assert_has(server.ok("peers"), "its key has expired");
    assert_has(server.finding("peer_expired").unwrap(), "1 message for laptop");
    assert_has(server.error("policy explain laptop", "unknown_peer"), "key has expired");
    assert_eq!(laptop.texts(), Vec::<String>::new());
    world.net.update("laptop", |node| node.expired = false);
    eventually("the mail to arrive", || laptop.texts() == ["waited"]);
}

#[test]
fn exit_nodes_and_funnels_relays_are_no_peers() {
    let world = World::new();
    let me = world.node("me", |_| {});
    let add = |key, name: &str, tag: &str| {
        world.net.add(key, |node| (node.dns_name, node.tags) = (name.into(), vec![tag.into()])).unwrap()
    };
    add("exit", "se-sto-wg-001.mullvad.ts.net", "tag:mullvad-exit-node");
    add("relay", "", "tag:ingress");
    add("own", "mullvad.example.ts.net", "tag:ingress");
    let names: Vec<_> = me.rows("peers").iter().map(|peer| peer["node"].clone()).collect();
    assert_eq!(names, ["mullvad.example.ts.net"]);
}

#[test]
fn the_owner_is_known_where_a_short_status_has_no_users() {
    let me = World::new().node("me", |node| node.is_old = true);
    assert_eq!(me.json("whoami")["user"], "me@example.com");
}

#[test]
fn init_never_admits_users_that_it_cannot_see() {
    let world = World::new();
    let me = world.node("me", |node| node.user = "bob".into());
    let ci = world.node("ci", |node| node.tags = vec!["tag:ci".into()]);
    assert_eq!(me.json("init")["needs_replace"], true);
    assert_eq!(me.json("init --replace --apply")["grant"]["src"], json!(["bob@", "tag:ci"]));
    me.serve();
    let hidden = world.node("hidden", |_| {});
    assert_eq!([&ci, &hidden].map(|peer| peer.post(&me, &json!({})).status), [202, 403]);
    assert_has(me.error("send nowhere hi", "unknown_peer"), "policy hides it");
}
