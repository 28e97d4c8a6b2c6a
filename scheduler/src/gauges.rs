//! Measures the fleet as a whole. Every scheduler reports the same.

use anyhow::Result;
use berm_core::engine::queue_stats;
use metrics::gauge;
use sqlx::PgPool;

pub async fn pass(pool: &PgPool) -> Result<()> {
    let sample = queue_stats::measure(pool).await?;
    for (awaited, waiting) in [("worker", &sample.for_worker), ("sandbox", &sample.for_sandbox)] {
        gauge!("berm_queue_depth", "for" => awaited).set(waiting.jobs);
        gauge!("berm_queue_age_seconds", "for" => awaited).set(waiting.seconds);
    }
    queue_stats::record(pool, &sample).await?;

    let select =
        "SELECT status, count(id)::float8 FROM unnest(ARRAY['ready', 'draining', 'drained', 'lost']) status
                  LEFT JOIN workers USING (status) GROUP BY status";
    for (status, count) in sqlx::query_as::<_, (String, f64)>(select).fetch_all(pool).await? {
        gauge!("berm_workers", "status" => status).set(count);
    }

    let select = "SELECT coalesce(sum(memory_mib) FILTER (WHERE spare_disk_mib > 0), 0)::float8, coalesce(sum(used_mib), 0)::float8,
                         count(*) FILTER (WHERE spare_disk_mib = 0)::float8,
                         (SELECT coalesce(sum(memory_mib), 0)::float8 FROM sandboxes
                          WHERE id IN (SELECT sandbox_id FROM jobs WHERE finished_at IS NULL))
                  FROM live_workers";
    let (capacity, used, full, demand): (f64, f64, f64, f64) = sqlx::query_as(select).fetch_one(pool).await?;
    for (name, mib) in
        [("berm_capacity_bytes", capacity), ("berm_used_bytes", used), ("berm_demand_bytes", demand)]
    {
        gauge!(name).set(mib * f64::from(1 << 20));
    }
    gauge!("berm_workers_out_of_disk").set(full);
    Ok(())
}
