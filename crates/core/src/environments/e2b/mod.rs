//! E2B sandboxes. Each is an Environment with a few more settings: metadata, a deadline, and who may reach its
//! ports. Its E2B id is the id in the host names of its ports.

pub mod deadlines;
pub mod grants;
mod reading;
pub mod snapshots;

use std::collections::BTreeMap;

use anyhow::Result;
use berm_types::environments::Variables;
use berm_types::id::{EnvironmentId, JobId};
use berm_types::images::ImageConfig;
use berm_types::string_enum;
use serde::{Deserialize, Serialize};
use sqlx::PgConnection;
use sqlx::types::Json;

use self::deadlines::Timeout;
pub use self::reading::{E2bSandbox, Filter, find, find_in_any_account, list, made_by};
use super::{Defaults, Setup};
use crate::db::root_key::{RootKey, SecretValues};
use crate::engine::sandboxes::{self, RequestedState, Sandbox};

/// The user that processes run as by default. The sandbox's first job adds this user.
pub const DEFAULT_USER: &str = "user";

pub type Metadata = BTreeMap<String, String>;
/// The headers to add to HTTPS requests, by domain or wildcard.
pub type HeaderRules = BTreeMap<String, SecretValues>;

string_enum! {
    /// What happens to a running sandbox at its deadline.
    OnTimeout {
        Kill,
        Pause,
        /// A pause that keeps only the files.
        Stop,
    }
}

/// What a client chooses for a new sandbox, beyond an Environment's own settings.
pub struct Settings {
    pub template_id: String,
    pub metadata: Metadata,
    pub env: Variables,
    pub header_rules: HeaderRules,
    pub timeout: Timeout,
    pub on_timeout: OnTimeout,
    /// Whether a call or a visitor resumes the paused sandbox.
    pub auto_resume: bool,
    /// How long the sandbox may stay paused before it is deleted. `None` is for ever.
    pub retention_seconds: Option<i64>,
    /// Whether the sandbox's ports are open to visitors without a token.
    pub is_public: bool,
    /// The `Host` that the sandbox's servers see, in which `${PORT}` stands for the port.
    pub host_mask: Option<String>,
}

/// What a fork of an E2B sandbox is to become. Jobs store this enum as JSON.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ForkPurpose {
    /// A sandbox with its source's settings. Each of the `siblings` becomes another, with the same files.
    Sandbox {
        siblings: Vec<EnvironmentId>,
        timeout: Timeout,
    },
    Snapshot {
        name: Option<String>,
    },
}

/// The settings of the Environment behind a new E2B sandbox.
pub fn setup(image_config: &ImageConfig) -> Setup {
    let user = image_config.user.clone().unwrap_or(DEFAULT_USER.into());
    Setup {
        defaults: Defaults { env: Variables::new(), user: Some(user) },
        image_config: image_config.clone(),
        ..Setup::default()
    }
}

/// Makes a new Environment into an E2B sandbox. `job` is the job that starts it.
pub async fn create(
    db: &mut PgConnection,
    key: &RootKey,
    sandbox: &Sandbox,
    job: &JobId,
    settings: &Settings,
) -> Result<()> {
    let account = sandbox.account_id.as_str();
    sqlx::query!(
        "INSERT INTO e2b_sandboxes (environment_id, job_id, template_id, metadata, on_timeout, auto_resume, is_public,
            host_mask, sealed_env, sealed_headers, retention_seconds, timeout_seconds, ends_at)
        VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, now() + interval '1 s' * $13)",
        sandbox.owner_id,
        job.as_str(),
        settings.template_id,
        Json(&settings.metadata) as _,
        settings.on_timeout.as_str(),
        settings.auto_resume,
        settings.is_public,
        settings.host_mask,
        key.seal(account, &settings.env)?,
        key.seal(account, &settings.header_rules)?,
        settings.retention_seconds,
        settings.timeout.seconds,
        settings.timeout.seconds_with_start()
    )
    .execute(&mut *db)
    .await?;
    name_and_keep_awake(db, sandbox).await
}

/// Makes a new fork into an E2B sandbox with its source's settings.
pub(crate) async fn inherit(
    db: &mut PgConnection,
    source: &Sandbox,
    child: &Sandbox,
    job: &JobId,
    timeout: Timeout,
) -> Result<()> {
    sqlx::query!(
        "INSERT INTO e2b_sandboxes (environment_id, job_id, template_id, metadata, on_timeout, auto_resume, is_public,
            host_mask, sealed_env, sealed_headers, retention_seconds, timeout_seconds, ends_at)
        SELECT $2, $3, template_id, metadata, on_timeout, auto_resume, is_public,
            host_mask, sealed_env, sealed_headers, retention_seconds, $4, now() + interval '1 s' * $5
        FROM e2b_sandboxes WHERE environment_id = $1",
        source.owner_id,
        child.owner_id,
        job.as_str(),
        timeout.seconds,
        timeout.seconds_with_start()
    )
    .execute(&mut *db)
    .await?;
    name_and_keep_awake(db, child).await
}

/// The Environment gets the E2B id as its name, so that the client finds it by that id.
async fn name_and_keep_awake(db: &mut PgConnection, sandbox: &Sandbox) -> Result<()> {
    sqlx::query!("UPDATE environments SET name = host_id WHERE id = $1", sandbox.owner_id)
        .execute(&mut *db)
        .await?;
    sandboxes::set_requested_state(db, sandbox, RequestedState::Awake).await
}

/// The job that first runs the start command of the sandbox's image, if the image has one. That is the spawn job
/// from the transaction that created the sandbox.
pub async fn start_command_job(db: &mut PgConnection, sandbox: &E2bSandbox) -> Result<Option<JobId>> {
    let query = sqlx::query_scalar!(
        "SELECT id FROM jobs
        WHERE sandbox_id = $1 AND kind = 'spawn' AND created_at = (SELECT min(created_at) FROM jobs WHERE sandbox_id = $1)",
        sandbox.sandbox_id.as_str()
    );
    Ok(query.fetch_optional(db).await?)
}

/// Only E2B sandboxes have a requested state.
pub fn is_e2b_sandbox(sandbox: &Sandbox) -> bool {
    sandbox.requested_state.is_some()
}

/// The variables of every process that E2B's SDKs start in the sandbox.
pub async fn variables(db: &mut PgConnection, key: &RootKey, sandbox: &Sandbox) -> Result<Variables> {
    let query = sqlx::query!(
        "SELECT host_id, template_id, sealed_env FROM e2b_sandboxes JOIN environments e ON e.id = environment_id
        WHERE environment_id = $1",
        sandbox.owner_id
    );
    let row = query.fetch_one(db).await?;
    let mut variables = Variables::from([
        ("E2B_SANDBOX".into(), "true".into()),
        ("E2B_SANDBOX_ID".into(), row.host_id),
        ("E2B_TEMPLATE_ID".into(), row.template_id),
    ]);
    variables.extend(key.unseal::<Variables>(sandbox.account_id.as_str(), &row.sealed_env)?);
    Ok(variables)
}

/// Empty for any other Environment.
pub(crate) async fn header_rules(
    db: &mut PgConnection,
    key: &RootKey,
    sandbox: &Sandbox,
) -> Result<HeaderRules> {
    if !is_e2b_sandbox(sandbox) {
        return Ok(HeaderRules::new());
    }
    let query = sqlx::query_scalar!(
        "SELECT sealed_headers FROM e2b_sandboxes WHERE environment_id = $1",
        sandbox.owner_id
    );
    key.unseal(sandbox.account_id.as_str(), &query.fetch_one(db).await?)
}

/// The caller must tell the sandbox's worker.
pub async fn replace_header_rules(
    db: &mut PgConnection,
    key: &RootKey,
    sandbox: &Sandbox,
    rules: &HeaderRules,
) -> Result<()> {
    sqlx::query!(
        "UPDATE e2b_sandboxes SET sealed_headers = $2 WHERE environment_id = $1",
        sandbox.owner_id,
        key.seal(sandbox.account_id.as_str(), rules)?
    )
    .execute(db)
    .await?;
    Ok(())
}
