//! The scheduler. Each duty is one pass over the database that takes no input, locks with
//! `SKIP LOCKED` and checks again under the lock, so any number of schedulers may run.

mod cleanup;
mod gauges;
mod lifecycle;
mod placement;

use std::time::Duration;

use anyhow::Result;
use berm_core::accounts::usage;
use berm_core::db;
use berm_core::engine::jobs::{self, JobStatus};
use berm_core::engine::sandboxes::{self, Sandbox};
use berm_core::failure::{Code, Failure};
use berm_core::id::SandboxId;
use berm_core::store::Store;
use clap::{Args, value_parser};
use sqlx::{PgPool, PgTransaction};
use tokio_util::sync::CancellationToken;

use self::cleanup::{deliveries, deployments, garbage, leftovers};
use self::lifecycle::database_health::DatabaseHealth;
use self::lifecycle::{deadlines, idle, recovery};
use self::placement::{draining, eviction, placing, preemption};

const OFTEN: Duration = Duration::from_millis(250);
const SELDOM: Duration = Duration::from_secs(5);
/// The most rows that one pass takes on.
const BATCH: i64 = 500;

#[derive(Debug, Clone, Args)]
#[group(id = "scheduler")]
pub struct Settings {
    /// An App with no activity for this long is committed, backed up and stopped, and its production paused
    #[arg(long, env = "BERM_APP_IDLE_SECONDS", default_value_t = 300, value_parser = value_parser!(u32).range(1..))]
    pub app_idle_seconds: u32,

    /// An Environment with no activity for this long is paused
    #[arg(long, env = "BERM_ENV_IDLE_SECONDS", default_value_t = 60, value_parser = value_parser!(u32).range(1..))]
    pub env_idle_seconds: u32,

    /// A paused sandbox's memory goes to disk after this long. A container is stopped instead
    #[arg(long, env = "BERM_HIBERNATE_SECONDS", default_value_t = 30)]
    pub hibernate_seconds: u32,

    /// A sandbox whose memory has been on disk for this long is stopped, which frees the space
    #[arg(long, env = "BERM_MEMORY_IMAGE_SECONDS", default_value_t = 604_800, value_parser = value_parser!(u32).range(1..))]
    pub memory_image_seconds: u32,

    /// A job not started within this long fails with `capacity_unavailable`
    #[arg(long, env = "BERM_QUEUE_SECONDS", default_value_t = 86_400, value_parser = value_parser!(u32).range(1..))]
    pub queue_seconds: u32,

    /// A sandbox that has waited this long for a worker gets memory set aside, and one of an account
    /// with more is stopped for it between two jobs. Shorter is fairer, and restarts more sandboxes
    #[arg(long, env = "BERM_TURN_SECONDS", default_value_t = 60, value_parser = value_parser!(u32).range(1..))]
    pub turn_seconds: u32,

    /// Time between garbage collections, each of which lists the store and reads every checkpoint's index
    #[arg(long, env = "BERM_GARBAGE_SECONDS", default_value_t = 3600, value_parser = value_parser!(u32).range(1..))]
    pub garbage_seconds: u32,

    /// Garbage stays in the store for at least this long, so that a backup of the database that is no
    /// older can be restored. A checkpoint that takes longer fails
    #[arg(long, env = "BERM_GRACE_SECONDS", default_value_t = 86_400)]
    pub grace_seconds: u32,
}

pub async fn run(pool: PgPool, store: Store, settings: Settings, shutdown: CancellationToken) {
    metrics::counter!("berm_collected_bytes_total").increment(0);
    metrics::counter!("berm_workers_lost_total").increment(0);
    berm_core::workflows::recovery::register_metrics();
    let contact = DatabaseHealth::default();
    let duties = async {
        tokio::join!(
            contact.keep(&pool),
            repeat("recovery", OFTEN, async || recovery::pass(&pool, &contact).await),
            repeat("placing", OFTEN, async || placing::pass(&pool, &settings).await),
            repeat("room", OFTEN, async || eviction::pass(&pool, &settings).await),
            repeat("idle", OFTEN, async || idle::pass(&pool, &settings).await),
            repeat("deadlines", 4 * OFTEN, async || deadlines::pass(&pool, settings.queue_seconds).await),
            repeat("draining", OFTEN, async || draining::pass(&pool).await),
            repeat("turns", 4 * OFTEN, async || preemption::pass(&pool, &settings).await),
            repeat("gauges", 4 * OFTEN, async || gauges::pass(&pool).await),
            repeat("garbage", 4 * OFTEN, async || garbage::pass(&pool, &store, &settings).await),
            repeat("retiring", 4 * OFTEN, async || deployments::pass(&pool).await),
            repeat("usage", 4 * OFTEN, async || usage::enter(&pool, BATCH).await),
            repeat("leftovers", SELDOM, async || leftovers::pass(&pool, &store, &settings).await),
            repeat("deliveries", SELDOM, async || deliveries::pass(&pool).await),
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

/// Returns `None` if the sandbox is deleted, or someone else is at it.
async fn lock(pool: &PgPool, id: &SandboxId) -> Result<Option<(PgTransaction<'static>, Sandbox)>> {
    let mut transaction = pool.begin().await?;
    Ok(sandboxes::try_lock(&mut transaction, id).await?.map(|sandbox| (transaction, sandbox)))
}

/// Cancels the stops that `select` finds the sandboxes of, unless they have begun.
async fn withdraw_stops(pool: &PgPool, select: &'static str) -> Result<()> {
    for id in sqlx::query_scalar::<_, SandboxId>(select).fetch_all(pool).await? {
        let Some((mut db, _)) = lock(pool, &id).await? else { continue };
        let is_waiting_stop = |job: &&jobs::Job| {
            job.ahead && job.kind == jobs::JobKind::Stop && job.status == JobStatus::Queued
        };
        for job in jobs::open(&mut db, &id).await?.iter().filter(is_waiting_stop) {
            let failure = Failure::new(Code::Cancelled, "The sandbox need no longer leave its worker.");
            jobs::abandon(&mut db, job, JobStatus::Cancelled, &failure).await?;
        }
        db.commit().await?;
    }
    Ok(())
}
