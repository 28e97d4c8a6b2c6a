//! The worker's lease. Safety rests on epochs; the lease only tells when to suspend guests that
//! may be about to restart elsewhere.

use std::time::Duration;

use anyhow::Result;
use berm_core::db;
use berm_core::engine::workers::WorkerStatus;
use sqlx::PgConnection;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::host::Host;

const RETRY_EVERY: Duration = Duration::from_millis(200);

/// Whether the lease is held.
#[derive(Clone)]
pub struct Lease(watch::Sender<bool>);

impl Default for Lease {
    fn default() -> Self {
        Self(watch::Sender::new(true))
    }
}

impl Lease {
    pub async fn until_held_is(&self, held: bool) {
        self.0.subscribe().wait_for(|now| *now == held).await.ok();
    }

    /// A timeout that counts neither time with guests suspended, nor time with this process frozen.
    pub async fn timeout<T>(&self, limit: Duration, work: impl Future<Output = T>) -> Option<T> {
        let expiry = async {
            for _ in 0..limit.as_secs() {
                self.until_held_is(true).await;
                sleep(Duration::from_secs(1)).await;
            }
        };
        tokio::select! {
            biased;
            value = work => Some(value),
            () = expiry => None,
        }
    }
}

pub async fn renew(host: &Host) {
    let mut connection = None;
    let length = host.settings.lease();
    let mut renewed = Instant::now();
    loop {
        let mut heartbeat = std::pin::pin!(async {
            sleep(length / 5).await;
            loop {
                let sent = Instant::now();
                if let Ok(Ok(())) = timeout(length / 2, send_heartbeat(host, &mut connection)).await {
                    return sent;
                }
                sleep(RETRY_EVERY).await;
            }
        });
        renewed = tokio::select! {
            sent = &mut heartbeat => sent,
            () = sleep_until(renewed + length) => {
                tracing::warn!("the lease has lapsed; guests are suspended until Postgres answers");
                metrics::counter!("berm_lease_lapses_total").increment(1);
                host.lease.0.send_replace(false);
                let sent = heartbeat.await;
                host.lease.0.send_replace(true);
                sent
            }
        };
    }
}

/// Uses a connection of its own, so that busy sandboxes cannot make the heartbeat wait. The connection
/// is kept for the next heartbeat only if this one is answered.
async fn send_heartbeat(host: &Host, kept: &mut Option<PgConnection>) -> Result<()> {
    let mut connection = match kept.take() {
        Some(connection) => connection,
        None => db::connect_once(&host.pool.connect_options()).await?,
    };
    let status = if host.shutdown.is_cancelled() { WorkerStatus::Draining } else { WorkerStatus::Ready };
    host.heartbeat(&mut connection, status).await?;
    *kept = Some(connection);
    Ok(())
}
