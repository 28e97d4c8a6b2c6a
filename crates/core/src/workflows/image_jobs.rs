//! Jobs that build, pull or import an image. They belong to no sandbox, so they are not placed. Each has a row
//! in `jobs`, which clients read, and a task in an apalis queue, which runs and retries the job.

use anyhow::{Result, ensure};
use berm_types::failure::{Code, Failure};
use berm_types::id::{AccountId, BuildId, JobId, TokenId};
use berm_types::images::ImageName;
use berm_types::jobs::{JobKind, JobStatus};
use serde::{Deserialize, Serialize};
use sqlx::types::Json;
use sqlx::{PgConnection, PgPool};

use super::finish;
use super::outcome::Outcome;
use crate::accounts::limits;
use crate::builds::{self, scratch_files};
use crate::db::tasks;
use crate::engine::images::{self, ResolvedImage};
use crate::engine::jobs::{self, Ending};

pub const QUEUE: &str = "images";
/// How many unfinished image jobs an account may have.
const UNFINISHED_LIMIT: i64 = 200;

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
    /// An operator's pulls reach any address, and an operator's pulls and imports are shared.
    pub is_operator: bool,
    /// The names of the scratch files that the job reads. They are kept until it ends.
    pub scratch_files: Vec<String>,
    /// A pull's login, or all that a build was asked to do. Sealed for the job's id, and erased when the job ends.
    #[serde(with = "hex::serde")]
    pub sealed: Vec<u8>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum ImageSource {
    Registry {
        reference: String,
        plain_http: bool,
    },
    /// The archive is the scratch file that is named after the job.
    Upload,
    Build {
        id: BuildId,
    },
}

impl ImageWork {
    pub fn kind(&self) -> JobKind {
        match self.source {
            ImageSource::Registry { .. } => JobKind::PullImage,
            ImageSource::Upload => JobKind::ImportImage,
            ImageSource::Build { .. } => JobKind::Build,
        }
    }

    fn is_shared(&self) -> bool {
        self.is_operator && self.kind() != JobKind::Build
    }
}

pub async fn submit(db: &mut PgConnection, account: &AccountId, id: &JobId, work: &ImageWork) -> Result<()> {
    ensure!(
        work.is_shared() || work.name.as_str() != ImageName::DEFAULT,
        Failure::invalid("Only an operator's pull or import can have the name `default`.")
    );
    if !work.is_shared() {
        limits::require_free_storage(db, account).await?;
    }
    // The lock also makes an account's jobs commit in the order of their `seq`.
    scratch_files::lock_account(db, account).await?;
    let inserted = sqlx::query!(
        "INSERT INTO jobs (id, account_id, owner_id, kind, work, ahead, immediate) SELECT $1, $2, $3, $4, $5, false, false
        WHERE $6 > (SELECT count(*) FROM jobs WHERE account_id = $2 AND sandbox_id IS NULL AND finished_at IS NULL)",
        id.as_str(),
        account.as_str(),
        work.name.as_str(),
        work.kind().as_str(),
        Json(work) as _,
        UNFINISHED_LIMIT
    );
    let message = format!("The account already has {UNFINISHED_LIMIT} unfinished builds, pulls and imports.");
    ensure!(inserted.execute(&mut *db).await?.rows_affected() == 1, Failure::new(Code::TooManyJobs, message));
    tasks::push(db, QUEUE, &[ImageTask { job: id.clone() }], None).await
}

/// Whether the job is queued behind `concurrency` or more unfinished jobs of its account.
pub async fn must_wait(pool: &PgPool, id: &JobId, concurrency: u32) -> Result<bool> {
    let query = sqlx::query_scalar!(
        r#"SELECT count(*) >= $2 AS "must_wait!" FROM jobs own JOIN jobs earlier USING (account_id)
        WHERE own.id = $1 AND own.status = 'queued'
            AND earlier.sandbox_id IS NULL AND earlier.finished_at IS NULL AND earlier.seq < own.seq"#,
        id.as_str(),
        i64::from(concurrency)
    );
    Ok(query.fetch_one(pool).await?)
}

/// A job that an API process is working on.
pub struct ImageJob {
    pub id: JobId,
    pub account: AccountId,
    pub work: ImageWork,
    /// Counts from 1.
    pub attempt: i32,
}

/// Returns `None` if the job has finished.
pub async fn begin(pool: &PgPool, id: &JobId) -> Result<Option<ImageJob>> {
    let query = sqlx::query!(
        r#"UPDATE jobs SET status = 'running', attempts = attempts + 1, started_at = coalesce(started_at, now())
        WHERE id = $1 AND status IN ('queued', 'running')
        RETURNING account_id AS "account: AccountId", work AS "work: Json<ImageWork>", attempts"#,
        id.as_str()
    );
    let row = query.fetch_optional(pool).await?;
    Ok(row.map(|row| ImageJob {
        id: id.clone(),
        account: row.account,
        work: row.work.0,
        attempt: row.attempts,
    }))
}

/// Points the job's names at the image and ends the job, unless the job was cancelled meanwhile.
pub async fn succeed(pool: &PgPool, job: &ImageJob, image: &ResolvedImage) -> Result<()> {
    let ImageJob { id, account, work, .. } = job;
    let mut db = pool.begin().await?;
    let unfinished = sqlx::query!(
        "SELECT id FROM jobs WHERE id = $1 AND status IN ('queued', 'running') FOR UPDATE",
        id.as_str()
    );
    if unfinished.fetch_optional(&mut *db).await?.is_none() {
        return Ok(());
    }
    if let Some(built) = &image.built {
        builds::succeed(&mut db, &built.build, &built.layer, &image.config).await?;
        let mut names = builds::get(&mut db, account, &built.build).await?.names;
        // In one order, so that two builds cannot wait for each other's names.
        names.sort_by(|a, b| a.as_str().cmp(b.as_str()));
        for name in names {
            images::record(&mut db, Some(account), &name, image).await?;
        }
    } else if work.is_shared() {
        // The operator's own image of this name would hide the new one.
        images::delete(&mut db, Some(account), &work.name).await?;
        images::record(&mut db, None, &work.name, image).await?;
    } else {
        images::record(&mut db, Some(account), &work.name, image).await?;
    }
    let outcome = serde_json::to_string(&Outcome::Image(images::get(&mut db, account, &work.name).await?))?;
    let ending = Ending { status: JobStatus::Succeeded, outcome: Some(outcome), error: None };
    jobs::finish(&mut db, id, work.kind(), ending).await?;
    Ok(db.commit().await?)
}

/// Ends the job as `failed` or `cancelled`, unless it has ended or a later attempt has taken it over.
pub async fn fail(pool: &PgPool, job: &ImageJob, failure: &Failure) -> Result<()> {
    let mut db = pool.begin().await?;
    let current = sqlx::query!(
        "SELECT id FROM jobs WHERE id = $1 AND attempts = $2 FOR UPDATE",
        job.id.as_str(),
        job.attempt
    );
    if current.fetch_optional(&mut *db).await?.is_some() {
        finish::abandon_without_sandbox(&mut db, &job.id, job.work.kind(), failure).await?;
    }
    Ok(db.commit().await?)
}
