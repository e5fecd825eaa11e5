//! A process's one writing thread. Whatever is waiting shares a transaction and an fsync.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, OnceLock, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use tailpost_protocol::{Cause, Code, Error, Result, bug};
use tokio::sync::oneshot;

use super::lock;
use super::signals::Signals;
use crate::db::Effects;
use crate::home::Bell;
use crate::{Home, Store, Tx};

/// Bounds how long one transaction keeps a command waiting.
const LONGEST_GROUP: Duration = Duration::from_millis(8);
/// How long another process may hold the write lock before the daemon counts as degraded.
const STALLED_AFTER: Duration = Duration::from_secs(2);
/// How long a job waits for that lock. A peer gives up on its answer after 20 s.
const LONGEST_WAIT: Duration = Duration::from_secs(8);

pub(crate) struct Writer {
    /// Starts the thread. Most commands never write, so that waits for the first change.
    start: Box<dyn Fn() -> Option<Running> + Send + Sync>,
    running: OnceLock<Option<Running>>,
    /// Whether changes that nobody has waited for are finished when this is dropped. A daemon has its own time limit.
    finishes: bool,
}

struct Running {
    jobs: mpsc::Sender<Box<dyn Job>>,
    thread: JoinHandle<()>,
}

trait Job: Send {
    /// Fails only if the transaction must be undone. It may be run again in another.
    fn run(&mut self, tx: &mut Tx<'_>) -> Result<()>;

    fn waited(&self) -> Duration;
    /// How long one try for the write lock lasts, if the job has its own limit.
    fn patience(&self) -> Option<Duration>;

    /// Gives the result of its last run, unless that was not committed.
    fn answer(self: Box<Self>, failure: Option<&Error>);
}

struct Change<T, F> {
    work: F,
    submitted: Instant,
    patience: Option<Duration>,
    result: Option<Result<T>>,
    reply: oneshot::Sender<Result<T>>,
}

impl<T: Send, F: Fn(&mut Tx<'_>) -> Result<T> + Send> Job for Change<T, F> {
    fn run(&mut self, tx: &mut Tx<'_>) -> Result<()> {
        let before = tx.changes();
        let result = catch_unwind(AssertUnwindSafe(|| (self.work)(tx)))
            .unwrap_or_else(|_| Err(bug("a change to the store panicked").caused_by(Cause::Row)));
        match self.result.insert(result) {
            Err(error) if tx.is_spoiled(error, before) => Err(error.clone()),
            _ => Ok(()),
        }
    }

    fn patience(&self) -> Option<Duration> {
        self.patience
    }

    fn waited(&self) -> Duration {
        self.submitted.elapsed()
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
    /// It has a connection of its own, so that reads go on while it commits.
    pub fn for_daemon(home: &Home, signals: Arc<Signals>) -> Result<Self> {
        let mut store = Store::open(home, Bell::Daemon)?;
        store.set_patience(STALLED_AFTER);
        let checkpoints = Checkpoints::start(home.clone())?;
        Ok(Self::new(Arc::new(Mutex::new(store)), signals, Some(checkpoints), LONGEST_WAIT))
    }

    /// It shares the command's one connection, whose own patience is all that a change has.
    pub fn for_command(store: Arc<Mutex<Store>>, signals: Arc<Signals>) -> Self {
        let mut writer = Self::new(store, signals, None, Duration::ZERO);
        writer.finishes = true;
        writer
    }

    fn new(
        store: Arc<Mutex<Store>>,
        signals: Arc<Signals>,
        checkpoints: Option<Checkpoints>,
        patience: Duration,
    ) -> Self {
        let start = move || {
            let (jobs, incoming) = mpsc::channel();
            let desk = Desk {
                store: store.clone(),
                signals: signals.clone(),
                checkpoints: checkpoints.clone(),
                patience,
                incoming,
                waiting: VecDeque::new(),
                alone: 0,
            };
            let thread =
                std::thread::Builder::new().name("writer".into()).spawn(move || desk.serve()).ok()?;
            Some(Running { jobs, thread })
        };
        Self { start: Box::new(start), running: OnceLock::new(), finishes: false }
    }

    pub fn submit<T, F>(
        &self,
        work: F,
        patience: Option<Duration>,
    ) -> impl Future<Output = Result<T>> + use<T, F>
    where
        T: Send + 'static,
        F: Fn(&mut Tx<'_>) -> Result<T> + Send + 'static,
    {
        let (reply, answer) = oneshot::channel();
        if let Some(running) = self.running.get_or_init(&self.start) {
            let _ = running.jobs.send(Box::new(Change {
                work,
                patience,
                submitted: Instant::now(),
                result: None,
                reply,
            }));
        }
        async { answer.await.unwrap_or_else(|_| Err(bug("the writer's thread is not running"))) }
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        let Some(Running { jobs, thread }) = self.running.take().flatten() else { return };
        drop(jobs);
        // A change may itself hold the last handle.
        if self.finishes && thread.thread().id() != std::thread::current().id() {
            let _ = thread.join();
        }
    }
}

/// What the writer's thread works with.
struct Desk {
    store: Arc<Mutex<Store>>,
    signals: Arc<Signals>,
    checkpoints: Option<Checkpoints>,
    /// How long a job waits for the write lock, beyond one try.
    patience: Duration,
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
    fn serve(mut self) {
        while let Ok(job) = self.incoming.recv() {
            self.waiting.push_back(job);
            while !self.waiting.is_empty() {
                self.work();
            }
        }
    }

    /// Makes one transaction. If a job spoils it, that job fails, and the others wait for the next.
    fn work(&mut self) {
        let mut group = Group::default();
        let outcome = self.commit(&mut group);
        self.signals.health.note_write(outcome.as_ref().map(|(rows, _)| *rows));
        let Group { jobs, culprit } = group;
        match (outcome, culprit) {
            (Ok((rows, effects)), _) => {
                for job in jobs {
                    job.answer(None);
                }
                self.signals.committed(effects);
                if let Some(checkpoints) = &mut self.checkpoints {
                    checkpoints.count(rows);
                }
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
            (Err(error), None) => {
                for job in jobs {
                    job.answer(Some(&error));
                }
            }
        }
    }

    /// Runs what waits, and lets in what arrives meanwhile. Gives the number of rows written.
    fn commit(&mut self, group: &mut Group) -> Result<(u64, Effects)> {
        let is_shared = self.alone == 0;
        self.alone = self.alone.saturating_sub(1);
        let mut store = lock(&self.store);
        let usual = self.waiting.front().and_then(|job| job.patience()).map(|own| store.set_patience(own));
        let committed = store.write(|tx| {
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
        });
        if let Some(usual) = usual {
            store.set_patience(usual);
        }
        committed
    }

    fn put_back(&mut self, jobs: Vec<Box<dyn Job>>) {
        for job in jobs.into_iter().rev() {
            self.waiting.push_front(job);
        }
    }

    /// No transaction could begin. While that is only for a lock, each job waits out its own time.
    fn turn_away(&mut self, error: &Error) {
        self.waiting.extend(self.incoming.try_iter());
        let is_busy = error.cause == Some(Cause::Busy);
        // The others have not had their try yet.
        if is_busy && self.waiting.front().is_some_and(|job| job.patience().is_some()) {
            if let Some(impatient) = self.waiting.pop_front() {
                impatient.answer(Some(error));
            }
            return;
        }
        while let Some(job) = self.waiting.pop_front_if(|job| !is_busy || job.waited() >= self.patience) {
            job.answer(Some(error));
        }
    }
}

/// Under load, a second thread copies the log into the database while the writer goes on.
#[derive(Clone)]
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
            for () in &asked {
                drop(store.as_ref().map(Store::checkpoint));
            }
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
