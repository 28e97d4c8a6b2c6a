//! Takes "look at this sandbox" messages. A notification announces each, and wakes the sandbox's own
//! task at once. This worker's apalis queue delivers those that were not heard: a fetch for each
//! would take longer than a short command, and cost Postgres as much as all the rest of it.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use apalis::prelude::{BackendExt, BoxDynError, WorkerBuilder};
use apalis_postgres::{Config, PostgresStorage};
use berm_core::db;
use berm_core::id::{SandboxId, random_text};
use sqlx::postgres::PgConnectOptions;
use sqlx::{Connection, PgPool};
use tokio::time::{MissedTickBehavior, interval, sleep};

use crate::host::Host;
use crate::registry::Registry;

/// apalis hangs with more than four batches in flight, so a batch is far larger than needed.
const BATCH: usize = 1000;

const FETCH_EVERY: Duration = Duration::from_millis(250);
/// A message may overtake its announcement, which then has nothing to wait for.
const HEARD_FOR: Duration = Duration::from_secs(5);

/// The announcements whose messages are yet to come, oldest first.
#[derive(Default)]
struct Heard(Mutex<VecDeque<(Instant, SandboxId)>>);

impl Heard {
    fn recent(&self) -> MutexGuard<'_, VecDeque<(Instant, SandboxId)>> {
        let mut heard = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        while heard.pop_front_if(|(at, _)| at.elapsed() > HEARD_FOR).is_some() {}
        heard
    }

    fn take(&self, sandbox: &SandboxId) -> bool {
        let mut heard = self.recent();
        heard.iter().position(|(_, id)| id == sandbox).and_then(|place| heard.remove(place)).is_some()
    }
}

pub async fn receive(host: &Host, registry: &Registry) {
    let heard = Arc::new(Heard::default());
    let listening = db::listen(&host.pool, host.id.as_str(), |sandbox| {
        if let Ok(sandbox) = sandbox.parse() {
            registry.wake(&sandbox);
            heard.recent().push_back((Instant::now(), sandbox));
        }
    });
    let fetching = async {
        loop {
            if let Err(error) = fetch(host, registry.clone(), heard.clone()).await {
                tracing::debug!(%error, "the queue is restarted shortly");
            }
            sleep(Duration::from_millis(500)).await;
        }
    };
    tokio::join!(listening, fetching);
}

/// apalis fetches again at once after any batch that was not empty, so on a busy worker it would never
/// rest. It gets one connection, and waits for that.
fn paced(pool: &PgPool) -> PgPool {
    let options = pool.options().clone().max_connections(1).before_acquire(|connection, it| {
        Box::pin(async move {
            sleep(FETCH_EVERY.saturating_sub(it.idle_for)).await;
            // Unlike a fetch, this has a deadline.
            connection.ping().await.map(|()| true)
        })
    });
    options.connect_lazy_with(PgConnectOptions::clone(&pool.connect_options()))
}

/// Runs until Postgres goes away.
async fn fetch(host: &Host, registry: Registry, heard: Arc<Heard>) -> Result<(), BoxDynError> {
    let config =
        Config::default().queue(host.id.as_str()).batch_size(BATCH).lock_tasks(false).persist_results(false);
    let mut ticks = interval(FETCH_EVERY);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let wake_ups = futures::stream::poll_fn(move |cx| ticks.poll_tick(cx).map(|_| Some(())));
    let backend =
        PostgresStorage::<SandboxId>::new(&paced(&host.pool)).with_config(config).poll_with_stream(wake_ups);
    let handler = move |sandbox: SandboxId| {
        if !heard.take(&sandbox) {
            registry.wake(&sandbox);
        }
        metrics::counter!("berm_deliveries_total").increment(1);
        std::future::ready(Ok::<_, BoxDynError>(()))
    };
    // Under a name that was used before, apalis leaves that run's messages stranded.
    let name = format!("{}-{}", host.id, random_text(8));
    Ok(WorkerBuilder::new(name.as_str()).backend(backend).build(handler).run().await?)
}
