//! Renews the worker's lease in Postgres.

use std::time::Duration;

use anyhow::Result;
use berm_core::db;
use berm_types::workers::WorkerStatus;
use sqlx::PgConnection;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::host::Host;

const RETRY_EVERY: Duration = Duration::from_millis(200);

/// Runs for as long as the worker does. Guests are suspended while the lease has lapsed.
pub async fn renew_lease(host: &Host) {
    let mut connection = None;
    let lease_duration = host.settings.lease();
    let mut renewed_at = Instant::now();
    loop {
        let mut heartbeat = std::pin::pin!(async {
            sleep(lease_duration / 5).await;
            loop {
                let sent_at = Instant::now();
                if let Ok(Ok(())) = timeout(lease_duration / 2, send_heartbeat(host, &mut connection)).await {
                    return sent_at;
                }
                sleep(RETRY_EVERY).await;
            }
        });
        renewed_at = tokio::select! {
            sent_at = &mut heartbeat => sent_at,
            () = sleep_until(renewed_at + lease_duration) => {
                tracing::warn!("the lease has lapsed; guests are suspended until Postgres answers");
                metrics::counter!("berm_lease_lapses_total").increment(1);
                host.lease.set_held(false);
                let sent_at = heartbeat.await;
                host.lease.set_held(true);
                sent_at
            }
        };
    }
}

/// Uses a connection of its own, so that busy sandboxes cannot make the heartbeat wait. The connection
/// is kept for the next heartbeat only if this one is answered.
async fn send_heartbeat(host: &Host, kept_connection: &mut Option<PgConnection>) -> Result<()> {
    let mut connection = match kept_connection.take() {
        Some(connection) => connection,
        None => db::connect_once(&host.pool.connect_options()).await?,
    };
    let status = if host.shutdown.is_cancelled() { WorkerStatus::Draining } else { WorkerStatus::Ready };
    host.heartbeat(&mut connection, status).await?;
    *kept_connection = Some(connection);
    Ok(())
}
