//! Environments, their settings and their forks.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Deserializer, Serialize};
use utoipa::ToSchema;

use crate::checkpoints::CheckpointStatus;
use crate::failure::Failure;
use crate::id::{CheckpointId, EnvironmentId, ProjectId, WorkerId};
use crate::sandboxes::{Isolation, Resources};

pub const DEFAULT_WORKSPACE: &str = "/workspace";

pub type Labels = BTreeMap<String, String>;
/// Environment variables, by name.
pub type Variables = BTreeMap<String, String>;

string_enum! {
    EnvironmentStatus { Ready, Updating, Error }
}

string_enum! {
    RuntimeState { Stopped, Starting, Running, Paused }
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Environment {
    pub id: EnvironmentId,
    pub name: String,
    pub status: EnvironmentStatus,
    pub platform: Platform,
    /// What was cloned into the workspace. Null without a repository.
    pub repository: Option<Checkout>,
    #[schema(value_type = BTreeMap<String, String>)]
    pub labels: Labels,
    pub labels_revision: i32,
    pub network_policy: NetworkPolicy,
    pub project_id: Option<ProjectId>,
    pub harness: Option<Harness>,
    /// The variables that every Run, process and terminal gets.
    // Stored job outcomes may lack this field.
    #[serde(default)]
    #[schema(value_type = BTreeMap<String, String>, required = true)]
    pub env: Variables,
    /// The default user of Runs, processes and terminals. Null means root.
    pub user: Option<String>,
    /// The folder that Runs start in, and that their patches cover.
    // Stored job outcomes may lack this field.
    #[serde(default = "default_workspace")]
    #[schema(required = true)]
    pub workspace: String,
    /// The lifetime that was last set.
    pub ttl_seconds: Option<i32>,
    /// When berm deletes the Environment. Null means never.
    pub expires_at: Option<DateTime<Utc>>,
    pub image: String,
    pub isolation: Isolation,
    pub resources: Resources,
    pub runtime: Runtime,
    /// The checkpoint that the Environment's files were last saved as, or rolled back to.
    pub current_snapshot_id: Option<CheckpointId>,
    /// For a fork, the source's checkpoint that the fork started from. The checkpoint may have been deleted
    /// since.
    pub parent_snapshot_id: Option<CheckpointId>,
    pub created_at: DateTime<Utc>,
}

fn default_workspace() -> String {
    DEFAULT_WORKSPACE.into()
}

// Clients may refuse a field that they do not know in this object and those inside it. Add fields to
// `Environment` instead.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Platform {
    pub initial_checkpoint_status: CheckpointStatus,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub initial_checkpoint_snapshot_id: Option<CheckpointId>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub initial_checkpoint_error: Option<String>,
    /// Increases with each Run, each rollback, each file change through the API, and each recovery that may
    /// have lost work.
    pub workspace_revision: i64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub forked_from: Option<ForkedFrom>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub repository: Option<RepositoryState>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct RepositoryState {
    pub url: String,
    #[serde(rename = "ref", skip_serializing_if = "Option::is_none")]
    pub reference: Option<String>,
    pub initialized: bool,
}

/// The coding agent that receives a Run's `prompt`. It has either a `command` or a `preset`.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Harness {
    /// The agent's command line. It gets the prompt on its standard input.
    #[schema(min_length = 1, max_length = 32_000)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub command: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub preset: Option<Preset>,
}

/// A coding agent that berm knows how to run.
#[derive(
    Debug,
    Clone,
    Copy,
    PartialEq,
    Serialize,
    Deserialize,
    ToSchema,
    strum::Display,
    strum::EnumString,
    strum::VariantNames,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Preset {
    ClaudeCode,
    Codex,
    Opencode,
}

impl Preset {
    pub const NAMES: &[&str] = <Self as strum::VariantNames>::VARIANTS;
}

/// A Git repository to clone into the workspace.
// As in `NewEnvironment`, a field must be skipped when it is `None`.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Repository {
    /// An `https` URL.
    #[schema(max_length = 2000)]
    pub url: String,
    /// A branch or a tag.
    #[serde(rename = "ref", skip_serializing_if = "Option::is_none")]
    pub reference: Option<String>,
    /// The id of the commit to check out, instead of a `ref`. With `depth`, it must have all 40 digits.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(min_length = 7, max_length = 40)]
    pub commit: Option<String>,
    /// Fetch only this many commits of history, and no other branch or tag.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(minimum = 1, maximum = 1_000_000)]
    pub depth: Option<u32>,
    /// Also clone the submodules, and theirs.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(default = false)]
    pub submodules: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(write_only)]
    pub credentials: Option<GitCredentials>,
}

/// The login for a private repository. berm sends it only to the repository's own server, never to the
/// sandbox, and erases it when the clone ends.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct GitCredentials {
    /// Most servers take any name together with an access token.
    #[schema(default = "git")]
    pub username: Option<String>,
    /// A password or an access token.
    #[schema(write_only, min_length = 1, max_length = 4096)]
    pub password: String,
}

/// The part of a repository that an Environment starts with.
// This is stored as JSON, so a new field needs a default.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Checkout {
    pub url: String,
    #[serde(rename = "ref", skip_serializing_if = "Option::is_none")]
    pub reference: Option<String>,
    /// Once the repository is cloned, the full id of the commit that was checked out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub commit: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub depth: Option<u32>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub submodules: bool,
    /// What the clone lacks: the content of files that Git LFS stores.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub notice: Option<String>,
}

impl From<&Repository> for Checkout {
    fn from(wanted: &Repository) -> Self {
        Self {
            url: wanted.url.clone(),
            reference: wanted.reference.clone(),
            commit: wanted.commit.as_deref().map(str::to_lowercase),
            depth: wanted.depth,
            submodules: wanted.submodules.unwrap_or_default(),
            notice: None,
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Runtime {
    pub state: RuntimeState,
    pub worker_id: Option<WorkerId>,
    /// How many times the guest has ended without being stopped.
    pub cold_restarts: i32,
    /// Why the sandbox's last start failed, or why the sandbox keeps crashing.
    pub error: Option<Failure>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct NetworkPolicy {
    pub mode: PolicyMode,
    /// The domains that are allowed under `block-all`, or denied under `allow-all`. `*.example.com` matches
    /// every subdomain.
    #[serde(default)]
    #[schema(max_items = 500, required = true)]
    pub domain_exceptions: Vec<String>,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "kebab-case")]
pub enum PolicyMode {
    #[default]
    AllowAll,
    BlockAll,
}

string_enum! {
    ForkMode { Current, Checkpoint }
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct ForkedFrom {
    pub environment_id: EnvironmentId,
    pub mode: ForkMode,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub snapshot_id: Option<String>,
    /// The source's workspace revision when the fork was made.
    pub revision: i64,
}

// The client can replay this request with `--key`, and the API tells a null from an absent field. So a new
// field must be skipped when it is `None`.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct NewEnvironment {
    #[schema(min_length = 1, max_length = 100)]
    pub name: String,
    /// The name of the image to start from. The Environment keeps this image, even if the name is later given
    /// to another image. With a harness `preset`, the default is the image of that name.
    #[schema(default = "default")]
    pub image: Option<String>,
    /// Take the default user from the image's `USER`, and the workspace from its `WORKDIR`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(default = false)]
    pub use_image_defaults: Option<bool>,
    pub resources: Option<WantedResources>,
    #[schema(value_type = Option<BTreeMap<String, String>>)]
    pub labels: Option<Labels>,
    /// The Project that the Environment belongs to. With a Project's token, the default is that Project.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub project_id: Option<ProjectId>,
    pub repository: Option<Repository>,
    pub network_policy: Option<NetworkPolicy>,
    pub harness: Option<Harness>,
    /// Variables for every Run, process and terminal. Forks inherit them, so they are no place for a secret.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<BTreeMap<String, String>>)]
    pub env: Option<Variables>,
    /// The default user of Runs, processes and terminals, who also gets to own `/workspace`. The image must
    /// have this user.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    /// Delete the Environment this many seconds after its creation. By default it is never deleted.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(minimum = 1, maximum = 315_360_000)]
    pub ttl_seconds: Option<i64>,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct WantedResources {
    #[schema(minimum = 1, maximum = 32, default = 1)]
    pub cpus: Option<i32>,
    #[serde(rename = "memoryMiB")]
    #[schema(minimum = 128, maximum = 262_144, default = 2048)]
    pub memory_mib: Option<i32>,
    #[serde(rename = "diskMiB")]
    #[schema(minimum = 64, maximum = 1_048_576, default = 10_240)]
    pub disk_mib: Option<i32>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct EnvironmentChanges {
    #[schema(min_length = 1, max_length = 100)]
    pub name: Option<String>,
    /// The new harness, or null to remove the harness.
    #[serde(default, deserialize_with = "deserialize_present", skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Harness>)]
    pub harness: Option<Option<Harness>>,
    /// The variables, which replace all earlier ones. Null removes them all.
    #[serde(default, deserialize_with = "deserialize_present", skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<BTreeMap<String, String>>)]
    pub env: Option<Option<Variables>>,
    /// The new default user, or null for root.
    #[serde(default, deserialize_with = "deserialize_present", skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>)]
    pub user: Option<Option<String>>,
    /// Delete the Environment this many seconds from now. With null, it is never deleted.
    #[serde(default, deserialize_with = "deserialize_present", skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<i64>, minimum = 1, maximum = 315_360_000)]
    pub ttl_seconds: Option<Option<i64>>,
}

/// Deserializes a null to `Some(None)`, so that it differs from an absent field, which is `None`.
fn deserialize_present<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    field: D,
) -> Result<Option<T>, D::Error> {
    T::deserialize(field).map(Some)
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct NewLabels {
    #[schema(value_type = BTreeMap<String, String>)]
    pub labels: Labels,
    /// The `labelsRevision` that you last read. If the revision has changed since, the response is 409
    /// `revision_conflict`.
    #[schema(minimum = 0, maximum = 2_147_483_647)]
    pub labels_revision: i64,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct NewFork {
    #[schema(min_length = 1, max_length = 100)]
    pub name: String,
    /// The source's checkpoint to fork from. By default, the fork gets the source's current files.
    #[schema(min_length = 1, max_length = 200)]
    pub snapshot_id: Option<String>,
    #[schema(value_type = Option<BTreeMap<String, String>>)]
    pub labels: Option<Labels>,
    /// Also copy the memory, so that the source's processes go on in the fork. Needs a MicroVM. False by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<bool>,
}

json_column!(ForkedFrom, Harness, NetworkPolicy, Checkout);

/// What a running Environment used at one moment.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct UsageSample {
    pub at: DateTime<Utc>,
    /// The share of all the Environment's CPUs, since the previous sample.
    pub cpu_percent: f64,
    pub memory_bytes: i64,
    pub cache_bytes: i64,
    pub disk_bytes: i64,
}
