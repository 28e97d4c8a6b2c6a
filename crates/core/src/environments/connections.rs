//! An Environment's egress credentials and MCP servers, which are stored alike. Each has a name, settings that
//! can be read back, and secret values that are sealed and cannot.

use anyhow::{Result, ensure};
use berm_types::connections::{Connection, EgressCredential, McpServer};
use berm_types::failure::{Code, Failure};
use berm_types::id::{EnvironmentId, random_text};
use chrono::{DateTime, Utc};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use sqlx::PgConnection;
use sqlx::types::Json;

use crate::db::page::{Page, Window};
use crate::db::root_key::{RootKey, SecretValues};
use crate::engine::sandboxes::Sandbox;

/// The most connections of each kind that an Environment can have.
const MAX_PER_KIND: usize = 32;
/// An MCP server's values shorter than this are settings such as `1`. Masking them would garble all output.
const SHORTEST_MASKED_BYTES: usize = 8;

/// The readable settings of one kind of connection.
pub trait Settings: Serialize + DeserializeOwned + Send + Sync + Unpin + 'static {
    /// The prefix of this kind's ids, and the value of its `kind` column.
    const PREFIX: &str;
    /// What error messages call this kind.
    const NOUN: &str;
    /// Whether this kind is part of the network rules, which a worker must reload after a change.
    const IS_RULE: bool = false;

    fn new_id() -> String {
        format!("{}_{}", Self::PREFIX, random_text(24))
    }
}

impl Settings for EgressCredential {
    const PREFIX: &str = "cred";
    const NOUN: &str = "egress credential";
    const IS_RULE: bool = true;
}

impl Settings for McpServer {
    const PREFIX: &str = "mcp";
    const NOUN: &str = "MCP server";
}

/// Everything that a client has given for a connection.
pub struct Definition<S> {
    pub name: String,
    pub settings: S,
    pub secrets: SecretValues,
}

struct Row {
    id: String,
    seq: i64,
    name: String,
    settings: Value,
    secret_names: Vec<String>,
    sealed: Option<Vec<u8>>,
    created_at: DateTime<Utc>,
}

impl Row {
    fn into_public<S: Settings>(self) -> Result<Connection<S>> {
        let Self { id, seq, name, secret_names, created_at, .. } = self;
        Ok(Connection {
            id,
            seq,
            name,
            settings: serde_json::from_value(self.settings)?,
            secret_names,
            created_at,
        })
    }

    fn into_definition<S: Settings>(self, key: &RootKey) -> Result<Definition<S>> {
        let secrets = match &self.sealed {
            Some(sealed) => key.unseal(&self.id, sealed)?,
            None => SecretValues::new(),
        };
        Ok(Definition { name: self.name, settings: serde_json::from_value(self.settings)?, secrets })
    }
}

/// Creates or replaces a connection. The Environment's sandbox must be locked.
pub async fn put<S: Settings>(
    db: &mut PgConnection,
    key: &RootKey,
    environment: &EnvironmentId,
    id: &str,
    definition: &Definition<S>,
) -> Result<()> {
    let Definition { name, settings, secrets } = definition;
    let others = sqlx::query_scalar!(
        "SELECT name FROM connections WHERE environment_id = $1 AND kind = $2 AND id <> $3",
        environment.as_str(),
        S::PREFIX,
        id
    )
    .fetch_all(&mut *db)
    .await?;
    ensure!(
        !others.contains(name),
        Failure::new(Code::NameTaken, format!("The Environment has an {} named `{name}`.", S::NOUN))
    );
    ensure!(
        others.len() < MAX_PER_KIND,
        Failure::new(Code::LimitReached, format!("An Environment has at most {MAX_PER_KIND} {}s.", S::NOUN))
    );

    let secret_names: Vec<_> = secrets.keys().cloned().collect();
    sqlx::query!(
        "INSERT INTO connections (id, environment_id, kind, name, settings, secret_names, sealed)
        VALUES ($1, $2, $3, $4, $5, $6, $7)
        ON CONFLICT (id) DO UPDATE SET name = $4, settings = $5, secret_names = $6, sealed = $7",
        id,
        environment.as_str(),
        S::PREFIX,
        name,
        Json(settings) as _,
        &secret_names,
        key.seal(id, secrets)?
    )
    .execute(db)
    .await?;
    Ok(())
}

async fn row<S: Settings>(db: &mut PgConnection, environment: &EnvironmentId, id: &str) -> Result<Row> {
    let query = sqlx::query_as!(
        Row,
        "SELECT id, seq, name, settings, secret_names, sealed, created_at FROM connections
        WHERE id = $1 AND environment_id = $2 AND kind = $3",
        id,
        environment.as_str(),
        S::PREFIX
    );
    Ok(query.fetch_optional(db).await?.ok_or(Failure::not_found(S::NOUN))?)
}

/// Newest first.
async fn rows<S: Settings>(db: &mut PgConnection, environment: &str, window: Window) -> Result<Vec<Row>> {
    let query = sqlx::query_as!(
        Row,
        "SELECT id, seq, name, settings, secret_names, sealed, created_at FROM connections
        WHERE environment_id = $1 AND kind = $2 AND seq < $3 ORDER BY seq DESC LIMIT $4",
        environment,
        S::PREFIX,
        window.before,
        window.rows_to_fetch()
    );
    Ok(query.fetch_all(db).await?)
}

pub async fn get<S: Settings>(
    db: &mut PgConnection,
    environment: &EnvironmentId,
    id: &str,
) -> Result<Connection<S>> {
    row::<S>(db, environment, id).await?.into_public()
}

pub async fn definition<S: Settings>(
    db: &mut PgConnection,
    key: &RootKey,
    environment: &EnvironmentId,
    id: &str,
) -> Result<Definition<S>> {
    row::<S>(db, environment, id).await?.into_definition(key)
}

/// Oldest first.
async fn definitions<S: Settings>(
    db: &mut PgConnection,
    key: &RootKey,
    environment: &str,
) -> Result<Vec<Definition<S>>> {
    rows::<S>(db, environment, Window::ALL)
        .await?
        .into_iter()
        .rev()
        .map(|row| row.into_definition(key))
        .collect()
}

pub async fn list<S: Settings>(
    db: &mut PgConnection,
    environment: &EnvironmentId,
    window: Window,
) -> Result<Page<Connection<S>>> {
    let rows = rows::<S>(db, environment.as_str(), window).await?;
    let connections = rows.into_iter().map(Row::into_public).collect::<Result<_>>()?;
    Ok(window.page(connections, |connection: &Connection<S>| connection.seq))
}

pub async fn delete<S: Settings>(db: &mut PgConnection, environment: &EnvironmentId, id: &str) -> Result<()> {
    row::<S>(db, environment, id).await?;
    sqlx::query!("DELETE FROM connections WHERE id = $1", id).execute(db).await?;
    Ok(())
}

/// A fork gets its source's MCP servers under new ids, and no secret value of any kind.
pub(crate) async fn inherit(db: &mut PgConnection, source: &str, child: &EnvironmentId) -> Result<()> {
    for server in rows::<McpServer>(db, source, Window::ALL).await?.into_iter().rev() {
        sqlx::query!(
            "INSERT INTO connections (id, environment_id, kind, name, settings, secret_names) VALUES ($1, $2, $3, $4, $5, '{}')",
            McpServer::new_id(), child.as_str(), McpServer::PREFIX, server.name, server.settings
        ).execute(&mut *db).await?;
    }
    Ok(())
}

/// Lets an Environment use the egress credentials that `lender` has at any time. Its own forks do not inherit this.
pub(crate) async fn set_lender(
    db: &mut PgConnection,
    borrower: &Sandbox,
    lender: Option<&Sandbox>,
) -> Result<()> {
    let lender = lender.map(|lender| &lender.owner_id);
    sqlx::query!("UPDATE environments SET lender_id = $2 WHERE id = $1", borrower.owner_id, lender)
        .execute(db)
        .await?;
    Ok(())
}

/// The Environment's own egress credentials, and those of its lender. Oldest first.
pub(crate) async fn usable_credentials(
    db: &mut PgConnection,
    key: &RootKey,
    environment: &str,
) -> Result<Vec<Definition<EgressCredential>>> {
    let query = sqlx::query_as!(
        Row,
        "SELECT id, seq, name, settings, secret_names, sealed, created_at FROM connections
        WHERE environment_id IN ($1, (SELECT lender_id FROM environments WHERE id = $1)) AND kind = $2 ORDER BY seq",
        environment,
        EgressCredential::PREFIX
    );
    query.fetch_all(db).await?.into_iter().map(|row| row.into_definition(key)).collect()
}

pub struct McpConfig {
    /// In the form that agent CLIs read.
    pub json: Value,
    /// The names and values in `json` that must be masked in output.
    pub secrets: Vec<(String, String)>,
}

pub async fn mcp_config(db: &mut PgConnection, key: &RootKey, environment: &str) -> Result<McpConfig> {
    let mut servers = serde_json::Map::new();
    let mut to_mask = Vec::new();
    for Definition { name, settings, secrets } in definitions::<McpServer>(db, key, environment).await? {
        let entry = match settings.url {
            Some(url) => json!({ "type": "http", "url": url, "headers": secrets }),
            None => json!({ "command": settings.command, "args": settings.args, "env": secrets }),
        };
        servers.insert(name, entry);
        to_mask.extend(secrets.into_iter().filter(|(_, value)| value.len() >= SHORTEST_MASKED_BYTES));
    }
    Ok(McpConfig { json: json!({ "mcpServers": servers }), secrets: to_mask })
}
