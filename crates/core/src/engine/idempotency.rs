//! Idempotency keys. A key is claimed in the transaction that records its request, so a request
//! that is refused leaves the key unused.

use std::str::FromStr;

use anyhow::{Result, bail};
use sqlx::{FromRow, PgConnection};

use crate::failure::{Code, Failure};
use crate::id::{JobId, MalformedId};

/// What a request led to.
#[derive(Debug, Clone, FromRow)]
pub struct Receipt {
    pub job_id: Option<JobId>,
    /// What the request created.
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

/// Claims the key for `receipt`, or returns the receipt of the request that has it already.
/// While another transaction is claiming the same key, this waits for its outcome.
pub async fn claim(db: &mut PgConnection, key: &Key<'_>, receipt: &Receipt) -> Result<Option<Receipt>> {
    let inserted = sqlx::query(
        "INSERT INTO idempotency_keys (scope, key, fingerprint, job_id, resource_id)
         VALUES ($1, $2, $3, $4, $5) ON CONFLICT DO NOTHING",
    )
    .bind(key.scope)
    .bind(key.key)
    .bind(key.fingerprint)
    .bind(&receipt.job_id)
    .bind(&receipt.resource_id)
    .execute(&mut *db)
    .await?;
    if inserted.rows_affected() == 1 {
        return Ok(None);
    }
    find(db, key).await
}

/// The receipt of the request that has the key, if one does.
pub async fn find(db: &mut PgConnection, key: &Key<'_>) -> Result<Option<Receipt>> {
    let select =
        "SELECT job_id, resource_id, fingerprint = $3 FROM idempotency_keys WHERE scope = $1 AND key = $2";
    match sqlx::query_as(select)
        .bind(key.scope)
        .bind(key.key)
        .bind(key.fingerprint)
        .fetch_optional(db)
        .await?
    {
        Some((job_id, resource_id, true)) => Ok(Some(Receipt { job_id, resource_id })),
        Some(_) => bail!(Failure::new(
            Code::IdempotencyConflict,
            "This Idempotency-Key was used for a different request."
        )),
        None => Ok(None),
    }
}
