//! An App's servers: the one behind its preview, and that of its live deployment.

use anyhow::{Result, bail, ensure};
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use sqlx::types::Json;
use sqlx::{FromRow, PgConnection};

use super::deployments;
use crate::engine::jobs::order::Place;
use crate::engine::jobs::{self, JobKind, Work};
use crate::engine::sandboxes::{Profile, Sandbox};
use crate::failure::{Code, Failure};
use crate::id::{AccountId, AppId, JobId, SandboxId};

names! { Stage { Preview, Production } }

impl Stage {
    pub fn of(sandbox: &Sandbox) -> Self {
        if sandbox.spec.profile == Profile::Production { Self::Production } else { Self::Preview }
    }
}

/// Sees to it that a sandbox's server runs.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Serve {
    /// Its public name. One that was started under another is restarted.
    pub host: String,
    pub restart: bool,
    /// Whether it was traffic that found the server down.
    pub for_visitor: bool,
}

/// The sandbox that a host name leads to.
#[derive(FromRow)]
pub struct Site {
    pub app_id: AppId,
    pub account_id: AccountId,
    pub sandbox_id: SandboxId,
}

/// `None` if there is no such App, or it has nothing in production.
pub async fn find(db: &mut PgConnection, slug: &str, stage: Stage) -> Result<Option<Site>> {
    let select = match stage {
        Stage::Preview => "SELECT id AS app_id, account_id, sandbox_id FROM apps WHERE slug = $1",
        Stage::Production => {
            "SELECT app_id, account_id, d.sandbox_id FROM apps a JOIN deployments d ON d.app_id = a.id WHERE slug = $1 AND status = 'live'"
        }
    };
    Ok(sqlx::query_as(select).bind(slug).fetch_optional(db).await?)
}

/// What a visitor finds, at one moment.
#[derive(FromRow)]
pub struct Sight {
    /// Of the sandbox's worker, if the server was started there under this name and is not about to be again.
    pub address: Option<String>,
    last_job_ended_at: Option<DateTime<Utc>>,
}

/// Notes activity.
pub async fn visit(db: &mut PgConnection, sandbox: &SandboxId, host: &str) -> Result<Sight> {
    let select = concat!(
        touch!(),
        "SELECT (SELECT max(finished_at) FROM jobs WHERE sandbox_id = $1) AS last_job_ended_at, (
             SELECT address FROM sandboxes s JOIN workers w ON w.id = s.worker_id WHERE s.id = $1 AND state = 'running' AND server_host = $2
             AND NOT EXISTS (SELECT FROM jobs WHERE sandbox_id = $1 AND finished_at IS NULL AND (kind = 'reload' OR kind = 'serve' AND status = 'running'))
         )"
    );
    Ok(sqlx::query_as(select).bind(sandbox).bind(host).fetch_one(db).await?)
}

/// A job that starts the server, and had not ended when a visitor found that down.
pub async fn start_since(db: &mut PgConnection, sandbox: &Sandbox, sight: &Sight) -> Result<Option<JobId>> {
    let select = "SELECT id FROM jobs WHERE sandbox_id = $1 AND kind IN ('serve', 'reload')
                  AND (finished_at IS NULL OR finished_at > coalesce($2::timestamptz, 'epoch')) ORDER BY seq LIMIT 1";
    Ok(sqlx::query_scalar(select).bind(&sandbox.id).bind(sight.last_job_ended_at).fetch_optional(db).await?)
}

/// Traffic leaves a server alone for 5 s after a failed start, and once it has had to start it five
/// times in 30 s.
pub async fn require_startable(db: &mut PgConnection, sandbox: &Sandbox) -> Result<()> {
    let select = "SELECT CASE WHEN finished_at > now() - interval '5 s' THEN error END, work @> '{\"for_visitor\": true}'
                  FROM (SELECT seq, sandbox_id, kind, work, error, finished_at FROM jobs
                        WHERE owner_id = $1 ORDER BY seq DESC LIMIT 50) newest
                  WHERE sandbox_id = $2 AND kind IN ('serve', 'reload') AND finished_at > now() - interval '30 s' ORDER BY seq DESC";
    let starts: Vec<(Option<Json<Failure>>, bool)> =
        sqlx::query_as(select).bind(sandbox.client_id()).bind(&sandbox.id).fetch_all(db).await?;
    if let Some((Some(Json(failure)), _)) = starts.first() {
        bail!(failure.clone());
    }
    let keeps_exiting = Failure::new(Code::ServerFailed, "The server keeps exiting. See the App's logs.");
    ensure!(starts.iter().take_while(|(_, for_visitor)| *for_visitor).count() < 5, keeps_exiting);
    Ok(())
}

/// Comes in the transaction that reads the server's Secrets.
pub async fn note_start(db: &mut PgConnection, sandbox: &Sandbox, host: &str) -> Result<()> {
    sqlx::query("UPDATE sandboxes SET server_host = $2 WHERE id = $1")
        .bind(&sandbox.id)
        .bind(host)
        .execute(db)
        .await?;
    Ok(())
}

/// Queues a restart for each of the App's servers that has been given its Secrets.
pub(crate) async fn restart_all(db: &mut PgConnection, app: &Sandbox) -> Result<()> {
    let select = "SELECT sandbox_id FROM deployments WHERE app_id = $1 AND status IN ('building', 'live') AND sandbox_id IS NOT NULL";
    let mut sandboxes = deployments::lock_sandboxes(db, app).await?;
    let current: Vec<SandboxId> = sqlx::query_scalar(select).bind(&app.owner_id).fetch_all(&mut *db).await?;
    sandboxes.retain(|sandbox| current.contains(&sandbox.id));
    for sandbox in sandboxes.iter().chain([app]) {
        let waits = |job: &Place| job.kind == JobKind::Reload && !job.running;
        if sandbox.server_host.is_some() && !jobs::queue(db, &sandbox.id).await?.iter().any(waits) {
            jobs::submit(db, sandbox, &JobId::random(), &Work::Reload).await?;
        }
    }
    Ok(())
}
