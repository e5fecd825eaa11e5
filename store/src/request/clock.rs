//! Two machines' clocks. An asker writes its request in the peer's time, and reads the responses back in its own.

use tailpost_config::Time;
use tailpost_protocol::clock::{IN_FLIGHT, Skew};
use tailpost_protocol::envelope::Dialect;
use tailpost_protocol::{MessageId, Result};

use crate::Tx;
use crate::intake::Arrival;

impl Arrival {
    /// When a tracked request is overdue on this machine.
    pub(crate) fn deadline(&self, now: Time) -> Option<Time> {
        let written = self.envelope.deadline()?;
        // tailpost 0.1.0 writes its own time, and sends nothing that it takes for overdue. So if that
        // arrives overdue, a clock is wrong. Only it writes our stable name and gives no port.
        let is_in_own_time = self.envelope.dialect() == Dialect::Tailpost && self.reply_port.is_none();
        if is_in_own_time && now >= written + IN_FLIGHT {
            return Some(now + written.since(self.envelope.ts));
        }
        Some(written)
    }
}

impl Tx<'_> {
    /// Records that one of our requests has been written in the peer's time.
    pub(crate) fn note_skew(&mut self, id: &MessageId, skew: Skew) -> Result<()> {
        let sql = "UPDATE requests SET notes = json_set(notes, '$.skew', ?2)
            WHERE id = ?1 AND direction = 'outgoing' AND json_valid(notes)";
        self.run(sql, (id, skew.0)).map(drop)
    }
}
