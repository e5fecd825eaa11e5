//! What the process does about Ctrl-Z, and about a stop that does not come to an end.

use std::io;
use std::time::Duration;

use signal_hook::consts::{SIGINT, SIGTERM, SIGTSTP};
use signal_hook::iterator::Signals;
use signal_hook::low_level;
use tailpost_store::pause;

/// A little more than the daemon's own stop takes at the most.
const LAST_MOMENT: Duration = Duration::from_millis(6500);

/// Makes Ctrl-Z wait for the end of a transaction.
pub fn pause_safely() -> io::Result<()> {
    let mut signals = Signals::new([SIGTSTP])?;
    std::thread::Builder::new().name("pause".into()).spawn(move || {
        for signal in &mut signals {
            pause::between_transactions(|| drop(low_level::emulate_default_handler(signal)));
        }
    })?;
    Ok(())
}

/// Ends the process soon after SIGTERM or Ctrl-C, whatever it is waiting for. To the store that is a crash.
pub fn end_when_told() -> io::Result<()> {
    let mut signals = Signals::new([SIGTERM, SIGINT])?;
    std::thread::Builder::new().name("deadline".into()).spawn(move || {
        signals.forever().next();
        std::thread::sleep(LAST_MOMENT);
        low_level::exit(1)
    })?;
    Ok(())
}
