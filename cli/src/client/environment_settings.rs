//! `berm env set`, and the flags that it shares with `berm env create`.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use berm_types::environments::{
    Environment, EnvironmentChanges, Harness, NetworkPolicy, NewLabels, PolicyMode, Preset,
};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{ArgGroup, Args};
use reqwest::Method;

use super::reply::WithJson;
use super::sandboxes::{ENVIRONMENT, Target};
use super::{Client, parse_key_value};

#[derive(Args)]
pub struct NetworkOptions {
    /// Block all outbound connections, except to the domains given with --allow
    #[arg(long, conflicts_with = "allow_all")]
    block_all: bool,
    /// A domain that the Environment may reach, such as `example.com` or `*.example.com`
    #[arg(long, value_name = "DOMAIN", requires = "block_all")]
    allow: Vec<String>,
    /// Allow connections to all public hosts, except to the domains given with --deny
    #[arg(long)]
    allow_all: bool,
    /// A domain that the Environment may not reach
    #[arg(long, value_name = "DOMAIN", requires = "allow_all", conflicts_with = "block_all")]
    deny: Vec<String>,
}

impl NetworkOptions {
    /// `None` if no mode was chosen.
    pub fn into_policy(self) -> Option<NetworkPolicy> {
        if self.block_all {
            Some(NetworkPolicy { mode: PolicyMode::BlockAll, domain_exceptions: self.allow })
        } else {
            self.allow_all
                .then_some(NetworkPolicy { mode: PolicyMode::AllowAll, domain_exceptions: self.deny })
        }
    }
}

#[derive(Args)]
pub struct HarnessOptions {
    /// The command line of a coding agent. The agent receives each prompt on its standard input
    #[arg(long, value_name = "COMMAND")]
    harness: Option<String>,
    /// A ready-made coding agent. `create` also builds its image, and takes the model's key from your shell
    #[arg(long, conflicts_with = "harness", value_parser = preset_parser())]
    pub preset: Option<Preset>,
}

fn preset_parser() -> impl TypedValueParser<Value = Preset> {
    PossibleValuesParser::new(Preset::NAMES).try_map(|name| name.parse::<Preset>())
}

impl HarnessOptions {
    pub fn into_harness(self) -> Option<Harness> {
        let is_given = self.harness.is_some() || self.preset.is_some();
        is_given.then_some(Harness { command: self.harness, preset: self.preset })
    }
}

#[derive(Args)]
#[command(group = ArgGroup::new("change").required(true).multiple(true).args([
    "new_name", "env", "unset_env", "user", "ttl", "no_ttl", "harness", "preset", "no_harness", "label", "unset_label",
    "block_all", "allow_all",
]))]
pub struct SetOptions {
    #[command(flatten)]
    target: Target,
    /// Rename the Environment
    #[arg(long = "name", value_name = "NAME")]
    new_name: Option<String>,
    /// Set a variable for every later Run, process and terminal. Forks inherit it, so it is no place for a
    /// secret
    #[arg(long, short, value_name = "NAME=VALUE", value_parser = parse_key_value)]
    env: Vec<(String, String)>,
    /// Remove a variable
    #[arg(long, value_name = "NAME")]
    unset_env: Vec<String>,
    /// The default user of later Runs, processes and terminals
    #[arg(long, short)]
    user: Option<String>,
    /// Delete the Environment this many seconds from now
    #[arg(long, value_name = "SECONDS", conflicts_with = "no_ttl")]
    ttl: Option<u32>,
    /// Keep the Environment until you delete it
    #[arg(long)]
    no_ttl: bool,
    #[command(flatten)]
    harness: HarnessOptions,
    /// Remove the harness
    #[arg(long, conflicts_with_all = ["harness", "preset"])]
    no_harness: bool,
    /// Set a label
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_key_value)]
    label: Vec<(String, String)>,
    /// Remove a label
    #[arg(long, value_name = "KEY")]
    unset_label: Vec<String>,
    #[command(flatten)]
    network: NetworkOptions,
}

impl SetOptions {
    /// The settings, the labels and the network policy each take a request of their own.
    pub async fn run(self, Client { api, printer }: &Client) -> Result<()> {
        let path = ENVIRONMENT.resolve_path(api, &self.target.name).await?;
        let mut environment: WithJson<Environment> = api.get(&path).await?;
        if let Some(name) = self.new_name.as_ref().filter(|name| **name != environment.name) {
            ENVIRONMENT.require_unused_name(api, name).await?;
        }
        let labels = edited(&environment.labels, self.label, &self.unset_label)?;
        let labels_revision = environment.labels_revision.into();
        let changes = EnvironmentChanges {
            name: self.new_name,
            harness: set_or_remove(self.harness.into_harness(), self.no_harness),
            env: edited(&environment.env, self.env, &self.unset_env)?.map(Some),
            user: self.user.map(Some),
            ttl_seconds: set_or_remove(self.ttl.map(i64::from), self.no_ttl),
        };

        environment = api.mutate(Method::PATCH, &path, &changes).await?;
        if let Some(labels) = labels {
            environment = api.put(&format!("{path}/labels"), &NewLabels { labels, labels_revision }).await?;
        }
        if let Some(policy) = self.network.into_policy() {
            environment = api.put(&format!("{path}/network-policy"), &policy).await?;
        }
        printer.confirm(&environment, "Changed.")
    }
}

/// A field of a `PATCH`: absent to keep the setting, or null to remove it.
fn set_or_remove<T>(value: Option<T>, remove: bool) -> Option<Option<T>> {
    if remove { Some(None) } else { value.map(Some) }
}

/// Returns `None` if there is nothing to set or remove.
fn edited(
    current: &BTreeMap<String, String>,
    set: Vec<(String, String)>,
    removed: &[String],
) -> Result<Option<BTreeMap<String, String>>> {
    if set.is_empty() && removed.is_empty() {
        return Ok(None);
    }
    let mut entries = current.clone();
    entries.retain(|key, _| !removed.contains(key));
    for (key, value) in set {
        ensure!(!removed.contains(&key), "{key:?} is both set and removed");
        entries.insert(key, value);
    }
    Ok(Some(entries))
}
