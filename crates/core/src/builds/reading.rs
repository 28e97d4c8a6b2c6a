//! Builds as the API reads them.

use anyhow::Result;
use berm_types::builds::{Build, BuildStatus};
use berm_types::failure::Failure;
use berm_types::id::{AccountId, BuildId};
use berm_types::images::ImageName;
use berm_types::sandboxes::Resources;
use sqlx::{PgConnection, PgPool};

use crate::db::page::{Page, Window};

pub struct StoredBuild {
    pub build: Build,
    pub seq: i64,
    /// The build's id in E2B's protocol.
    pub uuid: String,
    /// All the names that the image gets.
    pub names: Vec<ImageName>,
    /// The position of the step that was last begun.
    pub step: Option<String>,
}

/// A query for the builds of the account `$1` that meet a condition.
macro_rules! select_builds {
    ($condition:literal, $($argument:tt)+) => {
        sqlx::query!(
            r#"SELECT id, seq, uuid, names[1] AS "name!: ImageName", names AS "names: Vec<ImageName>", cpus, memory_mib,
                disk_mib, status, error, step, job_id, created_at, started_at, finished_at
            FROM builds WHERE account_id = $1 AND "# + $condition,
            $($argument)+
        )
        .map(|row| {
            let build = Build {
                id: row.id,
                name: row.name,
                status: row.status,
                job_id: row.job_id,
                resources: Resources { cpus: row.cpus, memory_mib: row.memory_mib, disk_mib: row.disk_mib },
                error: row.error,
                created_at: row.created_at,
                started_at: row.started_at,
                finished_at: row.finished_at,
            };
            StoredBuild { build, seq: row.seq, uuid: row.uuid, names: row.names, step: row.step }
        })
    };
}

pub async fn get(db: &mut PgConnection, account: &AccountId, id: &BuildId) -> Result<StoredBuild> {
    let query = select_builds!("id = $2", account.as_str(), id.as_str());
    Ok(query.fetch_optional(db).await?.ok_or(Failure::not_found("build"))?)
}

pub async fn find_by_uuid(
    db: &mut PgConnection,
    account: &AccountId,
    template: &str,
    uuid: &str,
) -> Result<StoredBuild> {
    let query = select_builds!("template = $2 AND uuid = $3", account.as_str(), template, uuid);
    Ok(query.fetch_optional(db).await?.ok_or(Failure::not_found("build"))?)
}

/// An empty filter matches every build.
#[derive(Default)]
pub struct Filter<'a> {
    /// A name without its tag.
    pub template: Option<&'a str>,
    /// The build must have one of these names.
    pub names: Vec<String>,
    pub statuses: Vec<BuildStatus>,
}

pub async fn list(
    pool: &PgPool,
    account: &AccountId,
    filter: Filter<'_>,
    window: Window,
) -> Result<Page<StoredBuild>> {
    let statuses: Vec<_> = filter.statuses.iter().map(BuildStatus::to_string).collect();
    let query = select_builds!(
        "($2::text IS NULL OR template = $2) AND ($3::text[] = '{}' OR names && $3) AND ($4::text[] = '{}' OR status = ANY ($4))
            AND seq < $5 ORDER BY seq DESC LIMIT $6",
        account.as_str(),
        filter.template,
        &filter.names,
        &statuses,
        window.before,
        window.rows_to_fetch()
    );
    Ok(window.page(query.fetch_all(pool).await?, |build| build.seq))
}
