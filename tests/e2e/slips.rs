//! Rules that cannot work are caught, and every refusal leaves a trace.

use serde_json::json;
use tailpost_testkit::{Machine, World, eventually};

use crate::assert_has;

fn tailnet() -> [Machine; 3] {
    let world = World::new();
    [
        world.node("server", |_| {}),
        world.node("laptop", |node| node.user = "some-one@github".into()),
        world.node("ci", |node| node.tags = vec!["tag:ci".into()]),
    ]
}

#[test]
fn a_deny_that_nearly_matches_someone_is_refused_unless_forced() {
    let [server, ..] = tailnet();
    for (typed, meant) in
        [("user:some-one", "user:some-one@github"), ("tag:tag:ci", "tag:ci"), ("lapotp", "laptop")]
    {
        for consent in ["", "--apply"] {
            let error = server.error(&format!("policy set --deny {typed} {consent}"), "unknown_peer");
            assert_has(error["hint"].as_str().unwrap(), &format!("did you mean \"{meant}\""));
        }
    }
    assert_eq!(server.json("policy show")["deny"], json!([]));
    server.ok("policy set --deny tag:cd --force --apply");
    assert_has(server.ok("policy set --deny user:carol@example.com --apply"), "matches nobody");
    assert_eq!(server.json("policy show")["deny"], json!(["tag:cd", "user:carol@example.com"]));
}

#[test]
fn a_slip_gets_the_nearest_name_in_plans_config_check_and_doctor() {
    for line in [
        "policy set --allow user:someone@github",
        "wake-config --peer-max user:someone@github=none",
        "agents add codex --accept-from user:someone@github",
    ] {
        let [server, ..] = tailnet();
        assert_has(server.ok(line), "did you mean \"user:some-one@github\"");
    }
    for line in ["config check", "doctor", "policy show"] {
        let [server, ..] = tailnet();
        server.configure(&json!({"deny": ["tag:cii"]}));
        assert_has(server.run(line).stdout, "did you mean \"tag:ci\"");
    }
}

#[test]
fn a_tag_whose_nodes_have_left_is_still_known() {
    let [server, ..] = tailnet();
    server.configure(&json!({"allow": ["tag:ci"]}));
    server.ok("config check");
    server.world.net.remove("ci");
    assert_eq!(server.json("config check")["warnings"], json!([]));
}

#[test]
fn a_wake_rule_for_a_peer_that_is_not_admitted_is_named() {
    let [server, ..] = tailnet();
    server.configure(&json!({"allow": ["tag:ci"]}));
    let warning = server.json("wake-config --peer-max laptop=now --apply")["warnings"][0].clone();
    assert_eq!(warning["code"], "peer_not_admitted");
    server.ok(warning["fix"].as_str().unwrap().trim_start_matches("tailpost"));
    assert_eq!(server.finding("peer_not_admitted"), None);
}

#[test]
fn explain_counts_the_wakes_that_a_peer_has_spent() {
    let [server, laptop, _] = tailnet();
    server.configure(&json!({"wake_policy": {"default_max": "now"}, "wake_rate": 1}));
    server.serve();
    for expected in ["now", "batch"] {
        assert_eq!(server.json("policy explain laptop")["wake"]["effective"], expected);
        assert_eq!(laptop.post(&server, &json!({"wake": "now"})).json()["wake"]["effective"], expected);
    }
}

#[test]
fn every_kind_of_refusal_is_in_the_log_and_in_policy_show() {
    let [server, laptop, _] = tailnet();
    server.serve();
    let traced = |words: &str| {
        eventually(words, || server.log().contains(words) && server.ok("policy show").contains(words));
    };
    let ask =
        |target, headers: &[(&str, &str)]| laptop.connect(&server).request(target, headers, Some(b"{}"));
    ask("POST /msg", &[("Origin", "https://example.com")]);
    traced("web page");
    ask("POST /msg", &[("Content-Type", "text/plain")]);
    traced("need application/json");
    ask("POST /nowhere", &[]);
    traced("not found");
    laptop.post(&server, &json!({"from": "ci.example.ts.net"}));
    traced("does not match tailscale identity");
    laptop
        .connect(&server)
        .batch([json!({}), json!({"to": "other"})].map(|it| laptop.envelope(&server, &it)));
    traced("misdirected");
    laptop.connect(&server).send(b"\x16\x03\x01 a TLS greeting\r\n\r\n");
    traced("not a plain HTTP request");

    let nameless = std::net::TcpStream::connect(("127.0.0.1", server.port())).unwrap();
    assert_eq!(tailpost_testkit::http::Wire::new(nameless).get("/info").status, 403);
    traced("unknown tailnet peer");
    assert_eq!(server.json("policy show")["unidentified"][0]["ip"], "127.0.0.1");
}

#[test]
fn a_flood_of_refusals_leaves_few_lines() {
    let [server, laptop, ci] = tailnet();
    server.serve();
    let flood = (0..1000).map(|n| laptop.envelope(&server, &json!({format!("key{n}"): 1})));
    assert!(laptop.connect(&server).batch(flood).iter().all(|status| *status == 400));
    ci.post(&server, &json!({"to": "other"}));
    eventually("another peer's refusal", || server.log().contains("misdirected"));
    assert!((2..=21).contains(&server.log().matches("refused").count()), "{}", server.log());
}
