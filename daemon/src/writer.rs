//! The daemon's one writing thread. Whatever is waiting shares a transaction and an fsync.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use tailpost_mailbox::home::Bell;
use tailpost_mailbox::store::Effects;
use tailpost_mailbox::{Cause, Code, Error, Home, Result, Store, Tx};
use tokio::sync::oneshot;

use crate::app::Signals;

/// Bounds how long one transaction keeps a command waiting.
const LONGEST_GROUP: Duration = Duration::from_millis(8);
/// How long another process may hold the write lock before the daemon counts as degraded.
const STALLED_AFTER: Duration = Duration::from_secs(2);
/// How long a job waits for that lock. A peer gives up on its answer after 20 s.
const LONGEST_WAIT: Duration = Duration::from_secs(8);

pub(crate) struct Writer(mpsc::Sender<Box<dyn Job>>);

trait Job: Send {
    /// Fails only if the transaction must be undone. It may be run again in another.
    fn run(&mut self, tx: &mut Tx<'_>) -> Result<()>;

    fn is_out_of_time(&self) -> bool;

    /// Gives the result of its last run, unless that was not committed.
    fn answer(self: Box<Self>, failure: Option<&Error>);
}

struct Change<T, F> {
    work: F,
    submitted: Instant,
    result: Option<Result<T>>,
    reply: oneshot::Sender<Result<T>>,
}

impl<T: Send, F: Fn(&mut Tx<'_>) -> Result<T> + Send> Job for Change<T, F> {
    fn run(&mut self, tx: &mut Tx<'_>) -> Result<()> {
        let before = tx.changes();
        let result = catch_unwind(AssertUnwindSafe(|| (self.work)(tx)))
            .unwrap_or_else(|_| Err(Cause::Row.because("a change to the store panicked")));
        match self.result.insert(result) {
            Err(error) if tx.is_spoiled(error, before) => Err(error.clone()),
            _ => Ok(()),
        }
    }

    fn is_out_of_time(&self) -> bool {
        self.submitted.elapsed() >= LONGEST_WAIT
    }

    fn answer(self: Box<Self>, failure: Option<&Error>) {
        let Self { work, result, reply, .. } = *self;
        // First, so that whatever it shares with its caller is freed by the caller's thread.
        drop(work);
        if let Some(result) = failure.cloned().map(Err).or(result) {
            let _ = reply.send(result);
        }
    }
}

impl Writer {
    pub fn start(home: &Home, signals: Arc<Signals>) -> Result<Self> {
        let mut store = Store::open(home, Bell::Daemon)?;
        store.set_patience(STALLED_AFTER);
        let (sender, incoming) = mpsc::channel();
        let checkpoints = Checkpoints::start(home.clone())?;
        let mut desk = Desk { store, signals, checkpoints, incoming, waiting: VecDeque::new(), alone: 0 };
        std::thread::Builder::new().name("writer".into()).spawn(move || {
            while let Ok(job) = desk.incoming.recv() {
                desk.waiting.push_back(job);
                while !desk.waiting.is_empty() {
                    desk.work();
                }
            }
        })?;
        Ok(Self(sender))
    }

    pub fn submit<T, F>(&self, work: F) -> impl Future<Output = Result<T>> + use<T, F>
    where
        T: Send + 'static,
        F: Fn(&mut Tx<'_>) -> Result<T> + Send + 'static,
    {
        let (reply, answer) = oneshot::channel();
        let _ = self.0.send(Box::new(Change { work, submitted: Instant::now(), result: None, reply }));
        async { answer.await.unwrap_or_else(|_| Err(Code::Storage.because("the writer has stopped"))) }
    }
}

/// What the writer's thread works with.
struct Desk {
    store: Store,
    signals: Arc<Signals>,
    checkpoints: Checkpoints,
    incoming: mpsc::Receiver<Box<dyn Job>>,
    /// Jobs that came before any in `incoming`.
    waiting: VecDeque<Box<dyn Job>>,
    /// How many of those must each have a transaction of their own.
    alone: usize,
}

/// The jobs that ran in one transaction.
#[derive(Default)]
struct Group {
    jobs: Vec<Box<dyn Job>>,
    /// The one that spoiled it.
    culprit: Option<Box<dyn Job>>,
}

impl Desk {
    /// Makes one transaction. If a job spoils it, that job fails, and the others wait for the next.
    fn work(&mut self) {
        let mut group = Group::default();
        let outcome = self.commit(&mut group);
        self.signals.health.note_write(outcome.as_ref().map(|(rows, _)| *rows));
        let Group { jobs, culprit } = group;
        match (outcome, culprit) {
            (Ok((rows, effects)), _) => {
                jobs.into_iter().for_each(|job| job.answer(None));
                self.signals.committed(effects);
                self.checkpoints.count(rows);
            }
            (Err(error), Some(culprit)) => {
                culprit.answer(Some(&error));
                self.put_back(jobs);
            }
            (Err(error), None) if jobs.is_empty() => self.turn_away(&error),
            // What did not fit may have been only one of them.
            (Err(error), None) if error.code == Code::DiskFull && jobs.len() > 1 => {
                self.alone = jobs.len();
                self.put_back(jobs);
            }
            (Err(error), None) => jobs.into_iter().for_each(|job| job.answer(Some(&error))),
        }
    }

    /// Runs what waits, and lets in what arrives meanwhile. Gives the number of rows written.
    fn commit(&mut self, group: &mut Group) -> Result<(u64, Effects)> {
        let is_shared = self.alone == 0;
        self.alone = self.alone.saturating_sub(1);
        self.store.write(|tx| {
            let (before, started) = (tx.changes(), Instant::now());
            while let Some(mut job) = self.waiting.pop_front().or_else(|| self.incoming.try_recv().ok()) {
                if let Err(error) = job.run(tx) {
                    group.culprit = Some(job);
                    return Err(error);
                }
                group.jobs.push(job);
                if !is_shared || started.elapsed() >= LONGEST_GROUP {
                    break;
                }
            }
            Ok(tx.changes() - before)
        })
    }

    fn put_back(&mut self, jobs: Vec<Box<dyn Job>>) {
        jobs.into_iter().rev().for_each(|job| self.waiting.push_front(job));
    }

    /// No transaction could begin. While that is only for a lock, each job waits out its own time.
    fn turn_away(&mut self, error: &Error) {
        self.waiting.extend(self.incoming.try_iter());
        let must_fail = |job: &mut Box<dyn Job>| error.cause != Some(Cause::Busy) || job.is_out_of_time();
        while let Some(job) = self.waiting.pop_front_if(must_fail) {
            job.answer(Some(error));
        }
    }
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
