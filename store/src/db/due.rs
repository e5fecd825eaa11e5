//! How a [`Due`] is stored: 0 for now, so that it sorts first, and NULL for never, so that no query finds it due.

use rusqlite::Statement;
use tailpost_config::Time;
use tailpost_protocol::Result;
use tailpost_protocol::deadline::Due;

use super::Row;
use super::params::Param;

const NOW: i64 = 0;

impl Param for Due {
    fn bind(&self, statement: &mut Statement<'_>, place: usize) -> rusqlite::Result<()> {
        let stored = match self {
            Self::Now => Some(NOW),
            Self::At(at) => Some(at.millis()),
            Self::Never => None,
        };
        stored.bind(statement, place)
    }
}

impl Row<'_> {
    pub fn due(&self, column: usize) -> Result<Due> {
        Ok(match self.get(column)? {
            Some(NOW) => Due::Now,
            Some(millis) => Due::At(Time::from_millis(millis)),
            None => Due::Never,
        })
    }
}
