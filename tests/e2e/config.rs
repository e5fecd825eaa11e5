//! The config file, and the commands that change it.

use serde_json::json;
use tailpost_testkit::{World, eventually};

use crate::{assert_has, assert_output};

#[test]
fn a_change_is_planned_then_applied_with_its_comments_kept_and_can_be_undone() {
    let machine = World::new().node("server", |_| {});
    let path = machine.home.join("config.json");
    let original =
        "{\n  // builds may wake anyone\n  \"wake_policy\": {\"peers\": {\"Tag:CI\": \"now\"}},\n}\n";
    std::fs::write(&path, original).unwrap();

    assert_output!(machine.ok("wake-config --peer-max 'flaky tag:ci=none' --rate 3"), @r#"
    Plan:
      set wake_policy.peers."flaky tag:ci" to "none"
      set wake_rate to 3
    warning: the wake rule "flaky tag:ci" never applies, because "tag:ci" comes first
      fix: tailpost wake-config --peer-max 'flaky tag:ci=none' --before 'tag:ci' --apply
    Nothing has changed yet. Add --apply to do this.
    "#);
    assert_eq!(std::fs::read_to_string(&path).unwrap(), original);

    assert_eq!(
        machine.json("wake-config --peer-max 'flaky tag:ci=none' --before tag:ci --apply")["warnings"],
        json!([])
    );
    assert_has(std::fs::read_to_string(&path).unwrap(), "// builds may wake anyone");
    assert_eq!(
        machine.json("policy show")["wake_policy"]["peers"].to_string(),
        r#"{"flaky tag:ci":"none","tag:ci":"now"}"#
    );
    machine.error("wake-config --peer-max tag:ci=batch --apply", "already_set");
    machine.ok("config rollback --apply");
    assert_eq!(std::fs::read_to_string(&path).unwrap(), original);

    machine.ok("wake-config --peer-max tag:ci=batch --replace --apply");
    machine.ok("wake-config --remove-peer tag:ci --apply");
    machine.error("wake-config --remove-peer tag:ci --apply", "not_found");
    assert_has(&machine.error("policy set --allow group:eng", "usage")["message"], "cap:");
}

#[test]
fn adding_or_removing_an_allow_rule_never_changes_the_mode() {
    let world = World::new();
    let (_laptop, server) = (world.node("laptop", |_| {}), world.node("server", |_| {}));
    server.ok("policy set --allow laptop --apply");
    let policy = server.json("policy show");
    assert_eq!(
        (&policy["access_policy"], &policy["allow"]),
        (&json!("tailnet"), &json!(["laptop user:me@example.com"]))
    );
    assert_has(&server.error("policy set --allow nobody", "unknown_peer")["hint"], "user:LOGIN");

    server.configure(&json!({"allow": ["laptop user:me@example.com"]}));
    server.ok("policy set --remove laptop --apply");
    assert_eq!(server.json("policy show")["access_policy"], "allowlist");
}

#[test]
fn removing_an_adapter_says_what_wakes_the_agent_afterwards() {
    let machine = World::new().node("server", |_| {});
    machine.ok("agents add codex --default --apply");
    machine.ok("wake-config --exec true --apply");
    assert_has(machine.ok("wake-config --agent codex --exec /no/such/program --apply"), "is missing");
    assert_has(
        machine.ok("wake-config --agent codex --remove-adapter --apply"),
        "top-level adapter: exec true",
    );
    assert_has(machine.ok("wake-config --remove-adapter --apply"), "nothing wakes 'codex'");
    machine.ok("agents remove codex --apply");
    assert_eq!(machine.rows("agents"), Vec::<serde_json::Value>::new());
}

#[test]
fn a_bad_empty_or_vanished_file_leaves_the_last_good_policy_in_force() {
    let world = World::new();
    let (laptop, server) =
        (world.node("laptop", |_| {}), world.daemon("server", &json!({"deny": ["laptop"]})));
    let path = server.home.join("config.json");
    for damage in [Some(r#"{"denny": []}"#), Some(r#"{"deny": ["#), Some(""), None] {
        damage.map_or_else(|| std::fs::remove_file(&path), |text| std::fs::write(&path, text)).unwrap();
        for _ in ["while it runs", "after a restart"] {
            laptop.post(&server, &json!({})).assert_refused(403, "denied");
            eventually("degraded health", || {
                laptop.connect(&server).get("/health").json()["status"] == "degraded"
            });
            server.serve();
        }
        assert_has(server.run("inbox").stderr, "last good config");
        server.error("config check", "bad_config");
        server.error("policy set --allow tag:ci --apply", "bad_config");
    }
    server.ok("config rollback --apply");
    assert_eq!(server.json("policy show")["deny"], json!(["laptop"]));
    server.ok("config check");
}

#[test]
fn a_misspelled_key_stops_a_first_start() {
    let machine = World::new().node("server", |_| {});
    std::fs::write(machine.home.join("config.json"), "{\n  \"alow\": [\"tag:ci\"]\n}").unwrap();
    assert_output!(machine.run("serve").stderr, @r"
    error: [tmp]/server/config.json, line 2, column 3: alow: unknown key 'alow'; did you mean 'allow'?
    hint: correct the file, or go back with `tailpost config rollback --apply`
    ");
    assert_eq!(machine.json("config schema")["additionalProperties"], false);
}

#[test]
fn a_plan_says_when_a_rule_will_not_do_what_it_seems_to() {
    let world = World::new();
    let (_laptop, server) = (world.node("laptop", |_| {}), world.node("server", |_| {}));
    server.ok("wake-config --peer-max user:me@example.com=now --apply");
    assert_has(server.ok("wake-config --peer-max laptop=none"), "laptop still gets now");
    assert!(
        !server.ok("wake-config --peer-max laptop=none --before user:me@example.com").contains("still gets")
    );
    server.error("wake-config --agent codex --peer-max laptop=now", "usage");
    assert_has(server.ok("wake-config --agent codex --exec true --peer-max laptop=now"), "for every agent");
    server.ok("policy set --deny laptop --apply");
    assert_has(server.ok("policy set --allow laptop"), "laptop is still refused");
    assert_has(server.ok("wake-config --peer-max laptop=now"), "not admitted");
}

#[test]
fn a_webhook_keeps_its_header_and_takes_no_secret_for_a_variable() {
    let server = World::new().node("server", |_| {});
    server.configure(&json!({"wake_adapter": {"type": "webhook", "url_env": "OLD", "header": "X-Key"}}));
    server.ok("wake-config --webhook --url-env NEW --replace --apply");
    for line in ["wake-config --webhook --replace --url-env", "source add ci --type generic --secret-env"] {
        let error = server.error(&format!("{line} 123:s3cret --apply"), "usage");
        assert!(!error.to_string().contains("s3cret"), "{error}");
    }
    let saved: serde_json::Value = serde_json::from_str(&server.lines("config.json").concat()).unwrap();
    assert_eq!(saved["wake_adapter"], json!({"type": "webhook", "url_env": "NEW", "header": "X-Key"}));
}
