//! Images as E2B's templates. The images `app` and `app:v1` are two tags of the template `app`.

use anyhow::{Result, ensure};
use berm_types::failure::{Code, Failure};
use berm_types::id::AccountId;
use berm_types::images::ImageName;
use chrono::{DateTime, Utc};
use sqlx::{PgConnection, PgPool};

use crate::db::page::{Page, Window};

/// One name of a template.
pub struct Tag {
    pub name: ImageName,
    pub seq: i64,
    pub is_shared: bool,
    /// For an image that was not built, this is made from its digest.
    pub build_uuid: String,
    /// `None` for an image that was not built, as are the other sizes.
    pub cpus: Option<i32>,
    pub memory_mib: Option<i32>,
    pub disk_mib: Option<i32>,
    /// How many builds the whole template has had.
    pub build_count: i64,
    pub created_at: DateTime<Utc>,
}

/// A query for the names `n` that the account `$1` sees and that meet a condition.
macro_rules! select_tags {
    ($condition:literal, $($argument:tt)+) => {
        sqlx::query_as!(
            Tag,
            r#"SELECT n.name, n.seq, n.account_id IS NULL AS "is_shared!",
                coalesce(b.uuid, left(n.digest, 32)::uuid::text) AS "build_uuid!",
                b.cpus AS "cpus?", b.memory_mib AS "memory_mib?", l.disk_mib AS "disk_mib?",
                (SELECT count(*) FROM builds WHERE account_id = $1 AND template = split_part(n.name, ':', 1)) AS "build_count!",
                coalesce(b.finished_at, i.created_at) AS "created_at!"
            FROM image_names n JOIN images i USING (digest)
                LEFT JOIN builds b ON b.id = n.build_id LEFT JOIN layers l ON l.id = n.layer_id
            WHERE (
                n.account_id = $1
                OR n.account_id IS NULL AND NOT EXISTS (SELECT FROM image_names WHERE name = n.name AND account_id = $1)
            ) AND "# + $condition,
            $($argument)+
        )
    };
}

/// In the order of their names, so the name without a tag comes first.
pub async fn tags(db: &mut PgConnection, account: &AccountId, template: &str) -> Result<Vec<Tag>> {
    let query = select_tags!(
        r#"split_part(n.name, ':', 1) = $2 ORDER BY n.name COLLATE "C""#,
        account.as_str(),
        template
    );
    Ok(query.fetch_all(db).await?)
}

/// The first tag of each of the account's own templates.
pub async fn list(pool: &PgPool, account: &AccountId, window: Window) -> Result<Page<Tag>> {
    let query = select_tags!(
        r#"n.account_id = $1 AND n.seq < $2 AND n.name IN (
            SELECT min(name COLLATE "C") FROM image_names WHERE account_id = $1 GROUP BY split_part(name, ':', 1)
        )
        ORDER BY n.seq DESC LIMIT $3"#,
        account.as_str(),
        window.before,
        window.rows_to_fetch()
    );
    Ok(window.page(query.fetch_all(pool).await?, |tag| tag.seq))
}

/// Deletes the account's names and builds of a template. Returns false if it had neither.
pub async fn delete(db: &mut PgConnection, account: &AccountId, template: &str) -> Result<bool> {
    let names = sqlx::query!(
        "DELETE FROM image_names WHERE account_id = $1 AND split_part(name, ':', 1) = $2",
        account.as_str(),
        template
    );
    let deleted_names = names.execute(&mut *db).await?.rows_affected();
    let builds = sqlx::query_scalar!(
        r#"DELETE FROM builds WHERE account_id = $1 AND template = $2 RETURNING status IN ('queued', 'running') AS "is_unfinished!""#,
        account.as_str(),
        template
    );
    let deleted_builds = builds.fetch_all(db).await?;
    let message =
        "A build of the template is still running. Wait for it, or cancel it with `berm image cancel`.";
    ensure!(!deleted_builds.contains(&true), Failure::new(Code::InUse, message));
    Ok(deleted_names > 0 || !deleted_builds.is_empty())
}
