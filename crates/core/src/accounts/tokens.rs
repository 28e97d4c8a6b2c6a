//! Tokens. Only the hash of a token's secret is stored.

use anyhow::Result;
use berm_types::failure::Failure;
use berm_types::id::{AccountId, TokenId, random_text};
use chrono::{DateTime, Utc};
use sqlx::{PgConnection, PgPool};

use crate::db::page::{Page, Window};
use crate::engine::scope::Scope;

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
}

/// A query for the tokens `t` that meet a condition.
macro_rules! select_tokens {
    ($condition:literal, $($argument:tt)+) => {
        sqlx::query!(
            "SELECT t.id, t.seq, t.name, t.account_id, t.within, t.operator, t.created_at, a.name AS account_name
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
        })
    };
}

/// Returns the token's secret, which cannot be retrieved later.
pub async fn create(
    db: &mut PgConnection,
    id: &TokenId,
    scope: &Scope,
    name: &str,
    operator: bool,
) -> Result<String> {
    let secret = format!("berm_{}", random_text(40));
    sqlx::query!(
        "INSERT INTO tokens (id, account_id, within, name, hash, operator) VALUES ($1, $2, $3, $4, $5, $6)",
        id.as_str(),
        scope.account_id.as_str(),
        scope.within,
        name,
        hash(&secret),
        operator
    )
    .execute(db)
    .await?;
    Ok(secret)
}

pub async fn authenticate(pool: &PgPool, secret: &str) -> Result<Option<StoredToken>> {
    Ok(select_tokens!("t.hash = $1", hash(secret)).fetch_optional(pool).await?)
}

pub async fn exists(pool: &PgPool, id: &TokenId) -> Result<bool> {
    Ok(sqlx::query!("SELECT id FROM tokens WHERE id = $1", id.as_str()).fetch_optional(pool).await?.is_some())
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
