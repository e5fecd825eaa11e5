//! Listings come a page at a time, so that memory is bounded and no transaction stays open.

use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::Serialize;
use tailpost_config::{Invalid, json_string};
use tailpost_protocol::Result;

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Page<T> {
    pub items: Vec<T>,
    /// Give it with the same filter for the next page. `None` is the end.
    pub next: Option<Cursor>,
}

/// A place in one listing, and how much is left of that listing's limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, JsonSchema)]
#[schemars(with = "String")]
pub struct Cursor {
    place: i64,
    left: u32,
}

impl Cursor {
    pub fn start(place: i64, limit: Option<u32>) -> Self {
        Self { place, left: limit.unwrap_or(u32::MAX) }
    }

    /// `read` gets a place and the most that is wanted. It gives the items past that place, each with its own.
    pub fn read<T>(self, read: impl FnOnce(i64, u32) -> Result<Vec<(i64, T)>>) -> Result<Page<T>> {
        let mut found = if self.left == 0 { Vec::new() } else { read(self.place, self.left)? };
        found.truncate(self.left as usize);
        let left = self.left - u32::try_from(found.len()).unwrap_or(self.left);
        let next = found.last().filter(|_| left > 0).map(|(place, _)| Self { place: *place, left });
        Ok(Page { items: found.into_iter().map(|(_, item)| item).collect(), next })
    }
}

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.place, self.left)
    }
}

impl FromStr for Cursor {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let parsed = text
            .split_once('.')
            .and_then(|(place, left)| Some(Self { place: place.parse().ok()?, left: left.parse().ok()? }));
        parsed.ok_or_else(|| Invalid::new("a cursor is the `next` of an earlier page"))
    }
}

json_string!(Cursor);

/// Goes through a whole listing, or until `visit` gives `false`.
pub async fn visit_all<T>(
    mut page_at: impl AsyncFnMut(Option<Cursor>) -> Result<Page<T>>,
    mut visit: impl FnMut(T) -> bool,
) -> Result<()> {
    let mut cursor = None;
    loop {
        let Page { items, next } = page_at(cursor).await?;
        if !items.into_iter().all(&mut visit) || next.is_none() {
            return Ok(());
        }
        cursor = next;
    }
}
