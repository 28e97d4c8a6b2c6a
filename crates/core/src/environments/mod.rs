//! Environments: root filesystems that take Runs, and can be forked and rolled back.

pub mod address_rules;
pub mod connections;
pub mod e2b;
pub mod forks;
pub mod lifetime;
pub mod memory_checkpoints;
pub mod network_rules;
pub mod ports;
pub mod presets;
pub mod processes;
mod reading;
pub mod repositories;
pub mod rollbacks;
pub mod runs;
pub mod sessions;

use anyhow::{Result, bail, ensure};
use berm_types::environments::{Checkout, ForkedFrom, Harness, Labels, NetworkPolicy, Variables};
use berm_types::failure::{Code, Failure};
use berm_types::id::{CheckpointId, SandboxId};
use berm_types::images::ImageConfig;
use sqlx::PgConnection;
use sqlx::types::Json;

use self::address_rules::AddressRules;
pub use self::reading::{Filter, get, list};
use crate::engine::sandboxes::{self, Sandbox};

/// An Environment's own settings, apart from its sandbox's spec. Forks inherit all of them.
#[derive(Debug, Clone, Default)]
pub struct Setup {
    pub network_policy: NetworkPolicy,
    pub address_rules: AddressRules,
    pub harness: Option<Harness>,
    pub repository: Option<Checkout>,
    pub defaults: Defaults,
    /// As it was when the Environment was created.
    pub image_config: ImageConfig,
}

impl Setup {
    /// The user who must be given the workspace when the Environment is initialized. A workspace that is the
    /// image's `WORKDIR` already has the owners that the image's user needs.
    pub fn new_workspace_owner(&self, sandbox: &Sandbox) -> Option<&str> {
        let is_as_in_image = sandbox.spec.workspace.is_some() && self.defaults.user == self.image_config.user;
        self.defaults.user.as_deref().filter(|_| !is_as_in_image)
    }
}

/// What an Environment's Runs, processes and terminals get unless they name their own.
#[derive(Debug, Clone, Default)]
pub struct Defaults {
    pub env: Variables,
    /// `None` is root.
    pub user: Option<String>,
}

impl Defaults {
    /// Replaces the defaults for which a request has its own values.
    pub fn overridden_by(mut self, env: Variables, user: Option<String>) -> Self {
        self.env.extend(env);
        Self { env: self.env, user: user.or(self.user) }
    }
}

/// Adds the Environment that owns a new sandbox.
pub async fn create(
    db: &mut PgConnection,
    sandbox: &Sandbox,
    name: &str,
    labels: &Labels,
    setup: &Setup,
    forked_from: Option<&ForkedFrom>,
) -> Result<()> {
    sqlx::query!(
        "INSERT INTO environments (id, account_id, sandbox_id, name, labels, forked_from, network_policy, harness,
            repository, env, default_user, address_rules, image_config)
        VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13)",
        sandbox.owner_id,
        sandbox.account_id.as_str(),
        sandbox.id.as_str(),
        name,
        Json(labels) as _,
        forked_from as _,
        setup.network_policy as _,
        setup.harness as _,
        setup.repository as _,
        Json(&setup.defaults.env) as _,
        setup.defaults.user,
        Json(&setup.address_rules) as _,
        setup.image_config as _
    )
    .execute(db)
    .await?;
    Ok(())
}

/// Whether the initial checkpoint will differ from the image.
pub(crate) async fn needs_guest_to_initialize(db: &mut PgConnection, sandbox: &Sandbox) -> Result<bool> {
    let setup = setup(db, sandbox).await?;
    let is_e2b_sandbox = e2b::is_e2b_sandbox(&sandboxes::reread(db, &sandbox.id).await?);
    Ok(is_e2b_sandbox || setup.repository.is_some() || setup.new_workspace_owner(sandbox).is_some())
}

pub(crate) async fn finish_initialization(
    db: &mut PgConnection,
    sandbox: &Sandbox,
    initial: &CheckpointId,
) -> Result<()> {
    sqlx::query!(
        "UPDATE environments SET initial_checkpoint_id = $2, repository_login = NULL WHERE sandbox_id = $1",
        sandbox.id.as_str(),
        initial.as_str()
    )
    .execute(db)
    .await?;
    Ok(())
}

/// Returns the failure that all other jobs of the Environment get from now on.
pub(crate) async fn fail_initialization(
    db: &mut PgConnection,
    sandbox: &SandboxId,
    cause: &str,
) -> Result<Failure> {
    sqlx::query!(
        "UPDATE environments SET initial_error = $2, repository_login = NULL WHERE sandbox_id = $1",
        sandbox.as_str(),
        cause
    )
    .execute(db)
    .await?;
    Ok(not_initialized(cause))
}

/// Refuses work for an Environment whose initialization failed.
pub async fn require_usable(db: &mut PgConnection, sandbox: &Sandbox) -> Result<()> {
    let query = sqlx::query_scalar!(
        "SELECT initial_error FROM environments WHERE sandbox_id = $1",
        sandbox.id.as_str()
    );
    match query.fetch_optional(db).await?.flatten() {
        Some(cause) => bail!(not_initialized(&cause)),
        None => Ok(()),
    }
}

fn not_initialized(cause: &str) -> Failure {
    Failure::new(Code::EnvironmentFailed, format!("The Environment was not initialized: {cause}"))
}

pub async fn setup(db: &mut PgConnection, sandbox: &Sandbox) -> Result<Setup> {
    let query = sqlx::query!(
        "SELECT network_policy, address_rules, harness, repository, env, default_user, image_config FROM environments
        WHERE sandbox_id = $1",
        sandbox.id.as_str()
    );
    let row = query.fetch_one(db).await?;
    Ok(Setup {
        network_policy: row.network_policy,
        address_rules: row.address_rules.0,
        harness: row.harness,
        repository: row.repository,
        defaults: Defaults { env: row.env.0, user: row.default_user },
        image_config: row.image_config,
    })
}

/// `None` leaves a setting as it is.
#[derive(Default)]
pub struct Changes<'a> {
    pub name: Option<&'a str>,
    /// `Some(None)` removes the harness.
    pub harness: Option<Option<&'a Harness>>,
    pub env: Option<Variables>,
    /// `Some(None)` goes back to root.
    pub user: Option<Option<&'a str>>,
}

pub async fn change(db: &mut PgConnection, sandbox: &Sandbox, changes: Changes<'_>) -> Result<()> {
    sqlx::query!(
        "UPDATE environments SET name = coalesce($2, name), harness = CASE WHEN $3 THEN $4 ELSE harness END,
            env = coalesce($5, env), default_user = CASE WHEN $6 THEN $7 ELSE default_user END
        WHERE sandbox_id = $1",
        sandbox.id.as_str(),
        changes.name,
        changes.harness.is_some(),
        changes.harness.flatten() as _,
        changes.env.map(Json) as _,
        changes.user.is_some(),
        changes.user.flatten()
    )
    .execute(db)
    .await?;
    Ok(())
}

/// The caller must tell the sandbox's worker.
pub async fn replace_network_policy(
    db: &mut PgConnection,
    sandbox: &Sandbox,
    policy: &NetworkPolicy,
    address_rules: &AddressRules,
) -> Result<()> {
    sqlx::query!(
        "UPDATE environments SET network_policy = $2, address_rules = $3 WHERE sandbox_id = $1",
        sandbox.id.as_str(),
        policy as _,
        Json(address_rules) as _
    )
    .execute(db)
    .await?;
    Ok(())
}

pub async fn replace_labels(
    db: &mut PgConnection,
    sandbox: &Sandbox,
    labels: &Labels,
    revision: i64,
) -> Result<()> {
    let updated = sqlx::query!(
        "UPDATE environments SET labels = $2, labels_revision = labels_revision + 1
        WHERE sandbox_id = $1 AND labels_revision = $3::bigint",
        sandbox.id.as_str(),
        Json(labels) as _,
        revision
    )
    .execute(db)
    .await?;
    let message = format!("The labels are not at revision {revision}. Read them again.");
    ensure!(updated.rows_affected() == 1, Failure::new(Code::RevisionConflict, message));
    Ok(())
}

/// Also deletes its processes, Sessions and connections.
pub(crate) async fn delete(db: &mut PgConnection, sandbox: &Sandbox) -> Result<()> {
    network_rules::Rules::notify_borrowers(db, sandbox).await?;
    sqlx::query!("DELETE FROM environments WHERE sandbox_id = $1", sandbox.id.as_str()).execute(db).await?;
    Ok(())
}
