//! Sending, reading and answering.

use serde_json::json;
use tailpost_testkit::{World, eventually, script};

use crate::{assert_has, assert_output};

#[test]
fn a_message_wakes_its_agent_and_the_reply_comes_back() {
    let world = World::new();
    let laptop = world.daemon("laptop", &json!({"self_agent": "claude"}));
    let server = world.daemon("dev-server", &json!({}));
    server.ok("wake-config --peer-max user:me@example.com=now --apply");
    server.ok(r#"wake-config --agent codex --exec '/bin/sh -c "cp $0 woken"' --apply"#);

    let sent = laptop.json("send dev-server/codex 'build is red' --wake now");
    assert_eq!(
        (&sent["state"], &sent["to"]),
        (&json!("delivered"), &json!("dev-server.example.ts.net/codex"))
    );
    assert_eq!(sent["wake"], json!({"effective": "now", "reason": "as requested"}));
    let id = sent["id"].as_str().unwrap();
    eventually("the wake", || server.json(&format!("show {id}"))["wake_delivery"]["ok"] == true);
    let record = crate::read_json(&server.home.join("woken"));
    assert_eq!(record["envelope"]["text"], "build is red");
    assert_eq!(record["received"]["peer"]["node"], "laptop.example.ts.net");
    assert_output!(server.ok(&format!("show {}", &id[..12])), @r"
    id         [id]
    from       laptop.example.ts.net:[port]/claude
    verified   user:me@example.com at 100.64.0.1, a node of this tailnet
    to         @codex
    received   [time]
    kind       text
    wake       now (as requested)
    adapter    exec, delivered after 1 attempt
    state      ready
    | build is red
    ");

    server.ok(&format!("reply {id} 'on it'"));
    let reply = &laptop.rows("inbox --agent claude")[0];
    assert_eq!([&reply["text_preview"], &reply["reply_to"], &reply["from_agent"]], ["on it", id, "codex"]);
}

#[test]
fn agents_on_one_machine_need_no_tailscale_and_no_daemon() {
    let world = World::new();
    let machine = world.node("solo", |_| {});
    world.net.stop("solo");
    machine.ok("agents add codex --apply");

    let id = machine.id("send @codex hello");
    assert_eq!(machine.rows("outbox")[0]["id"], id);
    machine.ok(&format!("reply {id} 'hello yourself'"));
    assert_output!(machine.ok("inbox"), @r"
    *  [id]  [time]  @operator -> @codex
         hello
    *  [id]  [time]  @codex -> @operator
         hello yourself
    ");
    assert_eq!(machine.error("send @codx hello", "unknown_agent")["hint"], "did you mean 'codex'?");
    assert_has(&machine.error("send codex hello", "tailscale_unavailable")["hint"], "@codex");
    assert_eq!(machine.texts().len(), 2);
}

#[test]
fn the_inbox_marks_filters_and_limits() {
    let world = World::new();
    let config = json!({
        "wake_policy": {"default_max": "now"}, "wake_attempts": 1,
        "agents": {"a": {"wake_adapter": script("exit 1")}, "b": {}},
    });
    let (laptop, server) = (world.node("laptop", |_| {}), world.daemon("server", &config));
    let first = laptop.id("send server/b one");
    laptop.ok("send server/a two --wake now");
    laptop.ok("send server/ghost three --kind note");
    laptop.ok("send server/b four --wake none");
    eventually("the failed wake", || server.rows("inbox")[1]["wake_failed"] == true);
    server.ok(&format!("ack {first}"));

    assert_output!(server.ok("inbox"), @r"
       [id]  [time]  laptop:[port] -> @b
         one
    *! [id]  [time]  laptop:[port] -> @a
         two
    *  [id]  [time]  laptop:[port] -> @ghost?
         [note] three
       [id]  [time]  laptop:[port] -> @b
         four
    ");
    let texts = |flags: &str| {
        server.rows(&format!("inbox {flags}")).iter().map(|r| r["text_preview"].clone()).collect::<Vec<_>>()
    };
    assert_eq!(texts("--pending"), ["two", "three"]);
    assert_eq!(texts("--pending --limit 1"), ["two"]);
    assert_eq!(texts("--limit 2"), ["three", "four"]);
    assert_eq!(texts("--agent b"), ["one", "four"]);
    assert_eq!(server.json(&format!("ack {first}"))[0]["already"], true);
}

#[test]
fn a_tag_reaches_each_of_our_own_nodes_that_has_it() {
    let world = World::new();
    let laptop = world.daemon("laptop", &json!({}));
    let [a, b, foreign] =
        ["a", "b", "foreign"].map(|name| world.node(name, |node| node.tags = vec!["tag:ci".into()]));
    world.net.update("foreign", |node| node.dns_name = "foreign.other.ts.net".into());
    world.net.update("b", |node| node.online = false);
    for machine in [&a, &b, &foreign] {
        machine.serve();
    }

    let sent = laptop.rows("send Tag:CI/builder rebuild");
    let outcomes: Vec<_> =
        sent.iter().map(|row| (row["to"].as_str().unwrap(), row["state"].as_str().unwrap())).collect();
    assert_eq!(outcomes, [("a.example.ts.net/builder", "delivered"), ("b.example.ts.net/builder", "queued")]);
    world.net.update("b", |node| node.online = true);
    eventually("the late copy", || b.texts() == ["rebuild"]);
    assert_eq!(laptop.error("send tag:cii x", "unknown_peer")["hint"], "did you mean 'tag:ci'?");
}

#[test]
fn names_resolve_from_status_and_ambiguity_is_an_error() {
    let world = World::new();
    let (laptop, server) = (world.node("laptop", |_| {}), world.daemon("server", &json!({})));
    let node = world.net.node("server");
    world.net.add_alias("builds.example.com.", node.ips[0]);
    world.net.add_alias("web.example.com", [192, 0, 2, 1].into());
    let stable = server.json("whoami")["stable_name"].as_str().unwrap().to_owned();
    for host in [
        "SERVER",
        "server.example.ts.net.",
        "100.64.0.2",
        &format!("[{}]", node.ips[1]),
        &stable,
        "builds.example.com",
    ] {
        assert_eq!(laptop.json(&format!("send {host} hi"))["state"], "delivered", "{host}");
    }
    laptop.error("send web.example.com hi", "unknown_peer");
    assert_eq!(laptop.error("send sever hi", "unknown_peer")["hint"], "did you mean 'server'?");

    world.net.add("twin", |node| node.dns_name = "server.other.ts.net".into()).unwrap();
    let error = laptop.error("send server hi", "ambiguous");
    assert_eq!(error["details"]["candidates"], json!(["server.example.ts.net", "server.other.ts.net"]));
}

#[test]
fn peers_says_what_each_machine_runs() {
    let world = World::new();
    let laptop = world.node("laptop", |_| {});
    let _server = world.daemon("server", &json!({"agents": {"codex": {}}}));
    let _yobiru = crate::yobiru::Yobiru::start(&world, "old");
    world.net.add("bare", |_| {}).unwrap();
    world.net.add("off", |node| node.online = false).unwrap();

    let peers = laptop.rows("peers");
    assert_has(&peers[0]["error"], "nothing listens");
    assert_eq!(peers[1]["online"], false);
    assert_eq!(
        [&peers[2]["product"], &peers[3]["product"], &peers[3]["agents"][0]],
        ["yobiru", "tailpost", "codex"]
    );
}

#[test]
fn text_may_come_from_standard_input_or_start_with_a_dash() {
    let machine = World::new().node("solo", |_| {});
    assert_eq!(machine.run_with_input("send localhost -", "línea\ntwo\n".as_bytes()).code, Some(0));
    machine.ok("send localhost '- item'");
    machine.ok("send localhost -- --verbatim");
    machine.error("send localhost --wkae", "usage");
    assert_eq!(machine.texts(), ["línea\ntwo\n", "- item", "--verbatim"]);
}

#[test]
fn foreign_ids_may_start_with_a_dash_or_differ_by_case() {
    let world = World::new();
    let config =
        json!({"wake_policy": {"default_max": "now"}, "wake_adapter": script("echo \"$1\" >> paths")});
    let (laptop, server) = (world.daemon("laptop", &json!({})), world.daemon("server", &config));
    for id in ["--abcdefgh", "-hbcdefgh", "-hBcdefgh"] {
        assert_eq!(laptop.post(&server, &json!({"id": id, "text": id, "wake": "now"})).status, 202);
        assert_eq!(server.json(&format!("show {id}"))["envelope"]["text"], id);
        server.ok(&format!("reply {id} seen"));
    }
    eventually("the wakes", || server.lines("paths").len() == 3);
    let paths: std::collections::HashSet<_> =
        server.lines("paths").iter().map(|path| path.to_lowercase()).collect();
    assert_eq!(paths.len(), 3);
    server.error("show -h_", "not_found");
    server.error("show -", "ambiguous");
    server.ok("ack --abcdefgh -hbcdefgh -hBcdefgh --json");
    assert_eq!(server.rows("inbox --pending"), Vec::<serde_json::Value>::new());
}

#[test]
fn the_demo_runs_and_cleans_up() {
    let world = World::new();
    let scratch = world.path("scratch");
    std::fs::create_dir(&scratch).unwrap();
    let output = tailpost_testkit::Output::from(
        world.node("solo", |_| {}).command("demo").env("TMPDIR", &scratch).output().unwrap(),
    );
    assert_eq!(output.code, Some(0), "{output:#?}");
    assert_has(&output.stdout, "capped by wake_policy");
    assert_eq!(std::fs::read_dir(&scratch).unwrap().count(), 0);
}
