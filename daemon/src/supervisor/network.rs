//! The thread that answers peers and webhooks. It never waits for the disk, so no duty can hold up a caller.

use tailpost_protocol::Result;
use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;

/// The thread ends, with whatever runs on it, when this is dropped.
pub(super) struct NetworkThread {
    handle: Handle,
    _ends_when_dropped: oneshot::Sender<()>,
}

impl NetworkThread {
    pub fn start() -> Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let (handle, (sender, dropped)) = (runtime.handle().clone(), oneshot::channel());
        std::thread::Builder::new().name("network".into()).spawn(move || {
            tailpost_store::mailbox::keep_off_the_disk();
            let _ = runtime.block_on(dropped);
            runtime.shutdown_background();
        })?;
        Ok(Self { handle, _ends_when_dropped: sender })
    }

    pub fn handle(&self) -> &Handle {
        &self.handle
    }
}
