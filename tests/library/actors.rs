//! What an agent may do is decided by the API, whichever door it comes through.

use serde_json::json;
use tailpost::{ById, ClaimWork, Code, Draft, Error, ListInbox, ListOutbox, Reply, Respond, SendMessage};
use tailpost_testkit::World;

use crate::{agent, operator};

#[track_caller]
fn code<T>(result: Result<T, impl Into<Error>>) -> Code {
    result.err().expect("it is refused").into().code
}

#[test]
fn an_agent_reaches_neither_anothers_mail_nor_the_owners_operations() {
    let world = World::new();
    let machine = world.node("laptop", |_| {});
    machine.configure(&json!({"agents": {"a": {}, "b": {}}}));
    let id = machine.id("request send @b secret");
    let (a, b) = (agent(&machine, "a"), Some("b".parse().unwrap()));

    world.runtime.block_on(async {
        assert!(a.inbox(ListInbox::default()).await.unwrap().items.is_empty());
        assert_eq!(
            code(a.inbox(ListInbox { agent: b.clone(), ..ListInbox::default() }).await),
            Code::Forbidden
        );
        assert_eq!(
            code(a.claim(ClaimWork { agent: b.clone(), ..ClaimWork::default() }).await),
            Code::Forbidden
        );
        let as_b = Draft { from_agent: b, ..Draft::text("hi") };
        assert_eq!(code(a.send(SendMessage::new("@a".parse().unwrap(), as_b)).await), Code::Forbidden);

        assert_eq!(code(a.read(&id).await), Code::NotFound);
        assert_eq!(code(a.fetch(&id, |_, _| {}).await), Code::NotFound);
        assert_eq!(code(a.ack(vec![ById { id: id.clone(), token: None }]).await), Code::NotFound);
        assert_eq!(
            code(a.claim(ClaimWork { id: Some(id.clone()), ..ClaimWork::default() }).await),
            Code::NotFound
        );
        let respond = Respond { id: id.clone(), text: "mine".into(), ..Respond::default() };
        assert_eq!(code(a.respond(respond).await), Code::NotFound);
        let reply = Reply { id: id.clone(), draft: Draft::text("mine"), ..Reply::default() };
        assert_eq!(code(a.reply(reply).await), Code::NotFound);

        assert_eq!(code(a.outbox(ListOutbox::default()).await), Code::Forbidden);
        assert_eq!(code(a.cancel(&id).await), Code::Forbidden);
        assert_eq!(code(a.retry(&id, None).await), Code::Forbidden);
        assert_eq!(code(a.flush().await), Code::Forbidden);

        assert_eq!(agent(&machine, "b").read(&id).await.unwrap().envelope.text(), "secret");
        assert_eq!(operator(&machine).read(&id).await.unwrap().envelope.text(), "secret");
    });
}

#[test]
fn a_listing_goes_on_from_a_cursor_that_has_been_text() {
    let world = World::new();
    let machine = world.node("laptop", |_| {});
    machine.configure(&json!({"agents": {"a": {}}}));
    let api = operator(&machine);
    world.runtime.block_on(async {
        for n in 0..300 {
            api.send(SendMessage::new("@a".parse().unwrap(), Draft::text(n.to_string()))).await.unwrap();
        }
        let (mut texts, mut pages, mut list) = (Vec::new(), 0, json!({"limit": 290}));
        loop {
            let page = api.inbox(serde_json::from_value(list.clone()).unwrap()).await.unwrap();
            texts.extend(page.items.iter().map(|message| message.envelope.text().to_owned()));
            pages += 1;
            let Some(next) = page.next else { break };
            list["cursor"] = json!(next);
        }
        assert_eq!((pages, texts), (2, (0..290).map(|n| n.to_string()).collect()));
    });
}
