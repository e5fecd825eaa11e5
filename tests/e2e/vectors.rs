//! Replays exchanges recorded from Yobiru, with tailpost as the server.

use std::collections::HashMap;

use serde_json::{Value, json};
use tailpost_config::Time;

use crate::support::http::{Reply, Wire};
use crate::support::{Machine, World, eventually, merged};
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
    /// `None` without the vectors.
    pub fn set(scenario: &str) -> Option<Self> {
        let folder = vectors_folder()?;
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
        Some(stage)
    }

    pub fn machine(&self, name: &str) -> &Machine {
        &self.machines[name.split('.').next().unwrap()]
    }

    /// A recorded value, as it reads in this run.
    pub fn now(&self, value: &Value) -> Value {
        let text = self.swaps.iter().fold(value.to_string(), |text, (old, new)| text.replace(old, new));
        serde_json::from_str(&text.replace("<T>", "T")).unwrap()
    }

    /// Sends a recorded request, and checks the answer's status and keys.
    pub fn play(&self, index: usize) -> Reply {
        let line = self.now(&self.lines[index]);
        let (request, expected, note) = (&line["request"], &line["response"], line["note"].as_str().unwrap());
        let server = self.machine(line["server"].as_str().unwrap());
        let bytes = |part: &Value| match (&part["body"], part["body_base64"].as_str()) {
            (_, Some(base64)) => Some(data_encoding::BASE64.decode(base64.as_bytes()).unwrap()),
            (body, None) => (!body.is_null()).then(|| body.to_string().into_bytes()),
        };
        let headers =
            request["headers"].as_object().unwrap().iter().filter(|(name, _)| *name != "Content-Length");
        let headers: Vec<_> = headers.map(|(name, value)| (name.as_str(), value.as_str().unwrap())).collect();
        let target = format!("{} {}", request["method"].as_str().unwrap(), request["path"].as_str().unwrap());

        self.set_up(&line["setup"]);
        let mut wire = match line["caller"]["node"].as_str() {
            Some(caller) => self.machine(caller).connect(server),
            None => Wire::new(std::net::TcpStream::connect(("127.0.0.1", server.port())).unwrap()),
        };
        let reply = wire.request(&target, &headers, bytes(request).as_deref());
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

/// Every recorded key must be there, and those that do not vary from run to run must be equal.
#[track_caller]
pub fn assert_has_keys(ours: &Value, recorded: &Value, note: &str) {
    const FIXED: &str = "ok v duplicate committed code node state last_state seq size sha256 transport direction peer \
                         agent from_agent kind from to overdue outcome_known late start_confirmed timeout_persisted";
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
fn plain_messages_get_the_recorded_answers() {
    for scenario in
        ["discovery", "plain", "duplicate", "agents", "refused-envelope", "refused-http", "refused-access"]
    {
        let Some(stage) = Stage::set(scenario) else { return };
        stage.machine("alpha").serve();
        stage.machine("beta").serve();
        (0..stage.lines.len()).for_each(|index| drop(stage.play(index)));
    }
}
