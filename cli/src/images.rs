//! `berm image`. Most of its commands go to the API. An operator who names the database can also change the
//! shared images directly, which needs no running API.

use std::io::{Write, stdin, stdout};
use std::path::Path;
use std::sync::atomic::AtomicBool;

use anyhow::{Context, Result, ensure};
use berm_core::db::page::Window;
use berm_core::engine::images::{self, ResolvedImage};
use berm_images::{ImageFile, Limit, RemoteImage, Source};
use berm_types::failure::Failure;
use berm_types::images::{ImageName, Pull};
use berm_worker::Cache;
use clap::{Args, Subcommand};

use crate::client::ApiOptions;
use crate::client::builds::{self, BuildOptions};
use crate::client::images::{self as through_api, Command as ImageCommand};
use crate::installation::Installation;

#[derive(Args)]
pub struct Options {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    installation: Installation,
    #[command(flatten)]
    api: ApiOptions,
}

#[derive(Subcommand)]
enum Command {
    /// Build an image from a Dockerfile, and print its digest. Without a name, build the default image from
    /// Debian 13's packages, and use it for new sandboxes
    Build {
        #[command(flatten)]
        dockerfile: Box<BuildOptions>,
        /// Rebuild the default image and this host's guest kernel with the latest packages, even if both are cached
        #[arg(long, conflicts_with = "name")]
        fresh: bool,
        #[command(flatten)]
        cache: Cache,
    },
    #[command(flatten)]
    Images(ImageCommand),
    #[command(flatten)]
    Builds(builds::Command),
}

impl Options {
    pub async fn run(self) -> Result<()> {
        let Self { command, installation, api } = self;
        let client = || api.into_client(&installation.data_dir);
        match command {
            Command::Build { dockerfile, fresh, cache } if dockerfile.name.is_none() => {
                build_default(&installation, &cache, fresh).await
            }
            Command::Build { dockerfile, .. } => dockerfile.run(&client()?).await,
            Command::Images(command) if installation.database_url.is_some() => {
                change_shared_images(&installation, command).await
            }
            Command::Images(command) => command.run(&client()?).await,
            Command::Builds(command) => command.run(&client()?).await,
        }
    }
}

async fn build_default(installation: &Installation, cache: &Cache, fresh: bool) -> Result<()> {
    let pool = installation.database().await?;
    let store = installation.store(&pool).await?;
    if fresh {
        cache.kernel(true).await?;
    }
    let (digest, file) = cache.default_image(fresh).await?;
    images::upload_as(&pool, &store, &digest, &file).await?;
    let image = ResolvedImage::plain(digest, Default::default());
    images::record(&mut *pool.acquire().await?, None, &ImageName::default(), &image).await?;
    Ok(writeln!(stdout(), "{}", image.digest)?)
}

async fn change_shared_images(installation: &Installation, command: ImageCommand) -> Result<()> {
    let pool = installation.database().await?;
    let store = installation.store(&pool).await?;
    let (name, made) = match command {
        ImageCommand::Pull { options, limit } => {
            let request = options.into_request();
            (request.name.clone(), tokio::task::spawn_blocking(move || pull(request, limit)).await??)
        }
        ImageCommand::Import { name, file, limit } => (name, import(&file, limit)?),
        ImageCommand::List => {
            return through_api::print_list(&images::list(&pool, None, None, Window::ALL).await?.items);
        }
        ImageCommand::Delete { name } => {
            ensure!(
                images::delete(&mut *pool.acquire().await?, None, &name).await?,
                Failure::not_found("image")
            );
            return Ok(());
        }
    };
    let image = ResolvedImage::plain(images::upload(&pool, &store, made.file.path()).await?, made.config);
    images::record(&mut *pool.acquire().await?, None, &name, &image).await?;
    Ok(writeln!(stdout(), "{}", image.digest)?)
}

fn pull(request: Pull, limit: Limit) -> Result<ImageFile> {
    let source = Source {
        reference: request.reference.parse()?,
        login: request.username.zip(request.password),
        plain_http: request.plain_http == Some(true),
        guard: None,
    };
    RemoteImage::find(source)?.download(limit, &AtomicBool::new(false))?.require_shell()
}

fn import(file: &Path, limit: Limit) -> Result<ImageFile> {
    let imported = match through_api::open_archive(file)? {
        Some(archive) => berm_images::import(archive, limit),
        None => berm_images::import(stdin(), limit),
    };
    imported.with_context(|| format!("cannot import {}", file.display()))
}
