//! Disks that are small, short of inodes, or not local.

use std::process::Command;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tailpost_config::NodeId;
use tailpost_testkit::http::Reply;
use tailpost_testkit::{Machine, Output, World};

const MIB: u64 = 1 << 20;
const RESERVE: u64 = 16 * MIB;

/// A daemon whose home is a file system of its own.
struct Small(Machine);

impl Small {
    fn start(world: &World, options: &str) -> Self {
        std::fs::create_dir(world.path("server")).unwrap();
        let mounted = Command::new("mount")
            .args(["-t", "tmpfs", "-o", options, "tmpfs"])
            .arg(world.path("server"))
            .status();
        assert!(mounted.unwrap().success(), "tests/faults/run gives these tests the right to mount");
        Self(world.daemon("server", &json!({"min_free_bytes": RESERVE})))
    }

    fn free(&self) -> u64 {
        fs2::available_space(&self.0.home).unwrap()
    }
}

impl Drop for Small {
    fn drop(&mut self) {
        self.0.kill();
        let _ = Command::new("umount").arg("--lazy").arg(&self.0.home).status();
    }
}

/// A pull request with `count` files that all hold `bytes`.
fn pull(from: &Machine, to: &Machine, count: usize, bytes: &[u8]) -> Value {
    let sha256 = data_encoding::HEXLOWER.encode(&Sha256::digest(bytes));
    let upload = |n| json!({"token": format!("{n:032}"), "name": format!("f{n}"), "sha256": sha256, "size": bytes.len(), "mime": "a/b"});
    let uploads: Vec<_> = (0..count).map(upload).collect();
    let request = json!({"timeout_seconds": 900, "reply_port": 1, "transport": "pull", "uploads": uploads});
    let name = NodeId(from.world.net.node(&from.name).id).stable_name();
    from.envelope(to, &json!({"from": name, "kind": "request", "request": request}))
}

fn put(from: &Machine, to: &Machine, request: &Value, n: usize, bytes: &[u8]) -> Reply {
    let target = format!("PUT /requests/{}/uploads/{n:032}", request["id"].as_str().unwrap());
    from.connect(to).request(&target, &[], Some(bytes))
}

#[test]
fn one_peer_cannot_fill_the_disk_even_with_mail_that_is_acked() {
    let world = World::new();
    let (noisy, polite) = (world.node("noisy", |_| {}), world.node("polite", |_| {}));
    let small = Small::start(&world, "size=96m");
    let (server, large) = (&small.0, json!({"text": "x".repeat(250_000)}));
    let refusal = (0..400).find_map(|_| {
        let reply = noisy.post(server, &large);
        (reply.status != 202).then(|| reply.clone()).or_else(|| {
            server.ok(&format!("ack {}", reply.json()["id"]));
            None
        })
    });
    refusal.unwrap().assert_refused(429, "share of the receiver's disk");
    assert_eq!(polite.post(server, &large).status, 202);
    assert!(server.finding("sender_at_limit").unwrap().starts_with("noisy"));
    server.ok("prune --older-than 0s --apply");
    assert_eq!(noisy.post(server, &large).status, 202);
}

#[test]
fn room_for_uploads_is_reserved_and_the_reserve_stays_free() {
    let world = World::new();
    let askers = ["first", "second"].map(|name| world.node(name, |_| {}));
    let small = Small::start(&world, "size=64m");
    let (server, bytes) = (&small.0, vec![7; 30 << 20]);
    let requests = askers.each_ref().map(|asker| pull(asker, server, 1, &bytes));
    assert_eq!(
        [0, 1].map(|n| askers[n].connect(server).post("/requests/prepare", &requests[n]).status),
        [201, 507]
    );

    // Something else takes the room once the upload is under way.
    let target = format!("PUT /requests/{}/uploads/{:032}", requests[0]["id"].as_str().unwrap(), 0);
    let whole = tailpost_testkit::http::request_bytes(&target, &[], Some(&bytes));
    let (mut wire, before) = (askers[0].connect(server), small.free());
    wire.send(&whole[..2 << 20]);
    tailpost_testkit::eventually("the upload to begin", || small.free() < before - MIB);
    std::fs::write(server.home.join("ballast"), &bytes).unwrap();
    wire.send(&whole[2 << 20..]);
    wire.receive().unwrap().assert_refused(507, "disk is full");

    std::fs::remove_file(server.home.join("ballast")).unwrap();
    assert_eq!(put(&askers[0], server, &requests[0], 0, &bytes).status, 201);
    assert!(small.free() >= RESERVE);
}

#[test]
fn a_peers_files_never_take_the_last_inodes() {
    let world = World::new();
    let noisy = world.node("noisy", |_| {});
    let small = Small::start(&world, "size=512m,nr_inodes=400");
    let server = &small.0;
    let refusal = (0..20).find_map(|_| {
        let request = pull(&noisy, server, 40, b"");
        let reply = noisy.connect(server).post("/requests/prepare", &request);
        for n in (0..40).filter(|_| reply.status == 201) {
            assert_eq!(put(&noisy, server, &request, n, b"").status, 201);
        }
        (reply.status != 201).then_some(reply)
    });
    assert_eq!(refusal.unwrap().status, 507);
    server.ok("agents add codex --apply");
}

#[test]
fn a_home_on_a_network_file_system_is_refused() {
    let solo = World::new().node("solo", |_| {});
    // The kernel's answer is made to start with the number of NFS.
    let mut strace = Command::new("strace");
    strace.args(["-f", "-o", "/dev/null", "-e", "inject=statfs:poke_exit=@arg2=6969000000000000"]);
    solo.wrap(&mut strace, "send localhost hello");
    let output = Output::from(strace.output().unwrap());
    assert!(output.code == Some(1) && output.stderr.contains("network file system (nfs)"), "{output:?}");
    assert!(!solo.home.join("state").exists());
}
