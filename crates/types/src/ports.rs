//! Links to the ports of an Environment.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct NewPortLink {
    /// How long the link can be opened.
    #[schema(minimum = 1, maximum = 604_800, default = 300)]
    pub expires_in_seconds: Option<i64>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct PortLink {
    /// Opening this URL sets a cookie, which gives the browser access to the port for 24 hours.
    pub url: String,
    pub expires_at: DateTime<Utc>,
}
