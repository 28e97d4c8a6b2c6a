//! Connecting to Postgres and listening to it. This is the lowest layer.

pub mod catalog;
pub mod master_key;
mod migrations;
pub mod page;
pub mod root_key;
pub mod store_pairing;
pub mod tasks;
mod watchdog;

use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use chrono::{DateTime, Utc};
use sqlx::postgres::{PgConnectOptions, PgListener, PgPoolOptions};
use sqlx::{Acquire, ConnectOptions, Connection, Executor, PgConnection, PgPool};
use tokio::time::{sleep, timeout};

pub use self::migrations::{migrate, require_migrated};

const POOL_SIZE: u32 = 12;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// The pool pings each connection when it is returned. Postgres cannot restart in less time than this, so a
/// connection that is reused sooner skips the second ping.
const SKIP_PING_WITHIN: Duration = Duration::from_millis(50);
/// The timeout keeps a frozen process from holding a sandbox's row lock, which would block that sandbox's
/// recovery. These are `SET` statements because a pooler refuses settings in the startup message.
const SESSION_SETTINGS: &str =
    "SET idle_in_transaction_session_timeout = '5s'; SET client_min_messages = warning";

/// Creates the pool. A statement with no reply within `reply_timeout` fails as if the connection had broken.
pub async fn connect(url: &str, reply_timeout: Duration) -> Result<PgPool> {
    let options = parse(url)?;
    // A pool hides the cause behind its own timeout, so the first connection is made directly.
    let address = format!("{}:{}", options.get_host(), options.get_port());
    let first = connect_once(&options).await;
    first.map_err(|error| anyhow!("cannot connect to Postgres at {address}: {error}"))?.close().await?;
    watchdog::set_limit(reply_timeout);

    let port = options.get_port();
    let pool = PgPoolOptions::new()
        .max_connections(POOL_SIZE)
        // Long enough for a burst of requests to queue for connections.
        .acquire_timeout(2 * CONNECT_TIMEOUT)
        .after_connect(move |connection, _| Box::pin(set_up(connection, port)))
        .test_before_acquire(false)
        .before_acquire(|connection, metadata| {
            Box::pin(async move {
                if metadata.idle_for > SKIP_PING_WITHIN {
                    connection.ping().await?;
                }
                Ok(true)
            })
        })
        .connect_lazy_with(options);
    tokio::spawn(ping_idle_connections(pool.clone()));
    Ok(pool)
}

fn parse(url: &str) -> Result<PgConnectOptions> {
    ensure!(
        url.starts_with("postgres://") || url.starts_with("postgresql://"),
        "the database URL must look like postgres://user:password@host/database"
    );
    let options: PgConnectOptions =
        url.parse().map_err(|error| anyhow!("the database URL is not valid: {error}"))?;
    // PgBouncer refuses `extra_float_digits`, which the binary protocol does not need.
    Ok(options.extra_float_digits(None).disable_statement_logging())
}

/// A connection outside any pool. Dropping it never waits for Postgres.
pub async fn connect_once(options: &PgConnectOptions) -> Result<PgConnection> {
    let connecting = async {
        let mut connection = options.connect().await?;
        set_up(&mut connection, options.get_port()).await?;
        Ok(connection)
    };
    timeout(CONNECT_TIMEOUT, connecting).await.map_err(|_| anyhow!("no answer"))?
}

async fn set_up(connection: &mut PgConnection, port: u16) -> sqlx::Result<()> {
    watchdog::adopt_connections_to(port)?;
    connection.execute(SESSION_SETTINGS).await.map(drop)
}

async fn ping_idle_connections(pool: PgPool) {
    while !pool.is_closed() {
        sleep(watchdog::ping_interval()).await;
        for _ in 0..pool.num_idle() {
            // The pool pings each connection that is returned to it.
            drop(pool.try_acquire());
        }
    }
}

/// Fails if an API or a worker is connected. Each keeps one connection that listens.
pub async fn require_unused(pool: &PgPool) -> Result<()> {
    let roles = sqlx::query_scalar!(
        r#"SELECT count(*) AS "count!" FROM pg_stat_activity WHERE datname = current_database() AND query LIKE 'LISTEN%'"#
    ).fetch_one(pool).await?;
    ensure!(
        roles == 0,
        "{roles} APIs and workers are using this database; stop them, or check BERM_DATABASE_URL"
    );
    Ok(())
}

/// Describes the server, and fails if a crash could make it lose what it has committed.
pub async fn check(pool: &PgPool) -> Result<String> {
    let settings = sqlx::query!(
        r#"SELECT current_setting('server_version') AS "version!", current_setting('fsync') AS "fsync!",
            current_setting('synchronous_commit') AS "synchronous_commit!""#
    )
    .fetch_one(pool)
    .await?;
    ensure!(
        settings.fsync == "on" && settings.synchronous_commit != "off",
        "fsync or synchronous_commit is off, so a crash could lose saved work"
    );
    Ok(format!("{}, migrated, with durable commits", settings.version))
}

/// The database's clock, which is the one that leases and deadlines use.
pub async fn now(pool: &PgPool) -> Result<DateTime<Utc>> {
    Ok(sqlx::query_scalar!(r#"SELECT now() AS "now!""#).fetch_one(pool).await?)
}

/// Whether trying again may help: Postgres is unreachable, restarting, overloaded or saw a deadlock.
pub fn is_transient(error: &anyhow::Error) -> bool {
    error.chain().filter_map(|cause| cause.downcast_ref::<sqlx::Error>()).any(|error| match error {
        sqlx::Error::Io(_) | sqlx::Error::PoolTimedOut | sqlx::Error::Protocol(_) | sqlx::Error::Tls(_) => {
            true
        }
        // SQLSTATE: connection error, idle transaction timeout, rollback, lack of resources, operator action.
        sqlx::Error::Database(error) => error.code().is_some_and(|code| {
            ["08", "25P03", "40", "53", "57"].iter().any(|class| code.starts_with(class))
        }),
        _ => false,
    })
}

/// Calls `on_notification` with each payload, forever. Notifications sent during an outage are lost, so every
/// listener also polls.
pub async fn listen(pool: &PgPool, channel: &str, mut on_notification: impl FnMut(&str)) {
    loop {
        let listening = async {
            let mut listener = PgListener::connect_with(pool).await?;
            listener.listen(channel).await?;
            loop {
                match timeout(watchdog::ping_interval(), listener.recv()).await {
                    Ok(notification) => on_notification(notification?.payload()),
                    Err(_) => listener.acquire().await?.ping().await?,
                }
            }
        };
        let Err::<(), sqlx::Error>(error) = listening.await else { continue };
        tracing::debug!(%error, channel, "listening again shortly");
        sleep(Duration::from_millis(500)).await;
    }
}
