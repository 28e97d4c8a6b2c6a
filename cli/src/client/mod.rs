//! The client. It uses the HTTP API and nothing else, so it works from any machine.

mod account;
mod api;
mod apps;
mod batch;
mod batches;
mod build_context;
pub mod builds;
pub mod connection;
mod copying;
pub mod e2b;
mod environment_connections;
mod environment_creation;
mod environment_settings;
mod environments;
mod errors;
mod events;
mod git_dir;
pub mod images;
mod interrupt;
mod jobs;
mod packing;
mod ports;
mod presets;
mod printing;
mod processes;
mod recipes;
mod reply;
mod runs;
mod sandboxes;
mod shell;
mod size_options;
mod unpacking;
mod waiting;
mod webhooks;
mod websocket;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, Subcommand};

use self::api::Api;
use self::connection::Connection;
use self::printing::Printer;
pub use self::printing::note;
use crate::installation::default_data_dir;

/// The exit code for berm's own failure, in commands that otherwise pass on a guest program's exit code.
const BERM_FAILED: u8 = 125;

#[derive(Subcommand)]
pub enum Command {
    /// Work with Apps: Git workspaces with commands, previews and deployments
    App(WithSubcommand<apps::Command>),
    /// Work with Environments: root filesystems that you can run commands in, fork and roll back
    Env(WithSubcommand<environments::Command>),
    /// Run a command in an Environment, stream the output, and exit with the command's exit code
    Run(WithArgs<runs::Command>),
    /// Open a shell in an Environment
    Shell(WithArgs<shell::Command>),
    /// Run each line of a file in its own fork of an Environment, and collect the results
    Batch(WithArgs<batch::Command>),
    /// List, pause, cancel, retry and delete batches
    Batches(WithSubcommand<batches::Command>),
    /// List, follow and cancel jobs
    Job(WithSubcommand<jobs::Command>),
    /// List the account's events, or follow them
    Events(WithArgs<events::Command>),
    /// Have the account's events sent to a URL
    Webhook(WithSubcommand<webhooks::Command>),
    /// List who has changed what in the account
    Audit(WithArgs<account::Audit>),
    /// Add up the account's usage and costs
    Usage(WithArgs<account::Usage>),
    /// Show the account's limits, and what counts against them
    Limits(ClientOptions),
    /// Print the variables that point E2B's SDKs at berm. Use it as: eval "$(berm e2b)"
    E2b(ClientOptions),
}

#[derive(Args)]
pub struct WithSubcommand<T: Subcommand> {
    #[command(subcommand)]
    command: T,
    #[command(flatten)]
    options: ClientOptions,
}

#[derive(Args)]
pub struct WithArgs<T: Args> {
    #[command(flatten)]
    command: T,
    #[command(flatten)]
    options: ClientOptions,
}

#[derive(Args)]
#[command(next_help_heading = "Client")]
pub struct ClientOptions {
    #[command(flatten)]
    api: ApiOptions,

    /// The data folder of `berm dev`, which contains `client.json`
    #[arg(long, env = "BERM_DATA_DIR", global = true, default_value_os_t = default_data_dir())]
    data_dir: PathBuf,
}

#[derive(Args)]
#[command(next_help_heading = "Client")]
pub struct ApiOptions {
    /// Print JSON with the API's field names, instead of tables and text
    #[arg(long, env = "BERM_JSON", global = true, value_parser = clap::builder::FalseyValueParser::new())]
    json: bool,
    #[command(flatten)]
    connection: Connection,
}

pub struct Client {
    api: Api,
    printer: Printer,
}

impl ClientOptions {
    fn into_client(self) -> Result<Client> {
        self.api.into_client(&self.data_dir)
    }
}

impl ApiOptions {
    pub fn into_client(self, data_dir: &Path) -> Result<Client> {
        Ok(Client { api: Api::new(self.connection, data_dir)?, printer: Printer { json: self.json } })
    }
}

impl Command {
    /// The exit code to use if this command returns an error.
    pub fn failure_code(&self) -> ExitCode {
        match self {
            Self::Run(_)
            | Self::Shell(_)
            | Self::Batch(_)
            | Self::App(WithSubcommand { command: apps::Command::Run { .. }, .. }) => BERM_FAILED.into(),
            _ => ExitCode::FAILURE,
        }
    }

    pub async fn run(self) -> Result<ExitCode> {
        match self {
            Self::App(WithSubcommand { command, options }) => command.run(&options.into_client()?).await,
            Self::Env(WithSubcommand { command, options }) => command.run(&options.into_client()?).await,
            Self::Batches(WithSubcommand { command, options }) => command.run(&options.into_client()?).await,
            Self::Job(WithSubcommand { command, options }) => command.run(&options.into_client()?).await,
            Self::Events(WithArgs { command, options }) => command.run(&options.into_client()?).await,
            Self::Webhook(WithSubcommand { command, options }) => command.run(&options.into_client()?).await,
            Self::Audit(WithArgs { command, options }) => command.run(&options.into_client()?).await,
            Self::Usage(WithArgs { command, options }) => command.run(&options.into_client()?).await,
            Self::Limits(options) => account::show_limits(&options.into_client()?).await,
            Self::E2b(options) => e2b::print(options),
            Self::Run(WithArgs { command, options }) => command.run(&options.into_client()?).await,
            Self::Shell(WithArgs { command, options }) => command.run(&options.into_client()?).await,
            Self::Batch(WithArgs { command, options }) => command.run(&options.into_client()?).await,
        }
    }
}

fn parse_key_value(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("expected KEY=VALUE")?;
    Ok((key.into(), value.into()))
}
