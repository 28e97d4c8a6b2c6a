//! Builds, which make images from Dockerfiles and from E2B's templates.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::environments::WantedResources;
use crate::failure::Failure;
use crate::id::{BuildId, JobId};
use crate::images::ImageName;
use crate::sandboxes::Resources;

string_enum! {
    BuildStatus {
        /// The build of an E2B template, before its SDK has sent the steps.
        Waiting,
        Queued,
        Running,
        Succeeded,
        Failed,
        Cancelled,
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Build {
    pub id: BuildId,
    /// The name that the image gets if the build succeeds.
    pub name: ImageName,
    pub status: BuildStatus,
    pub job_id: Option<JobId>,
    pub resources: Resources,
    /// Names the step that failed. `detail` has the last lines of that step's output.
    pub error: Option<Failure>,
    pub created_at: DateTime<Utc>,
    pub started_at: Option<DateTime<Utc>>,
    pub finished_at: Option<DateTime<Utc>>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct NewBuild {
    pub name: ImageName,
    /// The text of the Dockerfile, up to 1 MiB.
    #[schema(min_length = 1)]
    pub dockerfile: String,
    /// The SHA-256 of an uploaded build context. Without it, `COPY` has no files to copy.
    pub context: Option<String>,
    /// The values of the Dockerfile's `ARG`s.
    pub build_args: Option<BTreeMap<String, String>>,
    /// The stage to build. The default is the last stage.
    pub target: Option<String>,
    /// Run every step, even if it is cached.
    pub no_cache: Option<bool>,
    /// The size of the sandbox that the steps run in. Sandboxes from the image keep its `diskMiB`.
    pub resources: Option<WantedResources>,
    /// How to reach the registries that `FROM` and `COPY --from` name.
    #[schema(max_items = 20)]
    pub registries: Option<Vec<Registry>>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Registry {
    /// The registry's host, with its port if the image's reference has one.
    pub host: String,
    pub username: Option<String>,
    /// berm stores the password encrypted, and erases it when the build ends. No step can read it.
    #[schema(write_only)]
    pub password: Option<String>,
    /// Use HTTP without TLS.
    pub plain_http: Option<bool>,
}

/// An uploaded archive of the files that a build can copy.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct BuildContext {
    pub sha256: String,
    pub bytes: i64,
}
