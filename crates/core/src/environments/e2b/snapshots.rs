//! E2B snapshots. Each is a fork that stays stopped, so it outlives its source and copies no data.

use anyhow::Result;
use berm_types::environments::Variables;
use berm_types::id::{CheckpointId, EnvironmentId};
use sqlx::{PgConnection, PgPool};

use crate::db::page::{Page, Window};
use crate::db::root_key::RootKey;
use crate::engine::sandboxes::Sandbox;
use crate::engine::scope::Scope;

pub struct Snapshot {
    /// The E2B id.
    pub id: String,
    pub seq: i64,
    pub environment_id: EnvironmentId,
    /// Holds the snapshot's files, even if the Environment has been used since.
    pub checkpoint_id: CheckpointId,
    /// Several snapshots can have the same name.
    pub name: Option<String>,
}

/// Makes a new fork of an E2B sandbox into a snapshot.
pub(crate) async fn create(
    db: &mut PgConnection,
    source: &Sandbox,
    child: &Sandbox,
    name: Option<&str>,
) -> Result<()> {
    sqlx::query!(
        "WITH named AS (UPDATE environments SET name = 'snapshot-' || coalesce($3, host_id) WHERE id = $2)
        INSERT INTO e2b_snapshots (environment_id, name, source_id, sealed_env)
        SELECT $2, $3, host_id, sealed_env FROM e2b_sandboxes JOIN environments e ON e.id = environment_id
        WHERE environment_id = $1",
        source.owner_id,
        child.owner_id,
        name
    )
    .execute(db)
    .await?;
    Ok(())
}

/// `None` matches any value.
#[derive(Default)]
pub struct Filter<'a> {
    pub id_or_name: Option<&'a str>,
    pub environment: Option<&'a EnvironmentId>,
    /// The E2B id of the sandbox that the snapshot was taken of.
    pub source: Option<&'a str>,
}

/// Newest first.
pub async fn list(
    pool: &PgPool,
    scope: &Scope,
    filter: Filter<'_>,
    window: Window,
) -> Result<Page<Snapshot>> {
    let query = sqlx::query_as!(
        Snapshot,
        r#"SELECT e.host_id AS id, e.seq, e.id AS environment_id, e.initial_checkpoint_id AS "checkpoint_id!", n.name
        FROM e2b_snapshots n JOIN environments e ON e.id = n.environment_id JOIN sandboxes s ON s.id = e.sandbox_id
        WHERE e.account_id = $1 AND in_scope(s, $1, $2)
            AND ($3::text IS NULL OR $3 IN (e.host_id, n.name))
            AND ($4::text IS NULL OR e.id = $4)
            AND ($5::text IS NULL OR n.source_id = $5)
            AND e.seq < $6
        ORDER BY e.seq DESC LIMIT $7"#,
        scope.account_id.as_str(),
        scope.within,
        filter.id_or_name,
        filter.environment as _,
        filter.source,
        window.before,
        window.rows_to_fetch()
    );
    Ok(window.page(query.fetch_all(pool).await?, |snapshot| snapshot.seq))
}

/// The variables that the snapshot's source was created with. `snapshot` is the snapshot's own sandbox.
pub async fn variables(db: &mut PgConnection, key: &RootKey, snapshot: &Sandbox) -> Result<Variables> {
    let query = sqlx::query_scalar!(
        "SELECT sealed_env FROM e2b_snapshots WHERE environment_id = $1",
        snapshot.owner_id
    );
    key.unseal(snapshot.account_id.as_str(), &query.fetch_one(db).await?)
}
