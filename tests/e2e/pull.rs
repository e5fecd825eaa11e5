//! The pull transport, and requests over links that open one way only.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tailpost_config::{NodeId, Time};
use tailpost_tailnet::sim::Link;
use tailpost_testkit::http::{Mock, Reply, json_response, request_bytes};
use tailpost_testkit::{Machine, World, eventually, merged};

use crate::assert_has;
use crate::files::{contents, entries, noise, sha256, write};
use crate::requests::{asking, assert_holds, reaches, response_to, view};
use crate::yobiru::Yobiru;

/// A laptop with no daemon, and a server that cannot reach it.
fn one_way(world: &World) -> (Machine, Machine) {
    let pair = (world.node("laptop", |_| {}), world.daemon("server", &json!({})));
    world.net.set_link("server", "laptop", Link::Blocked);
    pair
}

/// A pull request, driven by hand.
pub struct Pull<'a> {
    from: &'a Machine,
    to: &'a Machine,
    pub envelope: Value,
}

impl<'a> Pull<'a> {
    pub fn new(from: &'a Machine, to: &'a Machine, timeout_seconds: u32, files: &[&[u8]]) -> Self {
        let upload = |(index, bytes): (usize, &&[u8])| {
            let (token, name) = (format!("{index:032}"), format!("{index}.bin"));
            json!({"token": token, "name": name, "sha256": sha256(bytes), "size": bytes.len(), "mime": "a/b"})
        };
        let mut envelope = from.envelope(to, &asking(timeout_seconds));
        envelope["from"] = NodeId(from.world.net.node(&from.name).id).stable_name().into();
        envelope["request"]["transport"] = "pull".into();
        envelope["request"]["uploads"] = files.iter().enumerate().map(upload).collect();
        Self { from, to, envelope }
    }

    pub fn id(&self) -> &str {
        self.envelope["id"].as_str().unwrap()
    }

    pub fn post(&self, path: &str) -> Reply {
        self.from.connect(self.to).post(path, &self.envelope)
    }

    pub fn target(&self, index: usize) -> String {
        format!("PUT /requests/{}/uploads/{index:032}", self.id())
    }

    pub fn put(&self, index: usize, bytes: &[u8]) -> Reply {
        self.from.connect(self.to).request(&self.target(index), &[], Some(bytes))
    }
}

#[test]
fn a_pull_request_carries_files_both_ways_with_no_daemon_on_the_asker() {
    let world = World::new();
    let (laptop, server) = one_way(&world);
    let (input, output) = (noise(3 << 20), noise(1 << 20));
    write(&world, &[("input.bin", &input), ("empty", b""), ("output.bin", &output)]);
    let sent = laptop.json("request send server sum --transport pull --file input.bin --file empty");
    assert_holds(&sent, &json!({"state": "delivered", "submission": "accepted", "transport": "pull"}));
    let id = sent["id"].as_str().unwrap();

    world.net.stop("server");
    assert!(contents(&server, id) == [input, Vec::new()], "the files differ");
    server.start_tailscale();
    server.error(&format!("request respond {id} done --file output.bin --ttl-hours 1"), "usage");
    let responded = server.json(&format!("request respond {id} done --file output.bin"));
    assert_holds(&responded, &json!({"stored": true, "queued": false, "transport": "pull"}));
    assert_eq!(laptop.ok(&format!("request wait {id}")), "done\n");
    assert_eq!(view(&laptop, id)["response"]["fetch"][0].get("expires"), None);
    server.ok("request maintain");
    assert!(contents(&laptop, responded["response_id"].as_str().unwrap()) == [output], "the files differ");
    assert_eq!(server.rows("outbox"), Vec::<Value>::new());

    std::fs::write(server.home.join(format!("inbox/{id}/files/input.bin")), "edited").unwrap();
    assert_has(&server.error(&format!("fetch {id}"), "bad_file")["message"], "has been changed");
}

#[test]
fn a_poll_is_held_until_there_is_news() {
    let world = World::new();
    let (laptop, server) = one_way(&world);
    let id = laptop.id("request send server work --transport pull");
    let mut wire = laptop.connect(&server);
    let started = Instant::now();
    assert_eq!(wire.get(&format!("/requests/{id}?after=1&wait=1")).json()["request"]["seq"], 1);
    assert!(started.elapsed() >= Duration::from_secs(1));

    wire.send(&request_bytes(&format!("GET /requests/{id}?after=1&wait=60"), &[], None));
    server.ok(&format!("reply {id} done"));
    assert_eq!(wire.receive().unwrap().json()["request"]["state"], "completed");
    assert!(started.elapsed() < Duration::from_secs(30));
}

#[test]
fn a_push_request_gets_its_result_though_nothing_can_be_pushed() {
    let world = World::new();
    let (laptop, server) = one_way(&world);
    laptop.serve();
    write(&world, &[("log.txt", b"fine")]);
    let id = laptop.id("request send server work");
    reaches(&laptop, &id, "received");
    server.ok(&format!("reply {id} done --file log.txt"));
    let result = reaches(&laptop, &id, "completed");
    assert_eq!(contents(&laptop, result["final_response_id"].as_str().unwrap()), [b"fine"]);
    eventually("the server to stop pushing", || server.rows("outbox --state queued").is_empty());
}

#[test]
fn a_result_is_collected_when_the_way_back_closes_after_the_receipt() {
    let world = World::new();
    let (laptop, server) = (world.daemon("laptop", &json!({})), world.daemon("server", &json!({})));
    let id = laptop.id("request send server work");
    eventually("the pushed receipt", || server.rows("outbox --state delivered").len() == 1);
    world.net.set_link("server", "laptop", Link::Blocked);
    server.serve();
    server.ok(&format!("reply {id} done"));
    assert_eq!(laptop.ok(&format!("request wait {id} --timeout 30s")), "done\n");
}

#[test]
fn more_than_eight_open_requests_all_get_their_results() {
    let world = World::new();
    let (laptop, server) = one_way(&world);
    let send =
        |at: usize| laptop.id(&format!("request send server work --transport {}", ["push", "pull"][at % 2]));
    let ids: Vec<String> = (0..12).map(send).collect();
    laptop.serve();
    eventually("the receipts", || laptop.rows("request list").iter().all(|view| view["state"] == "received"));
    // The oldest has no long poll of its own, and must not wait for the others to end.
    server.ok(&format!("reply {} first", ids[0]));
    reaches(&laptop, &ids[0], "completed");
    for id in &ids[1..] {
        drop(server.ok(&format!("reply {id} {id}")));
    }
    for id in &ids[1..] {
        assert_eq!(reaches(&laptop, id, "completed")["response"]["text"], *id);
    }
}

#[test]
fn at_most_eight_polls_are_open_to_one_peer() {
    let world = World::new();
    let (laptop, server) = (world.node("laptop", |_| {}), world.node("server", |_| {}));
    let gate = Arc::new(std::sync::RwLock::new(()));
    let (held, _closed) = (gate.clone(), gate.write().unwrap());
    let mock = Mock::start(server.port(), move |request| {
        if request.target.starts_with("GET /requests/") && !request.target.ends_with("wait=0") {
            drop(held.read());
        }
        let capabilities = ["tailpost-v1", "request-lifecycle-v1"];
        json_response(200, &json!({"id": request.json()["id"], "capabilities": capabilities, "request": {}}))
    });
    let ids: Vec<String> = (0..12).map(|_| laptop.id("request send server work")).collect();
    laptop.serve();
    let long_polls =
        || mock.seen("GET /requests/").iter().filter(|poll| !poll.target.ends_with("wait=0")).count();
    eventually("two sweeps", || {
        mock.seen(&format!("GET /requests/{}", ids[0])).len() >= 2 && long_polls() >= 7
    });
    assert_eq!(long_polls(), 7);
}

#[test]
fn refresh_and_maintain_collect_results_with_no_daemon() {
    let world = World::new();
    let (laptop, server) = one_way(&world);
    let [first, second] = [(); 2].map(|()| laptop.id("request send server work --transport pull"));
    server.ok(&format!("reply {first} one"));
    server.ok(&format!("reply {second} two"));
    server.kill();
    let refresh = format!("request status {first} --refresh");
    assert_holds(&laptop.json(&refresh), &json!({"state": "pending", "refresh": "unavailable"}));
    assert_eq!(laptop.json("request maintain")["complete"], false);

    server.serve();
    assert_holds(&laptop.json(&refresh), &json!({"state": "completed", "refresh": "ok"}));
    assert_eq!(view(&laptop, &second)["state"], "pending");
    assert_eq!(laptop.json("request maintain")["complete"], true);
    assert_eq!(view(&laptop, &second)["state"], "completed");
}

#[test]
fn a_result_given_in_time_is_not_late_because_it_is_collected_late() {
    let world = World::new();
    let (laptop, server) = one_way(&world);
    let sent = laptop.json("request send server work --transport pull --timeout-seconds 4 --notify");
    let (id, deadline) = (sent["id"].as_str().unwrap(), sent["deadline"].as_str().unwrap());
    server.ok(&format!("reply {id} done"));
    eventually("the deadline to be well past", || {
        Time::now().since(deadline.parse().unwrap()).as_secs() >= 4
    });
    assert_holds(&laptop.json(&format!("request wait {id}")), &json!({"state": "completed", "late": false}));
    assert_eq!(laptop.texts().len(), 1);
}

#[test]
fn a_cut_upload_is_resumed_unchanged_and_yobiru_is_polled_by_backoff() {
    let world = World::new();
    let (cut, prepared, polls) =
        (AtomicBool::new(true), Mutex::new(Value::Null), Arc::new(Mutex::new(Vec::new())));
    let times = polls.clone();
    let old = Yobiru::with(&world, "old", move |request| {
        let mut asked = prepared.lock().unwrap();
        Some(match request.target.split('/').collect::<Vec<_>>()[..] {
            ["POST ", "requests", "prepare"] => {
                *asked = request.json();
                json_response(201, &json!({"ok": true, "id": asked["id"], "committed": false}))
            }
            ["PUT ", ..] if cut.swap(false, Ordering::SeqCst) => Vec::new(),
            ["PUT ", _, id, _, token] => {
                let (sha256, size) = (sha256(&request.body), request.body.len());
                json_response(
                    201,
                    &json!({"ok": true, "id": id, "token": token, "sha256": sha256, "size": size}),
                )
            }
            ["GET ", "requests", _] => {
                let mut times = times.lock().unwrap();
                times.push(Instant::now());
                let result = (times.len() > 3).then(|| response_to(&asked, "completed", 2, Time::now()));
                json_response(200, &json!({"ok": true, "request": {"response": result}}))
            }
            _ => return None,
        })
    });
    let laptop = world.node("laptop", |_| {});
    write(&world, &[("input", b"as it was")]);
    let sent = laptop.json("request send old work --transport pull --file input");
    assert_holds(&sent, &json!({"state": "queued", "submission": "prepared"}));
    assert_eq!(old.messages(), Vec::<Value>::new());

    let id = sent["id"].as_str().unwrap();
    write(&world, &[("input", b"edited since")]);
    assert_eq!(laptop.json(&format!("request resume {id}"))["submission"], "accepted");
    assert_eq!(old.mock.seen("PUT")[1].body, b"as it was");
    let posts = old.mock.seen("POST");
    assert!(posts.len() == 3 && posts.iter().all(|post| post.body == posts[0].body));

    assert_eq!(laptop.ok(&format!("request wait {id}")), "completed\n");
    let polls = polls.lock().unwrap();
    assert!(polls[3] - polls[2] >= Duration::from_millis(500), "{polls:?}");
    laptop.error(&format!("request resume {}", laptop.id("request send old pushed")), "wrong_state");
}

#[test]
fn uploads_belong_to_their_sender_and_outlast_a_crash() {
    let world = World::new();
    let (laptop, server) = one_way(&world);
    let other = world.node("other", |_| {});
    let pull = Pull::new(&laptop, &server, 900, &[b"one", b"two"]);
    pull.put(0, b"one").assert_refused(404, "no such upload");
    assert_eq!([pull.post("/requests/prepare").status, pull.put(0, b"one").status], [201, 201]);
    assert_eq!(pull.put(0, b"one").status, 200);
    pull.put(1, b"too long").assert_refused(413, "declared size");
    other.connect(&server).request(&pull.target(1), &[], Some(b"two")).assert_refused(404, "no such upload");
    let mut rival = Pull::new(&other, &server, 900, &[]);
    rival.envelope["id"] = pull.id().into();
    rival.post("/requests/prepare").assert_refused(409, "conflicts");
    assert_eq!(server.texts(), Vec::<String>::new());

    server.serve();
    assert_eq!(pull.post("/requests/prepare").json()["uploaded"], json!([format!("{:032}", 0)]));
    assert_eq!([pull.put(1, b"two").status, pull.post("/msg").status], [201, 202]);
    assert_eq!(contents(&server, pull.id()), [b"one", b"two"]);
    pull.put(1, b"two").assert_refused(404, "committed");
}

#[test]
fn abandoned_uploads_are_cleaned_away() {
    let world = World::new();
    let (laptop, server) = one_way(&world);
    let [abandoned, alive] = [4, 900].map(|seconds| {
        let pull = Pull::new(&laptop, &server, seconds, &[b"data"]);
        assert_eq!([pull.post("/requests/prepare").status, pull.put(0, b"data").status], [201, 201]);
        pull
    });
    assert_eq!(entries(&server.home.join("uploads")).len(), 2);
    eventually("the sweep", || entries(&server.home.join("uploads")) == [alive.id()]);
    abandoned.post("/msg").assert_refused(409, "prepare");
    assert_eq!(alive.post("/msg").status, 202);
}

#[test]
fn a_reservation_is_refused_with_its_reason() {
    let world = World::new();
    let (laptop, server) =
        (world.node("laptop", |_| {}), world.daemon("server", &json!({"max_fetch_bytes": 4})));
    let mut slow = Pull::new(&laptop, &server, 60, &[]);
    slow.envelope = merged(slow.envelope, &json!({"ts": Time::now() - Duration::from_secs(90)}));
    slow.post("/requests/prepare").assert_refused(409, "clock");

    write(&world, &[("large", b"12345")]);
    let refused = laptop.error("request send server work --transport pull --file large", "refused");
    assert_has(&refused["message"], "max 4 bytes");
    assert_eq!(laptop.rows("request list")[0]["never_ran"], true);
}
