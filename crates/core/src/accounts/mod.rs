//! Accounts, which own everything else.

pub mod audit;
pub mod credit;
pub mod deliveries;
pub mod limits;
pub mod projects;
pub mod tokens;
pub mod usage;
pub mod webhooks;

use anyhow::Result;
use berm_types::id::AccountId;
use sqlx::PgPool;

#[derive(Debug)]
pub struct Account {
    pub id: AccountId,
    pub name: String,
}

/// Returns `None` if the name is taken.
pub async fn create(pool: &PgPool, name: &str) -> Result<Option<Account>> {
    let query = sqlx::query_as!(
        Account,
        "INSERT INTO accounts (id, name) VALUES ($1, $2) ON CONFLICT DO NOTHING RETURNING id, name",
        AccountId::random() as _,
        name
    );
    Ok(query.fetch_optional(pool).await?)
}

/// If one account's name is another's id, the id wins.
pub async fn find(pool: &PgPool, name_or_id: &str) -> Result<Option<Account>> {
    let query = sqlx::query_as!(
        Account,
        "SELECT id, name FROM accounts WHERE $1 IN (id, name) ORDER BY id = $1 DESC",
        name_or_id
    );
    Ok(query.fetch_optional(pool).await?)
}

pub async fn list(pool: &PgPool) -> Result<Vec<Account>> {
    Ok(sqlx::query_as!(Account, "SELECT id, name FROM accounts ORDER BY name").fetch_all(pool).await?)
}
