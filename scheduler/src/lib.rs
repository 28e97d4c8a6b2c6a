//! The scheduler. Each duty is one pass over the database that takes no input, locks with
//! `SKIP LOCKED` and checks again under the lock, so any number of schedulers may run.

mod cleanup;
mod gauges;
mod lifecycle;
mod locking;
mod placement;
mod settings;

use std::time::Duration;

use anyhow::Result;
use berm_core::accounts::usage;
use berm_core::db;
use berm_core::engine::retention;
use berm_storage::Store;
use sqlx::PgPool;
use tokio_util::sync::CancellationToken;

use self::cleanup::{deployments, garbage, leftovers};
use self::lifecycle::database_health::DatabaseHealth;
use self::lifecycle::{deadlines, idle, recovery};
use self::locking::BATCH;
use self::placement::{draining, eviction, placing, preemption};
pub use self::settings::Settings;

const OFTEN: Duration = Duration::from_millis(250);
const SELDOM: Duration = Duration::from_secs(5);

pub async fn run(pool: PgPool, store: Store, settings: Settings, shutdown: CancellationToken) {
    metrics::counter!("berm_collected_bytes_total").increment(0);
    metrics::counter!("berm_workers_lost_total").increment(0);
    berm_core::workflows::recovery::register_metrics();
    let health = DatabaseHealth::default();
    let duties = async {
        tokio::join!(
            health.keep(&pool),
            repeat("recovery", OFTEN, async || recovery::pass(&pool, &health).await),
            repeat("placing", OFTEN, async || placing::pass(&pool, &settings).await),
            repeat("room", OFTEN, async || eviction::pass(&pool, &settings).await),
            repeat("idle", OFTEN, async || idle::pass(&pool, &settings).await),
            repeat("deadlines", 4 * OFTEN, async || deadlines::pass(&pool, settings.queue_seconds).await),
            repeat("draining", OFTEN, async || draining::pass(&pool).await),
            repeat("turns", 4 * OFTEN, async || preemption::pass(&pool, &settings).await),
            repeat("gauges", 4 * OFTEN, async || gauges::pass(&pool).await),
            repeat("garbage", 4 * OFTEN, async || garbage::pass(&pool, &store, &settings).await),
            repeat("retiring", 4 * OFTEN, async || deployments::pass(&pool).await),
            repeat("usage", 4 * OFTEN, async || usage::charge_due_sandboxes(&pool, BATCH).await),
            repeat("leftovers", SELDOM, async || leftovers::pass(&pool, &store, &settings).await),
            repeat("deliveries", SELDOM, async || retention::clear_task_queue(&pool).await),
        )
    };
    tracing::info!("ready");
    shutdown.run_until_cancelled(duties).await;
}

async fn repeat(duty: &'static str, pause: Duration, pass: impl AsyncFn() -> Result<()>) {
    loop {
        let outcome = match pass().await {
            Ok(()) => "done",
            // `DatabaseHealth` reports an outage, once for all duties.
            Err(error) if db::is_transient(&error) => "no_database",
            Err(error) => {
                tracing::error!(duty, "{error:#}");
                "failed"
            }
        };
        metrics::counter!("berm_scheduler_passes_total", "duty" => duty, "outcome" => outcome).increment(1);
        tokio::time::sleep(pause).await;
    }
}
