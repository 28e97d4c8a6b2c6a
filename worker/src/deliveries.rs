//! Takes "look at this sandbox" messages from this worker's apalis queue. The handler only wakes
//! the sandbox's own task, so no work is lost when apalis restarts.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Poll;
use std::time::Duration;

use apalis::prelude::{BackendExt, BoxDynError, WorkerBuilder};
use apalis_postgres::{Config, PostgresStorage};
use berm_core::db;
use berm_core::id::{SandboxId, random_text};
use futures::task::AtomicWaker;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use crate::host::Host;
use crate::roster::Roster;

/// apalis hangs with more than four batches in flight, so a batch is far larger than needed.
const BATCH: usize = 1000;

#[derive(Default)]
struct Bell {
    /// Wakes apalis, which then fetches.
    fetcher: AtomicWaker,
    /// Sandboxes that were announced and not yet delivered.
    awaited: Mutex<HashSet<String>>,
    rung: Notify,
}

impl Bell {
    fn awaited(&self) -> MutexGuard<'_, HashSet<String>> {
        self.awaited.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// apalis misses a wake-up that comes during a fetch, so it is repeated after 2, 4 … 256 ms
    /// for as long as a delivery is outstanding.
    async fn ring(&self) {
        self.rung.notified().await;
        let mut pause = Duration::from_millis(2);
        while !self.awaited().is_empty() && pause <= Duration::from_millis(512) {
            self.fetcher.wake();
            pause = match timeout(pause, self.rung.notified()).await {
                Ok(()) => Duration::from_millis(2),
                Err(_) => pause * 2,
            };
        }
        self.awaited().clear();
    }
}

pub async fn receive(host: &Host, roster: &Roster) {
    let bell = Arc::new(Bell::default());
    let listening = db::listen(&host.pool, host.id.as_str(), |sandbox| {
        bell.awaited().insert(sandbox.to_owned());
        bell.rung.notify_one();
    });
    let ringing = async {
        loop {
            bell.ring().await;
        }
    };
    let fetching = async {
        loop {
            if let Err(error) = fetch(host, roster.clone(), bell.clone()).await {
                tracing::debug!(%error, "the queue is restarted shortly");
            }
            sleep(Duration::from_millis(500)).await;
        }
    };
    tokio::join!(listening, ringing, fetching);
}

/// Runs until Postgres goes away.
async fn fetch(host: &Host, roster: Roster, bell: Arc<Bell>) -> Result<(), BoxDynError> {
    let config =
        Config::default().queue(host.id.as_str()).batch_size(BATCH).lock_tasks(false).persist_results(false);
    let waking = bell.clone();
    let wake_ups = futures::stream::poll_fn(move |cx| {
        waking.fetcher.register(cx.waker());
        Poll::<Option<()>>::Pending
    });
    let backend =
        PostgresStorage::<SandboxId>::new(&host.pool).with_config(config).poll_with_stream(wake_ups);
    let handler = move |sandbox: SandboxId| {
        bell.awaited().remove(sandbox.as_str());
        roster.wake(&sandbox);
        metrics::counter!("berm_deliveries_total").increment(1);
        std::future::ready(Ok::<_, BoxDynError>(()))
    };
    // Under a name that was used before, apalis leaves that run's messages stranded.
    let name = format!("{}-{}", host.id, random_text(8));
    Ok(WorkerBuilder::new(name.as_str()).backend(backend).build(handler).run().await?)
}
