//! Webhooks: the addresses to which an account's events are sent.

use anyhow::{Result, ensure};
use berm_types::failure::{Code, Failure};
use berm_types::id::{AccountId, WebhookId};
use berm_types::webhooks::Webhook;
use sqlx::{PgConnection, PgPool};

use super::tokens::StoredToken;
use crate::db::page::{Page, Window};
use crate::db::root_key::RootKey;

const WEBHOOKS_PER_ACCOUNT: i64 = 20;

pub type SigningKey = [u8; 32];

pub async fn create(
    db: &mut PgConnection,
    key: &RootKey,
    maker: &StoredToken,
    id: &WebhookId,
    url: &str,
    event_types: &[String],
) -> Result<()> {
    let account = maker.scope.account_id.as_str();
    sqlx::query!("SELECT FROM accounts WHERE id = $1 FOR NO KEY UPDATE", account).execute(&mut *db).await?;
    let inserted = sqlx::query!(
        "INSERT INTO webhooks (id, account_id, url, event_types, sealed_secret, created_by)
        SELECT $1, $2, $3, $4, $5, $6 WHERE $7 > (SELECT count(*) FROM webhooks WHERE account_id = $2)",
        id.as_str(),
        account,
        url,
        event_types,
        key.seal(id.as_str(), &rand::random::<SigningKey>())?,
        maker.id.as_str(),
        WEBHOOKS_PER_ACCOUNT
    );
    let message = format!("The account already has {WEBHOOKS_PER_ACCOUNT} webhooks.");
    ensure!(inserted.execute(db).await?.rows_affected() == 1, Failure::new(Code::LimitReached, message));
    Ok(())
}

/// A query for the webhooks of the account `$1` that meet a condition.
macro_rules! select_webhooks {
    ($condition:literal, $($argument:expr),+) => {
        sqlx::query_as!(
            Webhook,
            "SELECT id, seq, url, event_types, created_by, created_at, NULL::text AS secret FROM webhooks
            WHERE account_id = $1 AND " + $condition,
            $($argument),+
        )
    };
}

pub async fn get(pool: &PgPool, account: &AccountId, id: &WebhookId) -> Result<Webhook> {
    let query = select_webhooks!("id = $2", account.as_str(), id.as_str());
    Ok(query.fetch_optional(pool).await?.ok_or(Failure::not_found("webhook"))?)
}

pub async fn list(pool: &PgPool, account: &AccountId, window: Window) -> Result<Page<Webhook>> {
    let query = select_webhooks!(
        "seq < $2 ORDER BY seq DESC LIMIT $3",
        account.as_str(),
        window.before,
        window.rows_to_fetch()
    );
    Ok(window.page(query.fetch_all(pool).await?, |webhook| webhook.seq))
}

pub async fn signing_key(pool: &PgPool, key: &RootKey, id: &WebhookId) -> Result<SigningKey> {
    let sealed = sqlx::query_scalar!("SELECT sealed_secret FROM webhooks WHERE id = $1", id.as_str());
    key.unseal(id.as_str(), &sealed.fetch_optional(pool).await?.ok_or(Failure::not_found("webhook"))?)
}

/// The webhook's pending deliveries are dropped when they are next due.
pub async fn delete(db: &mut PgConnection, account: &AccountId, id: &WebhookId) -> Result<()> {
    let deleted =
        sqlx::query!("DELETE FROM webhooks WHERE account_id = $1 AND id = $2", account.as_str(), id.as_str());
    ensure!(deleted.execute(db).await?.rows_affected() == 1, Failure::not_found("webhook"));
    Ok(())
}
