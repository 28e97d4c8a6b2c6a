//! The worker's access to one sandbox's rows. Every transaction checks the epoch, which is the fencing
//! token: a worker that has lost the sandbox can no longer write.

use std::time::Duration;

use anyhow::Result;
use berm_core::db;
use berm_core::engine::placement::{self, UrgentRequests};
use berm_core::engine::sandboxes::{self, Sandbox};
use berm_types::id::SandboxId;
use sqlx::{PgPool, PgTransaction};
use tokio::time::sleep;

const RETRY_EVERY: Duration = Duration::from_millis(250);

/// The sandbox was stopped, deleted or given to another worker.
#[derive(Debug, thiserror::Error)]
#[error("the sandbox is no longer this worker's")]
pub struct Fenced;

#[derive(Clone)]
pub struct FencedDb {
    pub pool: PgPool,
    pub sandbox_id: SandboxId,
    pub epoch: i64,
    /// Identifies this worker's process, so that a process on a copy of its folder is fenced too.
    pub home: String,
}

/// `fenced!(fenced_db, |db, sandbox| body)` evaluates `body` in a transaction that has locked the sandbox's
/// row and checked the epoch. It retries while Postgres is down. The answer to a commit can be lost, so
/// `body` must be safe to repeat.
///
/// This is a macro because the compiler cannot yet prove that the future of an async closure is `Send`.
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
                Err(error) if $crate::fenced_db::wait_if_transient(&error).await => {}
                result => break result,
            }
        }
    };
}

/// Returns true, after a pause, if the statement that failed should be tried again.
pub async fn wait_if_transient(error: &anyhow::Error) -> bool {
    let transient = db::is_transient(error);
    if transient {
        tracing::debug!("waiting for Postgres: {error:#}");
        sleep(RETRY_EVERY).await;
    }
    transient
}

impl FencedDb {
    pub async fn lock(&self) -> Result<(PgTransaction<'static>, Sandbox)> {
        let mut transaction = self.pool.begin().await?;
        let sandbox =
            sandboxes::lock_if_epoch_matches(&mut transaction, &self.sandbox_id, self.epoch, &self.home)
                .await?;
        Ok((transaction, sandbox.ok_or(Fenced)?))
    }

    /// Fails with [`Fenced`] as a write would, but takes no lock.
    pub async fn urgent_requests(&self) -> Result<UrgentRequests> {
        Ok(placement::urgent_requests(&self.pool, &self.sandbox_id, self.epoch).await?.ok_or(Fenced)?)
    }
}
