//! The daemon's one writing thread. Whatever is waiting shares a transaction and an fsync.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};

use tailpost_mailbox::{Code, Error, Result, Store, Tx};
use tokio::sync::oneshot;

use crate::app::Signals;

/// Bounds how long one transaction keeps a command waiting.
const LARGEST_GROUP: usize = 512;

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
    pub fn start(mut store: Store, signals: Arc<Signals>) -> Result<Self> {
        let (sender, waiting) = mpsc::channel::<Box<dyn Job>>();
        std::thread::Builder::new().name("writer".into()).spawn(move || {
            while let Ok(first) = waiting.recv() {
                let mut group = vec![first];
                let outcome = catch_unwind(AssertUnwindSafe(|| commit(&mut store, &mut group, &waiting)))
                    .unwrap_or_else(|_| Err(Code::Storage.because("the writer panicked")));
                signals.health.set("store", outcome.as_ref().err().map(ToString::to_string));
                group.into_iter().for_each(|job| job.answer(outcome.as_ref().err()));
                signals.committed(outcome.unwrap_or_default());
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

/// Runs the group, and lets in what arrives meanwhile.
fn commit(
    store: &mut Store,
    group: &mut Vec<Box<dyn Job>>,
    waiting: &mpsc::Receiver<Box<dyn Job>>,
) -> Result<tailpost_mailbox::store::Effects> {
    let ((), effects) = store.write(|tx| {
        group[0].run(tx)?;
        waiting.try_iter().take(LARGEST_GROUP).try_for_each(|job| group.push_mut(job).run(tx))
    })?;
    Ok(effects)
}
