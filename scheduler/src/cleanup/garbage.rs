//! Collects garbage in the store and the database, in one scheduler at a time.

use std::time::Duration;

use anyhow::{Context, Result};
use berm_core::accounts::limits;
use berm_core::builds::warm_starts;
use berm_core::db;
use berm_core::engine::{garbage, images, layers, retention, sealing};
use berm_storage::Store;
use berm_storage::manifest::AccountStore;
use chrono::{DateTime, TimeDelta, Utc};
use sqlx::PgPool;

use crate::settings::Settings;

/// The time between two collections for an account that is at its limit on stored bytes.
const FULL_ACCOUNT_PERIOD: Duration = Duration::from_secs(60);

pub async fn pass(pool: &PgPool, store: &Store, settings: &Settings) -> Result<()> {
    let period = Duration::from_secs(settings.garbage_seconds.into());
    let grace = Duration::from_secs(settings.grace_seconds.into());
    let Some(grace_began) = garbage::claim_collection(pool, period, grace).await? else { return Ok(()) };

    // An error in one step must not keep the other steps from running. The first error is reported.
    let mut results = vec![
        retention::delete_old_rows(pool).await,
        retention::delete_old_audit_entries(pool, settings.audit_retention_days).await,
        layers::delete_unused(pool).await,
        warm_starts::delete_unused(pool).await,
        images::collect(pool, store, grace_began).await,
    ];
    for account in garbage::pick_accounts(pool, period, grace_began).await? {
        results.push(collect_account(pool, AccountStore { store, account: &account }, grace_began).await);
    }
    results.push(sealing::seal_plain_objects(pool, store, grace_began).await);
    results.into_iter().collect()
}

/// Frees what it can for the accounts that are at their limit on stored bytes, their build caches included.
pub async fn collect_full_accounts(pool: &PgPool, store: &Store, settings: &Settings) -> Result<()> {
    let mut results = Vec::new();
    for account in limits::claim_full_accounts(pool, FULL_ACCOUNT_PERIOD).await? {
        let grace_began = db::now(pool).await? - TimeDelta::seconds(settings.grace_seconds.into());
        results.push(layers::delete_cached(pool, &account).await);
        results.push(collect_account(pool, AccountStore { store, account: &account }, grace_began).await);
    }
    results.into_iter().collect()
}

async fn collect_account(
    pool: &PgPool,
    account_store: AccountStore<'_>,
    grace_began: DateTime<Utc>,
) -> Result<()> {
    let account = account_store.account;
    let freed = garbage::collect(pool, account_store, grace_began).await.with_context(|| {
        format!("the garbage of {account} was not collected; `berm verify` names any damaged checkpoint")
    })?;
    metrics::counter!("berm_collected_bytes_total").increment(freed);
    Ok(())
}
