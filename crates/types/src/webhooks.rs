//! Webhooks, and the deliveries of events to them.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::id::{EventId, TokenId, WebhookId};

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct NewWebhook {
    /// An `https` or `http` URL.
    #[schema(min_length = 1, max_length = 2000)]
    pub url: String,
    /// The types of events to send, such as `run.finished` or `environment.*`. The default is all.
    #[schema(max_items = 100)]
    pub event_types: Option<Vec<String>>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Webhook {
    pub id: WebhookId,
    /// The sort key that pagination cursors are made from. Not serialized.
    #[serde(skip)]
    pub seq: i64,
    pub url: String,
    /// Empty if the webhook gets all events.
    pub event_types: Vec<String>,
    pub created_by: TokenId,
    pub created_at: DateTime<Utc>,
    /// The key of the signatures. Returned only by the request that created the webhook, and by its retries.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secret: Option<String>,
}

string_enum! {
    DeliveryStatus { Pending, Delivered, Failed }
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Delivery {
    /// The sort key that pagination cursors are made from. Not serialized.
    #[serde(skip)]
    pub seq: i64,
    pub event_id: EventId,
    pub event_type: String,
    pub status: DeliveryStatus,
    /// Newest first.
    pub attempts: Vec<DeliveryAttempt>,
    pub next_attempt_at: Option<DateTime<Utc>>,
    pub created_at: DateTime<Utc>,
}

/// Also stored in this form, so a new field needs a default.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct DeliveryAttempt {
    pub started_at: DateTime<Utc>,
    pub duration_ms: u64,
    /// Null if the receiver did not answer.
    pub http_status: Option<u16>,
    /// Why the receiver did not answer.
    pub error: Option<String>,
}

impl DeliveryAttempt {
    pub fn has_succeeded(&self) -> bool {
        matches!(self.http_status, Some(200..300))
    }
}
