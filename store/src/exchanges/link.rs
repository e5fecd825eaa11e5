//! The network between the two sides, and all that can go wrong on it.

use std::ops::Range;
use std::time::Duration;

use tailpost_config::Time;
use tailpost_protocol::MessageId;
use tailpost_protocol::outbox::Verdict;

/// A seeded source of numbers (SplitMix64).
pub struct Dice(pub u64);

impl Dice {
    pub fn below(&mut self, bound: u64) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        (mixed ^ (mixed >> 31)) % bound
    }

    pub fn chance(&mut self, percent: u64) -> bool {
        self.below(100) < percent
    }

    pub fn up_to(&mut self, longest: Duration) -> Duration {
        Duration::from_millis(self.below(u64::try_from(longest.as_millis()).unwrap() + 1))
    }
}

/// What one daemon asks of another.
#[derive(Clone, Debug)]
pub enum PeerCall {
    Deliver(Vec<String>),
    Prepare(String),
    Poll { id: MessageId, after: i64 },
}

#[derive(Clone, Debug)]
pub enum PeerReply {
    Verdicts(Vec<Verdict>),
    Prepared,
    Latest(Option<String>),
    /// An HTTP status for the whole call.
    Failed(u16, String),
}

/// What one packet carries of an exchange.
#[derive(Clone, Debug)]
pub enum Half {
    Call(PeerCall),
    Reply(PeerReply),
}

#[derive(Clone, Debug)]
pub struct Packet {
    pub to: usize,
    /// The caller's number for the call, which its reply repeats.
    pub number: u64,
    pub body: Half,
}

/// Chances are in percent. The default is a perfect link.
#[derive(Clone, Debug, Default)]
pub struct Weather {
    pub calls_lost: u64,
    pub replies_lost: u64,
    pub duplicated: u64,
    /// The receiver says 503 without looking.
    pub turned_away: u64,
    /// Held up for longer than a caller waits, so that later packets overtake it.
    pub delayed: u64,
    /// Nothing passes either way.
    pub partition: Option<Range<Time>>,
    /// This side cannot open connections, but can answer.
    pub blocked: Option<usize>,
}

pub struct LossyLink {
    pub weather: Weather,
    dice: Dice,
    /// In the order of arrival.
    in_flight: Vec<(Time, Packet)>,
}

impl LossyLink {
    /// How long a caller waits for its reply.
    pub const PATIENCE: Duration = Duration::from_secs(5);
    pub const LONGEST_DELAY: Duration = Duration::from_secs(15);
    const LATENCY: Duration = Duration::from_millis(50);

    pub fn new(dice: Dice) -> Self {
        Self { weather: Weather::default(), dice, in_flight: Vec::new() }
    }

    /// A caller that cannot connect knows that it has sent nothing.
    pub fn connects(&self, from: usize, now: Time) -> bool {
        self.weather.blocked != Some(from) && !self.is_partitioned(now)
    }

    pub fn send(&mut self, packet: Packet, now: Time) {
        let is_call = matches!(packet.body, Half::Call(_));
        if self.dice.chance(if is_call { self.weather.calls_lost } else { self.weather.replies_lost }) {
            return;
        }
        // Such a call has no copy, since "nothing was stored" would then be a lie that no real link tells.
        if is_call && self.dice.chance(self.weather.turned_away) {
            let body = Half::Reply(PeerReply::Failed(503, "busy".into()));
            return self.carry(Packet { to: 1 - packet.to, body, ..packet }, now);
        }
        if self.dice.chance(self.weather.duplicated) {
            self.carry(packet.clone(), now);
        }
        self.carry(packet, now);
    }

    pub fn poll_packet(&mut self, now: Time) -> Option<Packet> {
        while self.next_arrival().is_some_and(|at| at <= now) {
            let (_, packet) = self.in_flight.remove(0);
            if !self.is_partitioned(now) {
                return Some(packet);
            }
        }
        None
    }

    pub fn next_arrival(&self) -> Option<Time> {
        self.in_flight.first().map(|(at, _)| *at)
    }

    fn carry(&mut self, packet: Packet, now: Time) {
        let longest =
            if self.dice.chance(self.weather.delayed) { Self::LONGEST_DELAY } else { Self::LATENCY };
        let at = now + self.dice.up_to(longest);
        let place = self.in_flight.partition_point(|(other, _)| *other <= at);
        self.in_flight.insert(place, (at, packet));
    }

    fn is_partitioned(&self, now: Time) -> bool {
        self.weather.partition.as_ref().is_some_and(|span| span.contains(&now))
    }
}
