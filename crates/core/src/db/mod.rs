//! Connecting to Postgres, migrating it, and listening to it.

pub mod master_key;
pub mod page;
mod watchdog;

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use apalis_postgres::PostgresStorage;
use sqlx::migrate::{MigrateError, Migrator};
use sqlx::postgres::{PgConnectOptions, PgListener, PgPoolOptions};
use sqlx::{Acquire, ConnectOptions, Connection, Executor, PgConnection, PgPool};
use tokio::time::{sleep, timeout};

static MIGRATIONS: Migrator = sqlx::migrate!("../../migrations");

const CONNECTIONS: u32 = 12;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Each connection is tried when it is given back. Postgres cannot restart in less time than this,
/// so one that is taken again sooner is spared a second round trip.
const TRUSTED_FOR: Duration = Duration::from_millis(50);
/// The first keeps a frozen process from holding a sandbox's row against its own recovery. They are
/// statements, because a pooler refuses settings in the startup message.
const SESSION_SETTINGS: &str =
    "SET idle_in_transaction_session_timeout = '5s'; SET client_min_messages = warning";
/// Requests queue behind a migration that waits for a table. So it gives way after this long, which
/// is before Postgres would end one of them as deadlocked, and tries again.
const MIGRATION_SETTINGS: &str = "SET lock_timeout = '300ms'";
const MIGRATION_ATTEMPTS: u32 = 600;
const LOCK_NOT_AVAILABLE: &str = "55P03";

/// A statement that gets no answer within `answer_limit` fails as if the connection had broken.
pub async fn connect(url: &str, answer_limit: Duration) -> Result<PgPool> {
    let options = parse(url)?;
    // A pool hides the cause behind its own timeout, so the first connection is made directly.
    let place = format!("{}:{}", options.get_host(), options.get_port());
    let first = connect_once(&options).await;
    first.map_err(|error| anyhow!("cannot connect to Postgres at {place}: {error}"))?.close().await?;
    watchdog::set_limit(answer_limit);

    let port = options.get_port();
    let pool = PgPoolOptions::new()
        .max_connections(CONNECTIONS)
        // A burst of requests waits its turn.
        .acquire_timeout(2 * CONNECT_TIMEOUT)
        .after_connect(move |connection, _| Box::pin(set_up(connection, port)))
        .test_before_acquire(false)
        .before_acquire(|connection, it| {
            Box::pin(async move {
                if it.idle_for > TRUSTED_FOR {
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
            // The pool pings each connection that is given back.
            drop(pool.try_acquire());
        }
    }
}

pub async fn migrate(pool: &PgPool) -> Result<()> {
    let _rewriting_a_table_takes_long = watchdog::suspend();
    PostgresStorage::setup(pool)
        .await
        .context("set up the queue's tables (docs/operators/fleet.md lists the grants)")?;
    for _ in 0..MIGRATION_ATTEMPTS {
        // A new connection each time, because a failed run keeps its advisory lock.
        let mut connection = connect_once(&pool.connect_options()).await?;
        connection.execute(MIGRATION_SETTINGS).await?;
        let migrated = MIGRATIONS.run(&mut connection).await;
        connection.close().await?;
        match migrated {
            Err(error) if has_given_way(&error) => sleep(Duration::from_secs(1)).await,
            migrated => {
                return migrated.context("migrate the database (docs/operators/fleet.md lists the grants)");
            }
        }
    }
    Err(anyhow!("the database was not migrated, because another session keeps its tables locked"))
}

fn has_given_way(error: &MigrateError) -> bool {
    let (MigrateError::Execute(cause) | MigrateError::ExecuteMigration(cause, _)) = error else {
        return false;
    };
    cause.as_database_error().and_then(|error| error.code()).is_some_and(|code| code == LOCK_NOT_AVAILABLE)
}

pub async fn require_migrated(pool: &PgPool) -> Result<()> {
    let newest = MIGRATIONS.iter().map(|migration| migration.version).max();
    let applied = match sqlx::query_scalar("SELECT max(version) FROM _sqlx_migrations").fetch_one(pool).await
    {
        Err(sqlx::Error::Database(error)) if error.code().as_deref() == Some("42P01") => None,
        other => other?,
    };
    ensure!(applied >= newest, "the database is not set up for this version; run `berm migrate`");
    Ok(())
}

/// Each API and each worker keeps a connection that listens.
pub async fn require_unused(pool: &PgPool) -> Result<()> {
    let select =
        "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND query LIKE 'LISTEN%'";
    let roles: i64 = sqlx::query_scalar(select).fetch_one(pool).await?;
    ensure!(
        roles == 0,
        "{roles} APIs and workers are using this database; stop them, or check BERM_DATABASE_URL"
    );
    Ok(())
}

/// The server's version, if it keeps what it has committed.
pub async fn check(pool: &PgPool) -> Result<String> {
    let select = "SELECT current_setting('server_version'), current_setting('fsync'), current_setting('synchronous_commit')";
    let (version, fsync, commits): (String, String, String) = sqlx::query_as(select).fetch_one(pool).await?;
    ensure!(
        fsync == "on" && commits != "off",
        "fsync or synchronous_commit is off, so a crash could lose saved work"
    );
    Ok(format!("{version}, migrated, with durable commits"))
}

/// Whether trying again may help: Postgres is away, restarting, overloaded or saw a deadlock.
pub fn is_transient(error: &anyhow::Error) -> bool {
    error.chain().filter_map(|cause| cause.downcast_ref::<sqlx::Error>()).any(|error| match error {
        sqlx::Error::Io(_) | sqlx::Error::PoolTimedOut | sqlx::Error::Protocol(_) | sqlx::Error::Tls(_) => {
            true
        }
        sqlx::Error::Database(error) => error.code().is_some_and(|code| {
            ["08", "25P03", "40", "53", "57"].iter().any(|class| code.starts_with(class))
        }),
        _ => false,
    })
}

/// Passes on each notification's payload, for ever. Those sent during an outage are lost, so
/// every listener also polls.
pub async fn listen(pool: &PgPool, channel: &str, mut heard: impl FnMut(&str)) {
    loop {
        let listening = async {
            let mut listener = PgListener::connect_with(pool).await?;
            listener.listen(channel).await?;
            loop {
                match timeout(watchdog::ping_interval(), listener.recv()).await {
                    Ok(notification) => heard(notification?.payload()),
                    Err(_) => listener.acquire().await?.ping().await?,
                }
            }
        };
        let Err::<(), sqlx::Error>(error) = listening.await else { continue };
        tracing::debug!(%error, channel, "listening again shortly");
        sleep(Duration::from_millis(500)).await;
    }
}
