//! Values on their way into SQL.

use rusqlite::Statement;
use serde::Serialize;
use tailpost_protocol::MessageId;

/// A value stored as JSON text.
pub(crate) struct Json<T>(pub T);

/// One value. This is not rusqlite's trait, which cannot be given to the protocol's types from here.
pub(crate) trait Param {
    fn bind(&self, statement: &mut Statement<'_>, place: usize) -> rusqlite::Result<()>;
}

macro_rules! plain {
    ($($type:ty),*) => {$(
        impl Param for $type {
            fn bind(&self, statement: &mut Statement<'_>, place: usize) -> rusqlite::Result<()> {
                statement.raw_bind_parameter(place, self)
            }
        }
    )*};
}

plain!(bool, u16, u32, i32, i64, str, String, rusqlite::types::Value);

impl<T: Param + ?Sized> Param for &T {
    fn bind(&self, statement: &mut Statement<'_>, place: usize) -> rusqlite::Result<()> {
        (**self).bind(statement, place)
    }
}

impl<T: Param> Param for Option<T> {
    fn bind(&self, statement: &mut Statement<'_>, place: usize) -> rusqlite::Result<()> {
        match self {
            Some(value) => value.bind(statement, place),
            None => statement.raw_bind_parameter(place, rusqlite::types::Null),
        }
    }
}

impl Param for MessageId {
    fn bind(&self, statement: &mut Statement<'_>, place: usize) -> rusqlite::Result<()> {
        self.as_str().bind(statement, place)
    }
}

impl<T: Serialize> Param for Json<T> {
    fn bind(&self, statement: &mut Statement<'_>, place: usize) -> rusqlite::Result<()> {
        let json = serde_json::to_string(&self.0);
        json.map_err(|error| rusqlite::Error::ToSqlConversionFailure(error.into()))?.bind(statement, place)
    }
}

/// All the values of a statement: `[]`, `[one]`, a tuple or a `Vec`.
pub(crate) trait Params {
    fn bind_all(self, statement: &mut Statement<'_>) -> rusqlite::Result<()>;
}

fn bind_each(values: &[&dyn Param], statement: &mut Statement<'_>) -> rusqlite::Result<()> {
    if values.len() != statement.parameter_count() {
        return Err(rusqlite::Error::InvalidParameterCount(values.len(), statement.parameter_count()));
    }
    for (index, value) in values.iter().enumerate() {
        value.bind(statement, index + 1)?;
    }
    Ok(())
}

impl Params for [i64; 0] {
    fn bind_all(self, statement: &mut Statement<'_>) -> rusqlite::Result<()> {
        bind_each(&[], statement)
    }
}

impl<T: Param> Params for [T; 1] {
    fn bind_all(self, statement: &mut Statement<'_>) -> rusqlite::Result<()> {
        bind_each(&[&self[0]], statement)
    }
}

impl<T: Param> Params for Vec<T> {
    fn bind_all(self, statement: &mut Statement<'_>) -> rusqlite::Result<()> {
        bind_each(&self.iter().map(|value| value as &dyn Param).collect::<Vec<_>>(), statement)
    }
}

/// Gives tuples of this length and of each shorter one.
macro_rules! tuples {
    ($last:ident) => {};
    ($first:ident $($rest:ident)+) => {
        impl<$first: Param, $($rest: Param),+> Params for ($first, $($rest),+) {
            #[expect(non_snake_case, reason = "the values are named after their types")]
            fn bind_all(self, statement: &mut Statement<'_>) -> rusqlite::Result<()> {
                let ($first, $($rest),+) = &self;
                bind_each(&[$first, $($rest),+], statement)
            }
        }
        tuples!($($rest)+);
    };
}

tuples!(A B C D E F G H I J K L);
