//! Idempotency keys. A key is claimed in the transaction that records its request, so a request
//! that is refused leaves the key unused.

use std::str::FromStr;

use anyhow::{Result, ensure};
use berm_types::failure::{Code, Failure};
use berm_types::id::{JobId, MalformedId};
use sqlx::PgConnection;

/// The stored result of a request, from which a retry is answered.
#[derive(Debug, Clone)]
pub struct Receipt {
    pub job_id: Option<JobId>,
    /// The id of the resource that the request created or changed.
    pub resource_id: Option<String>,
}

impl Receipt {
    pub fn of(resource: &impl ToString, job: Option<&JobId>) -> Self {
        Self { job_id: job.cloned(), resource_id: Some(resource.to_string()) }
    }

    pub fn resource_id(&self) -> &str {
        self.resource_id.as_deref().unwrap_or_default()
    }

    pub fn resource<T: FromStr<Err = MalformedId>>(&self) -> Result<T> {
        Ok(self.resource_id().parse()?)
    }
}

pub struct Key<'a> {
    pub scope: &'a str,
    pub key: &'a str,
    pub fingerprint: [u8; 32],
}

/// Claims the key for `receipt`, or returns the receipt of the request that already holds the key. Blocks
/// while another transaction is claiming the same key.
pub async fn claim(db: &mut PgConnection, key: &Key<'_>, receipt: &Receipt) -> Result<Option<Receipt>> {
    let inserted = sqlx::query!(
        "INSERT INTO idempotency_keys (scope, key, fingerprint, job_id, resource_id) VALUES ($1, $2, $3, $4, $5)
        ON CONFLICT DO NOTHING",
        key.scope, key.key, &key.fingerprint[..], receipt.job_id as _, receipt.resource_id
    ).execute(&mut *db).await?;
    if inserted.rows_affected() == 1 {
        return Ok(None);
    }
    let earlier = sqlx::query!(
        "SELECT job_id, resource_id, fingerprint FROM idempotency_keys WHERE scope = $1 AND key = $2",
        key.scope,
        key.key
    )
    .fetch_one(db)
    .await?;
    let message = "This Idempotency-Key was used for a different request.";
    ensure!(earlier.fingerprint == key.fingerprint, Failure::new(Code::IdempotencyConflict, message));
    Ok(Some(Receipt { job_id: earlier.job_id, resource_id: earlier.resource_id }))
}
