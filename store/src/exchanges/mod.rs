//! Whole exchanges between two stores, over a bad link, with the clock moved by hand.
//!
//! A test acts on a side as a command would, and then lets the [`World`] run. Nothing sleeps or is committed.
//! For a new kind of exchange, add a variant to `PeerCall`, its answer to `Side::serve`, and if the daemon makes the
//! call by itself, an `Errand`. What travels as an envelope needs none of that.

mod link;
mod side;
mod tests;

use std::time::Duration;

use tailpost_config::{Config, Time};
use tailpost_protocol::Result;

use self::link::{Dice, LossyLink};
use self::side::Side;
use crate::home::Bell;
use crate::{Home, Store};

/// 2027-01-02T15:21:36Z.
const START: Time = Time::from_millis(1_798_903_296_000);
/// A world that takes more steps than this to get anywhere is going round in circles.
const MOST_STEPS: u32 = 20_000;
const A: usize = 0;
const B: usize = 1;

struct World<'a> {
    now: Time,
    sides: [Side<'a>; 2],
    link: LossyLink,
    dice: Dice,
}

/// Runs `test` in a fresh world for each seed. Both sides give up on mail after `give_up`.
fn for_seeds(seeds: u64, give_up: &str, mut test: impl FnMut(&mut World<'_>) -> Result<()>) {
    let config = format!(r#"{{"default_agent": "a", "min_free_bytes": 0, "outbox_give_up": "{give_up}"}}"#);
    let config = Config::parse(&config).unwrap();
    let folders = [tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap()];
    let [mut a, mut b] = folders
        .each_ref()
        .map(|folder| Store::open(&Home::open(Some(folder.path()), true).unwrap(), Bell::Command).unwrap());
    for seed in 0..seeds {
        let _named_on_failure = Seed(seed);
        let sides = [Side::new(A, a.rehearse(), &config), Side::new(B, b.rehearse(), &config)];
        let mut world = World { now: START, sides, link: LossyLink::new(Dice(!seed)), dice: Dice(seed) };
        test(&mut world).unwrap();
        for side in &world.sides {
            let set_aside = side.tx.set_aside().unwrap();
            assert!(set_aside.is_empty(), "{set_aside:?}");
        }
    }
}

struct Seed(u64);

impl Drop for Seed {
    #[expect(clippy::print_stderr, reason = "a failed test must name its seed")]
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the seed was {}", self.0);
        }
    }
}

impl World<'_> {
    /// Goes from one deadline to the next until `is_done`, and fails if that never comes.
    fn run_until(&mut self, mut is_done: impl FnMut(&mut Self) -> Result<bool>) -> Result<()> {
        for _ in 0..MOST_STEPS {
            let next = self.step()?;
            if is_done(self)? {
                return Ok(());
            }
            self.now = self.now.max(next.expect("nothing more will happen"));
        }
        panic!("it is not done after {MOST_STEPS} steps");
    }

    fn run_for(&mut self, length: Duration) -> Result<()> {
        let end = self.now + length;
        for _ in 0..MOST_STEPS {
            let Some(next) = self.step()?.filter(|next| *next <= end) else {
                self.now = end;
                return Ok(());
            };
            self.now = self.now.max(next);
        }
        panic!("the clock stands still");
    }

    /// Runs for a random time of up to `longest`.
    fn dawdle(&mut self, longest: Duration) -> Result<()> {
        let length = self.dice.up_to(longest);
        self.run_for(length)
    }

    /// Does all that is due now, and gives the time at which something next is.
    fn step(&mut self) -> Result<Option<Time>> {
        while let Some(packet) = self.link.poll_packet(self.now) {
            self.sides[packet.to].handle_packet(packet, &mut self.link, self.now)?;
        }
        let mut deadlines = Vec::new();
        for side in &mut self.sides {
            deadlines.extend(side.handle_time(&mut self.link, self.now)?);
        }
        Ok(deadlines.into_iter().chain(self.link.next_arrival()).min())
    }
}
