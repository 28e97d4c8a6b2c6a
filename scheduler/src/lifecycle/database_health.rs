//! Tracks how long this scheduler has been connected to Postgres without interruption. A worker cannot
//! renew its lease during an outage, so only a missed renewal within that time shows that a worker is lost.

use std::cell::Cell;
use std::convert::Infallible;
use std::time::{Duration, Instant};

use berm_core::db;
use sqlx::{Connection, PgPool};
use tokio::time::{sleep, timeout};

const PING_INTERVAL: Duration = Duration::from_millis(100);
/// A longer gap between answers to pings is an interruption, whether it was Postgres that stalled or this
/// process.
const GAP_LIMIT: Duration = Duration::from_secs(1);
const PING_TIMEOUT: Duration = Duration::from_secs(10);

/// A series of pings that Postgres answered without interruption.
#[derive(Clone, Copy)]
struct Streak {
    first_answer: Instant,
    latest_answer: Instant,
}

#[derive(Default)]
pub struct DatabaseHealth {
    streak: Cell<Option<Streak>>,
}

impl DatabaseHealth {
    pub fn connected_for(&self) -> Duration {
        self.current_streak().map_or(Duration::ZERO, |streak| streak.latest_answer - streak.first_answer)
    }

    fn current_streak(&self) -> Option<Streak> {
        self.streak.get().filter(|streak| streak.latest_answer.elapsed() < GAP_LIMIT)
    }

    fn record_answer(&self) {
        let now = Instant::now();
        let first_answer = self.current_streak().map_or(now, |streak| streak.first_answer);
        self.streak.set(Some(Streak { first_answer, latest_answer: now }));
    }

    /// Pings Postgres for ever. Uses its own connection, because a pool would hide an interruption by
    /// reconnecting.
    pub async fn monitor(&self, pool: &PgPool) {
        loop {
            let Err(error) = self.ping_until_failure(pool).await;
            let was_connected = self.streak.take().is_some();
            if was_connected {
                tracing::warn!("Postgres is away: {error}");
            }
            sleep(PING_INTERVAL).await;
        }
    }

    async fn ping_until_failure(&self, pool: &PgPool) -> anyhow::Result<Infallible> {
        let mut connection = db::connect_once(&pool.connect_options()).await?;
        loop {
            timeout(PING_TIMEOUT, connection.ping()).await??;
            self.record_answer();
            sleep(PING_INTERVAL).await;
        }
    }
}
