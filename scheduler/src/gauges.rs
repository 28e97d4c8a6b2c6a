//! Reports metrics about the whole fleet. Every scheduler reports the same values.

use anyhow::Result;
use berm_core::accounts::deliveries;
use berm_core::db::catalog;
use berm_core::engine::queue_stats;
use berm_types::workers::WorkerStatus;
use metrics::gauge;
use sqlx::PgPool;

const MIB: f64 = (1 << 20) as f64;

pub async fn pass(pool: &PgPool) -> Result<()> {
    let sample = queue_stats::measure(pool).await?;
    for (awaited, waiting) in [("worker", &sample.for_worker), ("sandbox", &sample.for_sandbox)] {
        gauge!("berm_queue_depth", "for" => awaited).set(waiting.jobs);
        gauge!("berm_queue_age_seconds", "for" => awaited).set(waiting.seconds);
    }
    queue_stats::record(pool, &sample).await?;

    let statuses = queue_stats::worker_statuses(pool).await?;
    for status in [WorkerStatus::Ready, WorkerStatus::Draining, WorkerStatus::Drained, WorkerStatus::Lost] {
        let count = statuses.iter().filter(|other| **other == status).count();
        gauge!("berm_workers", "status" => status.as_str()).set(count as f64);
    }

    let fleet = queue_stats::capacity(pool).await?;
    gauge!("berm_capacity_bytes").set(fleet.capacity_mib as f64 * MIB);
    gauge!("berm_used_bytes").set(fleet.used_mib as f64 * MIB);
    gauge!("berm_demand_bytes").set(fleet.demand_mib as f64 * MIB);
    gauge!("berm_workers_out_of_disk").set(fleet.workers_out_of_disk as f64);
    gauge!("berm_sandboxes_held_back").set(fleet.held_back_sandboxes as f64);
    gauge!("berm_webhook_lag_seconds").set(deliveries::lag_seconds(pool).await?);
    gauge!("berm_store_has_plain_objects").set(u8::from(catalog::has_plain_objects(pool).await?));
    Ok(())
}
