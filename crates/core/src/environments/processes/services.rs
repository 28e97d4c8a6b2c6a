//! Services: processes that start again after they were lost, and that forks inherit.

use anyhow::Result;
use berm_types::failure::{Code, Failure};
use berm_types::id::{EnvironmentId, ProcessId, SandboxId};
use sqlx::PgConnection;

use crate::engine::sandboxes::Sandbox;

/// Marks a lost service as running, before the worker starts it. Returns false if the service was ended
/// meanwhile.
pub async fn claim(db: &mut PgConnection, id: &ProcessId) -> Result<bool> {
    let updated = sqlx::query!(
        "UPDATE processes SET status = 'running', pid = NULL, error = NULL, finished_at = NULL
        WHERE id = $1 AND restart AND status IN ('lost', 'running')",
        id.as_str()
    )
    .execute(db)
    .await?;
    Ok(updated.rows_affected() == 1)
}

/// The service is tried again when the sandbox next starts.
pub async fn record_failed_start(db: &mut PgConnection, id: &ProcessId, failure: &Failure) -> Result<()> {
    sqlx::query!(
        "UPDATE processes SET status = 'lost', error = $2, finished_at = now() WHERE id = $1",
        id.as_str(),
        failure as _
    )
    .execute(db)
    .await?;
    Ok(())
}

/// Turns a service into an ordinary process, which is never started again. Returns whether the service was
/// lost, and so has now ended.
pub async fn disable_restart(db: &mut PgConnection, id: &ProcessId) -> Result<bool> {
    let query = sqlx::query_scalar!(
        r#"UPDATE processes SET restart = false, secret_env = CASE status WHEN 'running' THEN secret_env END
        WHERE id = $1 AND restart AND status IN ('running', 'lost') RETURNING status = 'lost' AS "is_lost!""#,
        id.as_str()
    );
    Ok(query.fetch_optional(db).await? == Some(true))
}

/// Turns all services of the sandbox into ordinary processes. None may be running.
pub(crate) async fn disable_all_restarts(db: &mut PgConnection, sandbox: &Sandbox) -> Result<()> {
    sqlx::query!(
        "UPDATE processes SET restart = false, secret_env = NULL WHERE environment_id = $1 AND restart AND status = 'lost'",
        sandbox.owner_id
    )
    .execute(db)
    .await?;
    Ok(())
}

/// Gives a fork its source's services, under new ids. A service that needs secrets stays stopped.
pub(crate) async fn inherit(db: &mut PgConnection, source: &Sandbox, child: &EnvironmentId) -> Result<()> {
    let query = sqlx::query_scalar!(
        r#"SELECT id AS "id!: ProcessId" FROM active_processes
        WHERE environment_id = $1 AND restart AND status <> 'starting' ORDER BY seq"#,
        source.owner_id
    );
    let lacks_secrets = Failure::new(
        Code::ExecFailed,
        "The service has a `secretEnv`, which a fork never gets. Spawn the service again in this Environment.",
    );
    for service in query.fetch_all(&mut *db).await? {
        sqlx::query!(
            "INSERT INTO processes (id, environment_id, name, spec, keep_awake, restart, status, error, finished_at)
            SELECT $2, $3, name, spec, keep_awake, secret_env IS NULL, 'lost',
                CASE WHEN secret_env IS NOT NULL THEN $4::jsonb END, now()
            FROM processes WHERE id = $1",
            service.as_str(),
            ProcessId::random() as _,
            child.as_str(),
            lacks_secrets as _
        )
        .execute(&mut *db)
        .await?;
    }
    Ok(())
}

/// Whether a stopped sandbox has a service with `keepAwake`, and so must start again without being asked.
pub async fn has_awake_service_to_restart(db: &mut PgConnection, sandbox: &Sandbox) -> Result<bool> {
    let query = sqlx::query_scalar!(
        r#"SELECT EXISTS (
            SELECT FROM active_processes WHERE environment_id = $1 AND keep_awake AND status = 'lost' AND error IS NULL
        ) AS "exists!""#,
        sandbox.owner_id
    );
    Ok(query.fetch_one(db).await?)
}

/// The hibernated sandboxes that something keeps awake, and that a worker could take. Such a sandbox has left a
/// worker that was drained or shut down, or has got its memory from a checkpoint.
pub async fn sandboxes_to_wake(db: &mut PgConnection, limit: i64) -> Result<Vec<SandboxId>> {
    let query = sqlx::query_scalar!(
        r#"SELECT s.id FROM sandboxes s
        WHERE state = 'hibernated' AND (hibernated_while_kept_awake OR requested_state = 'awake') AND is_kept_awake(s)
            AND NOT woken_without_credit
            AND EXISTS (
                SELECT FROM workers WHERE isolation = s.isolation AND status = 'ready' AND heartbeat_at + lease > now()
            )
            AND NOT EXISTS (
                SELECT FROM jobs WHERE sandbox_id = s.id
                    AND (finished_at IS NULL OR (status = 'failed' AND finished_at > now() - interval '1 min'))
            )
        LIMIT $1"#,
        limit
    );
    Ok(query.fetch_all(db).await?)
}
