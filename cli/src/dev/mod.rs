//! `berm dev`: a whole installation in one folder.

mod processes;
mod welcome;

use std::ffi::OsString;
use std::fs;
use std::net::{SocketAddr, TcpListener};
use std::time::Duration;

use anyhow::{Context, Result};
use berm_core::engine::images;
use berm_storage::Store;
use berm_types::images::ImageName;
use berm_worker::drivers::Choice;
use berm_worker::sys::files;
use clap::{ArgMatches, Args, value_parser};
use sqlx::PgPool;

use self::processes::{Processes, Role};
use crate::client::note;
use crate::installation::Installation;
use crate::on_signal;
use crate::postgres::{self, Postgres};
use crate::roles::Listen;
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

pub type Variables = Vec<(OsString, OsString)>;

/// Every setting of `berm dev` as its `BERM_*` variable, which is how the roles get them.
pub fn as_variables(berm: &clap::Command, matches: &ArgMatches) -> Variables {
    let settings = berm.find_subcommand("dev").into_iter().flat_map(clap::Command::get_arguments);
    let variable = |setting: &clap::Arg| {
        let name = setting.get_env()?;
        Some((
            name.into(),
            matches.subcommand_matches("dev")?.get_raw(setting.get_id().as_str())?.next()?.into(),
        ))
    };
    // The drain is short, because whoever presses Ctrl-C is waiting. Settings that were given come later, and win.
    let defaults =
        [("BERM_DRAIN_SECONDS", "10"), ("BERM_LOG", telemetry::DEV_FILTER), ("BERM_LOG_FORMAT", "text")];
    let defaults = defaults.into_iter().map(|(name, value)| (name.into(), value.into()));
    defaults.chain(settings.filter_map(variable)).collect()
}

pub async fn run(options: Options, variables: Variables) -> Result<()> {
    options.telemetry.start_dev_logging()?;
    let installation = &options.installation;
    let _lock = files::claim_folder(&installation.data_dir, "dev")?;
    let listener = telemetry::listen(options.address.listen, "--listen")?;
    let private = || Postgres::locate(&options.postgres, &installation.data_dir.join("postgres"));
    let postgres = installation.database_url.is_none().then(private).transpose()?;

    let shutdown = on_signal()?;
    let mut processes = Processes::new(variables, postgres);
    let result = shutdown.run_until_cancelled(serve(&options, listener, &mut processes)).await;
    let stopped = processes.stop(on_signal()?).await;
    fs::remove_file(installation.database_url_file()).ok();
    result.unwrap_or(Ok(())).and(stopped)
}

async fn serve(options: &Options, listener: TcpListener, processes: &mut Processes) -> Result<()> {
    let installation = &options.installation;
    note("Checking how this host can run sandboxes.");
    let choice = Choice::make(&options.worker).await?;
    note("Setting up the database and the default image.");
    if let Some(url) = processes.start_postgres().await? {
        files::write_private(&installation.database_url_file(), &url)?;
    }
    let pool = installation.connect().await?;
    provide_image(options, &pool, &installation.migrate(&pool).await?).await?;

    note("Starting the API, the scheduler and the workers.");
    let address = listener.local_addr()?;
    let workers =
        (1..=options.workers).map(|n| Role::Worker(installation.data_dir.join(format!("worker-{n}"))));
    for (position, role) in (0..).zip([Role::Api(listener), Role::Scheduler].into_iter().chain(workers)) {
        let metrics = options.telemetry.metrics_listen;
        processes.start(
            role,
            metrics.map(|first| SocketAddr::new(first.ip(), first.port().saturating_add(position))),
        )?;
    }
    while !processes.are_ready(&pool).await? {
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    let login =
        welcome::publish(&pool, &installation.data_dir, address).await.context("write client.json")?;
    pool.close().await;
    welcome::announce(&login, &installation.data_dir, &choice)?;
    processes.supervise().await
}

/// Keeps the default image that the installation has, if that can still be read.
async fn provide_image(options: &Options, pool: &PgPool, store: &Store) -> Result<()> {
    let (cache, mut kept) = (&options.worker.cache, None);
    if let Some(digest) = images::resolve(&mut *pool.acquire().await?, ImageName::DEFAULT).await? {
        match cache.image(store, &digest).await {
            Ok(file) => kept = Some((digest, file)),
            Err(error) => tracing::warn!("new sandboxes get a new default image, because {error}"),
        }
    }
    let (digest, file) = match kept {
        Some(kept) => kept,
        None => cache.default_image(false).await?,
    };
    images::upload_as(pool, store, &digest, &file).await?;
    images::record(&mut *pool.acquire().await?, &ImageName::default(), &digest).await
}
