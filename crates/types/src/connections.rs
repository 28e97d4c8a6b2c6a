//! An Environment's egress credentials and MCP servers.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct EgressCredential {
    pub domains: Vec<String>,
    pub enabled: bool,
}

/// An MCP server, which has either a `command` with `args`, or a `url`.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct McpServer {
    pub command: Option<String>,
    pub args: Vec<String>,
    pub url: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Connection<S> {
    pub id: String,
    /// The sort key that pagination cursors are made from. Not serialized.
    #[serde(skip)]
    pub seq: i64,
    pub name: String,
    #[serde(flatten)]
    pub settings: S,
    /// The names of the connection's headers or credentials. Their values are never returned.
    pub secret_names: Vec<String>,
    pub created_at: DateTime<Utc>,
}

/// The fields of an egress credential. To create a credential, give every field; only `enabled` is optional.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct EgressCredentialForm {
    pub name: Option<String>,
    /// Exact domain names, or wildcards such as `*.example.com`.
    pub domains: Option<Vec<String>>,
    #[schema(write_only)]
    pub headers: Option<BTreeMap<String, String>>,
    #[schema(default = true)]
    pub enabled: Option<bool>,
}

/// The fields of an MCP server. To create a server, give a `name`, and either a `command` or a `url`.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct McpServerForm {
    pub name: Option<String>,
    pub command: Option<String>,
    pub args: Option<Vec<String>>,
    pub url: Option<String>,
    /// Environment variables for a `command`, or HTTP headers for a `url`.
    #[schema(write_only)]
    pub credentials: Option<BTreeMap<String, String>>,
}
