//! Tokens. Only the hash of a token's secret is stored.

use anyhow::Result;
use berm_types::failure::Failure;
use berm_types::id::{AccountId, TokenId, random_text};
use chrono::{DateTime, TimeDelta, Utc};
use sqlx::{PgConnection, PgPool};

use crate::db::page::{Page, Window};
use crate::engine::scope::Scope;

/// A token's last use is written at most this often.
const LAST_USE_PRECISION: TimeDelta = TimeDelta::minutes(1);

#[derive(Debug, Clone)]
pub struct StoredToken {
    pub id: TokenId,
    pub seq: i64,
    pub name: String,
    pub scope: Scope,
    pub account_name: String,
    /// An operator's token also sees workers, and changes images.
    pub operator: bool,
    pub created_at: DateTime<Utc>,
    pub created_by: Option<TokenId>,
    pub expires_at: Option<DateTime<Utc>>,
    pub last_used_at: Option<DateTime<Utc>>,
    /// The limit of the token's account.
    pub requests_per_second: Option<i32>,
}

/// A query for the tokens `t` that meet a condition.
macro_rules! select_tokens {
    ($condition:literal, $($argument:tt)+) => {
        sqlx::query!(
            "SELECT t.id, t.seq, t.name, t.account_id, t.within, t.operator, t.created_at, t.created_by, t.expires_at,
                t.last_used_at, a.name AS account_name, a.limit_requests_per_second
            FROM tokens t JOIN accounts a ON a.id = t.account_id WHERE " + $condition,
            $($argument)+
        )
        .map(|row| StoredToken {
            id: row.id,
            seq: row.seq,
            name: row.name,
            scope: Scope { account_id: row.account_id, within: row.within },
            account_name: row.account_name,
            operator: row.operator,
            created_at: row.created_at,
            created_by: row.created_by,
            expires_at: row.expires_at,
            last_used_at: row.last_used_at,
            requests_per_second: row.limit_requests_per_second,
        })
    };
}

pub struct NewToken<'a> {
    pub id: &'a TokenId,
    pub scope: &'a Scope,
    pub name: &'a str,
    pub operator: bool,
    /// The new token expires no later than its maker.
    pub maker: Option<&'a StoredToken>,
    pub lifetime_seconds: Option<i64>,
}

/// Returns the token's secret, which cannot be retrieved later.
pub async fn create(db: &mut PgConnection, token: NewToken<'_>) -> Result<String> {
    let secret = format!("berm_{}", random_text(40));
    sqlx::query!(
        "INSERT INTO tokens (id, account_id, within, name, hash, operator, created_by, expires_at)
        VALUES ($1, $2, $3, $4, $5, $6, $7, least($8, now() + interval '1 s' * $9::bigint))",
        token.id.as_str(),
        token.scope.account_id.as_str(),
        token.scope.within,
        token.name,
        hash(&secret),
        token.operator,
        token.maker.map(|maker| maker.id.as_str()),
        token.maker.and_then(|maker| maker.expires_at),
        token.lifetime_seconds
    )
    .execute(db)
    .await?;
    Ok(secret)
}

pub async fn authenticate(pool: &PgPool, secret: &str) -> Result<Option<StoredToken>> {
    let query = select_tokens!("t.hash = $1 AND coalesce(t.expires_at > now(), true)", hash(secret));
    note_use(pool, query.fetch_optional(pool).await?).await
}

/// Like [`authenticate`], for a request with a credential that was derived from the token.
pub async fn authenticate_derived(pool: &PgPool, id: &TokenId) -> Result<Option<StoredToken>> {
    note_use(pool, find_valid(pool, id).await?).await
}

/// Whether the token is neither revoked nor expired.
pub async fn is_valid(pool: &PgPool, id: &TokenId) -> Result<bool> {
    Ok(find_valid(pool, id).await?.is_some())
}

async fn find_valid(pool: &PgPool, id: &TokenId) -> Result<Option<StoredToken>> {
    Ok(select_tokens!("t.id = $1 AND coalesce(t.expires_at > now(), true)", id.as_str())
        .fetch_optional(pool)
        .await?)
}

async fn note_use(pool: &PgPool, token: Option<StoredToken>) -> Result<Option<StoredToken>> {
    if let Some(token) = &token
        && token.last_used_at.is_none_or(|at| at + LAST_USE_PRECISION < Utc::now())
    {
        sqlx::query!(
            "UPDATE tokens SET last_used_at = now() WHERE id = (SELECT id FROM tokens WHERE id = $1 FOR NO KEY UPDATE SKIP LOCKED)",
            token.id.as_str()
        )
        .execute(pool)
        .await?;
    }
    Ok(token)
}

/// The tokens of one account, or of all.
pub async fn list(pool: &PgPool, account: Option<&AccountId>, window: Window) -> Result<Page<StoredToken>> {
    let query = select_tokens!(
        "account_id = coalesce($1, account_id) AND seq < $2 ORDER BY seq DESC LIMIT $3",
        account as _,
        window.before,
        window.rows_to_fetch()
    );
    Ok(window.page(query.fetch_all(pool).await?, |token| token.seq))
}

/// With an `account`, the tokens of other accounts are not found.
pub async fn get(db: &mut PgConnection, account: Option<&AccountId>, id: &TokenId) -> Result<StoredToken> {
    let query =
        select_tokens!("t.id = $1 AND account_id = coalesce($2, account_id)", id.as_str(), account as _);
    Ok(query.fetch_optional(db).await?.ok_or(Failure::not_found("token"))?)
}

pub async fn revoke(db: &mut PgConnection, token: &StoredToken) -> Result<()> {
    sqlx::query!("DELETE FROM tokens WHERE id = $1", token.id.as_str()).execute(db).await?;
    Ok(())
}

/// Revokes the tokens that are confined to a Project or an App which is being deleted.
pub(crate) async fn revoke_confined_to(db: &mut PgConnection, id: &str) -> Result<()> {
    sqlx::query!("DELETE FROM tokens WHERE within = $1", id).execute(db).await?;
    Ok(())
}

fn hash(secret: &str) -> Vec<u8> {
    blake3::hash(secret.as_bytes()).as_bytes().into()
}
