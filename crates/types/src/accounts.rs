//! Tokens, Projects, usage and credit.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::id::{AccountId, AppId, ProjectId, TokenId};

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Me {
    pub account_id: AccountId,
    pub account_name: String,
    pub token_id: TokenId,
    pub token_name: String,
    pub operator: bool,
    /// The Project that the token is limited to, if any.
    pub project_id: Option<ProjectId>,
    pub app_id: Option<AppId>,
}

/// A token to create. Without `projectId` or `appId`, the token covers the whole account.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct NewToken {
    #[schema(min_length = 1, max_length = 100)]
    pub name: String,
    pub project_id: Option<ProjectId>,
    pub app_id: Option<AppId>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Token {
    pub id: TokenId,
    pub name: String,
    pub project_id: Option<ProjectId>,
    pub app_id: Option<AppId>,
    pub operator: bool,
    pub created_at: DateTime<Utc>,
    /// The token's value. Returned only by the request that created the token, and not by a retry.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub token: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Project {
    pub id: ProjectId,
    /// The sort key that pagination cursors are made from. Not serialized.
    #[serde(skip)]
    pub seq: i64,
    pub name: String,
    pub created_at: DateTime<Utc>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ProjectName {
    #[schema(min_length = 1, max_length = 100)]
    pub name: String,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Usage {
    /// The sort key that pagination cursors are made from. Not serialized.
    #[serde(skip)]
    pub seq: i64,
    /// The start of the hour in which this usage was recorded.
    pub hour: DateTime<Utc>,
    /// The seconds that the Environment was running. Paused time does not count.
    pub running_seconds: f64,
    /// The bytes that the Environment had in the store when usage was last recorded in this hour.
    pub stored_bytes: i64,
    pub stored_byte_hours: f64,
    pub cost: f64,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Balance {
    /// Whether the operator has set prices. Without prices, nothing is charged, and no request is refused for
    /// lack of credit.
    pub metered: bool,
    /// The credit granted, minus all costs.
    pub balance: f64,
    pub price_per_running_hour: Option<f64>,
    #[serde(rename = "pricePerGiBMonth")]
    pub price_per_gib_month: Option<f64>,
}
