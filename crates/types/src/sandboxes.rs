//! The sandbox fields that Apps and Environments share.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::failure::Code;

string_enum! {
    /// Whether a sandbox is a MicroVM or a container. The isolation is fixed when the sandbox is created, and
    /// forks inherit it. A sandbox runs only on workers with the same isolation.
    Isolation { Microvm, Container }
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Resources {
    pub cpus: i32,
    #[serde(rename = "memoryMiB")]
    pub memory_mib: i32,
    /// The disk space that the sandbox can write, not counting its image.
    #[serde(rename = "diskMiB")]
    pub disk_mib: i32,
}

/// Why the sandbox's last start failed.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct SandboxError {
    pub code: Code,
    pub message: String,
    pub at: DateTime<Utc>,
    /// Before this time, only an explicit start or an async request tries to start the sandbox again.
    pub retry_at: DateTime<Utc>,
}

json_column!(SandboxError);
