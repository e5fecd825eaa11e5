//! Message ids.

use std::cell::Cell;
use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use tailpost_config::{Invalid, Time, json_string};

/// 8 to 64 of `A-Za-z0-9_-`, compared with case.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, JsonSchema)]
#[schemars(with = "String")]
pub struct MessageId(String);

/// Whether `text` is made of the characters of ids and tokens, and has a length in `lengths`.
pub(crate) fn is_token(text: &str, lengths: std::ops::RangeInclusive<usize>) -> bool {
    lengths.contains(&text.len()) && text.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_' || b == b'-')
}

impl MessageId {
    /// 45 bits of time, which keep the store's index compact, then 55 random bits. Ids made together
    /// step up from the first by random amounts, so they are in order too.
    pub fn new(now: Time) -> Self {
        const DIGITS: &[u8; 32] = b"0123456789abcdefghjkmnpqrstvwxyz";
        thread_local!(static LAST: Cell<u128> = const { Cell::new(0) });
        let (time, random) = (u128::from(now.millis().unsigned_abs()), u128::from(rand::random::<u64>()));
        let bits =
            if LAST.get() >> 55 == time { LAST.get() + 1 + (random >> 32) } else { time << 55 | random >> 9 };
        LAST.set(bits);
        Self((0..20).rev().map(|place| char::from(DIGITS[(bits >> (5 * place)) as usize & 31])).collect())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The id as a file name that stays unique where the file system ignores case or reserves names.
    pub fn file_stem(&self) -> String {
        let capitals =
            self.0.bytes().rev().fold(0u64, |mask, b| mask << 1 | u64::from(b.is_ascii_uppercase()));
        if capitals == 0 { self.0.clone() } else { format!("{}+{capitals:x}", self.0) }
    }
}

impl FromStr for MessageId {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        if is_token(text, 8..=64) {
            Ok(Self(text.into()))
        } else {
            Err(Invalid::new("an id is 8 to 64 letters, digits, '_' or '-'"))
        }
    }
}

impl fmt::Display for MessageId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

json_string!(MessageId);

/// A random name that cannot be guessed.
pub fn new_token() -> String {
    data_encoding::HEXLOWER.encode(&rand::random::<[u8; 20]>())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn our_ids_are_valid_and_sort_by_time() {
        let at = |millis| MessageId::new(Time::from_millis(millis));
        let (first, second) = (at(1_798_903_296_000), at(1_798_903_296_001));
        assert!(first < second);
        assert_ne!(first, at(1_798_903_296_000));
        assert_eq!(first.as_str().parse(), Ok(first.clone()));
    }

    #[test]
    fn ids_that_differ_by_case_get_different_files() {
        let stem = |id: &str| id.parse::<MessageId>().unwrap().file_stem().to_lowercase();
        assert_eq!(stem("abcdefgh"), "abcdefgh");
        assert_ne!(stem("Abcdefgh"), stem("aBcdefgh"));
    }
}
