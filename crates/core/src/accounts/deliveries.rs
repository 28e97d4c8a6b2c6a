//! The deliveries of events to webhooks. A delivery's row is the truth. Each *round* is an apalis task, which makes
//! at most one *attempt* to send the event, and queues the next round unless that succeeds.

use std::time::Duration;

use anyhow::Result;
use berm_types::events::AccountEvent;
use berm_types::id::{AccountId, WebhookId};
use berm_types::webhooks::{Delivery, DeliveryAttempt};
use chrono::TimeDelta;
use sqlx::PgPool;
use sqlx::types::Json;

use super::webhooks::SigningKey;
use crate::db::page::{Page, Window};
use crate::db::root_key::RootKey;
use crate::db::tasks;
use crate::engine::account_events::{self, DELIVERY_QUEUE, DeliveryTask};
use crate::engine::scope::Scope;

const LONGEST_PAUSE: Duration = Duration::from_secs(6 * 3600);
const GIVE_UP_AFTER: TimeDelta = TimeDelta::days(3);
/// A delivery that is this long overdue has lost its task.
const LOST_AFTER: TimeDelta = TimeDelta::minutes(5);

pub struct DueDelivery {
    pub webhook: WebhookId,
    pub url: String,
    pub signing_key: SigningKey,
    pub event: AccountEvent,
}

/// Returns `None` if the task is outdated, or its webhook has been deleted.
pub async fn load(pool: &PgPool, key: &RootKey, task: &DeliveryTask) -> Result<Option<DueDelivery>> {
    let query = sqlx::query!(
        r#"SELECT w.id, w.account_id AS "account_id: AccountId", url, sealed_secret, event_id
        FROM webhook_deliveries d JOIN webhooks w ON w.id = webhook_id WHERE d.seq = $1 AND round = $2"#,
        task.delivery,
        task.round
    );
    let Some(row) = query.fetch_optional(pool).await? else {
        sqlx::query!(
            "DELETE FROM webhook_deliveries WHERE seq = $1 AND round = $2",
            task.delivery,
            task.round
        )
        .execute(pool)
        .await?;
        return Ok(None);
    };
    let signing_key = key.unseal(row.id.as_str(), &row.sealed_secret)?;
    let event = account_events::get(pool, &Scope::of(&row.account_id), row.event_id.as_str()).await?;
    Ok(event.map(|event| DueDelivery { webhook: row.id, url: row.url, signing_key, event }))
}

/// Ends the task's round, and queues the next round unless the event was delivered or is given up. `attempt` is
/// `None` if the task sent nothing because the webhook was busy. The pause equals the delivery's age, so it doubles each time.
pub async fn end_round(
    pool: &PgPool,
    task: &DeliveryTask,
    attempt: Option<&DeliveryAttempt>,
    shortest_pause: Duration,
) -> Result<()> {
    let mut db = pool.begin().await?;
    let updated = sqlx::query!(
        "UPDATE webhook_deliveries SET round = round + 1, attempts = $3::jsonb || attempts,
            status = CASE WHEN $4 THEN 'delivered' WHEN now() - created_at < interval '1 s' * $5 THEN 'pending' ELSE 'failed' END,
            next_attempt_at = CASE WHEN NOT $4 AND now() - created_at < interval '1 s' * $5 THEN
                now() + least(greatest(now() - created_at, interval '1 s' * $6), interval '1 s' * $7) + interval '1 s' * random()
            END
        WHERE seq = $1 AND round = $2 RETURNING round, next_attempt_at",
        task.delivery,
        task.round,
        Json(attempt.as_slice()) as _,
        attempt.is_some_and(DeliveryAttempt::has_succeeded),
        GIVE_UP_AFTER.as_seconds_f64(),
        shortest_pause.as_secs_f64(),
        LONGEST_PAUSE.as_secs_f64()
    );
    if let Some(row) = updated.fetch_optional(&mut *db).await?
        && row.next_attempt_at.is_some()
    {
        let next = DeliveryTask { delivery: task.delivery, round: row.round };
        tasks::push(&mut db, DELIVERY_QUEUE, &[next], row.next_attempt_at).await?;
    }
    Ok(db.commit().await?)
}

/// Queues a new task for deliveries whose task is lost. apalis drops a task that has failed too often, as one
/// may while Postgres is unreachable.
pub async fn requeue_lost(pool: &PgPool, limit: i64) -> Result<()> {
    let mut db = pool.begin().await?;
    let lost = sqlx::query_as!(
        DeliveryTask,
        "UPDATE webhook_deliveries SET round = round + 1, next_attempt_at = now() WHERE seq IN (
            SELECT seq FROM webhook_deliveries WHERE status = 'pending' AND next_attempt_at < now() - interval '1 s' * $1
            LIMIT $2 FOR NO KEY UPDATE SKIP LOCKED
        )
        RETURNING seq AS delivery, round",
        LOST_AFTER.as_seconds_f64(),
        limit
    );
    let lost = lost.fetch_all(&mut *db).await?;
    tasks::push(&mut db, DELIVERY_QUEUE, &lost, None).await?;
    Ok(db.commit().await?)
}

/// For how long the most overdue delivery has been due, in seconds.
pub async fn lag_seconds(pool: &PgPool) -> Result<f64> {
    let query = sqlx::query_scalar!(
        r#"SELECT greatest(extract(epoch FROM now() - min(next_attempt_at)), 0)::float8 AS "seconds!"
        FROM webhook_deliveries WHERE status = 'pending'"#
    );
    Ok(query.fetch_one(pool).await?)
}

/// The caller must have checked that the webhook is its account's.
pub async fn list(pool: &PgPool, webhook: &WebhookId, window: Window) -> Result<Page<Delivery>> {
    let query = sqlx::query!(
        r#"SELECT d.seq, event_id, type AS event_type, status, attempts AS "attempts: Json<Vec<DeliveryAttempt>>",
            next_attempt_at, d.created_at
        FROM webhook_deliveries d JOIN account_events e ON e.id = event_id
        WHERE webhook_id = $1 AND d.seq < $2 ORDER BY d.seq DESC LIMIT $3"#,
        webhook.as_str(),
        window.before,
        window.rows_to_fetch()
    )
    .map(|row| Delivery {
        seq: row.seq,
        event_id: row.event_id,
        event_type: row.event_type,
        status: row.status,
        attempts: row.attempts.0,
        next_attempt_at: row.next_attempt_at,
        created_at: row.created_at,
    });
    Ok(window.page(query.fetch_all(pool).await?, |delivery| delivery.seq))
}
