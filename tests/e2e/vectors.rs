//! Replays exchanges recorded from Yobiru, with tailpost in each role.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};
use tailpost_config::Time;
use tailpost_testkit::http::{Mock, Reply, Wire, json_response, response};
use tailpost_testkit::{Machine, World, eventually, merged};

use crate::files::{contents, offered_path, write};
use crate::requests::{assert_holds, view};
use crate::yobiru::v1_fault;
use crate::{read_json, vectors_folder};

/// Where we answer otherwise on purpose, by the line's note. docs/protocol.md lists these.
const DIFFERENCES: &[(&str, u16)] = &[
    // Yobiru answers 503 until it is restarted. We follow the rename, so the old name is a foreign Host.
    ("The receiver was renamed while running.", 403),
];

/// The three machines of the recordings.
pub struct Stage {
    pub world: World,
    machines: HashMap<&'static str, Machine>,
    beta_config: Value,
    /// Recorded ids, tokens and times, and what stands for them in this run.
    pub swaps: Vec<(String, String)>,
    pub lines: Vec<Value>,
}

impl Stage {
    pub fn set(scenario: &str) -> Self {
        let folder = vectors_folder();
        let world = World::new();
        let machines = [
            ("alpha", "nAlpha11CNTRL", "alice"),
            ("beta", "nBeta222CNTRL", "bob"),
            ("gamma", "nGamma33CNTRL", ""),
        ]
        .map(|(name, id, user)| {
            let tags = if user.is_empty() { vec!["tag:ci".into()] } else { Vec::new() };
            (
                name,
                world.node(name, |node| {
                    (node.id, node.user, node.tags) = (id.into(), format!("{user}@example.com"), tags)
                }),
            )
        });
        let mut beta_config = read_json(&folder.join("yobiru-home/config.json"));
        beta_config.as_object_mut().unwrap().retain(|key, _| key != "tailscale_cmd" && key != "on_message");
        let all = std::fs::read_to_string(folder.join("tailmsg-v1.jsonl")).unwrap();
        let lines: Vec<Value> = all
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .filter(|line: &Value| line["scenario"] == scenario)
            .collect();
        let recorded_at: Time = lines[0]["at"].as_str().unwrap().parse().unwrap();
        let shift = Time::now().millis() - recorded_at.millis();
        let moments = (0..10).chain(86_400..86_410).map(|second| recorded_at.millis() + second * 1000);
        // Marked, so that no swap is applied to the result of another.
        let swaps = moments
            .map(|at| {
                (
                    Time::from_millis(at).to_string(),
                    Time::from_millis(at + shift).to_string().replace('T', "<T>"),
                )
            })
            .collect();
        let stage = Self { world, machines: machines.into(), beta_config, swaps, lines };
        stage.machine("alpha").configure(&json!({"self_agent": "grok", "default_agent": "grok"}));
        stage.machine("beta").configure(&stage.beta_config);
        stage
    }

    pub fn machine(&self, name: &str) -> &Machine {
        &self.machines[name.split('.').next().unwrap()]
    }

    /// A recorded value, as it reads in this run.
    pub fn now(&self, value: &Value) -> Value {
        swapped(value, &self.swaps)
    }

    /// Lets `ours` stand for the text at `pointer` in a line.
    fn swap(&mut self, index: usize, pointer: &str, ours: &str) {
        self.swaps.push((self.lines[index].pointer(pointer).unwrap().as_str().unwrap().into(), ours.into()));
    }

    /// Sends a recorded request, and checks the answer's status and keys.
    pub fn play(&self, index: usize) -> Reply {
        let line = self.now(&self.lines[index]);
        let (request, expected, note) = (&line["request"], &line["response"], line["note"].as_str().unwrap());
        let server = self.machine(line["server"].as_str().unwrap());
        let headers =
            request["headers"].as_object().unwrap().iter().filter(|(name, _)| *name != "Content-Length");
        let headers: Vec<_> = headers.map(|(name, value)| (name.as_str(), value.as_str().unwrap())).collect();

        self.set_up(&line["setup"]);
        let mut wire = match line["caller"]["node"].as_str() {
            Some(caller) => self.machine(caller).connect(server),
            None => Wire::new(std::net::TcpStream::connect(("127.0.0.1", server.port())).unwrap()),
        };
        let reply = wire.request(&target(&line), &headers, bytes(request).as_deref());
        if !line["setup"].is_null() {
            self.restore();
        }

        if let Some((_, status)) = DIFFERENCES.iter().find(|(which, _)| *which == note) {
            assert_eq!(reply.status, *status, "{note}");
            return reply;
        }
        assert_eq!(expected["status"], reply.status, "{note} {}", reply.json());
        assert_eq!(expected["headers"]["Retry-After"].as_str(), reply.header("retry-after"), "{note}");
        assert_eq!(expected["headers"]["Content-Type"].as_str(), reply.header("content-type"), "{note}");
        assert_has_keys(&reply.json(), &expected["body"], note);
        if expected["body"].is_null() {
            assert_eq!(bytes(expected).unwrap(), reply.body, "{note}");
        }
        if let Some(stored) = line["stored"].as_object() {
            let record = server.json(&format!("show {}", request["body"]["id"]));
            assert!(stored.iter().all(|(key, value)| record["received"][key] == *value), "{note} {record}");
        }
        reply
    }

    fn play_all(&self, indexes: impl IntoIterator<Item = usize>) {
        for index in indexes {
            drop(self.play(index));
        }
    }

    fn set_up(&self, setup: &Value) {
        let beta = self.machine("beta");
        match setup["tailscale"].as_str() {
            Some("whois cannot reach the daemon") => self.world.net.stop("beta"),
            Some(rename) => {
                let name = rename.strip_prefix("own name is now ").unwrap();
                self.world.net.update("beta", |node| node.dns_name = name.into());
                eventually("the rename", || {
                    self.machine("alpha").connect(beta).get("/health").json()["node"] == name
                });
            }
            None if setup.is_null() => {}
            None => beta.configure(&merged(self.beta_config.clone(), &setup["config"])),
        }
    }

    fn restore(&self) {
        let beta = self.machine("beta");
        beta.configure(&self.beta_config);
        self.world.net.update("beta", |node| node.dns_name = "beta.example.ts.net".into());
        beta.start_tailscale();
        eventually("the recovery", || {
            self.machine("alpha").connect(beta).get("/info").json()["node"] == beta.dns_name()
        });
    }
}

fn swapped(value: &Value, swaps: &[(String, String)]) -> Value {
    let text = swaps.iter().fold(value.to_string(), |text, (old, new)| text.replace(old, new));
    serde_json::from_str(&text.replace("<T>", "T")).unwrap()
}

/// The body of a recorded request or response.
fn bytes(part: &Value) -> Option<Vec<u8>> {
    match (&part["body"], part["body_base64"].as_str()) {
        (_, Some(base64)) => Some(data_encoding::BASE64.decode(base64.as_bytes()).unwrap()),
        (body, None) => (!body.is_null()).then(|| body.to_string().into_bytes()),
    }
}

/// An HTTP/1.0 server in a recorded machine's place, which gives the recorded answers on cue.
struct StandIn {
    script: Arc<Mutex<Script>>,
    _mock: Mock,
}

#[derive(Default)]
struct Script {
    cues: VecDeque<Value>,
    /// Recorded ids and tokens, and those that tailpost made in their place.
    swaps: Vec<(String, String)>,
    heard: Vec<(Value, Reply)>,
}

impl Script {
    fn answer(&mut self, request: &Reply, node: &str) -> Vec<u8> {
        let is_cued = |line: &mut Value| target(&swapped(line, &self.swaps)) == request.target;
        let Some(line) = self.cues.pop_front_if(is_cued) else {
            let info = json!({"ok": true, "node": node, "capabilities": ["request-lifecycle-v1", "request-pull-v1"]});
            return if request.target == "GET /info" {
                json_response(200, &info)
            } else {
                response(503, "", b"")
            };
        };
        for pointer in ["/id", "/request/uploads/0/token"] {
            let text = |body: &Value| Some(body.pointer(pointer)?.as_str()?.to_owned());
            self.swaps.extend(text(&line["request"]["body"]).zip(text(&request.json())));
        }
        let line = swapped(&line, &self.swaps);
        let status = line["response"]["status"].as_u64().unwrap().try_into().unwrap();
        let answer = response(status, "", &bytes(&line["response"]).unwrap());
        self.heard.push((line, request.clone()));
        answer
    }
}

fn target(line: &Value) -> String {
    format!("{} {}", line["request"]["method"].as_str().unwrap(), line["request"]["path"].as_str().unwrap())
}

impl StandIn {
    fn start(machine: &Machine) -> Self {
        let (script, node) = (Arc::<Mutex<Script>>::default(), machine.dns_name());
        let shared = script.clone();
        let mock = Mock::start(machine.port(), move |request| shared.lock().unwrap().answer(request, &node));
        Self { script, _mock: mock }
    }

    /// Checks that `action` makes tailpost send what Yobiru sent in these lines.
    fn expect<T>(&self, stage: &Stage, indexes: &[usize], action: impl FnOnce() -> T) -> T {
        self.script.lock().unwrap().cues.extend(indexes.iter().map(|index| stage.now(&stage.lines[*index])));
        let outcome = action();
        eventually("the recorded requests", || self.script.lock().unwrap().cues.is_empty());
        let heard = std::mem::take(&mut self.script.lock().unwrap().heard);
        for (line, request) in heard {
            let (recorded, ours, note) =
                (&line["request"]["body"], request.json(), line["note"].as_str().unwrap());
            assert_eq!(line["client"], "reference");
            if recorded.is_null() {
                assert_eq!(bytes(&line["request"]).unwrap_or_default(), request.body, "{note}");
                continue;
            }
            assert_eq!(v1_fault(&ours, line["server"].as_str().unwrap()), None, "{note}");
            assert_eq!(request.header("content-type"), Some("application/json"), "{note}");
            assert_has_keys(&ours, recorded, note);
            for key in ["agent", "from_agent", "reply_to", "wake"] {
                assert_eq!(ours.get(key), recorded.get(key), "{note} {key}");
            }
            for pointer in ["/fetch/0", "/request/uploads/0"] {
                let (own, item) = (ours.pointer(pointer), recorded.pointer(pointer));
                assert_has_keys(own.unwrap_or_default(), item.unwrap_or_default(), note);
            }
        }
        outcome
    }
}

/// Every recorded key must be there, and those that do not vary from run to run must be equal.
#[track_caller]
pub fn assert_has_keys(ours: &Value, recorded: &Value, note: &str) {
    const FIXED: &str = "ok v duplicate committed code node state last_state seq size sha256 transport direction peer \
                         name mime agent from_agent kind from to overdue outcome_known late start_confirmed timeout_persisted";
    for (key, value) in recorded.as_object().into_iter().flatten() {
        let own = ours.get(key).unwrap_or_else(|| panic!("{note} lacks {key}: {ours}"));
        assert_eq!(own.is_null(), value.is_null(), "{note} {key}: {ours}");
        if FIXED.split_whitespace().any(|fixed| fixed == key) {
            assert_eq!(own, value, "{note} {key}");
        }
        assert_has_keys(own, value, note);
    }
}

#[test]
#[ignore = "needs TAILPOST_VECTORS"]
fn messages_and_refusals_get_the_recorded_answers() {
    for scenario in [
        "discovery",
        "plain",
        "duplicate",
        "agents",
        "refused-envelope",
        "refused-http",
        "refused-access",
        "pull-refused",
    ] {
        let stage = Stage::set(scenario);
        stage.machine("alpha").serve();
        stage.machine("beta").serve();
        stage.play_all(0..stage.lines.len());
    }
}

/// Each scenario of a file, and the flags with which it was sent.
const OFFERS: [(&str, &str); 2] =
    [("attachment", "--file report.txt"), ("attachment-expired", "--file report.txt --ttl-hours 1e-9")];
const REPORT: &[u8] = b"quarterly numbers\n";

#[test]
#[ignore = "needs TAILPOST_VECTORS"]
fn files_are_served_as_recorded() {
    for (scenario, flags) in OFFERS {
        let mut stage = Stage::set(scenario);
        let (alpha, beta) = (stage.machine("alpha"), stage.machine("beta"));
        alpha.serve();
        beta.serve();
        stage.play(0);
        write(&stage.world, &[("report.txt", REPORT)]);
        let path = offered_path(beta, &alpha.id(&format!("send beta here {flags}")));
        eventually("the delivery", || alpha.rows("outbox --state queued").is_empty());
        stage.swap(1, "/request/path", &path);
        stage.play_all(1..stage.lines.len());
    }
}

#[test]
#[ignore = "needs TAILPOST_VECTORS"]
fn files_are_offered_and_fetched_as_recorded() {
    for (scenario, flags) in OFFERS {
        let stage = Stage::set(scenario);
        write(&stage.world, &[("report.txt", REPORT)]);
        let send = || stage.machine("alpha").json(&format!("send beta here {flags}"));
        assert_eq!(StandIn::start(stage.machine("beta")).expect(&stage, &[0], send)["state"], "delivered");

        let stage = Stage::set(scenario);
        let (alpha, beta) = (StandIn::start(stage.machine("alpha")), stage.machine("beta"));
        beta.configure(&merged(stage.beta_config.clone(), &json!({"prefetch_bytes": 0})));
        beta.serve();
        let id = stage.play(0).json()["id"].as_str().unwrap().to_owned();
        alpha.expect(&stage, &[1], || match scenario {
            "attachment" => assert_eq!(contents(beta, &id), [REPORT]),
            _ => drop(beta.error(&format!("fetch {id}"), "not_found")),
        });
    }
}

#[test]
#[ignore = "needs TAILPOST_VECTORS"]
fn plain_messages_are_sent_as_recorded() {
    for (scenario, index, from, line) in [
        ("plain", 0, "gamma", "send beta hello"),
        ("plain", 2, "alpha", "send beta hello"),
        ("agents", 0, "alpha", "send beta/秘書 hello --wake now"),
        ("agents", 1, "alpha", "send beta/nobody hello --wake now"),
        ("agents", 2, "gamma", "send beta/codex hello --wake now"),
    ] {
        let stage = Stage::set(scenario);
        let beta = StandIn::start(stage.machine("beta"));
        assert_eq!(beta.expect(&stage, &[index], || stage.machine(from).json(line))["state"], "delivered");
    }
    let stage = Stage::set("plain");
    let (alpha, beta) = (StandIn::start(stage.machine("alpha")), stage.machine("beta"));
    beta.serve();
    let reply = format!("reply {} yes", stage.play(2).json()["id"]);
    assert_eq!(alpha.expect(&stage, &[3], || beta.json(&reply))["state"], "delivered");
}

#[test]
#[ignore = "needs TAILPOST_VECTORS"]
fn a_push_request_is_answered_as_recorded() {
    let stage = Stage::set("push-request");
    let (alpha, beta) = (StandIn::start(stage.machine("alpha")), stage.machine("beta"));
    beta.serve();
    stage.play(0);
    let id = alpha.expect(&stage, &[2], || stage.play(1)).json()["id"].clone();
    alpha.expect(&stage, &[3], || beta.ok(&format!("request respond {id} Started. --state running")));
    alpha.expect(&stage, &[4], || beta.ok(&format!("request respond {id} 'All 42 tests pass.'")));
    eventually("the acceptances", || beta.rows("outbox --state delivered").len() == 3);
    stage.play_all(7..stage.lines.len());
}

#[test]
#[ignore = "needs TAILPOST_VECTORS"]
fn a_push_request_is_asked_as_recorded() {
    for is_polled in [false, true] {
        let mut stage = Stage::set("push-request");
        let beta = StandIn::start(stage.machine("beta"));
        let send = || stage.machine("alpha").id("request send beta/codex 'Run the tests.' --wake now");
        let id = beta.expect(&stage, &[0, 1], send);
        stage.swap(1, "/request/body/id", &id);
        let alpha = stage.machine("alpha");
        if is_polled {
            beta.expect(&stage, &[7], || alpha.ok(&format!("request status {id} --refresh")));
        } else {
            alpha.serve();
            stage.play_all(2..7);
        }
        assert_holds(&view(alpha, &id), &json!({"state": "completed", "seq": 3, "late": false}));
    }
}

#[test]
#[ignore = "needs TAILPOST_VECTORS"]
fn a_pull_request_is_answered_as_recorded() {
    let mut stage = Stage::set("pull-request");
    let (beta, id) = (stage.machine("beta"), stage.lines[1]["request"]["body"]["id"].as_str().unwrap());
    beta.serve();
    stage.play_all(0..5);
    assert_eq!(contents(beta, id), [b"n\n1\n2\n3\n"]);
    write(&stage.world, &[("sum.txt", b"6\n")]);
    beta.ok(&format!("request respond {id} 'Sum attached.' --file sum.txt"));
    let result = stage.play(5).json()["request"]["response"].clone();
    let url = result["fetch"][0]["url"].as_str().unwrap();
    stage.swap(6, "/request/path", &url[url.find("/f/").unwrap()..]);
    stage.play_all(6..stage.lines.len());
}

#[test]
#[ignore = "needs TAILPOST_VECTORS"]
fn a_pull_request_is_asked_as_recorded() {
    for is_resumed in [false, true] {
        let stage = Stage::set("pull-request");
        let (gamma, beta) = (stage.machine("gamma"), StandIn::start(stage.machine("beta")));
        write(&stage.world, &[("input.csv", b"n\n1\n2\n3\n")]);
        let send =
            || gamma.id("request send beta/codex 'Add up the column.' --transport pull --file input.csv");
        let id = beta.expect(&stage, if is_resumed { &[0, 1, 2] } else { &[0, 1, 2, 3] }, send);
        if is_resumed {
            beta.expect(&stage, &[7, 8], || gamma.ok(&format!("request resume {id}")));
        }
        assert_eq!(view(gamma, &id)["submission"], "accepted");
        let result = beta.expect(&stage, &[4, 5], || gamma.json(&format!("request wait {id}")));
        let fetch = || contents(gamma, result["final_response_id"].as_str().unwrap());
        assert_eq!(beta.expect(&stage, &[6], fetch), [b"6\n"]);
    }
}
