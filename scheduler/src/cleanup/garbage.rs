//! Collects garbage in the store and the database, in one scheduler at a time.

use anyhow::{Context, Result};
use berm_core::accounts;
use berm_core::engine::{garbage, images};
use berm_core::manifest::Shelf;
use berm_core::store::Store;
use chrono::{DateTime, Utc};
use sqlx::PgPool;

use super::history;
use crate::Settings;

pub async fn pass(pool: &PgPool, store: &Store, settings: &Settings) -> Result<()> {
    let claim =
        "UPDATE installation SET collected_at = now() WHERE collected_at + interval '1 s' * $1 < now()
                 RETURNING now() - interval '1 s' * $2";
    let claim = sqlx::query_scalar(claim)
        .bind(i64::from(settings.garbage_seconds))
        .bind(i64::from(settings.grace_seconds));
    let Some::<DateTime<Utc>>(old) = claim.fetch_optional(pool).await? else { return Ok(()) };
    // A fault in one part must not keep the others from their turn.
    let mut outcome = history::forget(pool).await.and(images::collect(pool, store, old).await);
    for account in accounts::list(pool).await? {
        let freed = garbage::collect(pool, Shelf { store, account: &account.id }, old).await;
        let freed = freed.with_context(|| {
            format!(
                "the garbage of {} was not collected; `berm verify` names any damaged checkpoint",
                account.id
            )
        });
        outcome =
            outcome.and(freed.map(|bytes| metrics::counter!("berm_collected_bytes_total").increment(bytes)));
    }
    outcome
}
