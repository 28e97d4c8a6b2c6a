//! Sends events to webhooks, signed by the Standard Webhooks scheme.

use std::time::{Duration, Instant};

use anyhow::Result;
use aws_lc_rs::hmac;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use berm_core::accounts::deliveries::{self, DueDelivery};
use berm_core::engine::account_events::{DELIVERY_QUEUE, DeliveryTask};
use berm_types::webhooks::DeliveryAttempt;
use chrono::Utc;
use serde_json::Value;
use tokio::time::timeout;

use crate::state::Api;
use crate::task_queue::Queue;

const ANSWER_LIMIT: Duration = Duration::from_secs(15);

pub const QUEUE: Queue = Queue {
    name: DELIVERY_QUEUE,
    handler: |api, payload| Box::pin(handle(api, payload)),
    wakeup: |api| &api.delivery_ended,
};

async fn handle(api: Api, payload: Value) -> Result<()> {
    let task: DeliveryTask = serde_json::from_value(payload)?;
    let due = {
        let _connection = api.webhook_slots.database().await?;
        deliveries::load(&api.pool, &api.key, &task).await?
    };
    let Some(due) = due else { return Ok(()) };
    let attempt = match api.webhook_slots.receiver(&due.webhook).await {
        Some(_slot) => Some(attempt(&api, &due).await),
        None => None,
    };
    let _connection = api.webhook_slots.database().await?;
    let shortest_pause = Duration::from_secs(api.settings.webhook_retry_seconds);
    deliveries::end_round(&api.pool, &task, attempt.as_ref(), shortest_pause).await?;
    // More may be due than one poll has taken.
    api.delivery_ended.notify_one();
    Ok(())
}

async fn attempt(api: &Api, due: &DueDelivery) -> DeliveryAttempt {
    let started_at = Utc::now();
    let began = Instant::now();
    let posting = async {
        let id = due.event.id.as_str();
        let timestamp = started_at.timestamp().to_string();
        let body = serde_json::to_string(&due.event)?;
        let signature = sign(&due.signing_key, id, &timestamp, &body);
        let headers = [
            ("content-type", "application/json"),
            ("webhook-id", id),
            ("webhook-timestamp", &timestamp),
            ("webhook-signature", &signature),
        ];
        api.webhook_client.post(&due.url.parse()?, &headers, body).await
    };
    let too_slow = |_| Err(anyhow::anyhow!("no answer within {} s", ANSWER_LIMIT.as_secs()));
    let answer = timeout(ANSWER_LIMIT, posting).await.unwrap_or_else(too_slow);
    let attempt = DeliveryAttempt {
        started_at,
        duration_ms: began.elapsed().as_millis() as u64,
        http_status: answer.as_ref().ok().copied(),
        error: answer.err().map(|error| error.to_string().replace('\0', "")),
    };
    let outcome = if attempt.has_succeeded() { "delivered" } else { "failed" };
    metrics::counter!("berm_webhook_attempts_total", "outcome" => outcome).increment(1);
    attempt
}

fn sign(key: &[u8], id: &str, timestamp: &str, body: &str) -> String {
    let tag =
        hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), format!("{id}.{timestamp}.{body}").as_bytes());
    format!("v1,{}", BASE64_STANDARD.encode(tag))
}
