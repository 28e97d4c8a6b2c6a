//! Accounts and their tokens. Only a token's hash is stored.

pub mod projects;
pub mod usage;

use anyhow::Result;
use chrono::{DateTime, Utc};
use serde::Serialize;
use sqlx::{FromRow, PgConnection, PgPool};

use crate::db::page::{Page, Window};
use crate::failure::Failure;
use crate::id::{AccountId, TokenId, random_text};

#[derive(Debug, Serialize, FromRow)]
pub struct Account {
    pub id: AccountId,
    pub name: String,
    pub created_at: DateTime<Utc>,
}

/// What a token reaches.
#[derive(Debug, Clone, FromRow)]
pub struct Scope {
    pub account_id: AccountId,
    /// The id of the one Project or App, if it is not the whole account.
    pub within: Option<String>,
}

impl Scope {
    pub fn of(account: &AccountId) -> Self {
        Self { account_id: account.clone(), within: None }
    }

    /// Idempotency keys belong to this.
    pub fn name(&self) -> &str {
        self.within.as_deref().unwrap_or(self.account_id.as_str())
    }

    /// The Project or the App, if the scope is one of that kind.
    pub fn narrowed_to<T: std::str::FromStr>(&self) -> Option<T> {
        self.within.as_ref()?.parse().ok()
    }
}

#[derive(Debug, Clone, FromRow)]
pub struct Token {
    pub id: TokenId,
    pub seq: i64,
    pub name: String,
    #[sqlx(flatten)]
    pub scope: Scope,
    pub account_name: String,
    /// An operator's token also sees workers, and changes images.
    pub operator: bool,
    pub created_at: DateTime<Utc>,
}

macro_rules! select_tokens {
    ($rest:literal) => {
        concat!(
            "SELECT t.id, t.seq, t.name, t.account_id, t.within, t.operator, t.created_at, a.name AS account_name
             FROM tokens t JOIN accounts a ON a.id = t.account_id ",
            $rest
        )
    };
}

/// Returns `None` if the name is taken.
pub async fn create(pool: &PgPool, name: &str) -> Result<Option<Account>> {
    let insert = "INSERT INTO accounts (id, name) VALUES ($1, $2) ON CONFLICT DO NOTHING RETURNING id, name, created_at";
    Ok(sqlx::query_as(insert).bind(AccountId::random()).bind(name).fetch_optional(pool).await?)
}

pub async fn find(pool: &PgPool, name_or_id: &str) -> Result<Option<Account>> {
    let select = "SELECT id, name, created_at FROM accounts WHERE $1 IN (id, name) ORDER BY id = $1 DESC";
    Ok(sqlx::query_as(select).bind(name_or_id).fetch_optional(pool).await?)
}

pub async fn list(pool: &PgPool) -> Result<Vec<Account>> {
    Ok(sqlx::query_as("SELECT id, name, created_at FROM accounts ORDER BY name").fetch_all(pool).await?)
}

/// Returns the token's value, which cannot be had again.
pub async fn create_token(
    db: &mut PgConnection,
    id: &TokenId,
    scope: &Scope,
    name: &str,
    operator: bool,
) -> Result<String> {
    let secret = format!("berm_{}", random_text(40));
    sqlx::query(
        "INSERT INTO tokens (id, account_id, within, name, hash, operator) VALUES ($1, $2, $3, $4, $5, $6)",
    )
    .bind(id)
    .bind(&scope.account_id)
    .bind(&scope.within)
    .bind(name)
    .bind(hash(&secret))
    .bind(operator)
    .execute(db)
    .await?;
    Ok(secret)
}

pub async fn authenticate(pool: &PgPool, secret: &str) -> Result<Option<Token>> {
    Ok(sqlx::query_as(select_tokens!("WHERE t.hash = $1")).bind(hash(secret)).fetch_optional(pool).await?)
}

pub async fn token_exists(pool: &PgPool, id: &TokenId) -> Result<bool> {
    Ok(sqlx::query_scalar("SELECT EXISTS (SELECT FROM tokens WHERE id = $1)")
        .bind(id)
        .fetch_one(pool)
        .await?)
}

/// Of one account, or of all.
pub async fn list_tokens(pool: &PgPool, account: Option<&AccountId>, window: Window) -> Result<Page<Token>> {
    let select =
        select_tokens!("WHERE seq < $1 AND account_id = coalesce($3, account_id) ORDER BY seq DESC LIMIT $2");
    Ok(window.page(window.query(select).bind(account).fetch_all(pool).await?, |token: &Token| token.seq))
}

pub async fn get_token(db: &mut PgConnection, account: Option<&AccountId>, id: &TokenId) -> Result<Token> {
    let select = select_tokens!("WHERE t.id = $1 AND account_id = coalesce($2, account_id)");
    Ok(sqlx::query_as(select)
        .bind(id)
        .bind(account)
        .fetch_optional(db)
        .await?
        .ok_or(Failure::not_found("token"))?)
}

pub async fn revoke_token(db: &mut PgConnection, token: &Token) -> Result<()> {
    sqlx::query("DELETE FROM tokens WHERE id = $1").bind(&token.id).execute(db).await?;
    Ok(())
}

fn hash(secret: &str) -> [u8; 32] {
    blake3::hash(secret.as_bytes()).into()
}
