//! `berm env credential` and `berm env mcp`: an Environment's egress credentials and MCP servers.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use berm_types::connections::{EgressCredentialForm, McpServerForm};
use clap::{Args, Subcommand};
use reqwest::Method;
use serde::{Deserialize, Serialize};

use super::api::Api;
use super::printing::Columns;
use super::reply::{Identified, Untyped, WithJson};
use super::runs::read_secret;
use super::sandboxes::{ENVIRONMENT, Target};
use super::{Client, parse_key_value};

/// The differences between a credential and an MCP server that their commands must know.
struct Kind {
    /// The route of the collection, below the Environment's.
    route: &'static str,
    noun: &'static str,
    columns: Columns,
}

const CREDENTIAL: Kind = Kind {
    route: "/egress-credentials",
    noun: "credential",
    columns: &[
        ("NAME", "/name"),
        ("DOMAINS", "/domains"),
        ("HEADERS", "/secretNames"),
        ("ENABLED", "/enabled"),
    ],
};

const MCP_SERVER: Kind = Kind {
    route: "/mcp-servers",
    noun: "MCP server",
    columns: &[
        ("NAME", "/name"),
        ("COMMAND OR URL", "/command /url"),
        ("ARGS", "/args"),
        ("CREDENTIALS", "/secretNames"),
    ],
};

#[derive(Args)]
pub struct Item {
    #[command(flatten)]
    environment: Target,
    /// The name of the credential or the MCP server
    item: String,
}

#[derive(Subcommand)]
pub enum CredentialCommand {
    /// Create a credential, or change the given fields of the credential with this name
    Set {
        #[command(flatten)]
        item: Item,
        /// A domain whose HTTPS requests get the headers, such as `api.example.com` or `*.example.com`
        #[arg(long)]
        domain: Vec<String>,
        /// A header, and the variable of your shell that holds its value
        #[arg(long, value_name = "HEADER=VARIABLE", value_parser = parse_key_value)]
        header_from: Vec<(String, String)>,
        /// Turn the credential on or off
        #[arg(long, value_name = "true|false")]
        enabled: Option<bool>,
    },
    /// List an Environment's credentials, without their values
    #[command(visible_alias = "ls")]
    List(Target),
    /// Delete a credential
    #[command(visible_alias = "rm")]
    Delete(Item),
}

#[derive(Subcommand)]
pub enum McpCommand {
    /// Register an MCP server, or change the given fields of the server with this name
    Set {
        #[command(flatten)]
        item: Item,
        /// The address of a server that speaks HTTP
        #[arg(long, conflicts_with = "command")]
        server_url: Option<String>,
        /// A header for a --server-url or a variable for a command, and the variable of your shell that holds its value
        #[arg(long, value_name = "NAME=VARIABLE", value_parser = parse_key_value)]
        credential_from: Vec<(String, String)>,
        /// The program and arguments of a server that speaks over standard input and output
        #[arg(last = true)]
        command: Vec<String>,
    },
    /// List an Environment's MCP servers, without their credentials
    #[command(visible_alias = "ls")]
    List(Target),
    /// Delete an MCP server
    #[command(visible_alias = "rm")]
    Delete(Item),
}

impl CredentialCommand {
    pub async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Set { item, domain, header_from, enabled } => {
                let form = EgressCredentialForm {
                    name: Some(item.item.clone()),
                    domains: Some(domain).filter(|domains| !domains.is_empty()),
                    headers: read_values("--header-from", header_from)?,
                    enabled,
                };
                CREDENTIAL.set(client, &item, &form).await
            }
            Self::List(environment) => CREDENTIAL.list(client, &environment).await,
            Self::Delete(item) => CREDENTIAL.delete(client, &item).await,
        }
    }
}

impl McpCommand {
    pub async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Set { item, server_url, credential_from, command } => {
                let form = McpServerForm {
                    name: Some(item.item.clone()),
                    command: command.first().cloned(),
                    args: command.get(1..).map(<[String]>::to_vec),
                    url: server_url,
                    credentials: read_values("--credential-from", credential_from)?,
                };
                MCP_SERVER.set(client, &item, &form).await
            }
            Self::List(environment) => MCP_SERVER.list(client, &environment).await,
            Self::Delete(item) => MCP_SERVER.delete(client, &item).await,
        }
    }
}

/// Reads the variable of each name. Returns `None` for no names, which keeps the stored values.
fn read_values(flag: &str, variables: Vec<(String, String)>) -> Result<Option<BTreeMap<String, String>>> {
    let mut values = BTreeMap::new();
    for (name, variable) in variables {
        values.insert(name, read_secret(flag, &variable)?);
    }
    Ok(Some(values).filter(|values| !values.is_empty()))
}

#[derive(Deserialize)]
struct Named {
    id: String,
    name: String,
}

impl Kind {
    async fn collection_path(&self, api: &Api, environment: &Target) -> Result<String> {
        Ok(ENVIRONMENT.resolve_path(api, &environment.name).await? + self.route)
    }

    async fn find_path(api: &Api, collection: &str, name: &str) -> Result<Option<String>> {
        let all: Vec<Named> = api.list(collection, usize::MAX).await?;
        Ok(all.iter().find(|item| item.name == name).map(|item| format!("{collection}/{}", item.id)))
    }

    async fn set(&self, Client { api, printer }: &Client, item: &Item, form: &impl Serialize) -> Result<()> {
        let collection = self.collection_path(api, &item.environment).await?;
        let saved: WithJson<Identified> = match Self::find_path(api, &collection, &item.item).await? {
            Some(path) => api.mutate(Method::PATCH, &path, form).await?,
            None => api.post(&collection, form).await?,
        };
        printer.summary(&saved, &saved.id)
    }

    async fn list(&self, Client { api, printer }: &Client, environment: &Target) -> Result<()> {
        let all: Vec<Untyped> = api.list(&self.collection_path(api, environment).await?, usize::MAX).await?;
        printer.table(&all, self.columns)
    }

    async fn delete(&self, Client { api, printer }: &Client, item: &Item) -> Result<()> {
        let collection = self.collection_path(api, &item.environment).await?;
        let path = Self::find_path(api, &collection, &item.item).await?;
        let path = path.with_context(|| format!("it has no {} named {:?}", self.noun, item.item))?;
        printer.confirm(&api.delete::<Untyped>(&path).await?, "Deleted.")
    }
}
