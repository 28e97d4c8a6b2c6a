//! Apps and their commands, commits, Secrets, servers and deployments. Their fields are in snake_case.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::failure::Failure;
use crate::id::{AppId, CommandId, CommitId, DeploymentId};
use crate::runs::ExecStatus;
use crate::sandboxes::SandboxError;

string_enum! {
    /// The state of an App's sandbox. An App's sandbox never pauses.
    SandboxStatus { Stopped, Starting, Running, Stopping, Failed }
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct App {
    pub id: AppId,
    /// The sort key that pagination cursors are made from. Not serialized.
    #[serde(skip)]
    pub seq: i64,
    pub name: String,
    pub slug: String,
    /// The App's production URL.
    pub url: String,
    pub template: String,
    // Stored job outcomes may lack this field.
    #[serde(default = "default_image")]
    #[schema(required = true)]
    pub image: String,
    pub sandbox_status: SandboxStatus,
    pub sandbox_error: Option<SandboxError>,
    /// The live deployment.
    pub production: Option<Deployment>,
    pub created_at: DateTime<Utc>,
    pub updated_at: DateTime<Utc>,
}

fn default_image() -> String {
    crate::images::ImageName::DEFAULT.into()
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewApp {
    #[schema(min_length = 1, max_length = 100)]
    pub name: String,
    /// The App's part of its host name. By default, berm derives an unused slug from the name.
    pub slug: Option<String>,
    #[schema(default = "web")]
    pub template_id: Option<String>,
    /// The name of the image that the App and its deployments run on. The image must have Bash and Git.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(default = "default")]
    pub image: Option<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct AppChanges {
    #[schema(min_length = 1, max_length = 100)]
    pub name: Option<String>,
    pub slug: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Template {
    /// Pass this id as `template_id` when you create an App.
    pub id: String,
    /// The sort key that pagination cursors are made from. Not serialized.
    #[serde(skip)]
    pub seq: i64,
    pub description: String,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewCommand {
    /// A Bash script, which runs in `/app` as the user `editor`.
    #[schema(min_length = 1, max_length = 8192)]
    pub command: String,
    #[schema(minimum = 1, maximum = 120, default = 60)]
    pub timeout_seconds: Option<i64>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Command {
    pub id: CommandId,
    pub app_id: AppId,
    pub status: ExecStatus,
    /// Null unless the status is `completed`. If signal N ended the command, the exit code is 128 + N.
    pub exit_code: Option<i32>,
    /// The first 64 KiB of standard output and error.
    pub output: String,
    pub truncated: bool,
    /// Why the command was ended, if a limit or a fault ended it.
    pub error: Option<Failure>,
    pub started_at: Option<DateTime<Utc>>,
    pub finished_at: DateTime<Utc>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Commit {
    pub id: CommitId,
    /// The sort key that pagination cursors are made from. Not serialized.
    #[serde(skip)]
    pub seq: i64,
    pub app_id: AppId,
    pub commit_sha: String,
    pub message: String,
    /// The id of the token that requested the commit, or `system` for berm's own commits.
    pub created_by: String,
    pub created_at: DateTime<Utc>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewCommit {
    /// The commit message, which must be a single line.
    #[schema(min_length = 1, max_length = 240)]
    pub message: String,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Restore {
    pub commit_id: String,
}

string_enum! {
    GitMode { Status, Diff, Stat, History }
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct GitOutput {
    /// The first 1 MiB of what Git printed.
    pub output: String,
    pub truncated: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Secret {
    pub name: String,
    /// The sort key that pagination cursors are made from. Not serialized.
    #[serde(skip)]
    pub seq: i64,
    pub created_at: DateTime<Utc>,
    pub updated_at: DateTime<Utc>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SecretValue {
    /// The Secret's value, from 1 byte to 64 KiB.
    #[schema(write_only, min_length = 1)]
    pub value: String,
}

string_enum! { Stage { Preview, Production } }

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct LogLine {
    /// The sort key that pagination cursors are made from. Not serialized.
    #[serde(skip)]
    pub seq: i64,
    pub source: Stage,
    pub deployment_id: Option<DeploymentId>,
    pub text: String,
    pub created_at: DateTime<Utc>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewPreview {
    /// Restart the dev server if it is already running.
    pub restart: Option<bool>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Preview {
    /// A link to the preview. A browser that opens the link before it expires has access for a day.
    pub url: String,
    pub expires_at: DateTime<Utc>,
}

string_enum! { DeploymentStatus { Building, Live, Failed, Superseded, Unpublished } }

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Deployment {
    pub id: DeploymentId,
    /// The sort key that pagination cursors are made from. Not serialized.
    #[serde(skip)]
    pub seq: i64,
    pub app_id: AppId,
    /// The deployed commit. Null while the deployment is waiting to commit the App's changes.
    pub commit_id: Option<CommitId>,
    pub commit_sha: Option<String>,
    pub status: DeploymentStatus,
    pub error: Option<Failure>,
    pub published_at: Option<DateTime<Utc>>,
    pub created_at: DateTime<Utc>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewDeployment {
    /// The commit to deploy. By default, berm commits all changes and deploys the new commit.
    pub commit_id: Option<String>,
}

json_column!(Deployment);
