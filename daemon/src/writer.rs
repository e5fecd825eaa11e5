//! The daemon's one writing thread. Whatever is waiting shares a transaction and an fsync.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use tailpost_mailbox::home::Bell;
use tailpost_mailbox::store::Effects;
use tailpost_mailbox::{Code, Error, Home, Result, Store, Tx};
use tokio::sync::oneshot;

use crate::app::Signals;

/// Bounds how long one transaction keeps a command waiting.
const LONGEST_GROUP: Duration = Duration::from_millis(8);

pub(crate) struct Writer(mpsc::Sender<Box<dyn Job>>);

trait Job: Send {
    /// Fails only if the whole group must be undone.
    fn run(&mut self, tx: &mut Tx<'_>) -> Result<()>;
    fn answer(self: Box<Self>, group_failure: Option<&Error>);
}

struct Change<T, F> {
    work: Option<F>,
    result: Option<Result<T>>,
    reply: oneshot::Sender<Result<T>>,
}

impl<T: Send, F: FnOnce(&mut Tx<'_>) -> Result<T> + Send> Job for Change<T, F> {
    fn run(&mut self, tx: &mut Tx<'_>) -> Result<()> {
        let before = tx.changes();
        self.result = self.work.take().map(|change| change(tx));
        match &self.result {
            Some(Err(error)) if tx.is_spoiled(error, before) => Err(error.clone()),
            _ => Ok(()),
        }
    }

    fn answer(self: Box<Self>, group_failure: Option<&Error>) {
        let result = match group_failure {
            None => self.result,
            Some(error) if matches!(error.code, Code::DiskFull | Code::StoreTooNew) => {
                Some(Err(error.clone()))
            }
            // One job's refusal must not read as another's.
            Some(error) => Some(Err(Code::Storage.because(error))),
        };
        if let Some(result) = result {
            let _ = self.reply.send(result);
        }
    }
}

impl Writer {
    pub fn start(home: &Home, signals: Arc<Signals>) -> Result<Self> {
        let mut store = Store::open(home, Bell::Daemon)?;
        let mut checkpoints = Checkpoints::start(home.clone())?;
        let (sender, waiting) = mpsc::channel::<Box<dyn Job>>();
        std::thread::Builder::new().name("writer".into()).spawn(move || {
            while let Ok(first) = waiting.recv() {
                let mut group = vec![first];
                let outcome = catch_unwind(AssertUnwindSafe(|| commit(&mut store, &mut group, &waiting)))
                    .unwrap_or_else(|_| Err(Code::Storage.because("the writer panicked")));
                signals.health.set("store", outcome.as_ref().err().map(ToString::to_string));
                group.into_iter().for_each(|job| job.answer(outcome.as_ref().err()));
                let (rows, effects) = outcome.unwrap_or_default();
                signals.committed(effects);
                checkpoints.count(rows);
            }
        })?;
        Ok(Self(sender))
    }

    pub fn submit<T, F>(&self, change: F) -> impl Future<Output = Result<T>> + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce(&mut Tx<'_>) -> Result<T> + Send + 'static,
    {
        let (reply, answer) = oneshot::channel();
        let _ = self.0.send(Box::new(Change { work: Some(change), result: None, reply }));
        async { answer.await.unwrap_or_else(|_| Err(Code::Storage.because("the writer has stopped"))) }
    }
}

/// Runs the group, and lets in what arrives meanwhile. Gives the number of rows written.
fn commit(
    store: &mut Store,
    group: &mut Vec<Box<dyn Job>>,
    waiting: &mpsc::Receiver<Box<dyn Job>>,
) -> Result<(u64, Effects)> {
    store.write(|tx| {
        let (before, started) = (tx.changes(), Instant::now());
        group[0].run(tx)?;
        while started.elapsed() < LONGEST_GROUP
            && let Ok(job) = waiting.try_recv()
        {
            group.push_mut(job).run(tx)?;
        }
        Ok(tx.changes() - before)
    })
}

/// Under load, a second thread copies the log into the database while the writer goes on.
struct Checkpoints {
    due: mpsc::SyncSender<()>,
    rows: u64,
}

impl Checkpoints {
    const EVERY_ROWS: u64 = 6000;

    fn start(home: Home) -> Result<Self> {
        let (due, asked) = mpsc::sync_channel(0);
        std::thread::Builder::new().name("checkpoint".into()).spawn(move || {
            let store = std::cell::LazyCell::new(|| Store::open(&home, Bell::Daemon));
            // A failure only leaves the work to the writer, which reports it.
            asked.iter().for_each(|()| drop(store.as_ref().map(Store::checkpoint)));
        })?;
        Ok(Self { due, rows: 0 })
    }

    fn count(&mut self, rows: u64) {
        self.rows += rows;
        if self.rows >= Self::EVERY_ROWS && self.due.try_send(()).is_ok() {
            self.rows = 0;
        }
    }
}
