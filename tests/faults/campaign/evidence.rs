//! What each machine says that it has, and what its adapter and its worker logged.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::PathBuf;

use serde_json::Value;

use super::rogue;
use super::site::{Host, Site};

pub struct Evidence {
    /// By the machine's first name. The rogue's mail is left out, and so are the probes.
    pub found: BTreeMap<String, Found>,
    pub probes: Vec<(String, bool)>,
    pub in_doubt: HashSet<String>,
}

pub struct Found {
    pub inbox: Vec<Value>,
    pub outbox: HashMap<String, Value>,
    /// Incoming and outgoing.
    pub requests: HashMap<String, Value>,
    /// Where `fetch` put the file of a message, or of a request's result. `None` if it failed.
    pub files: HashMap<String, Option<PathBuf>>,
    pub status: Value,
    pub woken: Vec<String>,
    pub runs: Vec<String>,
}

pub fn id(row: &Value) -> &str {
    row["id"].as_str().unwrap()
}

impl Found {
    fn at(host: &Host) -> Self {
        let machine = &host.machine;
        let is_traffic = |row: &Value| !rogue::has_caused(row) && row["text_preview"] != "probe";
        let rows = |line| machine.rows(line).into_iter().filter(is_traffic);
        let by_id = |line| rows(line).map(|row| (id(&row).into(), row)).collect();
        let (inbox, requests): (Vec<_>, HashMap<_, _>) =
            (rows("inbox").collect(), by_id("request list --limit 1000000"));
        let fetch = |own: &Value| {
            let fetched = machine.run(&format!("--json fetch {}", own["id"])).stdout;
            Some(serde_json::from_str::<Value>(&fetched).ok()?[0]["path"].as_str()?.into())
        };
        let of_messages =
            inbox.iter().filter(|row| row["files"] != 0).map(|row| (id(row).into(), fetch(row)));
        let of_results = (requests.values())
            .filter(|view| view["direction"] == "outgoing" && view["response"]["fetch"].is_array())
            .map(|view| (id(view).into(), fetch(&view["response"])));

        Self {
            files: of_messages.chain(of_results).collect(),
            outbox: by_id("outbox"),
            status: machine.json("status"),
            woken: host.log("woken"),
            runs: host.log("runs"),
            inbox,
            requests,
        }
    }
}

impl Evidence {
    pub fn gather(site: &Site) -> Self {
        Self {
            found: site.hosts.iter().map(|host| (host.machine.name.clone(), Found::at(host))).collect(),
            probes: site.probes.lock().unwrap().clone(),
            in_doubt: site.in_doubt.lock().unwrap().clone(),
        }
    }

    /// What is still queued, and the requests that arrived and have no result, by the lists or by `status`.
    pub fn unfinished(&self) -> Vec<String> {
        let queued = self
            .found
            .values()
            .flat_map(|found| found.outbox.values())
            .filter(|row| row["state"] == "queued");
        let received = self.found.values().flat_map(|found| &found.inbox);
        let open = received.filter(|row| row["tracked_request"] == true && row["outcome"].is_null());
        let statuses = self.found.values().map(|found| &found.status);
        let busy = statuses.filter(|status| {
            !status["outbox"].as_array().unwrap().iter().all(rogue::has_caused)
                || status["open_requests_incoming"] != 0
        });
        queued.chain(open).chain(busy).map(Value::to_string).collect()
    }

    pub fn summary(&self) -> String {
        let total = |count: fn(&Found) -> usize| self.found.values().map(count).sum::<usize>();
        format!(
            "{} arrived, {} files, {} wakes ({} failed or uncertain), {} runs ({} held, or overdue and unclaimed), {} probes, {} in doubt after a restore",
            total(|found| found.inbox.len()),
            total(|found| found.files.len()),
            total(|found| found.woken.len()),
            total(|found| found.inbox.iter().filter(|row| row["wake_failed"] == true).count()),
            total(|found| found.runs.len()),
            total(|found| found.inbox.iter().filter(|row| row["outcome"]["text"] == "given up").count()),
            self.probes.len(),
            self.in_doubt.iter().filter(|key| key.contains('-')).count(),
        )
    }
}
