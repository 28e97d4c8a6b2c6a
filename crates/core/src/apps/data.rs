//! Production's data folder. One deployment holds it at a time: the live one, or else the one that was
//! unpublished last. A new deployment takes the folder over before its server starts.

use anyhow::{Result, ensure};
use berm_types::failure::{Code, Failure};
use berm_types::id::{DeploymentId, SandboxId};
use serde::{Deserialize, Serialize};
use sqlx::{PgConnection, PgPool};

use crate::engine::sandboxes::Sandbox;

/// The work of a job in the holder's sandbox.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Handover {
    /// Gives the data up. A holder whose folder is empty goes on serving.
    IfNotEmpty(Successor),
    /// Gives the data up. Even a holder whose folder is empty can write nothing there afterwards.
    Final(Successor),
    /// Ends the server of an unpublished holder, which keeps any data for a later deployment.
    Unpublish,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Successor {
    pub id: DeploymentId,
    /// How much data its disk can take.
    pub room_bytes: u64,
}

/// The sandbox that holds the App's data, if any does.
pub(crate) async fn holder(db: &mut PgConnection, app: &str) -> Result<Option<SandboxId>> {
    let query = sqlx::query_scalar!(
        "SELECT sandbox_id FROM deployments
        WHERE app_id = $1 AND status IN ('live', 'unpublished') AND retire_at IS NULL ORDER BY seq DESC LIMIT 1",
        app
    );
    Ok(query.fetch_optional(db).await?.flatten())
}

/// From now on, the gateway holds the requests for this sandbox, and nothing starts its server.
pub async fn begin_handover(db: &mut PgConnection, holder: &Sandbox, successor: &DeploymentId) -> Result<()> {
    let updated = sqlx::query!(
        "UPDATE deployments SET handed_to = $2
        WHERE id = $1 AND EXISTS (SELECT FROM deployments WHERE id = $2 AND status = 'building')",
        holder.owner_id,
        successor.as_str()
    );
    let has_successor = updated.execute(db).await?.rows_affected() == 1;
    ensure!(has_successor, Failure::new(Code::Cancelled, "The new deployment has ended."));
    Ok(())
}

/// Whether the sandbox is that of a deployment whose server must not start, because its writes would be lost.
pub async fn is_given_up(db: &mut PgConnection, sandbox: &Sandbox) -> Result<bool> {
    let query = sqlx::query!(
        "SELECT FROM deployments WHERE id = $1 AND (handed_to IS NOT NULL OR status = 'unpublished')",
        sandbox.owner_id
    );
    Ok(query.fetch_optional(db).await?.is_some())
}

/// For an unpublished deployment that has turned out to hold no data.
pub async fn retire_holder(db: &mut PgConnection, holder: &Sandbox) -> Result<()> {
    sqlx::query!("UPDATE deployments SET retire_at = now() WHERE id = $1", holder.owner_id)
        .execute(db)
        .await?;
    Ok(())
}

/// The sandboxes of live deployments that have handed their data to a deployment which then failed.
pub async fn holders_without_successor(pool: &PgPool, limit: i64) -> Result<Vec<SandboxId>> {
    let query = sqlx::query_scalar!(
        r#"SELECT d.sandbox_id AS "sandbox_id!" FROM deployments d JOIN deployments successor ON successor.id = d.handed_to
        WHERE d.handed_to IS NOT NULL AND d.status = 'live' AND successor.status = 'failed' LIMIT $1"#,
        limit
    );
    Ok(query.fetch_all(pool).await?)
}

/// Returns false if the sandbox is no longer among the [`holders_without_successor`].
pub(crate) async fn take_back(db: &mut PgConnection, holder: &Sandbox) -> Result<bool> {
    let updated = sqlx::query!(
        "UPDATE deployments d SET handed_to = NULL
        WHERE id = $1 AND status = 'live' AND EXISTS (SELECT FROM deployments WHERE id = d.handed_to AND status = 'failed')",
        holder.owner_id
    );
    Ok(updated.execute(db).await?.rows_affected() == 1)
}
