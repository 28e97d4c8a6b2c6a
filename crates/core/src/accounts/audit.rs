//! The audit log: which token has changed what. It holds no query and no body of any request.

use anyhow::Result;
use berm_types::audit::AuditEntry;
use berm_types::id::{AccountId, JobId, TokenId};
use chrono::{DateTime, Utc};
use sqlx::{PgConnection, PgPool};

use super::tokens::StoredToken;
use crate::db::page::{Page, Window};

/// The most that is kept of an action or an id. Both can come from a request's path.
const MAX_TEXT_CHARS: i32 = 500;

/// One request or command.
#[derive(Debug, Clone)]
pub struct Action {
    account: AccountId,
    token_id: Option<TokenId>,
    token_name: Option<String>,
    description: String,
    /// What the path names. The E2B id of a sandbox is recorded as the id of its Environment.
    target: Option<String>,
}

impl Action {
    pub fn of_request(token: &StoredToken, method: &str, path: &str, target: Option<String>) -> Self {
        Self {
            account: token.scope.account_id.clone(),
            token_id: Some(token.id.clone()),
            token_name: Some(token.name.clone()),
            description: format!("{method} {path}"),
            target,
        }
    }

    /// A command that an operator runs against the database.
    pub fn of_command(account: &AccountId, command: String) -> Self {
        Self {
            account: account.clone(),
            token_id: None,
            token_name: None,
            description: command,
            target: None,
        }
    }

    /// Call this in the transaction of the change.
    pub async fn record(
        &self,
        db: &mut PgConnection,
        resource: Option<&str>,
        job: Option<&JobId>,
    ) -> Result<()> {
        sqlx::query!(
            "INSERT INTO audit_entries (account_id, token_id, token_name, action, target_id, resource_id, job_id)
            VALUES ($1, $2, $3, left($4, $8), coalesce((SELECT id FROM environments WHERE host_id = $5), left($5, $8)),
                nullif($6, $5), $7)",
            self.account.as_str(),
            self.token_id as _,
            self.token_name,
            self.description,
            self.target,
            resource,
            job as _,
            MAX_TEXT_CHARS
        )
        .execute(db)
        .await?;
        Ok(())
    }

    /// For an action that has no transaction. Call this first, so that no action goes unrecorded.
    pub async fn record_alone(&self, pool: &PgPool) -> Result<()> {
        self.record(&mut *pool.acquire().await?, None, None).await
    }

    /// Like [`Self::record_alone`], for an action that a client repeats often, such as a keystroke. The same action
    /// is recorded once a minute.
    pub async fn record_repeated(&self, pool: &PgPool) -> Result<()> {
        let recent = sqlx::query!(
            "SELECT FROM audit_entries
            WHERE target_id = $1 AND created_at > now() - interval '1 min' AND token_id = $2 AND action = $3 LIMIT 1",
            self.target,
            self.token_id as _,
            self.description
        );
        if recent.fetch_optional(pool).await?.is_some() { Ok(()) } else { self.record_alone(pool).await }
    }
}

pub struct Filter<'a> {
    pub from: Option<DateTime<Utc>>,
    pub to: Option<DateTime<Utc>>,
    pub token: Option<&'a TokenId>,
    /// Matches both the target and the resource.
    pub resource: Option<&'a str>,
}

pub async fn list(
    pool: &PgPool,
    account: &AccountId,
    filter: Filter<'_>,
    window: Window,
) -> Result<Page<AuditEntry>> {
    let query = sqlx::query_as!(
        AuditEntry,
        "SELECT seq, token_id, token_name, action, target_id, resource_id, job_id, created_at FROM audit_entries
        WHERE account_id = $1 AND ($2::timestamptz IS NULL OR created_at >= $2) AND ($3::timestamptz IS NULL OR created_at < $3)
            AND ($4::text IS NULL OR token_id = $4) AND ($5::text IS NULL OR target_id = $5 OR resource_id = $5)
            AND seq < $6
        ORDER BY seq DESC LIMIT $7",
        account.as_str(),
        filter.from,
        filter.to,
        filter.token as _,
        filter.resource,
        window.before,
        window.rows_to_fetch()
    );
    Ok(window.page(query.fetch_all(pool).await?, |entry| entry.seq))
}
