//! Which node is behind an id.
//!
//! Headscale's ids are row numbers, and a rebuilt database gives them out again. So the first node that is seen
//! behind an id keeps it, and each later one gets an id of our own. All that goes by ids then stays apart.

use std::time::Duration;

use crate::{NodeId, Time};

/// A control server may round a time when it stores it.
const ROUNDING: Duration = Duration::from_millis(1);

/// A node as it was seen behind an id.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Holder {
    pub id: NodeId,
    pub dns_name: String,
    /// Empty if tailscaled did not say.
    pub user: String,
    pub tags: Vec<String>,
    /// When the control server registered it.
    pub created: Option<Time>,
    /// Its machine key, which only WhoIs gives.
    pub machine: Option<String>,
    /// A moment by which it had the id.
    pub met_at: Option<Time>,
}

impl Holder {
    /// Takes what tailscaled shows, and gives what is to be remembered: one of `known` brought up to date, or a
    /// newcomer. `known` has every node that was seen behind that id, the latest first.
    pub fn recognised(self, known: &[Self], now: Time) -> Self {
        match known.iter().find(|earlier| earlier.may_be(&self)) {
            Some(earlier) => Self {
                id: earlier.id.clone(),
                user: if self.user.is_empty() { earlier.user.clone() } else { self.user },
                created: earlier.created.or(self.created),
                machine: earlier.machine.clone().or(self.machine),
                met_at: earlier.met_at.or(Some(now)),
                ..self
            },
            None if known.is_empty() => Self { met_at: Some(now), ..self },
            None => Self { id: self.id.marked(&self.mark(known)), met_at: Some(now), ..self },
        }
    }

    /// The MagicDNS name, or the stable name for a node that has none.
    pub fn name(&self) -> String {
        if self.dns_name.is_empty() { self.id.stable_name() } else { self.dns_name.clone() }
    }

    /// How many of its name and its owner are different in `seen`.
    pub fn changes_in(&self, seen: &Self) -> usize {
        let both_have_users = !self.user.is_empty() && !seen.user.is_empty();
        let has_other_owner = self.tags != seen.tags || (both_have_users && self.user != seen.user);
        usize::from(self.dns_name != seen.dns_name) + usize::from(has_other_owner)
    }

    fn may_be(&self, seen: &Self) -> bool {
        if self.machine.is_some() && seen.machine.is_some() && self.machine != seen.machine {
            return false;
        }
        match (self.created, seen.created, self.met_at) {
            (_, None, _) => true,
            (Some(ours), Some(theirs), _) => is_same_moment(ours, theirs),
            // These two times are from different clocks, so they decide nothing alone.
            (None, Some(created), Some(met_at)) => created <= met_at || self.changes_in(seen) == 0,
            (None, Some(_), None) => self.changes_in(seen) < 2,
        }
    }

    /// What tells it from `others`. Two processes that see it at once must make the same.
    fn mark(&self, others: &[Self]) -> String {
        let is_taken = |at| others.iter().filter_map(|other| other.created).any(|it| is_same_moment(it, at));
        match self.created {
            Some(created) if !is_taken(created) => format!("{:x}", created.millis()),
            _ => {
                let key = self.machine.as_deref().unwrap_or_default().trim_start_matches("mkey:");
                data_encoding::HEXLOWER.encode(crate::text::prefix(key, 8).as_bytes())
            }
        }
    }
}

fn is_same_moment(a: Time, b: Time) -> bool {
    a.since(b).max(b.since(a)) <= ROUNDING
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: Time = Time::from_millis(5000);

    fn seen(name: &str, user: &str, created: Option<i64>, machine: Option<&str>) -> Holder {
        Holder {
            id: NodeId("2".into()),
            dns_name: name.into(),
            user: user.into(),
            tags: Vec::new(),
            created: created.map(Time::from_millis),
            machine: machine.map(Into::into),
            met_at: None,
        }
    }

    #[test]
    fn an_id_is_the_same_node_only_while_all_that_both_sightings_give_agrees() {
        let first = [seen("a", "alice", Some(1000), Some("mkey:aa")).recognised(&[], NOW)];
        for (later, name) in [
            (seen("renamed", "bob", Some(1000), Some("mkey:aa")), "node:32"),
            (seen("a", "", Some(1001), None), "node:32"),
            (seen("b", "bob", None, None), "node:32"),
            (seen("a", "alice", Some(4096), Some("mkey:aa")), "node:32-1000"),
            (seen("a", "alice", Some(4096), None), "node:32-1000"),
            (seen("a", "alice", Some(1000), Some("mkey:bb")), "node:32-6262"),
            (seen("a", "alice", None, Some("mkey:bb")), "node:32-6262"),
        ] {
            assert_eq!(later.clone().recognised(&first, NOW).id.stable_name(), name, "{later:?}");
        }
    }

    #[test]
    fn an_earlier_node_that_returns_is_itself_again() {
        let first = seen("a", "alice", Some(1000), None).recognised(&[], NOW);
        let second = seen("b", "bob", Some(2000), None).recognised(std::slice::from_ref(&first), NOW);
        let known = [second.clone(), first.clone()];
        assert_eq!(seen("a", "", Some(1000), None).recognised(&known, NOW), first);
        assert_eq!(seen("b", "bob", None, None).recognised(&known, NOW), second);
    }

    #[test]
    fn with_no_time_of_creation_on_record_a_changed_node_must_be_older_than_our_use_of_its_id() {
        for (met_at, later, is_same) in [
            (Some(3000), seen("b", "bob", Some(2000), None), true),
            (Some(3000), seen("a", "alice", Some(4000), None), true),
            (Some(3000), seen("b", "alice", Some(4000), None), false),
            (None, seen("b", "alice", Some(4000), None), true),
            (None, seen("b", "bob", Some(4000), None), false),
        ] {
            let known = [Holder { met_at: met_at.map(Time::from_millis), ..seen("a", "alice", None, None) }];
            assert_eq!(later.clone().recognised(&known, NOW).id == known[0].id, is_same, "{later:?}");
        }
    }
}
