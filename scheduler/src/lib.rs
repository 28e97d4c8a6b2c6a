//! The scheduler. It runs periodic tasks, called duties. Each pass of a duty finds its work in the database,
//! locks rows with `SKIP LOCKED` and checks them again under the lock, so any number of schedulers may run.

mod cleanup;
mod gauges;
mod lifecycle;
mod locking;
mod metering;
mod placement;
mod settings;

use std::time::{Duration, Instant};

use anyhow::Result;
use berm_core::accounts::deliveries;
use berm_core::db;
use berm_core::engine::{retention, usage_samples};
use berm_storage::Store;
use sqlx::PgPool;
use tokio_util::sync::CancellationToken;

use self::cleanup::{garbage, leftovers, retired_sandboxes};
use self::lifecycle::database_health::DatabaseHealth;
use self::lifecycle::{deadlines, deployments, environments, idle, recovery};
use self::locking::BATCH_SIZE;
use self::placement::{draining, eviction, placing, preemption};
pub use self::settings::Settings;

// How long a duty sleeps between two passes.
const SHORT_PAUSE: Duration = Duration::from_millis(250);
const MEDIUM_PAUSE: Duration = Duration::from_secs(1);
const LONG_PAUSE: Duration = Duration::from_secs(5);

pub async fn run(pool: PgPool, store: Store, settings: Settings, shutdown: CancellationToken) {
    metrics::counter!("berm_collected_bytes_total").increment(0);
    metrics::counter!("berm_repacked_bytes_total").increment(0);
    metrics::counter!("berm_workers_lost_total").increment(0);
    berm_core::workflows::recovery::register_metrics();
    let health = DatabaseHealth::default();
    let duties = async {
        tokio::join!(
            health.monitor(&pool),
            repeat("recovery", SHORT_PAUSE, async || recovery::pass(&pool, &health).await),
            repeat("placing", SHORT_PAUSE, async || placing::pass(&pool, &settings).await),
            repeat("room", SHORT_PAUSE, async || eviction::pass(&pool, &settings).await),
            repeat("idle", SHORT_PAUSE, async || idle::pass(&pool, &settings).await),
            repeat("deadlines", MEDIUM_PAUSE, async || deadlines::pass(&pool, settings.queue_seconds).await),
            repeat("expiry", MEDIUM_PAUSE, async || environments::delete_expired(&pool).await),
            repeat("timeouts", SHORT_PAUSE, async || environments::enforce_e2b_deadlines(&pool).await),
            repeat("samples", LONG_PAUSE, async || usage_samples::delete_old(&pool).await),
            repeat("waking", SHORT_PAUSE, async || environments::wake_those_kept_awake(&pool).await),
            repeat("draining", SHORT_PAUSE, async || draining::pass(&pool).await),
            repeat("turns", MEDIUM_PAUSE, async || preemption::pass(&pool, &settings).await),
            repeat("gauges", MEDIUM_PAUSE, async || gauges::pass(&pool).await),
            repeat("garbage", MEDIUM_PAUSE, async || garbage::pass(&pool, &store, &settings).await),
            repeat("retiring", MEDIUM_PAUSE, async || retired_sandboxes::pass(&pool).await),
            repeat("handovers", MEDIUM_PAUSE, async || deployments::resume_holders(&pool).await),
            repeat("usage", MEDIUM_PAUSE, async || metering::charge(&pool).await),
            repeat("credit", MEDIUM_PAUSE, async || metering::pause_unpaid(&pool, &settings).await),
            repeat("full_accounts", MEDIUM_PAUSE, async || garbage::collect_full_accounts(
                &pool, &store, &settings
            )
            .await),
            repeat("webhooks", LONG_PAUSE, async || deliveries::requeue_lost(&pool, BATCH_SIZE).await),
            repeat("leftovers", LONG_PAUSE, async || leftovers::pass(&pool, &store, &settings).await),
            repeat("deliveries", LONG_PAUSE, async || retention::clear_task_queue(&pool).await),
        )
    };
    tracing::info!("ready");
    shutdown.run_until_cancelled(duties).await;
}

/// Runs `pass` for ever, with `pause` between passes. `duty` is its label in logs and metrics.
async fn repeat(duty: &'static str, pause: Duration, pass: impl AsyncFn() -> Result<()>) {
    loop {
        let began = Instant::now();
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
        metrics::histogram!("berm_scheduler_pass_seconds", "duty" => duty).record(began.elapsed());
        tokio::time::sleep(pause).await;
    }
}
