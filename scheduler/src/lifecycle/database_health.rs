//! How long this scheduler has been in unbroken contact with Postgres. A worker cannot renew its
//! lease during an outage, so only silence within that time says anything about the worker.

use std::cell::Cell;
use std::time::{Duration, Instant};

use berm_core::db;
use sqlx::{Connection, PgPool};
use tokio::time::{sleep, timeout};

const PING_EVERY: Duration = Duration::from_millis(100);
/// A longer gap between answers is a break, whether it was Postgres that stalled or this process.
const GAP_LIMIT: Duration = Duration::from_secs(1);
const GIVE_UP_AFTER: Duration = Duration::from_secs(10);

/// The first and the latest answer of the present unbroken run.
#[derive(Default)]
pub struct DatabaseHealth(Cell<Option<(Instant, Instant)>>);

impl DatabaseHealth {
    pub fn unbroken_for(&self) -> Duration {
        self.current().map_or(Duration::ZERO, |(first, latest)| latest - first)
    }

    fn current(&self) -> Option<(Instant, Instant)> {
        self.0.get().filter(|(_, latest)| latest.elapsed() < GAP_LIMIT)
    }

    /// Uses a connection of its own, because a pool would hide a break by reconnecting.
    pub async fn keep(&self, pool: &PgPool) {
        loop {
            let pinging = async {
                let mut connection = db::connect_once(&pool.connect_options()).await?;
                loop {
                    timeout(GIVE_UP_AFTER, connection.ping()).await??;
                    let now = Instant::now();
                    self.0.set(Some((self.current().map_or(now, |(first, _)| first), now)));
                    sleep(PING_EVERY).await;
                }
            };
            let Err::<(), anyhow::Error>(error) = pinging.await else { continue };
            if self.0.take().is_some() {
                tracing::warn!("Postgres is away: {error}");
            }
            sleep(PING_EVERY).await;
        }
    }
}
