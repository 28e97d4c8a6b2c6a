//! How far a running build has got. With this, another API process can take the build over, and run no step
//! twice.

use std::time::Duration;

use anyhow::{Context, Result};
use berm_types::id::{BuildId, JobId, LayerId, SandboxId};
use sqlx::PgConnection;

/// One API process's attempt at a build. A later attempt makes all its writes fail.
pub struct Attempt {
    pub build: BuildId,
    number: i32,
    /// How long the build had been running when this attempt began.
    pub earlier_time: Duration,
    pub earlier_sandbox: Option<SandboxId>,
    /// The last step that an earlier attempt gave to its sandbox.
    pub earlier_step: Option<SubmittedStep>,
}

pub struct SubmittedStep {
    pub job: JobId,
    pub cache_key: String,
}

const TAKEN_OVER: &str = "the build has ended, or another process has taken it over";

pub async fn begin(db: &mut PgConnection, build: &BuildId) -> Result<Attempt> {
    let query = sqlx::query!(
        r#"UPDATE builds SET status = 'running', attempt = attempt + 1, started_at = coalesce(started_at, now())
        WHERE id = $1 AND finished_at IS NULL
        RETURNING attempt, sandbox_id, step_job_id, step_key, extract(epoch FROM now() - started_at)::bigint AS "seconds!""#,
        build.as_str()
    );
    let row = query.fetch_optional(db).await?.context(TAKEN_OVER)?;
    Ok(Attempt {
        build: build.clone(),
        number: row.attempt,
        earlier_time: Duration::from_secs(row.seconds.max(0).unsigned_abs()),
        earlier_sandbox: row.sandbox_id,
        earlier_step: row
            .step_job_id
            .zip(row.step_key)
            .map(|(job, cache_key)| SubmittedStep { job, cache_key }),
    })
}

impl Attempt {
    pub fn is_first(&self) -> bool {
        self.number == 1
    }

    pub async fn begin_step(&self, db: &mut PgConnection, position: &str) -> Result<()> {
        let query = sqlx::query!(
            "UPDATE builds SET step = $3 WHERE id = $1 AND attempt = $2 AND finished_at IS NULL RETURNING id",
            self.build.as_str(),
            self.number,
            position
        );
        query.fetch_optional(db).await?.map(drop).context(TAKEN_OVER)
    }

    /// Call in the transaction that submits the step's job.
    pub async fn record_job(
        &self,
        db: &mut PgConnection,
        sandbox: &SandboxId,
        job: &JobId,
        key: Option<&str>,
    ) -> Result<()> {
        let query = sqlx::query!(
            "UPDATE builds SET sandbox_id = $3, step_job_id = $4, step_key = $5
            WHERE id = $1 AND attempt = $2 AND finished_at IS NULL RETURNING id",
            self.build.as_str(),
            self.number,
            sandbox.as_str(),
            job.as_str(),
            key
        );
        query.fetch_optional(db).await?.map(drop).context(TAKEN_OVER)
    }

    /// The newest layer with this key, among the build's own and, with `uses_cache`, those that the account had
    /// when the build started. So every attempt finds the same layers.
    pub async fn find_layer(
        &self,
        db: &mut PgConnection,
        key: &str,
        uses_cache: bool,
    ) -> Result<Option<LayerId>> {
        let query = sqlx::query_scalar!(
            "SELECT l.id FROM layers l JOIN builds b USING (account_id)
            WHERE b.id = $1 AND key = $2 AND (l.build_id = b.id OR $3 AND l.created_at < b.started_at)
            ORDER BY l.created_at DESC LIMIT 1",
            self.build.as_str(),
            key,
            uses_cache
        );
        Ok(query.fetch_optional(db).await?)
    }
}
