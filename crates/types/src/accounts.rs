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
    /// What the token is confined to, if anything.
    pub project_id: Option<ProjectId>,
    pub app_id: Option<AppId>,
}

/// With neither id, the token is for the whole account.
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
    /// Only in the answer to the request that made it, and not to a retry of that.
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
    /// The start of the hour in which it was entered.
    pub hour: DateTime<Utc>,
    /// Time with a guest that was not paused.
    pub running_seconds: f64,
    /// At the last entry of the hour.
    pub stored_bytes: i64,
    pub stored_byte_hours: f64,
    pub cost: f64,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Balance {
    /// Whether the operator has set prices. If not, nothing is charged or refused.
    pub metered: bool,
    /// The credit granted, less all costs.
    pub balance: f64,
    pub price_per_running_hour: Option<f64>,
    #[serde(rename = "pricePerGiBMonth")]
    pub price_per_gib_month: Option<f64>,
}
