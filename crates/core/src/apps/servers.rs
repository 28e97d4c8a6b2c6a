//! An App's servers: the dev server behind its preview, and the server of its live deployment.

use anyhow::{Result, bail, ensure};
use berm_types::apps::Stage;
use berm_types::failure::{Code, Failure};
use berm_types::id::{AccountId, AppId, JobId, SandboxId};
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use sqlx::PgConnection;

use crate::engine::sandboxes::{Profile, Sandbox};

/// Traffic restarts a server that keeps exiting at most this often in 30 s.
const RESTARTS_BY_TRAFFIC_LIMIT: usize = 5;

pub fn stage_of(sandbox: &Sandbox) -> Stage {
    if sandbox.spec.profile == Profile::Production { Stage::Production } else { Stage::Preview }
}

/// The work of a job that makes sure that a sandbox's server runs.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Serve {
    /// The server's public name. A server that was started under another name is restarted.
    pub host: String,
    pub restart: bool,
    /// Whether an incoming request caused this job by finding the server down.
    pub for_visitor: bool,
}

/// The sandbox that serves a host name.
pub struct Site {
    pub app_id: AppId,
    pub account_id: AccountId,
    pub sandbox_id: SandboxId,
}

/// `None` if there is no such App, or it has nothing in production.
pub async fn find(db: &mut PgConnection, slug: &str, stage: Stage) -> Result<Option<Site>> {
    Ok(match stage {
        Stage::Preview => sqlx::query_as!(Site, "SELECT id AS app_id, account_id, sandbox_id FROM apps WHERE slug = $1", slug).fetch_optional(db).await?,
        Stage::Production => sqlx::query_as!(
            Site,
            r#"SELECT app_id, account_id, d.sandbox_id AS "sandbox_id!" FROM apps a JOIN deployments d ON d.app_id = a.id
            WHERE slug = $1 AND status = 'live'"#,
            slug
        ).fetch_optional(db).await?,
    })
}

/// The state of a server at the moment that a request arrives.
pub struct ServerLookup {
    /// The address of the sandbox's worker, if the server was started there under the requested name and is
    /// not about to be restarted.
    pub address: Option<String>,
    /// Whether requests must wait, because the sandbox is handing its data to a new deployment.
    pub is_held: bool,
    last_job_ended_at: Option<DateTime<Utc>>,
}

/// Also notes that the sandbox is in use.
pub async fn touch_and_locate(
    db: &mut PgConnection,
    sandbox: &SandboxId,
    host: &str,
) -> Result<ServerLookup> {
    let query = sqlx::query_as!(
        ServerLookup,
        r#"WITH touched AS (
            UPDATE sandboxes SET active_at = now() WHERE id = $1 AND active_at < now() - interval '200 ms'
        )
        SELECT (SELECT max(finished_at) FROM jobs WHERE sandbox_id = $1) AS last_job_ended_at, (
            SELECT address FROM sandboxes s JOIN workers w ON w.id = s.worker_id
            WHERE s.id = $1 AND state = 'running' AND server_host = $2 AND NOT EXISTS (
                SELECT FROM jobs WHERE sandbox_id = $1 AND finished_at IS NULL
                    AND (kind = 'reload' OR kind = 'serve' AND status = 'running')
            )
        ) AS address, EXISTS (
            SELECT FROM sandboxes s JOIN deployments d ON d.id = s.owner_id WHERE s.id = $1 AND handed_to IS NOT NULL
        ) AS "is_held!""#,
        sandbox.as_str(),
        host
    );
    Ok(query.fetch_one(db).await?)
}

/// A job that starts the server, and had not ended at the time of `lookup`.
pub async fn start_since(
    db: &mut PgConnection,
    sandbox: &Sandbox,
    lookup: &ServerLookup,
) -> Result<Option<JobId>> {
    let query = sqlx::query_scalar!(
        "SELECT id FROM jobs WHERE sandbox_id = $1 AND kind IN ('serve', 'reload')
            AND (finished_at IS NULL OR finished_at > coalesce($2::timestamptz, 'epoch'))
        ORDER BY seq LIMIT 1",
        sandbox.id.as_str(),
        lookup.last_job_ended_at
    );
    Ok(query.fetch_optional(db).await?)
}

/// Fails if an incoming request must not start the server: for 5 s after a failed start, and while the server
/// keeps exiting.
pub async fn require_startable(db: &mut PgConnection, sandbox: &Sandbox) -> Result<()> {
    let recent_starts = sqlx::query!(
        r#"SELECT CASE WHEN finished_at > now() - interval '5 s' THEN error END AS "fresh_error: Failure",
            work @> '{"for_visitor": true}' AS "for_visitor!"
        FROM (
            SELECT seq, sandbox_id, kind, work, error, finished_at FROM jobs WHERE owner_id = $1 ORDER BY seq DESC LIMIT 50
        ) newest
        WHERE sandbox_id = $2 AND kind IN ('serve', 'reload') AND finished_at > now() - interval '30 s'
        ORDER BY seq DESC"#,
        sandbox.client_id(), sandbox.id.as_str()
    ).fetch_all(db).await?;
    if let Some(failure) = recent_starts.first().and_then(|start| start.fresh_error.clone()) {
        bail!(failure);
    }
    let restarts = recent_starts.iter().take_while(|start| start.for_visitor).count();
    let keeps_exiting = Failure::new(Code::ServerFailed, "The server keeps exiting. See the App's logs.");
    ensure!(restarts < RESTARTS_BY_TRAFFIC_LIMIT, keeps_exiting);
    Ok(())
}

/// Records that the server starts under `host`. Call in the transaction that reads the Secrets, so that a
/// later change to them restarts the server.
pub async fn record_start(db: &mut PgConnection, sandbox: &Sandbox, host: &str) -> Result<()> {
    sqlx::query!("UPDATE sandboxes SET server_host = $2 WHERE id = $1", sandbox.id.as_str(), host)
        .execute(db)
        .await?;
    Ok(())
}
