//! Tokens, Projects, limits, usage and credit.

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
    /// By default, the token expires when the token that creates it does, or never. It cannot expire later.
    #[schema(minimum = 1, maximum = 315_360_000)]
    pub expires_in_seconds: Option<i64>,
}

/// Ten years.
pub const TOKEN_LIFETIME_LIMIT_SECONDS: i64 = 315_360_000;

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Token {
    pub id: TokenId,
    pub name: String,
    pub project_id: Option<ProjectId>,
    pub app_id: Option<AppId>,
    pub operator: bool,
    pub created_at: DateTime<Utc>,
    /// The token that created this token. Null if an operator's command did.
    pub created_by: Option<TokenId>,
    pub expires_at: Option<DateTime<Utc>>,
    /// Up to a minute before the last request with this token.
    pub last_used_at: Option<DateTime<Utc>>,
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
    pub price_per_cpu_hour: Option<f64>,
    #[serde(rename = "pricePerMemoryGiBHour")]
    pub price_per_memory_gib_hour: Option<f64>,
    /// Whether the prices also apply to Apps and their deployments.
    pub apps_metered: bool,
}

string_enum! {
    /// What one row of totals covers, within one account.
    UsageGrouping { Account, Project, Kind, Day }
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct UsageTotal {
    /// The sort key that pagination cursors are made from. Not serialized.
    #[serde(skip)]
    pub seq: i64,
    pub account_id: AccountId,
    pub account_name: String,
    /// With `groupBy`: the Project's id, the kind (`environment`, `app` or `build`), or the day in UTC. Null for
    /// the usage outside any Project.
    pub group: Option<String>,
    pub running_seconds: f64,
    /// The running time, multiplied by each sandbox's CPUs.
    pub cpu_seconds: f64,
    /// The running time, multiplied by each sandbox's memory.
    #[serde(rename = "memoryGiBSeconds")]
    pub memory_gib_seconds: f64,
    pub stored_byte_hours: f64,
    pub cost: f64,
}

/// A limit that is null is not set.
#[derive(Debug, Clone, Copy, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Limits {
    pub sandboxes: Option<i32>,
    #[serde(rename = "memoryMiB")]
    pub memory_mib: Option<i64>,
    pub cpus: Option<i32>,
    pub stored_bytes: Option<i64>,
    pub requests_per_second: Option<i32>,
}

/// What an account has that counts against its limits.
#[derive(Debug, Clone, Copy, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Holdings {
    pub sandboxes: i64,
    #[serde(rename = "memoryMiB")]
    pub memory_mib: i64,
    pub cpus: i64,
    pub stored_bytes: i64,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize, ToSchema)]
pub struct LimitsReport {
    pub limits: Limits,
    pub used: Holdings,
}
