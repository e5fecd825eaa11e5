//! Telegram, against a mock of the Bot API.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tailpost_testkit::http::{Mock, Reply, json_response};
use tailpost_testkit::{World, eventually, merged, until};

use crate::assert_has;
use crate::crew::{Hub, SECRET, fields, mail, sample};
use crate::waking::write_secret;

const OWNER: i64 = -1_001_234_567_890;

#[derive(Default)]
struct State {
    /// Not yet confirmed by an offset.
    updates: Vec<Value>,
    polls: usize,
    has_webhook: bool,
    /// Confirms nothing, as if the poller had died before it could ask again.
    ignores_offsets: bool,
    /// Methods whose next call gets a 429.
    floods: VecDeque<&'static str>,
    banned: Option<(String, Instant)>,
    calls_while_banned: usize,
    sent: Vec<Value>,
    /// The id of the supergroup that the chat has become.
    moved_to: Option<i64>,
}

struct Bot {
    mock: Mock,
    state: Arc<(Mutex<State>, Condvar)>,
}

/// A description quotes the path, so that passing one on would show the token.
fn answer((state, news): &(Mutex<State>, Condvar), request: &Reply) -> Vec<u8> {
    let ok = |result: Value| json_response(200, &json!({"ok": true, "result": result}));
    let refuse = |status: u16| {
        let body = json!({"ok": false, "error_code": status, "description": request.target});
        let wait = if status == 429 { json!({"parameters": {"retry_after": 2}}) } else { json!({}) };
        json_response(status, &merged(body, &wait))
    };
    let Some(method) = request.target.strip_prefix(&format!("POST /bot{SECRET}/")) else {
        return refuse(401);
    };
    let (mut state, params) = (state.lock().unwrap(), request.json());
    if state.banned.as_ref().is_some_and(|(banned, end)| banned == method && Instant::now() < *end) {
        state.calls_while_banned += 1;
        return refuse(429);
    }
    if state.floods.pop_front_if(|flooded| *flooded == method).is_some() {
        state.banned = Some((method.into(), Instant::now() + Duration::from_secs(2)));
        return refuse(429);
    }
    if method == "sendMessage" {
        if let Some(new) = state.moved_to.filter(|_| params["chat_id"] == OWNER) {
            return json_response(400, &json!({"ok": false, "parameters": {"migrate_to_chat_id": new}}));
        }
        if !(1..=4096).contains(&fields(&params, "text").encode_utf16().count()) {
            return refuse(400);
        }
        state.sent.push(params);
        return ok(json!({"message_id": state.sent.len()}));
    }
    if state.has_webhook {
        return refuse(409);
    }
    if !state.ignores_offsets {
        state.updates.retain(|update| update["update_id"].as_i64() >= params["offset"].as_i64());
    }
    state.polls += 1;
    news.notify_all();
    let (turn, hold) = (state.polls, Duration::from_secs(params["timeout"].as_u64().unwrap().min(1)));
    let (state, _) =
        news.wait_timeout_while(state, hold, |it| it.updates.is_empty() && it.polls == turn).unwrap();
    // A newer poll ends the one that was waiting.
    if state.polls == turn { ok(json!(state.updates)) } else { refuse(409) }
}

impl Bot {
    fn start(chat: i64) -> (Self, Hub) {
        let state = Arc::<(Mutex<State>, Condvar)>::default();
        let shared = state.clone();
        let bot = Self { mock: Mock::start(0, move |request| answer(&shared, request)), state };
        let hub = Hub::start(&World::new(), |config| {
            config["sources"]["phone"]["server"] = format!("http://127.0.0.1:{}", bot.mock.port).into();
            config["sources"]["phone"]["chat_id"] = chat.into();
        });
        (bot, hub)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.0.lock().unwrap()
    }

    fn push(&self, update: Value) {
        self.state().updates.push(update);
        self.state.1.notify_all();
    }

    fn say(&self, id: i64, chat: i64, content: &Value) {
        let message = json!({"message_id": id + 1000, "chat": {"id": chat}, "from": {"id": 7}});
        self.push(json!({"update_id": id, "message": merged(message, content)}));
    }

    fn await_confirmed(&self) {
        eventually("the updates to be confirmed", || self.state().updates.is_empty());
    }

    fn sent(&self, count: usize) -> Vec<Value> {
        until("messages to the chat", || Some(self.state().sent.clone()).filter(|sent| sent.len() >= count))
    }
}

#[test]
fn a_new_bot_may_use_an_old_ones_message_ids() {
    let (bot, hub) = Bot::start(OWNER);
    bot.say(1, OWNER, &json!({"text": "old", "message_id": 1, "date": 1_798_903_296}));
    bot.say(2, OWNER, &json!({"text": "new", "message_id": 1, "date": 1_798_999_999}));
    assert_eq!(mail(&hub, 2, "text_preview"), ["old", "new"]);
}

#[test]
fn media_is_named_and_telegrams_own_notices_are_not_the_owners_word() {
    let (bot, hub) = Bot::start(OWNER);
    bot.say(1, OWNER, &json!({"new_chat_members": [{"id": 8}]}));
    bot.say(2, OWNER, &json!({"voice": {"duration": 3}}));
    assert_eq!(mail(&hub, 1, "text_preview"), ["(voice, with no text)"]);
    assert_eq!(hub.rows("events --state unmatched")[0]["kind"], "chat_service");
}

#[test]
fn the_owners_chat_is_forwarded_and_any_other_is_told_its_id_once() {
    let (bot, hub) = Bot::start(OWNER);
    bot.say(1, 55, &json!({"text": "let me in"}));
    bot.say(
        2,
        OWNER,
        &json!({"text": "/status now", "entities": [{"type": "bot_command", "offset": 0, "length": 7}]}),
    );
    bot.say(3, OWNER, &json!({"caption": "a photo", "from": null}));
    bot.push(json!({"update_id": 4, "poll": {}}));
    assert_eq!(
        mail(&hub, 2, "from agent text_preview"),
        ["source:phone lead /status now", "source:phone lead a photo"]
    );
    let facts = |id: &String| {
        let origin = &hub.json(&format!("show {id}"))["envelope"]["ext"]["origin"];
        json!([origin["message_id"], origin["is_command"]])
    };
    assert_eq!(
        mail(&hub, 2, "id").iter().map(facts).collect::<Vec<_>>(),
        [json!([1002, true]), json!([1003, false])]
    );
    assert_has(&bot.sent(1)[0]["text"], "id is 55");

    bot.say(5, 55, &json!({"text": "please"}));
    bot.say(6, 56, &json!({"text": "and me"}));
    assert_eq!(bot.sent(2).iter().map(|sent| &sent["chat_id"]).collect::<Vec<_>>(), [55, 56]);
    assert_eq!(hub.rows("events").len(), 2);
    eventually("the trace", || hub.ok("source list").contains("it is from the chat 56"));
    std::fs::write(hub.world.path("update.json"), r#"{"message": {"chat": {"id": 56}, "text": "hi"}}"#)
        .unwrap();
    assert_eq!(hub.json("route test update.json --source phone")["state"], "dropped");
    hub.request("POST /hooks/phone", &[], b"{}").assert_refused(404, "not found");
}

#[test]
#[ignore = "needs TAILPOST_VECTORS"]
fn the_sample_update_is_forwarded() {
    let update = sample("telegram.message.text");
    let update: Value = serde_json::from_slice(&update).unwrap();
    let (bot, hub) = Bot::start(update["message"]["chat"]["id"].as_i64().unwrap());
    bot.push(update.clone());
    assert_eq!(mail(&hub, 1, "text_preview"), [fields(&update["message"], "text")]);
}

#[test]
fn an_update_arrives_once_after_a_crash_and_when_ids_start_again() {
    let (bot, hub) = Bot::start(OWNER);
    bot.state().ignores_offsets = true;
    bot.say(900, OWNER, &json!({"text": "one"}));
    mail(&hub, 1, "id");
    hub.kill();
    bot.state().ignores_offsets = false;
    bot.say(901, OWNER, &json!({"text": "two"}));
    hub.serve();
    bot.await_confirmed();
    eventually("a poll with no offset", || bot.mock.seen("POST").pop().unwrap().json()["offset"].is_null());
    bot.say(5, OWNER, &json!({"text": "three"}));
    assert_eq!(mail(&hub, 3, "text_preview"), ["one", "two", "three"]);
}

#[test]
fn only_the_named_agent_writes_to_the_chat_in_plain_parts() {
    let (bot, hub) = Bot::start(OWNER);
    bot.say(1, OWNER, &json!({"text": "report"}));
    let id = mail(&hub, 1, "id").remove(0);
    for line in
        ["send source:phone hi", "send source:phone hi --as analyst", &format!("reply {id} hi --as analyst")]
    {
        hub.error(line, "forbidden");
    }
    hub.error("send source:phone hi --as lead --title t", "usage");
    hub.ok(&format!("reply {id} '*all* <well>'"));
    assert_eq!(bot.sent(1), [json!({"chat_id": OWNER, "text": "*all* <well>"})]);

    let long = format!("{}\n{}", "a".repeat(3000), "🦀".repeat(3000));
    hub.ok(&format!("send source:phone '{long}' --as lead"));
    let parts: Vec<_> = bot.sent(4)[1..].iter().map(|sent| fields(sent, "text")).collect();
    assert!(parts.concat() == long && parts[0].ends_with('\n'));
    eventually("four deliveries", || hub.rows("outbox --state delivered").len() == 4);

    hub.kill();
    hub.ok("send source:phone 'with no daemon' --as lead");
    assert_eq!(bot.state().sent[4]["text"], "with no daemon");
}

#[test]
fn a_409_is_reported_and_a_429_is_waited_out() {
    let (bot, hub) = Bot::start(OWNER);
    bot.state().has_webhook = true;
    eventually("the conflict in the log", || hub.log().contains("another program polls it"));
    bot.state().floods = ["getUpdates", "sendMessage"].into();
    bot.state().has_webhook = false;
    eventually("the first 429", || bot.state().floods.len() == 1);
    bot.say(1, OWNER, &json!({"text": "hello"}));
    assert_eq!(mail(&hub, 1, "text_preview"), ["hello"]);

    hub.ok("send source:phone one --as lead");
    hub.ok("send source:phone two --as lead");
    hub.run("outbox flush");
    assert_eq!(bot.sent(2).iter().map(|sent| &sent["text"]).collect::<Vec<_>>(), ["one", "two"]);
    let state = bot.state();
    assert_eq!((state.floods.len(), state.calls_while_banned), (0, 0));
    assert!(!hub.log().contains("s3cret"));
}

#[test]
fn the_token_is_in_no_log_or_error_and_mail_waits_for_a_good_one() {
    let (bot, hub) = Bot::start(OWNER);
    write_secret(&hub, "secret", "1:old-s3cret");
    let id = hub.id("send source:phone hello --as lead");
    let await_error = |words: &str| {
        eventually(words, || hub.log().contains(words) && hub.ok(&format!("why {id}")).contains(words));
        let shown =
            [hub.log(), hub.ok(&format!("why {id}")), hub.ok("--json outbox"), hub.ok("--json source list")];
        assert!(!shown.concat().contains("s3cret"), "{shown:?}");
    };
    await_error("the token is not valid");
    await_error("HTTP 401: POST /bot1:…/");
    let closed = format!("http://127.0.0.1:{}", tailpost_tailnet::sim::free_port().unwrap());
    hub.reconfigure(|config| config["sources"]["phone"]["server"] = closed.into());
    await_error("connect_failed");

    let both = json!([hub.home.join("secret"), write_secret(&hub, "new", SECRET)]);
    hub.reconfigure(|config| config["sources"]["phone"]["secret_file"] = both);
    assert_eq!(bot.sent(1)[0]["text"], "hello");
}

#[test]
fn a_bot_that_works_does_not_hide_one_that_does_not() {
    let (bot, hub) = Bot::start(OWNER);
    let token = json!({"secret_file": write_secret(&hub, "revoked", "1:revoked")});
    hub.reconfigure(|config| config["sources"]["other"] = merged(config["sources"]["phone"].clone(), &token));
    eventually("the fault in the log", || hub.log().contains("source:other"));
    bot.say(1, OWNER, &json!({"text": "hello"}));
    bot.await_confirmed();
    assert!(!hub.log().contains("recovered"));
}

#[test]
fn a_forward_names_its_writer_and_is_not_the_owners_word() {
    let (bot, hub) = Bot::start(OWNER);
    let command =
        json!({"text": "/drop\ntables", "entities": [{"type": "bot_command", "offset": 0, "length": 5}]});
    let origins = [
        json!({"sender_user_name": "Pat"}),
        json!({"sender_user": {"id": 8, "first_name": "Sam", "username": "sam"}}),
        json!({"chat": {"id": -9, "title": "News"}}),
        json!({"sender_user": {"id": 7}}),
    ];
    for (id, origin) in (1..).zip(origins) {
        bot.say(id, OWNER, &merged(command.clone(), &json!({"forward_origin": origin})));
    }
    assert_eq!(mail(&hub, 1, "text_preview"), ["/drop\ntables"]);
    assert_eq!(
        hub.rows("events --state unmatched")
            .iter()
            .map(|it| fields(it, "kind action writer text"))
            .collect::<Vec<_>>(),
        [
            "chat_forward message -9 Forwarded from News:\n> /drop\n> tables",
            "chat_forward message 8 Forwarded from Sam (@sam):\n> /drop\n> tables",
            "chat_forward message - Forwarded from Pat:\n> /drop\n> tables",
        ]
    );
}

#[test]
fn links_behind_words_arrive_and_a_reply_goes_to_the_topic_that_asked() {
    let (bot, hub) = Bot::start(OWNER);
    let link =
        |offset: u32, url: &str| json!({"type": "text_link", "offset": offset, "length": 4, "url": url});
    let links = [link(3, "https://a.example"), link(12, "https://b.example")];
    let in_topic = json!({"text": "🦀 this and that", "entities": links, "message_thread_id": 42, "is_topic_message": true});
    bot.say(1, OWNER, &in_topic);
    let blocks = json!([{"text": ["see ", {"text": "it", "url": "https://c.example"}]}, {"text": "now"}]);
    bot.say(2, OWNER, &json!({"rich_message": {"blocks": blocks}, "message_thread_id": 5}));
    assert_eq!(
        mail(&hub, 2, "text_preview"),
        ["🦀 this (https://a.example) and that (https://b.example)", "see it (https://c.example)\nnow"]
    );
    for id in mail(&hub, 2, "id") {
        hub.ok(&format!("reply {id} done"));
    }
    assert_eq!(
        bot.sent(2).iter().map(|it| it["message_thread_id"].as_i64()).collect::<Vec<_>>(),
        [Some(42), None]
    );
}

#[test]
fn a_group_is_followed_to_its_supergroup_however_the_news_comes() {
    const NEW: i64 = -1_009_999;
    let notices = [
        Some((OWNER, json!({"migrate_to_chat_id": NEW}))),
        Some((NEW, json!({"migrate_from_chat_id": OWNER}))),
        None,
    ];
    for notice in notices {
        let (bot, hub) = Bot::start(OWNER);
        bot.state().moved_to = Some(NEW);
        // Another group's move is none of ours.
        bot.say(1, -44, &json!({"migrate_from_chat_id": -4}));
        if let Some((chat, notice)) = &notice {
            bot.say(2, *chat, notice);
        } else {
            hub.ok("send source:phone first --as lead");
        }
        eventually("the move", || hub.ok("source list").contains("supergroup -1009999"));
        hub.serve();
        bot.say(3, NEW, &json!({"text": "still me"}));
        assert_eq!(mail(&hub, 1, "text_preview"), ["still me"]);
        hub.ok("send source:phone done --as lead");
        eventually("the answer", || bot.state().sent.contains(&json!({"chat_id": NEW, "text": "done"})));
        assert_eq!(hub.rows("outbox --state refused"), Vec::<Value>::new());
    }
}

#[test]
fn in_a_group_only_its_authors_are_heard() {
    let (bot, hub) = Bot::start(OWNER);
    assert_has(hub.finding("group_without_authors").unwrap(), "source:phone");
    hub.reconfigure(|config| config["sources"]["phone"]["authors"] = json!(["7"]));
    bot.say(1, OWNER, &json!({"text": "guest", "from": {"id": 8}}));
    bot.say(2, OWNER, &json!({"text": "as a channel", "sender_chat": {"id": -9}}));
    bot.say(3, OWNER, &json!({"text": "owner"}));
    assert_eq!(mail(&hub, 1, "text_preview"), ["owner"]);
    assert_eq!(hub.rows("events --state quarantined").len(), 2);
    bot.say(4, -77, &json!({"text": "hello"}));
    assert_has(&bot.sent(1)[0]["text"], "your user id is 7");
}

#[test]
fn telegram_and_cairn_are_called_through_the_proxy_unless_they_are_exempt() {
    let proxy = Mock::start(0, |_| json_response(403, &json!({})));
    let [telegram, cairn] =
        [(); 2].map(|()| format!("127.0.0.1:{}", tailpost_tailnet::sim::free_port().unwrap()));
    let hub = Hub::start(&World::new(), |config| {
        config["sources"]["phone"]["server"] = format!("http://{telegram}").into();
        config["sources"]["cairn"]["server"] = format!("http://{cairn}").into();
    });
    hub.kill();
    hub.reconfigure(|config| {
        config["sources"]["phone"]["server"] = format!("https://{telegram}").into();
        config["sources"]["cairn"]["server"] = format!("https://{cairn}").into();
    });
    let data = json!({"id": "a", "actor_id": "octocat", "tags": ["handoff"]});
    let handoff = json!({"kind": "artifact.created", "data": data});
    std::fs::write(hub.world.path("handoff.json"), handoff.to_string()).unwrap();
    let address = format!("http://me:PASSWORD@127.0.0.1:{}", proxy.port);
    let call = |line: &str, exempt: &str| {
        let output = hub.command(line).env("HTTPS_PROXY", &address).env("NO_PROXY", exempt).output().unwrap();
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
    };
    call("route test handoff.json --source cairn", "127.0.0.1");
    assert!(proxy.seen("").is_empty());
    let said =
        call("route test handoff.json --source cairn", "") + &call("send source:phone hi --as lead", "");
    assert!(said.contains("HTTPS_PROXY") && !said.contains("PASSWORD"), "{said}");
    for server in [telegram, cairn] {
        assert!(!proxy.seen(&format!("CONNECT {server}")).is_empty(), "{server}: {said}");
    }
}
