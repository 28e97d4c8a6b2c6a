//! The sandbox fields that Apps and Environments share.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::failure::Code;

string_enum! {
    /// Fixed at creation, inherited by forks and respected by placement.
    Isolation { Microvm, Container }
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Resources {
    pub cpus: i32,
    #[serde(rename = "memoryMiB")]
    pub memory_mib: i32,
    /// What the sandbox can write, beside its image.
    #[serde(rename = "diskMiB")]
    pub disk_mib: i32,
}

/// Why the last start failed.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct SandboxError {
    pub code: Code,
    pub message: String,
    pub at: DateTime<Utc>,
    /// Until then, only an explicit start or an async request tries again.
    pub retry_at: DateTime<Utc>,
}

json_column!(SandboxError);
