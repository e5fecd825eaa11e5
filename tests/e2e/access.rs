//! Who is admitted, and by which rule.

use serde_json::{Value, json};
use tailpost_testkit::{Machine, World, eventually};

use crate::{assert_has, assert_output, read_json, vectors_folder};

/// What a peer that asks for `now` gets: its wake level, or the refusal's status.
fn verdict(peer: &Machine, server: &Machine) -> String {
    let stable = tailpost_config::NodeId(peer.world.net.node(&peer.name).id).stable_name();
    let reply = peer.post(server, &json!({"from": stable, "wake": "now"}));
    reply.json()["wake"]["effective"].as_str().map_or(reply.status.to_string(), Into::into)
}

fn only(rule: &str) -> Value {
    json!({"allow": [rule], "wake_policy": {"peers": {rule: "now"}}, "wake_rate": 1000})
}

#[test]
fn each_kind_of_rule_admits_and_wakes_its_own_peer_only() {
    let world = World::new();
    let server = world.daemon("server", &json!({}));
    let peers = [
        world.node("laptop", |_| {}),
        world.node("ci", |node| node.tags = vec!["tag:ci".into()]),
        world.node("granted", |node| {
            (node.user, node.caps) = ("bob@example.com".into(), vec!["example.com/cap/wake".into()])
        }),
        world.node("shared", |node| {
            (node.dns_name, node.tags) = ("laptop.other.ts.net".into(), vec!["tag:ci".into()])
        }),
        world.node("guest", |node| (node.dns_name, node.user) = (String::new(), "sam@example.net".into())),
    ];
    let rules = [
        "laptop",
        "tag:ci",
        "cap:example.com/cap/wake",
        "laptop.other.ts.net",
        "user:sam@example.net",
        "user:me@example.com",
    ];
    for (index, rule) in rules.iter().enumerate() {
        server.configure(&only(rule));
        for (other, peer) in peers.iter().enumerate() {
            let expected = if other == index % peers.len() { "now" } else { "403" };
            assert_eq!(verdict(peer, &server), expected, "{} under {rule}", peer.name);
        }
    }
    server.configure(&json!({}));
    assert_eq!(
        peers.each_ref().map(|peer| verdict(peer, &server)),
        ["batch", "batch", "batch", "403", "403"]
    );
    server.configure(&json!({"allow": ["laptop.other.ts.net"], "deny": ["tag:ci"]}));
    assert_eq!(verdict(&peers[3], &server), "403");
}

#[test]
#[ignore = "needs TAILPOST_VECTORS"]
fn no_recorded_identity_gains_from_a_rule_meant_for_another() {
    let folder = vectors_folder();
    for (suffix, cases) in [
        (
            "tail1a2b3c.ts.net",
            &[
                ("dev-server", &["user-owned"][..]),
                ("tag:ci", &["tagged-tailscale"]),
                ("user:me@example.com", &["user-owned"]),
                ("user:tagged-devices", &[]),
                ("device-of-shared-to-user", &[]),
                ("user:sam@example.net", &["sharee-empty-name"]),
                ("cap:example.com/cap/tailpost", &["with-capmap"]),
                ("cap:https://tailscale.com/cap/is-admin", &[]),
            ][..],
        ),
        (
            "hs.example.com",
            &[("user:me", &[]), ("tag:ci", &["tagged-headscale-0.27", "tagged-headscale-0.28"])],
        ),
    ] {
        let world = World::new();
        let server = world.node("server", |node| {
            (node.id, node.dns_name) = ("nExample001CNTRL".into(), format!("laptop.{suffix}"))
        });
        server.serve();
        let peers: Vec<Machine> = (folder.join("whois").read_dir().unwrap())
            .map(|file| {
                let (path, id) = (file.unwrap().path(), |whois: &Value| {
                    whois["Node"]["StableID"].as_str().unwrap().into()
                });
                let whois = read_json(&path);
                world.node(path.file_stem().unwrap().to_str().unwrap(), |node| {
                    (node.id, node.whois) = (id(&whois), Some(whois))
                })
            })
            .collect();
        assert_eq!(peers.len(), 9);
        for (rule, meant) in cases {
            server.configure(&only(rule));
            for peer in &peers {
                let expected = if meant.contains(&peer.name.as_str()) { "now" } else { "403" };
                assert_eq!(verdict(peer, &server), expected, "{} under {rule}", peer.name);
            }
        }
    }
}

#[test]
fn browsers_local_processes_and_forged_senders_are_refused() {
    let world = World::new();
    let (laptop, server) =
        (world.node("laptop", |_| {}), world.daemon("server", &json!({"allow": ["user:me@example.com"]})));
    let with = |name, value| {
        let body = laptop.envelope(&server, &json!({})).to_string();
        let headers = [("Content-Type", "application/json"), (name, value)];
        laptop.connect(&server).request("POST /msg", &headers, Some(body.as_bytes()))
    };
    with("Origin", "https://example.com").assert_refused(403, "Origin");
    with("Host", "rebound.example.com:7766").assert_refused(403, "Host");
    with("Host", "localhost").assert_refused(403, "Host");
    laptop.post(&server, &json!({"from": "other.example.ts.net"})).assert_refused(403, "'from'");
    server.post(&server, &json!({})).assert_refused(403, "allow");
    let mut local = tailpost_testkit::http::Wire::new(
        std::net::TcpStream::connect(("127.0.0.1", server.port())).unwrap(),
    );
    local.post("/msg", &laptop.envelope(&server, &json!({}))).assert_refused(403, "unknown tailnet peer");
    assert_eq!(server.texts(), Vec::<String>::new());

    for host in ["server", "Server.example.ts.net.:7766", "[fd7a:115c:a1e0::2]:7766"] {
        assert_eq!(with("Host", host).status, 202, "{host}");
    }
}

#[test]
fn an_open_connection_loses_its_rights_with_its_node() {
    let world = World::new();
    let (ci, server) =
        (world.node("ci", |node| node.tags = vec!["tag:ci".into()]), world.daemon("server", &only("tag:ci")));
    let mut wire = ci.connect(&server);
    assert_eq!(wire.get("/info").status, 200);
    world.net.update("ci", |node| node.tags.clear());
    eventually("the refusal", || wire.get("/info").status == 403);
    world.net.update("ci", |node| (node.tags, node.expired) = (vec!["tag:ci".into()], true));
    ci.post(&server, &json!({})).assert_refused(403, "unknown tailnet peer");
}

#[test]
fn a_rule_written_for_a_name_gives_nothing_to_its_next_holder() {
    let world = World::new();
    let (laptop, server) = (world.node("laptop", |_| {}), world.daemon("server", &json!({})));
    assert_has(server.ok("wake-config --peer-max laptop=now --apply"), "laptop user:me@example.com");
    assert_eq!(verdict(&laptop, &server), "now");
    let old = world.net.node("laptop");
    world.net.remove("laptop");
    let taker = world.node("taker", |node| {
        (node.dns_name, node.ips, node.user) = (old.dns_name, old.ips, "bob@example.com".into())
    });
    assert_eq!(verdict(&taker, &server), "batch");

    server.ok("policy set --deny laptop --apply");
    world.net.update("taker", |node| node.dns_name = "renamed.example.ts.net".into());
    assert_eq!(verdict(&taker, &server), "403");
}

#[test]
fn a_refusal_names_the_rule_that_would_admit_on_both_sides() {
    let world = World::new();
    let ci = world.node("ci", |node| node.tags = vec!["tag:ci".into()]);
    let server = world.daemon("server", &only("user:me@example.com"));
    let error = ci.error("send server hello", "refused");
    assert_has(&error["message"], r#"\"ci tag:ci\" to allow"#);
    assert_eq!(error["details"]["state"], "refused");
    assert_eq!(server.json("policy show")["refusals"][0]["admitted_by"], "ci tag:ci");

    assert_output!(server.ok("policy explain ci"), @r#"
    peer       ci.example.ts.net, a node of this tailnet
    stable     node:[id]
    address    100.64.0.1
    user       tagged-devices
    tags       tag:ci
    grants     none

    allow: "user:me@example.com"
        no: the node is tagged, and user: matches only untagged nodes
    wake_policy.peers: "user:me@example.com" = now
        no: the node is tagged, and user: matches only untagged nodes

    access     refused: peer not in allow list
               the rule "ci tag:ci" would admit it
    "#);
    server.ok("policy set --allow 'ci tag:ci' --apply");
    assert_eq!(ci.json("send server hello")["state"], "delivered");
}

#[test]
fn explain_follows_quiet_hours_in_their_own_zone() {
    let world = World::new();
    let (_laptop, server) = (world.node("laptop", |_| {}), world.node("server", |_| {}));
    server.ok("wake-config --peer-max laptop=now --quiet-hours 22:00-7:00 --tz Asia/Tokyo --apply");
    for (at, reason) in [
        ("23:30", "quiet hours"),
        ("2027-03-01T07:00", "as requested"),
        ("2027-03-01T13:00:00Z", "quiet hours"),
    ] {
        assert_eq!(
            server.json(&format!("policy explain laptop --at {at}"))["wake"]["reason"],
            reason,
            "{at}"
        );
    }
    server.error("policy explain laptop --at teatime", "usage");
}
