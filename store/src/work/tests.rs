//! The work machine against a small model, with holders that crash and a clock that jumps.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tailpost_config::{Agent, OnLeaseExpiry, Period, Time};
use tailpost_protocol::work::State;
use tailpost_protocol::work::{Act, Attempt, Handoff, HandoffState, Work};

const LEASE: i64 = 60;

#[derive(Clone, Copy, Debug)]
enum Step {
    Claim,
    /// Each of these is done with the token that was issued this many tokens ago.
    Heartbeat(usize),
    Release(usize),
    Retry(usize),
    Dispatch(usize),
    Finish(usize),
    Ack,
    Requeue,
    Crash,
    Jump(i64),
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let age = || prop_oneof![4 => Just(0), 1 => 1..3usize];
    let step = prop_oneof![
        6 => Just(Step::Claim),
        2 => age().prop_map(Step::Heartbeat),
        2 => age().prop_map(Step::Release),
        3 => age().prop_map(Step::Retry),
        1 => age().prop_map(Step::Dispatch),
        1 => age().prop_map(Step::Finish),
        1 => Just(Step::Ack),
        1 => Just(Step::Requeue),
        3 => Just(Step::Crash),
        4 => (-100..200i64).prop_map(Step::Jump),
    ];
    proptest::collection::vec(step, 0..60)
}

/// The rules as the manual gives them, with none of the machine's bookkeeping.
#[derive(Debug)]
struct Model {
    state: State,
    holder: Option<usize>,
    lease_until: Option<i64>,
    /// The claims that have failed or lapsed since a person last decided.
    failed: std::collections::BTreeSet<usize>,
    claim: usize,
    requeues: bool,
}

impl Model {
    fn fail(&mut self) {
        self.failed.insert(self.claim);
        self.state = if self.failed.len() < 3 { State::Ready } else { State::Held };
    }

    fn lapse(&mut self) {
        if self.state == State::Claimed && self.lease_until.is_some() {
            if self.requeues { self.fail() } else { self.state = State::Held }
        }
    }

    /// Gives whether the step is allowed. `token` is the one that it uses, and `fresh` one that it may issue.
    fn take(&mut self, step: Step, token: Option<usize>, fresh: usize, now: i64) -> bool {
        let holds = token.is_some() && token == self.holder;
        let acts = holds && self.state != State::Done;
        match step {
            Step::Claim if self.state == State::Ready => {
                (self.state, self.holder, self.lease_until, self.claim) =
                    (State::Claimed, Some(fresh), Some(now + LEASE), fresh);
            }
            Step::Heartbeat(_) if acts => {
                (self.state, self.lease_until) = (State::Claimed, self.lease_until.map(|_| now + LEASE))
            }
            Step::Release(_) if acts => (self.state, self.holder) = (State::Ready, None),
            Step::Retry(_) if acts => {
                self.holder = None;
                self.fail();
            }
            Step::Dispatch(_) if acts && self.lease_until.is_some() => {
                (self.state, self.holder, self.lease_until) = (State::Claimed, Some(fresh), None)
            }
            Step::Finish(_) if holds => self.state = State::Done,
            Step::Ack if self.state == State::Done => {}
            Step::Ack if self.state != State::Claimed => (self.state, self.holder) = (State::Done, None),
            Step::Requeue if self.state != State::Done => {
                (self.state, self.holder) = (State::Ready, None);
                self.failed.clear();
            }
            Step::Crash => self.lapse(),
            Step::Jump(_) if self.lease_until.is_some_and(|until| now >= until) => self.lapse(),
            Step::Jump(_) => {}
            _ => return false,
        }
        true
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(7766), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn the_machine_agrees_with_the_model(steps in steps(), requeues in any::<bool>()) {
        let on_lease_expiry = if requeues { OnLeaseExpiry::Requeue } else { OnLeaseExpiry::Hold };
        let agent = Agent { on_lease_expiry, ..Agent::default() };
        let mut model = Model { state: State::Ready, holder: None, lease_until: None, failed: [].into(), claim: 0, requeues };
        let (mut work, mut state, mut issued, mut seconds) = (Work::default(), State::Ready, 0usize, 10_000);
        for step in steps {
            let used = match step {
                Step::Heartbeat(age) | Step::Release(age) | Step::Retry(age) | Step::Dispatch(age) | Step::Finish(age) => issued.checked_sub(age + 1),
                Step::Jump(by) => {
                    seconds += by;
                    None
                }
                _ => None,
            };
            let (token, fresh, now) = (format!("{used:?}"), format!("{:?}", Some(issued)), Time::from_millis(seconds * 1000));
            let before = work.clone();
            let result = match step {
                Step::Claim => work.handle_claim(state, fresh, Attempt::new(Period::seconds(LEASE.unsigned_abs()), None, None, now), now),
                Step::Heartbeat(_) => work.handle_act(state, &token, Act::Heartbeat(None), &agent, now),
                Step::Release(_) => work.handle_act(state, &token, Act::Release, &agent, now),
                Step::Retry(_) => work.handle_act(state, &token, Act::Retry("no".into()), &agent, now),
                Step::Dispatch(_) => {
                    let handoff = Handoff {
                        state: HandoffState::Dispatched, owner: Some("owner".into()), thread: None, host: None,
                        project_path: None, project_id: None, marker: None, notes: None, at: now,
                    };
                    work.handle_act(state, &token, Act::Handoff(Box::new(handoff), fresh), &agent, now)
                }
                Step::Finish(_) => work.handle_finish(state, Some(&token), None, now),
                Step::Ack => work.handle_finish(state, None, None, now),
                Step::Requeue => work.handle_resolve(state, None, now),
                Step::Crash => Ok(work.handle_lapse(state, "crashed", &agent, now)),
                Step::Jump(_) => Ok(work.handle_tick(state, &agent, now)),
            };
            prop_assert_eq!(result.is_ok(), model.take(step, used, issued, seconds), "{:?} on {:?}", step, model);
            prop_assert!(result.is_ok() || work == before, "a refused step changed something");
            issued += usize::from(result.is_ok() && matches!(step, Step::Claim | Step::Dispatch(_)));
            state = result.unwrap_or(state);
            prop_assert_eq!(state, model.state, "after {:?}", step);
            prop_assert_eq!(work.hold.is_some(), state == State::Held);
        }
    }
}
