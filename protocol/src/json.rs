//! Free-form JSON from outside. It is let in only if it will read back, also inside our own records.

use std::fmt;

use serde::de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor};

/// How deep a payload, an event or notes may nest. Parsers stop at 128, and our records add a few levels.
pub const DEEPEST: usize = 100;
/// serde_json gives keys that start with this a meaning of their own.
const RESERVED: &str = "$serde_json::private::";

/// Checks a value that is kept as it is.
pub fn check(json: &str) -> Result<(), serde_json::Error> {
    check_within(json, DEEPEST)
}

/// Checks an envelope, which holds such values a few levels down.
pub(crate) fn check_envelope(json: &str) -> Result<(), serde_json::Error> {
    check_within(json, DEEPEST + 4)
}

fn check_within(json: &str, levels: usize) -> Result<(), serde_json::Error> {
    let mut parser = serde_json::Deserializer::from_str(json);
    Walk { levels, is_key: false }.deserialize(&mut parser).and_then(|()| parser.end())
}

#[derive(Clone, Copy)]
struct Walk {
    levels: usize,
    is_key: bool,
}

impl Walk {
    fn inside<E: de::Error>(self) -> Result<Self, E> {
        let levels = self.levels.checked_sub(1);
        let levels = levels.ok_or_else(|| E::custom(format!("it nests more than {DEEPEST} levels deep")))?;
        Ok(Self { levels, is_key: false })
    }
}

impl<'de> DeserializeSeed<'de> for Walk {
    type Value = ();

    fn deserialize<D: de::Deserializer<'de>>(self, value: D) -> Result<(), D::Error> {
        value.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Walk {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JSON")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        let inside = self.inside()?;
        while entries.next_entry_seed(Self { is_key: true, ..inside }, inside)?.is_some() {}
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        let inside = self.inside()?;
        while items.next_element_seed(inside)?.is_some() {}
        Ok(())
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<(), E> {
        if self.is_key && text.starts_with(RESERVED) {
            return Err(E::custom(format!("keys that start with {RESERVED} are reserved")));
        }
        Ok(())
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_bool<E>(self, _: bool) -> Result<(), E> {
        Ok(())
    }

    fn visit_i64<E>(self, _: i64) -> Result<(), E> {
        Ok(())
    }

    fn visit_u64<E>(self, _: u64) -> Result<(), E> {
        Ok(())
    }

    fn visit_f64<E>(self, _: f64) -> Result<(), E> {
        Ok(())
    }
}
