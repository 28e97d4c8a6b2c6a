//! `berm dev`: a whole installation in one folder.

mod processes;
mod welcome;

use std::ffi::OsString;
use std::fs;
use std::io::{self, Write};
use std::net::{SocketAddr, TcpListener};
use std::time::Duration;

use anyhow::{Context, Result};
use berm_core::engine::images::{self, ResolvedImage};
use berm_storage::Store;
use berm_types::images::ImageName;
use berm_worker::drivers::DriverChoice;
use berm_worker::sys::files;
use clap::{ArgMatches, Args, value_parser};
use sqlx::PgPool;

use self::processes::{Processes, Role};
use crate::installation::Installation;
use crate::postgres::{self, Postgres};
use crate::roles::Listen;
use crate::signals::on_signal;
use crate::telemetry::{self, Telemetry};

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    installation: Installation,
    #[command(flatten)]
    address: Listen,
    /// How many worker processes to run
    #[arg(long, env = "BERM_WORKERS", default_value_t = 1, value_parser = value_parser!(u16).range(..=16))]
    workers: u16,
    #[command(flatten)]
    worker: berm_worker::Settings,
    #[command(flatten)]
    scheduler: berm_scheduler::Settings,
    #[command(flatten)]
    api: berm_api::Settings,
    #[command(flatten)]
    postgres: postgres::Programs,
    #[command(flatten)]
    telemetry: Telemetry,
}

pub type EnvVars = Vec<(OsString, OsString)>;

/// Turns every setting of `berm dev` into its `BERM_*` variable, which is how the child processes get it.
pub fn settings_as_env_vars(berm: &clap::Command, matches: &ArgMatches) -> EnvVars {
    // The drain is short, because the user who presses Ctrl-C is waiting. The user's own settings are
    // appended to these defaults, and so override them.
    let defaults =
        [("BERM_DRAIN_SECONDS", "10"), ("BERM_LOG", telemetry::DEV_FILTER), ("BERM_LOG_FORMAT", "text")];
    let mut env_vars: EnvVars =
        defaults.into_iter().map(|(name, value)| (name.into(), value.into())).collect();
    let Some(dev_matches) = matches.subcommand_matches("dev") else { return env_vars };
    for setting in berm.find_subcommand("dev").into_iter().flat_map(clap::Command::get_arguments) {
        if let Some(name) = setting.get_env()
            && let Some(mut values) = dev_matches.get_raw(setting.get_id().as_str())
            && let Some(value) = values.next()
        {
            env_vars.push((name.into(), value.into()));
        }
    }
    env_vars
}

pub async fn run(options: Options, env_vars: EnvVars) -> Result<()> {
    options.telemetry.start_dev_logging()?;
    let installation = &options.installation;
    let _lock = files::lock_folder(&installation.data_dir, "dev")?;
    let listener = telemetry::listen(options.address.listen, "--listen")?;
    let postgres = match installation.database_url {
        Some(_) => None,
        None => Some(Postgres::locate(&options.postgres, &installation.data_dir.join("postgres"))?),
    };

    let shutdown = on_signal()?;
    let mut processes = Processes::new(env_vars, postgres);
    let result = shutdown.run_until_cancelled(serve(&options, listener, &mut processes)).await;
    let stopped = processes.stop(on_signal()?).await;
    fs::remove_file(installation.database_url_file()).ok();
    result.unwrap_or(Ok(())).and(stopped)
}

async fn serve(options: &Options, listener: TcpListener, processes: &mut Processes) -> Result<()> {
    let installation = &options.installation;
    show_progress("Checking how this host can run sandboxes.");
    let choice = DriverChoice::select(&options.worker).await?;
    show_progress("Setting up the database and the default image.");
    if let Some(url) = processes.start_postgres().await? {
        files::write_private(&installation.database_url_file(), &url)?;
    }
    let pool = installation.connect().await?;
    let store = installation.migrate(&pool).await?;
    ensure_default_image(options, &pool, &store).await?;

    show_progress("Starting the API, the scheduler and the workers.");
    let address = listener.local_addr()?;
    let mut roles = vec![Role::Api(listener), Role::Scheduler];
    for number in 1..=options.workers {
        roles.push(Role::Worker(installation.data_dir.join(format!("worker-{number}"))));
    }
    for (port_offset, role) in (0..).zip(roles) {
        let metrics = options
            .telemetry
            .metrics_listen
            .map(|first| SocketAddr::new(first.ip(), first.port().saturating_add(port_offset)));
        processes.start(role, metrics)?;
    }
    while !processes.are_ready(&pool).await? {
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    let login =
        welcome::write_login(&pool, &installation.data_dir, address).await.context("write client.json")?;
    pool.close().await;
    welcome::announce(&login, &installation.data_dir, &choice)?;
    processes.supervise().await
}

/// Progress goes to standard output, with the welcome, so that standard error has only problems.
fn show_progress(step: &str) {
    writeln!(io::stdout(), "{step}").ok();
}

/// Keeps the installation's default image if it can still be read, and otherwise provides a new one.
async fn ensure_default_image(options: &Options, pool: &PgPool, store: &Store) -> Result<()> {
    let cache = &options.worker.cache;
    let mut existing = None;
    if let Some(digest) = images::default_digest(&mut *pool.acquire().await?).await? {
        match cache.image(store, &digest).await {
            Ok(file) => existing = Some((digest, file)),
            Err(error) => tracing::warn!("new sandboxes get a new default image, because {error}"),
        }
    }
    if let Some((digest, file)) = existing {
        return images::upload_as(pool, store, &digest, &file).await;
    }
    let (digest, file) = cache.default_image(false).await?;
    images::upload_as(pool, store, &digest, &file).await?;
    let image = ResolvedImage::plain(digest, Default::default());
    images::record(&mut *pool.acquire().await?, None, &ImageName::default(), &image).await
}
