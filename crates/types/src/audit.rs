//! The record of who changed what.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::id::{JobId, TokenId};

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct AuditEntry {
    /// The sort key that pagination cursors are made from. Not serialized.
    #[serde(skip)]
    pub seq: i64,
    /// Null for a command that an operator ran against the database.
    pub token_id: Option<TokenId>,
    pub token_name: Option<String>,
    /// The request's method and path, or the operator's command.
    pub action: String,
    /// The resource that the request's path names.
    pub target_id: Option<String>,
    /// The resource that the request made or changed, if that is not the target.
    pub resource_id: Option<String>,
    pub job_id: Option<JobId>,
    pub created_at: DateTime<Utc>,
}
