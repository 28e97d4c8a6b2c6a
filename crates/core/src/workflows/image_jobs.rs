//! Jobs that pull or import an image. They belong to no sandbox, so they are not ordered or placed. Each has a
//! row in `jobs`, which clients read, and a task in an apalis queue, which runs and retries the job.

use anyhow::Result;
use apalis::prelude::TaskBuilder;
use berm_types::id::{AccountId, JobId, TokenId};
use berm_types::images::ImageName;
use berm_types::jobs::{JobKind, JobStatus};
use serde::{Deserialize, Serialize};
use sqlx::types::Json;
use sqlx::{PgConnection, PgPool};

use super::outcome::Outcome;
use crate::engine::images;
use crate::engine::jobs::{self, Ending};

pub const QUEUE: &str = "images";

/// The payload of the apalis task. All else is in the job's row.
#[derive(Debug, Serialize, Deserialize)]
pub struct ImageTask {
    pub job: JobId,
}

/// Stored as the job's work.
#[derive(Debug, Serialize, Deserialize)]
pub struct ImageWork {
    pub name: ImageName,
    pub source: ImageSource,
    /// Revoking this token cancels the job.
    pub token: TokenId,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum ImageSource {
    Registry {
        reference: String,
        plain_http: bool,
        /// The user name and password, sealed for the job's id. They are erased when the job ends.
        sealed_login: Option<Vec<u8>>,
    },
    /// The archive is the job's upload in the store.
    Upload,
}

impl ImageWork {
    pub fn kind(&self) -> JobKind {
        match self.source {
            ImageSource::Registry { .. } => JobKind::PullImage,
            ImageSource::Upload => JobKind::ImportImage,
        }
    }
}

pub async fn submit(db: &mut PgConnection, account: &AccountId, id: &JobId, work: &ImageWork) -> Result<()> {
    sqlx::query!(
        "INSERT INTO jobs (id, account_id, owner_id, kind, work, ahead, immediate) VALUES ($1, $2, $3, $4, $5, false, false)",
        id.as_str(), account.as_str(), work.name.as_str(), work.kind().as_str(), Json(work) as _
    ).execute(&mut *db).await?;

    // Left unset, apalis takes the time from this host's clock, which may be ahead of Postgres.
    let task =
        TaskBuilder::new(serde_json::to_vec(&ImageTask { job: id.clone() })?).run_at_timestamp(0).build();
    match apalis_postgres::queries::push_tasks(db, QUEUE, vec![task]).await {
        // Return the inner error, so that `db::is_transient` recognizes an outage of Postgres.
        Err(apalis_postgres::Error::Database(error)) => Err(error.into()),
        pushed => Ok(pushed?),
    }
}

pub struct Attempt {
    pub work: ImageWork,
    /// Counts from 1.
    pub number: i32,
}

/// Returns `None` if the job has finished.
pub async fn begin(pool: &PgPool, id: &JobId) -> Result<Option<Attempt>> {
    let row = sqlx::query!(
        r#"UPDATE jobs SET status = 'running', attempts = attempts + 1, started_at = coalesce(started_at, now())
        WHERE id = $1 AND finished_at IS NULL RETURNING work AS "work: Json<ImageWork>", attempts"#,
        id.as_str()
    ).fetch_optional(pool).await?;
    Ok(row.map(|row| Attempt { work: row.work.0, number: row.attempts }))
}

/// Points the name at the uploaded image and ends the job, unless the job was cancelled meanwhile.
pub async fn succeed(pool: &PgPool, id: &JobId, work: &ImageWork, digest: &str) -> Result<()> {
    let mut db = pool.begin().await?;
    let unfinished =
        sqlx::query!("SELECT id FROM jobs WHERE id = $1 AND finished_at IS NULL FOR UPDATE", id.as_str());
    if unfinished.fetch_optional(&mut *db).await?.is_some() {
        images::record(&mut db, &work.name, digest).await?;
        let outcome = serde_json::to_string(&Outcome::Image(images::get(&mut db, &work.name).await?))?;
        let ending = Ending { status: JobStatus::Succeeded, outcome: Some(outcome), error: None };
        jobs::finish(&mut db, id, work.kind(), ending).await?;
    }
    Ok(db.commit().await?)
}
