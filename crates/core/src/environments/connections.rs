//! An Environment's egress credentials and MCP servers. Both are a name, settings that can be read
//! back, and values that are sealed and cannot.

use anyhow::{Result, ensure};
use chrono::{DateTime, Utc};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sqlx::types::Json;
use sqlx::{FromRow, PgConnection, PgPool};
use utoipa::ToSchema;

use crate::apps::secrets::Values;
use crate::db::master_key::MasterKey;
use crate::db::page::{Page, Window};
use crate::failure::{Code, Failure};
use crate::id::{EnvironmentId, random_text};

const LIMIT: i64 = 32;
/// An MCP server's shorter values are settings such as `1`, whose masking would garble all output.
const MASKED_BYTES: usize = 8;

pub trait Settings: Serialize + DeserializeOwned + Send + Sync + Unpin + 'static {
    /// The prefix of its ids, and its kind in the table.
    const PREFIX: &str;
    const NOUN: &str;
    /// Whether it is among the network's rules.
    const IS_RULE: bool = false;

    fn new_id() -> String {
        format!("{}_{}", Self::PREFIX, random_text(24))
    }
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct EgressCredential {
    pub domains: Vec<String>,
    pub enabled: bool,
}

impl Settings for EgressCredential {
    const PREFIX: &str = "cred";
    const NOUN: &str = "egress credential";
    const IS_RULE: bool = true;
}

/// Has a `command` with `args`, or a `url`.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct McpServer {
    pub command: Option<String>,
    pub args: Vec<String>,
    pub url: Option<String>,
}

impl Settings for McpServer {
    const PREFIX: &str = "mcp";
    const NOUN: &str = "MCP server";
}

#[derive(Debug, Serialize, FromRow, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Connection<S> {
    pub id: String,
    #[serde(skip)]
    pub seq: i64,
    pub name: String,
    #[serde(flatten)]
    #[sqlx(json)]
    pub settings: S,
    /// The names of its headers or credentials, whose values are never shown.
    pub secret_names: Vec<String>,
    #[serde(skip)]
    sealed: Option<Vec<u8>>,
    pub created_at: DateTime<Utc>,
}

impl<S> Connection<S> {
    pub fn values(&self, key: &MasterKey) -> Result<Values> {
        self.sealed.as_ref().map_or(Ok(Values::new()), |sealed| key.unseal(&self.id, sealed))
    }
}

/// The columns of a [`Connection`].
macro_rules! columns {
    () => {
        "id, seq, name, settings, secret_names, sealed, created_at"
    };
}

/// Creates or replaces. The Environment's sandbox must be locked.
pub async fn put<S: Settings>(
    db: &mut PgConnection,
    key: &MasterKey,
    environment: &EnvironmentId,
    id: &str,
    (name, settings, values): (&str, &S, &Values),
) -> Result<()> {
    let select = "SELECT count(*), coalesce(bool_or(name = $4), false) FROM connections WHERE environment_id = $1 AND kind = $2 AND id <> $3";
    let (others, taken): (i64, bool) = sqlx::query_as(select)
        .bind(environment)
        .bind(S::PREFIX)
        .bind(id)
        .bind(name)
        .fetch_one(&mut *db)
        .await?;
    ensure!(
        !taken,
        Failure::new(Code::NameTaken, format!("The Environment has an {} named `{name}`.", S::NOUN))
    );
    ensure!(
        others < LIMIT,
        Failure::new(Code::LimitReached, format!("An Environment has at most {LIMIT} {}s.", S::NOUN))
    );
    sqlx::query(
        "INSERT INTO connections (id, environment_id, kind, name, settings, secret_names, sealed) VALUES ($1, $2, $3, $4, $5, $6, $7)
         ON CONFLICT (id) DO UPDATE SET name = $4, settings = $5, secret_names = $6, sealed = $7",
    )
    .bind(id)
    .bind(environment)
    .bind(S::PREFIX)
    .bind(name)
    .bind(Json(settings))
    .bind(values.keys().cloned().collect::<Vec<_>>())
    .bind(key.seal(id, values)?)
    .execute(db)
    .await?;
    Ok(())
}

pub async fn get<S: Settings>(
    db: &mut PgConnection,
    environment: &EnvironmentId,
    id: &str,
) -> Result<Connection<S>> {
    let select = concat!(
        "SELECT ",
        columns!(),
        " FROM connections WHERE id = $1 AND environment_id = $2 AND kind = $3"
    );
    let found = sqlx::query_as(select).bind(id).bind(environment).bind(S::PREFIX).fetch_optional(db).await?;
    Ok(found.ok_or(Failure::not_found(S::NOUN))?)
}

pub async fn delete<S: Settings>(db: &mut PgConnection, environment: &EnvironmentId, id: &str) -> Result<()> {
    get::<S>(db, environment, id).await?;
    sqlx::query("DELETE FROM connections WHERE id = $1").bind(id).execute(db).await?;
    Ok(())
}

pub async fn list<S: Settings>(
    pool: &PgPool,
    environment: &EnvironmentId,
    window: Window,
) -> Result<Page<Connection<S>>> {
    let select = concat!(
        "SELECT ",
        columns!(),
        " FROM connections WHERE seq < $1 AND environment_id = $3 AND kind = $4 ORDER BY seq DESC LIMIT $2"
    );
    let rows = window.query(select).bind(environment).bind(S::PREFIX).fetch_all(pool).await?;
    Ok(window.page(rows, |connection: &Connection<S>| connection.seq))
}

/// Oldest first.
pub(crate) async fn all<S: Settings>(db: &mut PgConnection, environment: &str) -> Result<Vec<Connection<S>>> {
    let select = concat!(
        "SELECT ",
        columns!(),
        " FROM connections WHERE environment_id = $1 AND kind = $2 ORDER BY seq"
    );
    Ok(sqlx::query_as(select).bind(environment).bind(S::PREFIX).fetch_all(db).await?)
}

/// A fork gets the MCP servers under new ids, and no credential of any kind.
pub(crate) async fn inherit(db: &mut PgConnection, source: &str, child: &EnvironmentId) -> Result<()> {
    for server in all::<McpServer>(db, source).await? {
        let insert = "INSERT INTO connections (id, environment_id, kind, name, settings, secret_names)
                      SELECT $1, $2, kind, name, settings, '{}' FROM connections WHERE id = $3";
        sqlx::query(insert).bind(McpServer::new_id()).bind(child).bind(server.id).execute(&mut *db).await?;
    }
    Ok(())
}

/// The file in the form that agent CLIs read, and the credentials that are in it.
pub async fn mcp_config(
    db: &mut PgConnection,
    key: &MasterKey,
    environment: &str,
) -> Result<(Value, Vec<(String, String)>)> {
    let (mut servers, mut secrets) = (serde_json::Map::new(), Vec::new());
    for server in all::<McpServer>(db, environment).await? {
        let (values, McpServer { command, args, url }) = (server.values(key)?, &server.settings);
        let entry = match url {
            Some(url) => json!({ "type": "http", "url": url, "headers": values }),
            None => json!({ "command": command, "args": args, "env": values }),
        };
        servers.insert(server.name, entry);
        secrets.extend(values.into_iter().filter(|(_, value)| value.len() >= MASKED_BYTES));
    }
    Ok((json!({ "mcpServers": servers }), secrets))
}
