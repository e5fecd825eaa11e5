//! The crew of `packaging/examples/crew.json`, and the providers' side of a webhook.

use std::net::TcpStream;

use hmac::{Hmac, KeyInit, Mac};
use serde_json::{Value, json};
use tailpost_tailnet::sim::free_port;
use tailpost_testkit::http::{Reply, Wire, request_bytes};
use tailpost_testkit::{Machine, World, eventually, merged, until};

use crate::waking::write_secret;

pub const SECRET: &str = "4242:s3cret";
const EXAMPLE: &str = include_str!("../../packaging/examples/crew.json");

/// The machine that takes the hooks.
pub struct Hub {
    pub machine: Machine,
    pub config: Value,
    pub hooks: u16,
}

impl std::ops::Deref for Hub {
    type Target = Machine;

    fn deref(&self) -> &Machine {
        &self.machine
    }
}

impl Hub {
    /// Runs the example as `edit` leaves it. Cairn and Telegram are left out unless it gives them a server.
    pub fn start(world: &World, edit: impl FnOnce(&mut Value)) -> Self {
        tailpost_routes::parse_config(EXAMPLE).unwrap();
        let bare: String = EXAMPLE.lines().filter(|line| !line.trim_start().starts_with("//")).collect();
        let mut config: Value = serde_json::from_str(&bare).unwrap();
        let (machine, hooks) = (world.node("hub", |_| {}), free_port().unwrap());
        config["ingest_listen"] = format!("127.0.0.1:{hooks}").into();
        config["sources"]["cairn"]["server"].take();
        edit(&mut config);
        let sources = config["sources"].as_object_mut().unwrap();
        sources.retain(|_, source| {
            source["secret_file"] = write_secret(&machine, "secret", SECRET).into();
            !["cairn", "telegram"].contains(&source["type"].as_str().unwrap())
                || source["server"].as_str().is_some_and(|url| url.starts_with("http://127.0.0.1:"))
        });
        machine.configure(&config);
        machine.serve();
        await_port(hooks);
        Self { machine, config, hooks }
    }

    pub fn reconfigure(&self, edit: impl FnOnce(&mut Value)) {
        let mut config = self.config.clone();
        edit(&mut config);
        self.configure(&config);
    }

    /// `None` if there is no daemon to answer.
    pub fn try_send(&self, request: &[u8]) -> Option<Reply> {
        let mut wire = Wire::new(TcpStream::connect(("127.0.0.1", self.hooks)).ok()?);
        wire.send(request);
        wire.receive()
    }

    pub fn request(&self, target: &str, headers: &[(&str, &str)], body: &[u8]) -> Reply {
        self.try_send(&request_bytes(target, headers, Some(body))).unwrap()
    }

    /// A delivery, signed as the source's provider would.
    pub fn signed(&self, source: &str, event: &str, secret: &str, body: &[u8]) -> Vec<u8> {
        let hex = signature(secret, body);
        let (event_header, header, proof) = match self.config["sources"][source]["type"].as_str().unwrap() {
            "github" => ("X-GitHub-Event", "X-Hub-Signature-256", format!("sha256={hex}")),
            "gitea" => ("X-Gitea-Event", "X-Gitea-Signature", hex),
            "forgejo" => ("X-Forgejo-Event", "X-Forgejo-Signature", hex),
            "cairn" => ("X-Cairn-Event", "X-Cairn-Signature", format!("sha256={hex}")),
            _ => ("X-Event", "Authorization", format!("Bearer {secret}")),
        };
        request_bytes(
            &format!("POST /hooks/{source}"),
            &[(event_header, event), (header, &proof)],
            Some(body),
        )
    }

    /// Delivers a new event, and gives its id.
    #[track_caller]
    pub fn deliver(&self, source: &str, event: &str, body: &[u8]) -> String {
        let reply = self.try_send(&self.signed(source, event, SECRET, body)).unwrap();
        assert_eq!(reply.status, 202, "{}", reply.json());
        reply.json()["id"].as_str().unwrap().into()
    }

    pub fn settled(&self, id: &str) -> Value {
        until("routing", || Some(self.json(&format!("events show {id}"))).filter(|it| it["state"] != "new"))
    }

    /// Delivers a new event, and gives what became of it.
    #[track_caller]
    pub fn event(&self, source: &str, event: &str, payload: &Value) -> Value {
        self.settled(&self.deliver(source, event, payload.to_string().as_bytes()))
    }
}

pub fn await_port(port: u16) {
    eventually("a listener", || TcpStream::connect(("127.0.0.1", port)).is_ok());
}

pub fn signature(secret: &str, body: &[u8]) -> String {
    let mac = Hmac::<sha2::Sha256>::new_from_slice(secret.as_bytes()).unwrap().chain_update(body);
    data_encoding::HEXLOWER.encode(&mac.finalize().into_bytes())
}

/// The machine of `reviewer`.
pub fn studio(world: &World) -> Machine {
    world.daemon("studio", &json!({"agents": {"reviewer": {}}}))
}

/// A forge's payload, with the keys of `extra` on top.
pub fn by(login: &str, action: &str, extra: &Value) -> Value {
    merged(json!({"action": action, "sender": {"login": login}, "repository": {"full_name": "o/r"}}), extra)
}

pub fn issue(login: &str, title: &str) -> Value {
    by(login, "opened", &json!({"issue": {"title": title, "body": null}}))
}

/// Some of an object's text fields, with a space between them.
pub fn fields(object: &Value, keys: &str) -> String {
    keys.split(' ').map(|key| object[key].as_str().unwrap_or("-")).collect::<Vec<_>>().join(" ")
}

/// Waits for that many messages, and gives these fields of each.
pub fn mail(machine: &Machine, count: usize, keys: &str) -> Vec<String> {
    let rows = until("the mail", || Some(machine.rows("inbox")).filter(|rows| rows.len() >= count));
    rows.iter().map(|row| fields(row, keys)).collect()
}

pub fn sample(name: &str) -> Vec<u8> {
    std::fs::read(crate::vectors_folder().join(format!("webhooks/{name}.json"))).unwrap()
}
