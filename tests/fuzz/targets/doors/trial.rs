//! Takes bytes through every door, then reads every listing and passes every deadline: accepted implies readable.
//! The fuzz target and a property test of `store` share this.

use std::sync::Arc;
use std::time::Duration;

use serde_json::value::RawValue;
use serde_json::{Value, json};
use tailpost_config::wake::PeerCap;
use tailpost_config::{Config, Membership, NodeId, Period, Principal, SourceKind, Time};
use tailpost_protocol::envelope::{Asking, Ext, RequestState};
use tailpost_protocol::event::{Delivered, EventState};
use tailpost_protocol::outbox::{Addressing, Route, Target};
use tailpost_protocol::work::{Act, Authority, Handoff, HandoffState, State};
use tailpost_protocol::{Code, Envelope, Origin, Result, Sender, unreadable_json};
use tailpost_store::aside::Kind;
use tailpost_store::import::OldRecord;
use tailpost_store::inbox::Filter;
use tailpost_store::ingest::{Fate, Routing};
use tailpost_store::intake::Arrival;
use tailpost_store::outbox::Pick;
use tailpost_store::request::Answer;
use tailpost_store::work::{Claimant, Search};
use tailpost_store::{Store, Tx};

/// 2027-01-02T15:21:36Z.
const NOW: Time = Time::from_millis(1_798_903_296_000);
const CONFIG: &str = r#"{"default_agent": "a", "min_free_bytes": 0, "max_msg_bytes": 4096,
    "wake_policy": {"default_max": "now"}, "wake_adapter": {"type": "exec", "argv": ["true"]}}"#;

fn peer() -> Principal {
    Principal {
        id: NodeId("nA".into()),
        dns_name: "a.ts.net".into(),
        ip: [100, 64, 0, 1].into(),
        membership: Membership::Member,
        user: "me@example.com".into(),
        tags: Vec::new(),
        caps: Vec::new(),
    }
}

fn to_peer() -> Route {
    Route { target: Target::Node(peer().id), port: 7766 }
}

/// Gives how many doors took the bytes. `inspect` sees the store after each stage. Nothing is committed.
pub fn run(store: &mut Store, bytes: &[u8], inspect: fn(&mut Tx<'_>)) -> usize {
    let (config, mut accepted) = (Config::parse(CONFIG).unwrap(), 0);
    let undone = store.write(|tx| {
        accepted = take_in(tx, &config, bytes)?;
        let stages: [Stage; 4] = [|_, _| Ok(()), work, pass_time, prune];
        for stage in stages {
            stage(tx, &config)?;
            read_everything(tx)?;
            inspect(tx);
        }
        Err::<(), _>(Code::Usage.because("undone"))
    });
    assert_eq!(undone.unwrap_err().message, "undone");
    accepted
}

type Stage = fn(&mut Tx<'_>, &Config) -> Result<()>;

/// A door may refuse, but not fail.
fn is_taken<T>(result: Result<T>) -> Result<usize> {
    match result {
        Err(error) if error.code == Code::Storage => Err(error),
        result => Ok(result.is_ok().into()),
    }
}

fn take_in(tx: &mut Tx<'_>, config: &Config, bytes: &[u8]) -> Result<usize> {
    // So that the bytes may be a response.
    let request =
        Some(Asking { timeout_seconds: 60, reply_port: config.port, transport: None, uploads: None });
    let asked =
        Envelope { id: "the-request".parse()?, kind: Some("request".into()), request, ..Envelope::new(NOW) };
    tx.post(config, &to_peer(), asked.into(), NOW)?;
    deliver(tx)?;

    let origin = Arc::new(Origin::new(Sender::Peer(peer()), "b.ts.net".into(), "node:6e42".into()));
    let arrival = Arrival::new(config, &origin, PeerCap::UNCAPPED, bytes, NOW);
    is_taken(arrival.as_ref().map_err(Clone::clone).and_then(|arrival| tx.prepare(config, arrival, NOW)))?;
    let mut taken = is_taken(tx.accept_all(config, &[arrival], NOW)?.remove(0))?;
    let Ok(text) = str::from_utf8(bytes) else { return Ok(taken) };

    let peer_was = json!({"ip": "100.64.0.1", "node": "a.ts.net"});
    let record = format!(r#"{{"envelope":{text},"received":{{"at":"{NOW}","peer":{peer_was}}}}}"#);
    is_taken(OldRecord::parse(&record).and_then(|record| tx.import_message(config, &record, peer())))?;

    if let Ok(payload) = RawValue::from_string(tailpost_protocol::envelope::one_line(text)) {
        for route in [Route::LOCAL, to_peer()] {
            taken += is_taken(tx.post(config, &route, carrying(Some(payload.clone()), None).into(), NOW))?;
        }
    }
    for kind in [SourceKind::Github, SourceKind::Cairn, SourceKind::Generic, SourceKind::Telegram] {
        let Ok(Delivered { key, event, payload }) =
            Delivered::parse(&kind.to_string(), kind, "issues", bytes)
        else {
            continue;
        };
        let (id, _) = tx.receive_event(config, &key, &event, &payload, NOW)?;
        let letter =
            || carrying(RawValue::from_string(payload.clone()).ok(), Some(event.facts.clone().into())).into();
        let (stored, letters) =
            (tx.find_event(id.as_str())?, vec![(Route::LOCAL, letter()), (to_peer(), letter())]);
        let outcome = Fate { stored, state: EventState::Routed, routing: Routing::default(), letters };
        assert_eq!(tx.route_events(config, &[outcome], NOW)?, []);
        taken += 1;
    }
    if let Ok(notes) = serde_json::from_str(text) {
        taken += hand_off(tx, config, notes)?;
    }
    Ok(taken)
}

fn carrying(payload: Option<Box<RawValue>>, origin: Option<Value>) -> Envelope {
    Envelope { ext: Some(Box::new(Ext { payload, origin, ..Ext::default() })), ..Envelope::new(NOW) }
}

fn claimant() -> Claimant {
    Claimant {
        agent: "a".parse().ok(),
        lease: Period::seconds(60),
        resource_key: None,
        wake_only: false,
        run: None,
    }
}

fn hand_off(tx: &mut Tx<'_>, config: &Config, notes: Value) -> Result<usize> {
    let id = tx.post(config, &Route::LOCAL, Envelope::new(NOW).into(), NOW)?.envelope.id;
    let claim = tx.claim(config, &tx.find_message(id.as_str())?, &claimant(), NOW)?;
    let handoff = Handoff {
        state: HandoffState::Dispatching,
        owner: None,
        thread: None,
        host: None,
        project_path: None,
        project_id: None,
        marker: None,
        notes: Some(notes),
        at: NOW,
    };
    is_taken(tx.act(
        config,
        &claim.message,
        &claim.token,
        Act::Handoff(Box::new(handoff), "owner".into()),
        NOW,
    ))
}

/// What leaves must be an envelope to whoever gets it.
fn deliver(tx: &mut Tx<'_>) -> Result<()> {
    let ends = Addressing {
        from_name: "b.ts.net".into(),
        from_stable: "node:6e42".into(),
        to_stable: "node:6e41".into(),
        capabilities: [Addressing::TAILPOST, Addressing::REQUESTS].map(String::from).into(),
        ..Addressing::default()
    };
    for line in tx.busy_lines()? {
        for parcel in tx.take_parcels(line.id, &ends, &Pick::default(), NOW)? {
            Envelope::parse(parcel.json.as_bytes())?;
        }
    }
    Ok(())
}

fn work(tx: &mut Tx<'_>, config: &Config) -> Result<()> {
    for wake in tx.owed_wakes(&[], &[], 100, NOW)? {
        tx.start_wake(config, wake.seq, NOW)?;
    }
    tx.recover_wakes(NOW)?;
    // Every other claim is left to lapse.
    let mut is_finished = false;
    while let Some(claim) = tx.claim_next(config, &claimant(), Search::default(), NOW)? {
        is_finished = !is_finished;
        if is_finished {
            let (by, answer) =
                (Authority::Token(Some(claim.token.clone())), Answer::new(RequestState::Completed, "done"));
            tx.say(config, &claim.message, &by, &answer, NOW)?;
        }
    }
    deliver(tx)
}

fn pass_time(tx: &mut Tx<'_>, config: &Config) -> Result<()> {
    while let Some((_, due)) = tx.next_due()? {
        tx.handle_due(config, due.max(NOW))?;
        read_everything(tx)?;
    }
    Ok(())
}

fn prune(tx: &mut Tx<'_>, config: &Config) -> Result<()> {
    let end = NOW + Duration::from_hours(24 * 366 * 9000);
    for message in tx.inbox_page(&Filter { agent: None, states: State::PENDING.into() }, 0, 100)? {
        tx.ack(config, &message, None, NOW)?;
    }
    tx.flush()?;
    for shelf in tx.shelves()? {
        for old in tx.prunable(shelf, 0, end, end)? {
            tx.prune(&old, end, end)?;
        }
    }
    Ok(())
}

/// Each form must also survive the wrapping that a door puts around it.
fn read_everything(tx: &mut Tx<'_>) -> Result<()> {
    tx.flush()?;
    let mut forms = Vec::new();
    for message in
        tx.inbox_page(&Filter { agent: None, states: [State::LISTED, &[State::Response]].concat() }, 0, 100)?
    {
        message.require_whole()?;
        forms.extend([
            serde_json::to_string(&message.record()).map_err(unreadable_json)?,
            serde_json::to_string(&message.row(NOW)).map_err(unreadable_json)?,
        ]);
    }
    for (_, view) in tx.request_page(i64::MAX, 100, NOW)? {
        forms.push(serde_json::to_string(&view).map_err(unreadable_json)?);
    }
    for stored in tx.event_page(None, i64::MAX)? {
        forms.push(stored.event.with_payload(&tx.event_payload(stored.seq).unwrap_or("null".into())));
    }
    forms.extend(tx.outbox_page(None, 0)?.iter().map(|entry| entry.envelope.to_json()));
    for form in forms {
        serde_json::from_str::<Value>(&format!("[[[[[[{form}]]]]]]")).map_err(unreadable_json)?;
    }
    for kind in Kind::ALL {
        assert_eq!(tx.search_unreadable(kind, 0)?.unreadable, []);
    }
    assert!(tx.set_aside()?.is_empty(), "{:?}", tx.set_aside());
    Ok(())
}
