//! Layers: the checkpoints of build steps. Each is its step's cache entry, and a built image is the layer of its
//! last step. A layer outlives the sandbox that made it.

use anyhow::Result;
use berm_protocol::builds::ImageFacts;
use berm_types::environments::Variables;
use berm_types::id::{AccountId, BuildId, LayerId};
use sqlx::types::Json;
use sqlx::{PgConnection, PgPool};

use super::sandboxes::Sandbox;

/// How long a layer that no image needs stays in the cache after its last use.
const CACHE_DAYS: i32 = 7;

#[derive(Debug, Clone)]
pub struct Layer {
    pub id: LayerId,
    pub key: String,
    pub image_digest: String,
    pub manifest: String,
    pub disk_mib: i32,
    pub variables: Json<Variables>,
    pub has_shell: bool,
}

/// Records the sandbox's current checkpoint as a layer.
pub async fn create(
    db: &mut PgConnection,
    sandbox: &Sandbox,
    build: &BuildId,
    key: &str,
    facts: &ImageFacts,
) -> Result<LayerId> {
    let id = LayerId::random();
    sqlx::query!(
        "INSERT INTO layers (id, build_id, key, variables, has_shell, account_id, image_digest, manifest, disk_mib,
            worker_id, bytes)
        SELECT $2, $3, $4, $5, $6, account_id, image_digest, manifest, disk_mib, worker_id, stored_bytes + coalesce(
            (SELECT max(bytes) FROM layers WHERE account_id = s.account_id AND manifest = s.image_manifest), 0
        )
        FROM sandboxes s WHERE id = $1",
        sandbox.id.as_str(),
        id.as_str(),
        build.as_str(),
        key,
        Json(&facts.variables) as _,
        facts.has_shell
    )
    .execute(db)
    .await?;
    Ok(id)
}

/// Reads a layer, and keeps it in the cache for longer.
pub async fn take_into_use(db: &mut PgConnection, id: &LayerId) -> Result<Option<Layer>> {
    let query = sqlx::query_as!(
        Layer,
        "UPDATE layers SET used_at = now() WHERE id = $1
        RETURNING id, key, image_digest, manifest, disk_mib, variables, has_shell",
        id.as_str()
    );
    Ok(query.fetch_optional(db).await?)
}

/// The garbage collector later deletes the data that only these layers had.
pub async fn delete_unused(pool: &PgPool) -> Result<()> {
    sqlx::query!(
        "DELETE FROM layers l
        WHERE used_at < now() - interval '1 day' * $1::int AND NOT EXISTS (SELECT FROM image_names WHERE layer_id = l.id)",
        CACHE_DAYS
    )
    .execute(pool)
    .await?;
    Ok(())
}

/// Empties the account's cache, unless one of its builds is under way.
pub async fn delete_cached(pool: &PgPool, account: &AccountId) -> Result<()> {
    sqlx::query!(
        "DELETE FROM layers l
        WHERE account_id = $1 AND NOT EXISTS (SELECT FROM image_names WHERE layer_id = l.id)
            AND NOT EXISTS (SELECT FROM jobs WHERE account_id = $1 AND sandbox_id IS NULL AND finished_at IS NULL)",
        account.as_str()
    )
    .execute(pool)
    .await?;
    Ok(())
}
