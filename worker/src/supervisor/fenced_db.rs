//! The worker's access to one sandbox's rows, for one epoch.

use std::time::Duration;

use anyhow::Result;
use berm_core::db;
use berm_core::engine::sandboxes::{self, Sandbox};
use berm_core::id::{JobId, SandboxId};
use sqlx::{PgPool, PgTransaction};

/// The sandbox was stopped, deleted or given to another worker.
#[derive(Debug, thiserror::Error)]
#[error("the sandbox is no longer this worker's")]
pub struct Fenced;

#[derive(Clone)]
pub struct FencedDb {
    pub pool: PgPool,
    pub id: SandboxId,
    pub epoch: i64,
    pub home: String,
}

/// Evaluates `$body` in a transaction that has locked the sandbox and checked the epoch, again
/// and again while Postgres is away. The answer to a commit can be lost, so `$body` must be safe
/// to repeat.
macro_rules! fenced {
    ($fenced_db:expr, |$db:ident, $sandbox:ident| $body:expr) => {
        loop {
            let attempt = async {
                let (mut transaction, sandbox) = $fenced_db.lock().await?;
                let ($db, $sandbox) = (&mut *transaction, &sandbox);
                let value = $body;
                transaction.commit().await?;
                anyhow::Ok(value)
            };
            match attempt.await {
                Err(error) if $crate::supervisor::fenced_db::wait_out(&error).await => {}
                result => break result,
            }
        }
    };
}

/// Pauses and returns true if the error is one that passes.
pub async fn wait_out(error: &anyhow::Error) -> bool {
    let transient = db::is_transient(error);
    if transient {
        tracing::debug!("waiting for Postgres: {error:#}");
        tokio::time::sleep(Duration::from_millis(250)).await;
    }
    transient
}

impl FencedDb {
    pub async fn lock(&self) -> Result<(PgTransaction<'static>, Sandbox)> {
        let mut transaction = self.pool.begin().await?;
        let sandbox = sandboxes::lock_held(&mut transaction, &self.id, self.epoch, &self.home).await?;
        Ok((transaction, sandbox.ok_or(Fenced)?))
    }

    /// The running job that is to be killed and whether it is overdue, whether an immediate one waits,
    /// and whether the network's rules have changed. Fails with [`Fenced`] as a write would.
    pub async fn urgent(&self) -> Result<(Option<JobId>, bool, bool, bool)> {
        let select =
            "SELECT open.cancelled, open.overdue, open.immediate, rules_changed FROM sandboxes, LATERAL (
                          SELECT min(id) FILTER (WHERE cancel_requested), coalesce(bool_or(overdue), false),
                                 coalesce(bool_or(immediate), false)
                          FROM jobs WHERE sandbox_id = $1 AND finished_at IS NULL
                      ) open (cancelled, overdue, immediate) WHERE id = $1 AND epoch = $2";
        let row = sqlx::query_as(select).bind(&self.id).bind(self.epoch).fetch_optional(&self.pool).await?;
        Ok(row.ok_or(Fenced)?)
    }
}
