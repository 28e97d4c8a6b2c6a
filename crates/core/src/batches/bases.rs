//! The Environments that a batch forks, each at one checkpoint.

use anyhow::Result;
use berm_types::failure::Failure;
use berm_types::id::{BatchId, CheckpointId, EnvironmentId, JobId};
use sqlx::PgConnection;

/// The name of the checkpoints that a batch takes itself. A named checkpoint never expires.
pub fn checkpoint_name(batch: &BatchId) -> String {
    format!("batch-{batch}")
}

pub enum State {
    /// The job takes the checkpoint.
    Saving(JobId),
    Saved(CheckpointId),
    Failed(Failure),
}

pub(crate) async fn set(
    db: &mut PgConnection,
    batch: &BatchId,
    environment: &EnvironmentId,
    state: &State,
) -> Result<()> {
    let (job, checkpoint, error) = match state {
        State::Saving(job) => (Some(job), None, None),
        State::Saved(checkpoint) => (None, Some(checkpoint), None),
        State::Failed(error) => (None, None, Some(error)),
    };
    sqlx::query!(
        "INSERT INTO batch_bases (batch_id, environment_id, job_id, checkpoint_id, error) VALUES ($1, $2, $3, $4, $5)
        ON CONFLICT (batch_id, environment_id) DO UPDATE SET job_id = $3, checkpoint_id = $4, error = $5",
        batch.as_str(),
        environment.as_str(),
        job as _,
        checkpoint as _,
        error as _
    )
    .execute(db)
    .await?;
    Ok(())
}

/// Returns `None` if the Environment is no base of the batch.
pub(crate) async fn state(
    db: &mut PgConnection,
    batch: &BatchId,
    environment: &EnvironmentId,
) -> Result<Option<State>> {
    let query = sqlx::query!(
        "SELECT job_id, checkpoint_id, error FROM batch_bases WHERE batch_id = $1 AND environment_id = $2",
        batch.as_str(),
        environment.as_str()
    );
    let Some(row) = query.fetch_optional(db).await? else { return Ok(None) };
    Ok(row.job_id.map(State::Saving).or(row.checkpoint_id.map(State::Saved)).or(row.error.map(State::Failed)))
}

pub(crate) struct BeingSaved {
    pub environment_id: EnvironmentId,
    pub job_id: JobId,
}

pub(crate) async fn first_being_saved(db: &mut PgConnection, batch: &BatchId) -> Result<Option<BeingSaved>> {
    let query = sqlx::query_as!(
        BeingSaved,
        r#"SELECT environment_id, job_id AS "job_id!" FROM batch_bases WHERE batch_id = $1 AND job_id IS NOT NULL LIMIT 1"#,
        batch.as_str()
    );
    Ok(query.fetch_optional(db).await?)
}

/// In the order of their ids, which is the order in which to lock them.
pub(crate) async fn all(db: &mut PgConnection, batch: &BatchId) -> Result<Vec<EnvironmentId>> {
    let query = sqlx::query_scalar!(
        r#"SELECT environment_id FROM batch_bases WHERE batch_id = $1 ORDER BY environment_id COLLATE "C""#,
        batch.as_str()
    );
    Ok(query.fetch_all(db).await?)
}
