//! Holds the simulated tailscaled, and our client, to replies recorded from a real one in the lab.

use std::os::unix::net::UnixStream;
use std::path::Path;

use serde_json::Value;
use tailpost_config::Membership;
use tailpost_tailnet::{LocalApi, Netmap};
use tailpost_testkit::World;
use tailpost_testkit::http::{Reply, Wire, response};

fn recorded(name: &str) -> Value {
    crate::read_json(
        &Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../tests/lab/recorded/{name}.json")),
    )
}

fn ask(world: &World, target: &str, headers: &[(&str, &str)]) -> Reply {
    let host = [("Host", "local-tailscaled.sock")];
    let host = if headers.iter().any(|(name, _)| *name == "Host") { &[][..] } else { &host };
    Wire::new(UnixStream::connect(world.net.socket("me")).unwrap()).request(
        target,
        &[headers, host].concat(),
        None,
    )
}

/// Fails if `ours` has a key or a type that none of the real replies has.
#[track_caller]
fn assert_shaped_like(ours: &Value, real: &[&Value], path: &str) {
    let real: Vec<_> =
        real.iter().filter(|real| std::mem::discriminant(**real) == std::mem::discriminant(ours)).collect();
    assert!(!real.is_empty(), "tailscaled has nothing like {ours} at {path}");
    let keyed_by_data = [".Peer", ".User", ".CapMap"].iter().any(|map| path.ends_with(map));
    for (key, value) in ours.as_object().into_iter().flatten() {
        let same = real
            .iter()
            .flat_map(|real| real.as_object().unwrap())
            .filter(|(other, _)| keyed_by_data || *other == key);
        assert_shaped_like(
            value,
            &same.map(|(_, value)| value).collect::<Vec<_>>(),
            &format!("{path}.{key}"),
        );
    }
    if let Some(first) = ours.get(0).filter(|first| !first.is_object()) {
        assert_shaped_like(
            first,
            &real.iter().filter_map(|real| real.get(0)).collect::<Vec<_>>(),
            &format!("{path}[]"),
        );
    }
}

#[test]
fn its_replies_have_the_real_shapes() {
    let world = World::new();
    let _me = world.node("me", |_| {});
    world.net.add("ci", |node| node.tags = vec!["tag:ci".into()]).unwrap();
    world.net.add("granted", |node| node.caps = vec!["example.com/cap/wake".into()]).unwrap();
    for (path, name) in [
        ("whois?addr=100.64.0.2", "whois-tagged"),
        ("whois?addr=100.64.0.3", "whois-grant"),
        ("status", "status-userspace"),
        ("status?peers=false", "status-no-peers"),
    ] {
        assert_shaped_like(
            &ask(&world, &format!("GET /localapi/v0/{path}"), &[]).json(),
            &[&recorded(name)],
            name,
        );
    }

    let mut bus = Wire::new(UnixStream::connect(world.net.socket("me")).unwrap());
    let first =
        bus.request("GET /localapi/v0/watch-ipn-bus?mask=45074", &[("Host", "local-tailscaled.sock")], None);
    assert_shaped_like(&first.json(), &[&recorded("bus-connect")[0]], "bus-connect");
    world.net.update("granted", |node| node.dns_name = "renamed.example.ts.net".into());
    let line = std::io::BufRead::lines(bus.0).map(Result::unwrap).find(|line| line.starts_with('{')).unwrap();
    let real = recorded("bus-peer-renamed");
    assert_shaped_like(
        &serde_json::from_str(&line).unwrap(),
        &real.as_array().unwrap().iter().collect::<Vec<_>>(),
        "bus",
    );
}

#[test]
fn its_refusals_and_dials_have_the_real_statuses() {
    let world = World::new();
    let listening = world.daemon("peer", &serde_json::json!({}));
    let _me = world.node("me", |_| {});
    for name in [
        "error-whois-bad-address",
        "error-whois-unknown",
        "error-whois-closed-loopback",
        "error-wrong-host",
        "dial-success",
        "dial-loopback",
        "dial-unknown-address",
        "dial-refused",
    ] {
        if name == "dial-refused" {
            listening.kill();
        }
        let real = recorded(name);
        let request = &real["request"];
        let headers: Vec<_> = request["headers"]
            .as_object()
            .unwrap()
            .iter()
            .map(|(k, v)| (k.as_str(), v.as_str().unwrap()))
            .collect();
        let ours = ask(
            &world,
            &format!("{} {}", request["method"].as_str().unwrap(), request["path"].as_str().unwrap()),
            &headers,
        );
        assert_eq!(real["status"], ours.status, "{name}");
        assert_eq!(ours.header("dial-self"), real["headers"]["Dial-Self"].as_str(), "{name}");
        if name.starts_with("error") {
            assert_eq!(real["body"], *String::from_utf8_lossy(&ours.body), "{name}");
        }
    }
}

/// What our client makes of a status.
fn read_status(status: &Value) -> Netmap {
    let world = World::new();
    let (listener, body) =
        (std::os::unix::net::UnixListener::bind(world.path("s")).unwrap(), status.to_string());
    std::thread::spawn(move || {
        let mut wire = Wire::new(listener.accept().unwrap().0);
        wire.receive();
        wire.send(&response(200, "", body.as_bytes()));
    });
    world.runtime.block_on(LocalApi::new(Some(world.path("s"))).netmap()).unwrap()
}

#[test]
fn the_client_reads_the_real_replies() {
    assert!(read_status(&recorded("status-userspace")).me.userspace);
    let netmap = read_status(&recorded("status-kernel"));
    assert!(!netmap.me.userspace && netmap.me.tailnet.suffix == "lab.example");
    let principal = |name| {
        serde_json::from_value::<tailpost_tailnet::Whois>(recorded(name))
            .unwrap()
            .principal(&netmap.me)
            .unwrap()
    };
    assert_eq!(principal("whois-self").membership, Membership::ThisNode);
    assert_eq!(principal("whois-user").membership, Membership::Member);
    assert_eq!(principal("whois-tagged").tags, ["tag:ci"]);
    assert!(principal("whois-grant").caps[0].starts_with("example.com/cap/"));
    assert!(netmap.peers.iter().any(|node| node.id == principal("whois-user").id && node.online));
}

#[test]
#[ignore = "needs TAILPOST_VECTORS"]
fn a_short_name_in_two_tailnets_is_ambiguous() {
    let netmap = read_status(&crate::read_json(&crate::vectors_folder().join("status.json")));
    let ambiguous = tailpost_tailnet::Node::pick(&"dev-server".parse().unwrap(), &netmap.peers).unwrap_err();
    assert_eq!(ambiguous.candidates, ["dev-server.tail1a2b3c.ts.net", "dev-server.tail9z8y7x.ts.net"]);
}
