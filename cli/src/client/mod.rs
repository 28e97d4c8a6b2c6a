//! The client. It uses the HTTP API and nothing else, so it works from any machine.

mod api;
mod apps;
mod batch;
pub mod connection;
mod copying;
mod environments;
mod history;
mod jobs;
mod packing;
mod printing;
mod runs;
mod sandboxes;
mod shell;
mod unpacking;

use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, Subcommand};

use self::api::Api;
use self::connection::Connection;
use self::printing::Printer;
pub use self::printing::note;

/// For a command that passes on another's exit code, when it is berm that failed.
const OWN_FAILURE: u8 = 125;

#[derive(Subcommand)]
pub enum Command {
    /// Work with Apps: Git workspaces with commands, previews and deployments
    App(Verb<apps::Command>),
    /// Work with Environments: root filesystems that take Runs, and can be forked and rolled back
    Env(Verb<environments::Command>),
    /// Run a command in an Environment, with live output and its own exit code
    Run(Plain<runs::Command>),
    /// Open a shell in an Environment
    Shell(Plain<shell::Command>),
    /// Run each line of a file in its own fork of an Environment, and collect the results
    Batch(Plain<batch::Command>),
    /// List, follow and cancel jobs
    Job(Verb<jobs::Command>),
}

#[derive(Args)]
pub struct Verb<T: Subcommand> {
    #[command(subcommand)]
    command: T,
    #[command(flatten)]
    options: Options,
}

#[derive(Args)]
pub struct Plain<T: Args> {
    #[command(flatten)]
    command: T,
    #[command(flatten)]
    options: Options,
}

#[derive(Args)]
#[command(next_help_heading = "Client")]
struct Options {
    /// Print JSON, in the API's spelling, in place of tables and text
    #[arg(long, env = "BERM_JSON", global = true, value_parser = clap::builder::FalseyValueParser::new())]
    json: bool,
    #[command(flatten)]
    connection: Connection,
}

pub struct Client {
    api: Api,
    printer: Printer,
}

impl Options {
    fn open(self) -> Result<Client> {
        Ok(Client { api: Api::new(self.connection)?, printer: Printer { json: self.json } })
    }
}

impl Command {
    pub fn failure(&self) -> ExitCode {
        match self {
            Self::Run(_)
            | Self::Shell(_)
            | Self::Batch(_)
            | Self::App(Verb { command: apps::Command::Run { .. }, .. }) => OWN_FAILURE.into(),
            _ => ExitCode::FAILURE,
        }
    }

    pub async fn run(self) -> Result<ExitCode> {
        match self {
            Self::App(Verb { command, options }) => command.run(&options.open()?).await,
            Self::Env(Verb { command, options }) => command.run(&options.open()?).await,
            Self::Job(Verb { command, options }) => command.run(&options.open()?).await,
            Self::Run(Plain { command, options }) => command.run(&options.open()?).await,
            Self::Shell(Plain { command, options }) => command.run(&options.open()?).await,
            Self::Batch(Plain { command, options }) => command.run(&options.open()?).await,
        }
    }
}

fn text(value: &serde_json::Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn pair(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.into(), value.into())).ok_or("expected KEY=VALUE")
}

fn object(pairs: &[(String, String)]) -> serde_json::Value {
    pairs.iter().cloned().collect()
}
