//! Connecting to Postgres, migrating it, and listening to it.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use apalis_postgres::PostgresStorage;
use sqlx::migrate::Migrator;
use sqlx::postgres::{PgConnectOptions, PgListener, PgPoolOptions};
use sqlx::{ConnectOptions, Connection, PgPool};

static MIGRATIONS: Migrator = sqlx::migrate!("../migrations");

const CONNECTIONS: u32 = 12;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Each connection is tried when it is given back. Postgres cannot restart in less time than this,
/// so one that is taken again sooner is spared a second round trip.
const TRUSTED_FOR: Duration = Duration::from_millis(50);

pub async fn connect(url: &str) -> Result<PgPool> {
    ensure!(
        url.starts_with("postgres://") || url.starts_with("postgresql://"),
        "the database URL must look like postgres://user:password@host/database"
    );
    let options: PgConnectOptions =
        url.parse().map_err(|error| anyhow!("the database URL is not valid: {error}"))?;
    // A frozen process must not keep a sandbox's row locked against its own recovery.
    let options = options
        .options([("idle_in_transaction_session_timeout", "5s"), ("client_min_messages", "warning")])
        .disable_statement_logging();

    // A pool hides the cause behind its own timeout, so the first connection is made directly.
    let place = format!("{}:{}", options.get_host(), options.get_port());
    match tokio::time::timeout(CONNECT_TIMEOUT, options.connect()).await {
        Ok(Ok(connection)) => connection.close().await?,
        Ok(Err(error)) => return Err(anyhow!("cannot connect to Postgres at {place}: {error}")),
        Err(_) => return Err(anyhow!("cannot connect to Postgres at {place}: no answer")),
    }
    Ok(PgPoolOptions::new()
        .max_connections(CONNECTIONS)
        // A burst of requests waits its turn.
        .acquire_timeout(2 * CONNECT_TIMEOUT)
        .test_before_acquire(false)
        .before_acquire(|connection, it| {
            Box::pin(async move {
                if it.idle_for > TRUSTED_FOR {
                    connection.ping().await?;
                }
                Ok(true)
            })
        })
        .connect_lazy_with(options))
}

pub async fn migrate(pool: &PgPool) -> Result<()> {
    PostgresStorage::setup(pool).await.context("set up the queue's tables")?;
    MIGRATIONS.run(pool).await.context("migrate the database")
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
                heard(listener.recv().await?.payload());
            }
        };
        let Err::<(), sqlx::Error>(error) = listening.await else { continue };
        tracing::debug!(%error, channel, "listening again shortly");
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
}
