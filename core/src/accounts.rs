//! Accounts and their tokens. Only a token's hash is stored.

use anyhow::Result;
use chrono::{DateTime, Utc};
use serde::Serialize;
use sqlx::{FromRow, PgPool};

use crate::id::{AccountId, TokenId, random_text};

#[derive(Debug, Serialize, FromRow)]
pub struct Account {
    pub id: AccountId,
    pub name: String,
    pub created_at: DateTime<Utc>,
}

#[derive(Debug, Clone, FromRow)]
pub struct Token {
    pub id: TokenId,
    pub name: String,
    pub account_id: AccountId,
    pub account_name: String,
    /// An operator's token also sees workers.
    pub operator: bool,
}

macro_rules! select_tokens {
    ($rest:literal) => {
        concat!(
            "SELECT t.id, t.name, t.account_id, a.name AS account_name, t.operator
             FROM tokens t JOIN accounts a ON a.id = t.account_id ",
            $rest
        )
    };
}

/// Returns `None` if the name is taken.
pub async fn create(pool: &PgPool, name: &str) -> Result<Option<Account>> {
    let insert = "INSERT INTO accounts (id, name) VALUES ($1, $2) ON CONFLICT DO NOTHING RETURNING *";
    Ok(sqlx::query_as(insert).bind(AccountId::random()).bind(name).fetch_optional(pool).await?)
}

pub async fn find(pool: &PgPool, name_or_id: &str) -> Result<Option<Account>> {
    let select = "SELECT * FROM accounts WHERE $1 IN (id, name) ORDER BY id = $1 DESC";
    Ok(sqlx::query_as(select).bind(name_or_id).fetch_optional(pool).await?)
}

pub async fn list(pool: &PgPool) -> Result<Vec<Account>> {
    Ok(sqlx::query_as("SELECT * FROM accounts ORDER BY name").fetch_all(pool).await?)
}

/// Returns the token's value, which cannot be had again.
pub async fn create_token(pool: &PgPool, account: &AccountId, name: &str, operator: bool) -> Result<String> {
    let secret = format!("berm_{}", random_text(40));
    sqlx::query("INSERT INTO tokens (id, account_id, name, hash, operator) VALUES ($1, $2, $3, $4, $5)")
        .bind(TokenId::random())
        .bind(account)
        .bind(name)
        .bind(hash(&secret))
        .bind(operator)
        .execute(pool)
        .await?;
    Ok(secret)
}

pub async fn authenticate(pool: &PgPool, secret: &str) -> Result<Option<Token>> {
    Ok(sqlx::query_as(select_tokens!("WHERE t.hash = $1")).bind(hash(secret)).fetch_optional(pool).await?)
}

pub async fn list_tokens(pool: &PgPool) -> Result<Vec<Token>> {
    Ok(sqlx::query_as(select_tokens!("ORDER BY t.created_at")).fetch_all(pool).await?)
}

/// Returns whether there was such a token.
pub async fn revoke_token(pool: &PgPool, id: &TokenId) -> Result<bool> {
    Ok(sqlx::query("DELETE FROM tokens WHERE id = $1").bind(id).execute(pool).await?.rows_affected() > 0)
}

fn hash(secret: &str) -> [u8; 32] {
    blake3::hash(secret.as_bytes()).into()
}
