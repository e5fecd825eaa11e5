//! `import`: a Yobiru home, written here from its specification.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use data_encoding::HEXLOWER;
use rusqlite::Connection;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tailpost_config::Time;
use tailpost_testkit::{Machine, World, eventually, merged, until};

use crate::claims::row;
use crate::yobiru::Yobiru;
use crate::{assert_has, read_json, vectors_folder};

const ALPHA: &str = "alpha.example.ts.net";
const BETA: &str = "beta.example.ts.net";
const TOKEN: &str = "0123456789abcdef0123456789abcdef";
const LEDGER: &str = "PRAGMA journal_mode = WAL;
    CREATE TABLE requests (direction TEXT, id TEXT, peer TEXT, port INTEGER, envelope TEXT, record TEXT,
        deadline TEXT, state TEXT, seq INTEGER, latest TEXT, submission TEXT, timed_out_at TEXT, PRIMARY KEY (direction, id));
    CREATE TABLE response_outbox (id TEXT PRIMARY KEY, request_id TEXT, peer TEXT, port INTEGER, envelope TEXT,
        attempts INTEGER, next_attempt REAL, delivered_at TEXT, last_error TEXT);
    CREATE TABLE response_events (id TEXT PRIMARY KEY, request_id TEXT, envelope TEXT, received_at TEXT);";

/// The Yobiru home of `beta`, which has had mail from `alpha`.
struct Old {
    folder: PathBuf,
    /// Left open, so that its rows are still in the write-ahead log.
    ledger: Connection,
    now: Time,
    alpha: Yobiru,
    beta: Machine,
}

fn file(name: &str, content: &str) -> Value {
    json!({"name": name, "size": content.len(), "sha256": HEXLOWER.encode(&Sha256::digest(content)), "mime": "text/plain"})
}

fn offered(host: &str, name: &str, content: &str) -> Value {
    merged(file(name, content), &json!({"url": format!("http://{host}:7766/f/{TOKEN}/{name}")}))
}

/// Every file and folder below one, with what it holds.
fn contents(folder: &Path) -> BTreeMap<PathBuf, Option<Vec<u8>>> {
    let paths = std::fs::read_dir(folder).into_iter().flatten().map(|entry| entry.unwrap().path());
    paths
        .flat_map(|path| contents(&path).into_iter().chain([(path.clone(), std::fs::read(path).ok())]))
        .collect()
}

fn added(imported: &Value) -> [&Value; 4] {
    ["messages", "requests", "unsent_responses", "files"].map(|key| &imported[key])
}

impl Old {
    fn new(config: &Value) -> Self {
        let old = Self::empty();
        old.ledger.execute_batch(LEDGER).unwrap();
        std::fs::remove_file(old.beta.home.join("config.json")).unwrap();
        let command = json!(["tailscale", "--socket", old.beta.world.net.socket("beta")]);
        let base = json!({"port": old.beta.port(), "tailscale_cmd": command, "default_agent": "codex", "agents": {"codex": {}}});
        old.write("config.json", &merged(base, config).to_string());
        old
    }

    fn empty() -> Self {
        let world = World::new();
        let folder = world.path("old");
        std::fs::create_dir_all(folder.join("requests")).unwrap();
        let ledger = Connection::open(folder.join("requests/ledger.sqlite3")).unwrap();
        Self {
            folder,
            ledger,
            now: Time::now(),
            alpha: Yobiru::start(&world, "alpha"),
            beta: world.node("beta", |_| {}),
        }
    }

    fn write(&self, name: &str, content: &str) {
        let path = self.folder.join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, content).unwrap();
    }

    fn insert(&self, table: &str, row: &Value) {
        let keys = || row.as_object().unwrap().keys();
        let names = keys().cloned().collect::<Vec<_>>().join(", ");
        let values = keys().map(|key| format!("?1 ->> '{key}'")).collect::<Vec<_>>().join(", ");
        self.ledger
            .execute(&format!("INSERT INTO {table} ({names}) VALUES ({values})"), [row.to_string()])
            .unwrap();
    }

    fn envelope(&self, id: &str, [from, to]: [&str; 2], extra: &Value) -> Value {
        merged(json!({"v": 1, "id": id, "from": from, "to": to, "ts": self.now, "text": id}), extra)
    }

    /// A record as the first versions wrote it.
    fn early_record(&self, envelope: &Value, peer: &Value) -> Value {
        let base = json!({"ip": "100.64.0.1", "node": envelope["from"], "host": "alpha", "tags": [], "user": "me@example.com"});
        json!({"envelope": envelope, "received": {"at": self.now, "peer": merged(base, peer)}})
    }

    fn record(&self, id: &str, extra: &Value, wake: &str) -> Value {
        let peer = json!({"stable_id": self.beta.world.net.node("alpha").id, "dns_name": ALPHA});
        let mut record = self.early_record(&self.envelope(id, [ALPHA, BETA], extra), &peer);
        let wake = json!({"requested": wake, "effective": wake, "reason": "as requested"});
        let more = json!({"node": BETA, "agent": "codex", "agent_status": "default", "wake": wake});
        record["received"] = merged(record["received"].take(), &more);
        record
    }

    fn store(&self, record: &Value) {
        self.write(
            &format!("inbox/{}.json", record["envelope"]["id"].as_str().unwrap()),
            &record.to_string(),
        );
    }

    fn asking(&self) -> Value {
        json!({"kind": "request", "request": {"timeout_seconds": 900, "reply_port": self.alpha.machine.port()}})
    }

    fn response(&self, request: &str, ends: [&str; 2], seq: u8, state: &str) -> Value {
        let kind = if matches!(state, "received" | "running") { "request-receipt" } else { "request-result" };
        let extra = json!({"kind": kind, "wake": "none", "reply_to": request, "response": {"state": state, "seq": seq}});
        self.envelope(&format!("{request}-{state}"), ends, &extra)
    }

    /// An incoming request, whose receipt was delivered, and perhaps a later response that was not.
    fn incoming(&self, record: &Value, result: Option<&Value>) {
        let (envelope, port) = (&record["envelope"], self.alpha.machine.port());
        let receipt = self.response(envelope["id"].as_str().unwrap(), [BETA, ALPHA], 1, "received");
        let latest = result.unwrap_or(&receipt);
        self.insert("requests", &json!({
            "direction": "incoming", "id": envelope["id"], "peer": envelope["from"], "port": port, "envelope": envelope,
            "record": record, "state": latest["response"]["state"], "seq": latest["response"]["seq"], "latest": latest,
        }));
        for (response, at) in
            [(&receipt, Some(self.now))].into_iter().chain(result.map(|result| (result, None)))
        {
            let row = json!({"id": response["id"], "request_id": envelope["id"], "peer": ALPHA, "port": port, "envelope": response, "delivered_at": at});
            self.insert("response_outbox", &row);
        }
    }

    fn outgoing(&self, id: &str, submission: &str) -> Value {
        let envelope = self.envelope(id, [BETA, ALPHA], &self.asking());
        self.insert("requests", &json!({
            "direction": "outgoing", "id": id, "peer": ALPHA, "port": self.alpha.machine.port(), "envelope": envelope,
            "state": "pending", "seq": 0, "submission": submission,
        }));
        envelope
    }

    /// Imports twice, and gives the first report. The source must not change, nor the second run add anything.
    #[track_caller]
    fn import(&self) -> Value {
        let before = contents(&self.folder);
        let lists = || ["inbox", "outbox", "request list"].map(|list| self.beta.json(list));
        let (first, listed) = (self.beta.json("import old"), lists());
        let second = self.beta.json("import old");
        assert_eq!(
            (added(&second), [&second["updated"], &second["sessions"]]),
            ([&json!(0); 4], [&json!(0); 2])
        );
        assert_eq!(lists(), listed);
        assert!(contents(&self.folder) == before, "the source has changed");
        first
    }

    fn fetched(&self, id: &str) -> String {
        std::fs::read_to_string(self.beta.rows(&format!("fetch {id}"))[0]["path"].as_str().unwrap()).unwrap()
    }
}

#[test]
fn the_config_the_inbox_and_its_files_come_over_and_wake_nobody() {
    let old =
        Old::new(&json!({"on_message": ["/bin/sh", "-c", "echo $TAILMSG_MSG_ID >> woken"], "colour": "red"}));
    let failed = json!({"wake_delivery": {"adapter": "exec", "agent": "codex", "ok": false, "attempts": 3, "at": old.now, "error": "exit 9"}});
    old.store(&old.early_record(&old.envelope("a-oldest", [ALPHA, BETA], &json!({})), &json!({})));
    old.store(&merged(old.record("b-was-acked", &json!({}), "batch"), &json!({"acked_at": old.now})));
    old.store(&old.record("c-archived", &json!({"wake": "none"}), "none"));
    old.store(&old.record("d-urgent", &json!({"wake": "now"}), "now"));
    old.store(&merged(old.record("e-unwoken", &json!({"wake": "now"}), "now"), &failed));
    let with_file =
        old.record("f-report", &json!({"fetch": [offered(ALPHA, "report.txt", "green")]}), "batch");
    old.store(&with_file);
    old.write("inbox/f-report/files/report.txt", "green");

    let imported = old.import();
    assert_eq!(added(&imported), [6, 0, 0, 1]);
    for key in &["on_message", "tailscale_socket", "colour"] {
        assert_has(&imported["translated"], key);
    }
    let beta = &old.beta;
    let states: Vec<_> = beta.rows("inbox --agent codex").iter().map(|row| row["state"].clone()).collect();
    assert_eq!(states, ["ready", "done", "archived", "ready", "ready", "ready"]);
    assert_eq!(row(beta, "e-unwoken")["wake_failed"], true);
    assert_eq!(beta.json("show e-unwoken")["wake_delivery"]["error"], "exit 9");
    assert_eq!(row(beta, "f-report")["files_fetched"], 1);
    assert_eq!(old.fetched("f-report"), "green");

    beta.serve();
    let new = beta.id("send localhost new --wake now");
    crate::waking::ended(beta, &new);
    assert_eq!(beta.lines("woken"), [new]);
    assert_eq!(
        old.alpha.machine.connect(beta).post("/msg", &with_file["envelope"]).json()["duplicate"],
        true
    );
    beta.ok(&format!("reply a-oldest thanks --port {}", old.alpha.machine.port()));
    assert_eq!(old.alpha.messages()[0]["reply_to"], "a-oldest");
}

#[test]
fn unsent_responses_go_out_and_open_requests_can_be_answered() {
    let old = Old::new(&json!({}));
    let (alpha, beta) = (&old.alpha, &old.beta);
    let log = offered(BETA, "log.txt", "the log");
    let result = merged(old.response("finished", [BETA, ALPHA], 2, "completed"), &json!({"fetch": [log]}));
    old.store(&old.record("finished", &old.asking(), "batch"));
    old.incoming(&old.record("finished", &old.asking(), "batch"), Some(&result));
    // It stopped before it wrote this one's inbox file.
    old.incoming(&old.record("still-open", &old.asking(), "batch"), None);
    let expires = old.now + std::time::Duration::from_hours(1);
    let meta = json!({"id": "finished", "to": ALPHA, "expires": expires, "files": {"log.txt": log}});
    old.write(&format!("outbox/{TOKEN}/meta.json"), &meta.to_string());
    old.write(&format!("outbox/{TOKEN}/files/log.txt"), "the log");

    assert_eq!(added(&old.import()), [2, 2, 1, 1]);
    beta.serve();
    eventually("the unsent result", || !alpha.messages().is_empty());
    let url = format!("/f/{TOKEN}/log.txt");
    assert_eq!(alpha.machine.connect(beta).get(&url).body, b"the log");
    assert_eq!(beta.world.node("other", |_| {}).connect(beta).get(&url).status, 404);

    let claim = beta.json("claim");
    beta.ok(&format!("complete still-open 42 --token {}", claim["token"]));
    let answer = until("the answer", || alpha.messages().get(1).cloned());
    assert_eq!(
        json!([answer["reply_to"], answer["response"]]),
        json!(["still-open", {"state": "completed", "seq": 2}])
    );
    assert_eq!(alpha.messages(), [result, answer]);
}

#[test]
fn a_request_that_was_running_is_not_handed_out_again() {
    let old = Old::new(&json!({}));
    let running = old.response("under-way", [BETA, ALPHA], 2, "running");
    old.incoming(&old.record("under-way", &old.asking(), "now"), Some(&running));
    old.import();
    old.beta.error("claim", "nothing_to_claim");
    assert_eq!(row(&old.beta, "under-way")["reason"], "outcome-unknown");
    assert_eq!(old.beta.json("reply under-way 42")["state"], "completed");
}

#[test]
fn our_own_requests_are_sent_if_in_doubt_and_get_their_results() {
    let old = Old::new(&json!({}));
    let (alpha, beta) = (&old.alpha, &old.beta);
    old.outgoing("was-taken", "accepted");
    old.outgoing("was-refused", "rejected");
    let in_doubt = old.outgoing("in-doubt", "unknown");
    assert_eq!(added(&old.import()), [0, 3, 0, 0]);

    beta.serve();
    eventually("an empty outbox", || beta.rows("outbox --state queued").is_empty());
    assert_eq!(alpha.messages(), [in_doubt]);
    let result = old.response("was-taken", [ALPHA, BETA], 2, "completed");
    assert_eq!(alpha.machine.connect(beta).post("/msg", &result).status, 202);
    assert_eq!(beta.ok("request wait was-taken"), "was-taken-completed\n");
    assert_eq!(beta.json("request status was-refused")["submission"], "rejected");
}

#[test]
fn a_pull_request_keeps_its_input_and_its_asker_collects_the_answer() {
    let old = Old::new(&json!({}));
    let stable = old.alpha.machine.json("whoami")["stable_name"].clone();
    let mut asking = merged(old.asking(), &json!({"from": stable}));
    let upload = merged(file("input.csv", "1,2"), &json!({"token": TOKEN}));
    asking["request"] = merged(asking["request"].take(), &json!({"transport": "pull", "uploads": [upload]}));
    let record = old.record("pulled-in", &asking, "batch");
    old.store(&record);
    old.incoming(&record, None);
    old.write(&format!("requests/uploads/pulled-in/{TOKEN}"), "1,2");

    assert_eq!(added(&old.import()), [1, 1, 0, 1]);
    assert_eq!(old.fetched("pulled-in"), "1,2");
    old.beta.serve();
    old.beta.ok("reply pulled-in 3");
    let response =
        &old.alpha.machine.connect(&old.beta).get("/requests/pulled-in").json()["request"]["response"];
    assert_eq!([&response["text"], &response["to"]], [&json!("3"), &stable]);
}

#[test]
fn peers_that_would_now_be_refused_or_woken_for_less_are_reported() {
    let policy = json!({"peers": {"alpha": "now", "nickname": "now"}});
    let old = Old::new(&json!({"allow": ["alpha", "delta"], "deny": ["banned"], "wake_policy": policy}));
    old.store(&old.record("from-alpha", &json!({}), "now"));
    for (id, node, host) in [
        ("shared-in", "alpha.other.ts.net", "alpha"),
        ("by-hostname", "gamma.example.ts.net", "alpha"),
        ("woke-by-hostname", "delta.example.ts.net", "nickname"),
        ("denied-since", "banned.example.ts.net", "banned"),
    ] {
        let mut record = old.record(id, &json!({"from": node}), "now");
        record["received"]["peer"] =
            old.early_record(&record["envelope"], &json!({"host": host}))["received"]["peer"].take();
        old.store(&record);
    }
    let stricter: Vec<String> = serde_json::from_value(old.import()["stricter"].take()).unwrap();
    let named: Vec<_> = stricter.iter().map(|line| line.split(':').next().unwrap()).collect();
    assert_eq!(
        named,
        ["gamma.example.ts.net", "alpha.other.ts.net", "delta.example.ts.net"],
        "{stricter:#?}"
    );
    assert_has(&stricter[0], "policy set --allow");
    assert_has(&stricter[2], "batch");
}

#[test]
fn what_is_damaged_is_named_and_a_config_here_is_kept() {
    let old = Old::new(&json!({}));
    let beta = &old.beta;
    beta.configure(&json!({"self_agent": "own"}));
    let own = beta.lines("config.json");
    old.store(&old.record("is-sound", &json!({}), "batch"));
    old.write("inbox/damaged.json", "{");
    let output = beta.run("import old");
    assert_eq!(output.code, Some(1));
    for name in &["damaged.json", "config.imported.json"] {
        assert_has(&output.stdout, name);
    }
    assert_eq!((beta.texts(), beta.lines("config.json")), (vec!["is-sound".into()], own));
    beta.error("import absent", "not_found");
    beta.error("import beta", "not_found");
}

#[test]
fn nothing_is_guessed_while_the_config_or_the_tailnet_cannot_be_read() {
    let old = Old::new(&json!({}));
    let beta = &old.beta;
    old.store(&old.record("is-sound", &json!({}), "batch"));
    beta.world.net.stop("beta");
    beta.error("import old", "tailscale_unavailable");
    beta.start_tailscale();
    let config = old.folder.join("config.json");
    std::fs::remove_file(&config).and_then(|()| std::fs::create_dir(&config)).unwrap();
    beta.error("import old", "storage");
    assert_eq!(beta.texts(), Vec::<String>::new());
}

#[test]
fn an_import_that_cannot_start_leaves_no_config_behind() {
    let old = Old::empty();
    let socket = format!("--socket={}", old.beta.world.path("absent.sock").display());
    std::fs::create_dir_all(&old.folder).unwrap();
    std::fs::write(
        old.folder.join("config.json"),
        json!({"tailscale_cmd": ["tailscale", socket]}).to_string(),
    )
    .unwrap();
    let config = old.beta.home.join("config.json");
    let _ = std::fs::remove_file(&config);
    assert_has(old.beta.error("import old", "tailscale_unavailable"), "absent.sock");
    assert!(!config.exists());
    assert_eq!(old.beta.run("inbox --json").stderr, "");
}

#[test]
#[ignore = "needs TAILPOST_VECTORS"]
fn the_recorded_home_comes_over() {
    let sample = vectors_folder().join("yobiru-home");
    let old = Old::empty();
    for (path, content) in contents(&sample).into_iter().filter_map(|(path, content)| Some((path, content?)))
    {
        old.write(path.strip_prefix(&sample).unwrap().to_str().unwrap(), str::from_utf8(&content).unwrap());
    }
    for (name, table) in read_json(&sample.join("requests/ledger.json")).as_object().unwrap() {
        let column = |column: &Value| format!("{} {}", column["name"], column["type"].as_str().unwrap());
        let columns: Vec<_> = table["columns"].as_array().unwrap().iter().map(column).collect();
        old.ledger.execute_batch(&format!("CREATE TABLE {name} ({})", columns.join(", "))).unwrap();
        for row in table["rows"].as_array().unwrap() {
            old.insert(name, row);
        }
    }
    assert_eq!(added(&old.import()), [4, 3, 0, 0]);
    for row in old.beta.rows("inbox") {
        let id = row["id"].as_str().unwrap();
        let (was, is) =
            (read_json(&sample.join(format!("inbox/{id}.json"))), old.beta.json(&format!("show {id}")));
        for key in [
            "/envelope",
            "/acked_at",
            "/received/at",
            "/received/wake",
            "/received/agent",
            "/received/peer/node",
        ] {
            assert!(was.pointer(key).is_none_or(|old| Some(old) == is.pointer(key)), "{id}: {key}");
        }
    }
    let states: Vec<_> = old.beta.rows("request list").iter().map(|view| view["state"].clone()).collect();
    assert_eq!(states, ["blocked", "completed", "completed"]);
    for was in read_json(&sample.join("requests/ledger.json"))["requests"]["rows"].as_array().unwrap() {
        let is = old.beta.json(&format!("request status {}", was["id"]));
        for key in ["received_at", "started_at", "progress_at", "final_at", "final_response_id", "seq"] {
            assert!(was[key].is_null() || was[key] == is[key], "{key}: {is}");
        }
    }
}

#[test]
fn a_second_import_brings_what_has_changed_under_yobiru() {
    let old = Old::new(&json!({}));
    let (beta, at) = (&old.beta, json!("2020-01-02T03:04:05Z"));
    let woke = |ok| json!({"wake_delivery": {"adapter": "exec", "ok": ok, "attempts": 1, "at": old.now}});
    let plain = |id| old.record(id, &json!({}), "batch");
    let asked = |id| old.record(id, &old.asking(), "batch");
    for id in ["acked-later", "acked-here"] {
        old.store(&plain(id));
    }
    old.store(&merged(plain("woken-later"), &woke(false)));
    old.incoming(&asked("started-later"), None);
    old.incoming(&asked("ended-later"), Some(&old.response("ended-later", [BETA, ALPHA], 2, "running")));
    old.outgoing("answered-later", "unknown");
    old.import();
    beta.ok("ack acked-here");

    old.ledger.execute_batch("DELETE FROM requests; DELETE FROM response_outbox").unwrap();
    old.store(&merged(plain("acked-later"), &json!({"acked_at": at})));
    old.store(&merged(plain("woken-later"), &woke(true)));
    old.incoming(&asked("started-later"), Some(&old.response("started-later", [BETA, ALPHA], 2, "running")));
    old.store(&merged(asked("ended-later"), &json!({"acked_at": at})));
    let result = old.response("ended-later", [BETA, ALPHA], 3, "completed");
    old.incoming(&asked("ended-later"), Some(&result));
    old.outgoing("answered-later", "accepted");
    let answer = old.response("answered-later", [ALPHA, BETA], 2, "completed");
    let event =
        json!({"id": answer["id"], "request_id": "answered-later", "envelope": answer, "received_at": at});
    old.insert("response_events", &event);
    old.write(
        "config.json",
        &merged(read_json(&old.folder.join("config.json")), &json!({"wake_rate": 9})).to_string(),
    );

    let imported = old.import();
    assert_eq!(
        (added(&imported).map(Value::as_u64), &imported["updated"]),
        ([0, 0, 2, 0].map(Some), &json!(5))
    );
    for (id, state) in
        [("acked-later", "done"), ("acked-here", "done"), ("started-later", "held"), ("ended-later", "done")]
    {
        assert_eq!(row(beta, id)["state"], state, "{id}");
    }
    for id in &["acked-later", "ended-later"] {
        assert_eq!(beta.json(&format!("show {id}"))["acked_at"], at);
    }
    assert_eq!(row(beta, "woken-later")["wake_failed"], false);
    assert_eq!(beta.ok("request wait answered-later"), "answered-later-completed\n");
    assert_eq!(beta.json("show answered-later-completed")["received"]["at"], at);
    assert_eq!(read_json(&beta.home.join("config.json"))["wake_rate"], 9);
    beta.serve();
    eventually("the result", || old.alpha.messages().contains(&result));
}

#[test]
fn a_second_import_undoes_nothing_that_was_done_here() {
    let old = Old::new(&json!({}));
    let (beta, record) = (&old.beta, old.record("both-did", &old.asking(), "batch"));
    old.incoming(&record, None);
    old.import();
    beta.ok("reply both-did ours");
    beta.ok("agents add own --apply");
    let config = beta.lines("config.json");
    assert_eq!(old.import()["translated"], json!([]));

    old.ledger.execute_batch("DELETE FROM requests; DELETE FROM response_outbox").unwrap();
    old.incoming(&record, Some(&old.response("both-did", [BETA, ALPHA], 2, "failed")));
    old.write("config.json", r#"{"wake_rate": 9}"#);
    let output = beta.run("import old");
    assert_eq!(output.code, Some(1));
    for words in &["another result here", "config.imported.json"] {
        assert_has(&output.stdout, words);
    }
    assert_eq!(beta.json("request status both-did")["response"]["text"], "ours");
    assert_eq!(beta.lines("config.json"), config);
}

#[test]
fn a_pull_request_keeps_the_times_of_responses_that_yobiru_did_not_keep() {
    for has_columns in [false, true] {
        let old = Old::new(&json!({}));
        let mut asking =
            merged(old.asking(), &json!({"from": old.alpha.machine.json("whoami")["stable_name"]}));
        asking["request"]["transport"] = "pull".into();
        let timeout = old.response("overran-it", [BETA, ALPHA], 3, "timed_out");
        old.incoming(&old.record("overran-it", &asking, "batch"), Some(&timeout));
        old.ledger.execute_batch("DELETE FROM response_outbox").unwrap();
        for column in ["received_at", "started_at", "progress_at"].iter().filter(|_| has_columns) {
            let sql = format!("ALTER TABLE requests ADD COLUMN {column} TEXT DEFAULT '{}'", old.now);
            old.ledger.execute_batch(&sql).unwrap();
        }
        old.import();
        let view = old.beta.json("request status overran-it");
        assert_eq!([&view["received_at"], &view["start_confirmed"]], [&json!(old.now), &json!(has_columns)]);
        assert_eq!(row(&old.beta, "overran-it")["state"], if has_columns { "held" } else { "ready" });
    }
}

#[test]
fn every_offer_of_one_request_stays_open() {
    let old = Old::new(&json!({}));
    old.incoming(&old.record("two-offers", &old.asking(), "batch"), None);
    let tokens = ["a", "b"].map(|letter| letter.repeat(32));
    for token in &tokens {
        let files = json!({"log.txt": file("log.txt", token)});
        let meta =
            json!({"id": "two-offers", "to": ALPHA, "files": files, "persistent_request": "two-offers"});
        old.write(&format!("outbox/{token}/meta.json"), &meta.to_string());
        old.write(&format!("outbox/{token}/files/log.txt"), token);
    }
    old.import();
    old.beta.serve();
    for token in tokens {
        assert_eq!(
            old.alpha.machine.connect(&old.beta).get(&format!("/f/{token}/log.txt")).body,
            token.as_bytes()
        );
    }
}

#[test]
fn sessions_come_over_and_what_does_not_is_named() {
    let old = Old::new(
        &json!({"agents": {"codex": null, "claude": {}}, "on_message": [], "quiet_hours": {}, "wake_attempts": 0}),
    );
    let bind = |id: &str| {
        let session = json!({"runtime": "codex", "session_id": id, "display_name": "desk", "confirmed_title": "Triage"});
        old.write("sessions.json", &json!({"agents": {"codex": session, "claude": session}}).to_string());
    };
    let sessions = || {
        let info = old.alpha.machine.connect(&old.beta).get("/info").json();
        [0, 1].map(|index| info["agents"][index]["session"].clone())
    };
    bind("first");
    old.write("codex-bridge.json", "{}");
    old.write("wake-codex", "");
    old.ledger
        .execute_batch("CREATE TABLE pull_staging (id TEXT); INSERT INTO pull_staging VALUES ('half-here')")
        .unwrap();
    let imported = old.import();
    for words in ["codex-bridge install", "wake-codex", "1 pull request"] {
        assert_has(&imported["left_behind"], words);
    }
    old.beta.serve();
    let [codex, _] = sessions();
    assert_eq!(
        ["id", "display_name", "confirmed_title"].map(|key| codex[key].clone()),
        ["first", "desk", "Triage"]
    );

    old.beta.ok("session bind --agent claude --id own");
    bind("second");
    assert_has(&old.import()["left_behind"], "@claude");
    assert_eq!(sessions().map(|session| session["id"].clone()), ["second", "own"]);
}

#[test]
fn a_named_home_is_made_but_not_for_nothing_and_not_in_yobirus() {
    let old = Old::new(&json!({}));
    old.store(&old.record("is-sound", &json!({}), "batch"));
    let before = contents(&old.folder);
    old.beta.error("--home new import absent", "not_found");
    old.beta.error("--home old import old", "usage");
    assert!(!old.beta.world.path("new").exists() && contents(&old.folder) == before);
    old.beta.ok("--home new/home import old");
    assert_eq!(old.beta.rows("--home new/home inbox")[0]["id"], "is-sound");
}

#[test]
fn a_node_that_has_since_got_a_writers_id_gets_none_of_its_results() {
    for (created, user) in [(None, "other@example.com"), (Some("2002-01-01T00:00:00Z"), "me@example.com")] {
        let old = Old::new(&json!({}));
        old.beta.world.net.update("alpha", |node| node.created = created.map(Into::into));
        let mut record =
            old.record("was-others", &merged(old.asking(), &json!({"from": "gone.example.ts.net"})), "batch");
        record["received"]["at"] = "2001-01-01T00:00:00Z".into();
        let gone = json!({"node": "gone.example.ts.net", "dns_name": "gone.example.ts.net", "user": user});
        record["received"]["peer"] = merged(record["received"]["peer"].take(), &gone);
        old.incoming(
            &record,
            Some(&old.response("was-others", [BETA, "gone.example.ts.net"], 2, "completed")),
        );
        assert_eq!(old.import()["unsent_responses"], 1);
        old.beta.run("outbox flush");
        assert_eq!(old.alpha.messages(), [Value::Null; 0]);
    }
}
