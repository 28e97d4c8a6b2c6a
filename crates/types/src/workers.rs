//! Workers and the queue, as an operator sees them.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::id::WorkerId;
use crate::sandboxes::Isolation;

string_enum! {
    WorkerStatus { Ready, Draining, Drained, Lost }
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Worker {
    pub id: WorkerId,
    /// The sort key that pagination cursors are made from. Not serialized.
    #[serde(skip)]
    pub seq: i64,
    pub hostname: String,
    pub pid: i32,
    pub driver: String,
    pub isolation: Isolation,
    pub status: WorkerStatus,
    pub capacity: Capacity,
    pub used: Used,
    pub drain_deadline: Option<DateTime<Utc>>,
    pub heartbeat_at: DateTime<Utc>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Capacity {
    pub cpus: i32,
    #[serde(rename = "memoryMiB")]
    pub memory_mib: i32,
    /// The worker's free disk space, minus its reserve. At 0, the worker accepts no new sandbox.
    #[serde(rename = "spareDiskMiB")]
    pub spare_disk_mib: i64,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Used {
    pub sandboxes: i64,
    /// The total CPUs of the worker's guests that are not paused.
    #[serde(rename = "cpus")]
    pub used_cpus: i64,
    #[serde(rename = "memoryMiB")]
    pub used_mib: i64,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Drain {
    /// After this many seconds, running commands and Runs are killed, checkpointed and marked `interrupted`.
    /// Without a deadline, they run to their end.
    #[schema(minimum = 0, maximum = 86_400)]
    pub deadline_seconds: Option<i64>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct QueueSample {
    /// The start of the 10-second interval in which the sample was taken.
    pub at: DateTime<Utc>,
    pub running: i32,
    /// The jobs that are waiting for a worker to have room.
    pub for_worker: Waiting,
    /// The jobs that are waiting behind earlier jobs in their own sandbox.
    pub for_sandbox: Waiting,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Waiting {
    pub jobs: i32,
    /// The longest time that any of these jobs has waited so far.
    pub seconds: f64,
}

json_column!(Waiting);
