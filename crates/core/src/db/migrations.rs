//! Brings the database up to this version, without holding up the processes that use it.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use apalis_postgres::PostgresStorage;
use sqlx::migrate::{MigrateError, Migrator};
use sqlx::{Connection, Executor, PgPool};
use tokio::time::sleep;

use super::{connect_once, watchdog};

static MIGRATIONS: Migrator = sqlx::migrate!("../../migrations");

/// Requests queue behind a migration that waits for a table lock. So the migration times out and retries,
/// sooner than Postgres would abort a request as deadlocked.
const MIGRATION_SETTINGS: &str = "SET lock_timeout = '300ms'";
const MIGRATION_ATTEMPTS: u32 = 600;
const LOCK_NOT_AVAILABLE: &str = "55P03";
const UNDEFINED_TABLE: &str = "42P01";

pub async fn migrate(pool: &PgPool) -> Result<()> {
    // Rewriting a table can take longer than the watchdog's limit.
    let _suspension = watchdog::suspend();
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
            Err(error) if is_lock_timeout(&error) => sleep(Duration::from_secs(1)).await,
            migrated => {
                return migrated.context("migrate the database (docs/operators/fleet.md lists the grants)");
            }
        }
    }
    Err(anyhow!("the database was not migrated, because another session keeps its tables locked"))
}

fn is_lock_timeout(error: &MigrateError) -> bool {
    let (MigrateError::Execute(cause) | MigrateError::ExecuteMigration(cause, _)) = error else {
        return false;
    };
    cause.as_database_error().and_then(|error| error.code()).is_some_and(|code| code == LOCK_NOT_AVAILABLE)
}

pub async fn require_migrated(pool: &PgPool) -> Result<()> {
    let newest = MIGRATIONS.iter().map(|migration| migration.version).max();
    let applied = match sqlx::query_scalar!("SELECT max(version) FROM _sqlx_migrations").fetch_one(pool).await
    {
        Err(sqlx::Error::Database(error)) if error.code().as_deref() == Some(UNDEFINED_TABLE) => None,
        other => other?,
    };
    ensure!(applied >= newest, "the database is not set up for this version; run `berm migrate`");
    Ok(())
}
