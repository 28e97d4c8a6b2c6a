//! `berm image`.

use std::fs::File;
use std::io::{Write, stdin, stdout};
use std::path::PathBuf;

use anyhow::{Context, Result};
use berm_core::db::page::Window;
use berm_core::engine::images;
use berm_images::{Limit, Source};
use berm_types::images::ImageName;
use berm_worker::Cache;
use clap::Subcommand;

use crate::installation::Installation;

#[derive(Subcommand)]
pub enum Image {
    /// Build the default image from Debian 13's packages, and use it for new sandboxes
    Build {
        /// Rebuild the image and this host's guest kernel with the latest packages, even if both are cached
        #[arg(long)]
        fresh: bool,
        #[command(flatten)]
        cache: Cache,
    },
    /// Pull an image from a registry, and print its digest
    Pull {
        /// The name that new Environments use to select the image
        name: ImageName,
        /// The image to pull, written as for `docker pull`, such as `python:3.13-slim`
        reference: String,
        #[arg(long, env = "BERM_REGISTRY_USERNAME", requires = "password")]
        username: Option<String>,
        #[arg(long, env = "BERM_REGISTRY_PASSWORD", requires = "username", hide_env_values = true)]
        password: Option<String>,
        /// Use HTTP without TLS. A registry on a loopback address is always reached without TLS
        #[arg(long)]
        plain_http: bool,
        #[command(flatten)]
        limit: Limit,
    },
    /// Import an OCI archive, the output of `docker save` or a root tarball, and print its digest
    Import {
        /// The name that new Environments use to select the image
        name: ImageName,
        /// The archive, or `-` for standard input. May be uncompressed, or compressed with gzip, zstd or xz
        file: PathBuf,
        #[command(flatten)]
        limit: Limit,
    },
    /// Print each image's name, digest and size in bytes
    List,
    /// Delete an image's name. Existing sandboxes keep the image
    Delete { name: ImageName },
}

impl Image {
    pub async fn run(self, installation: &Installation) -> Result<()> {
        let pool = installation.database().await?;
        let store = installation.store(&pool).await?;
        let (name, digest) = match self {
            Self::Build { fresh, cache } => {
                if fresh {
                    cache.kernel(true).await?;
                }
                let (digest, file) = cache.default_image(fresh).await?;
                images::upload_as(&pool, &store, &digest, &file).await?;
                (ImageName::default(), digest)
            }
            Self::Pull { name, reference, username, password, plain_http, limit } => {
                let source = Source { reference, login: username.zip(password), plain_http };
                let file = berm_images::pull(source, limit).await?;
                (name, images::upload(&pool, &store, file.path()).await?)
            }
            Self::Import { name, file, limit } => {
                anyhow::ensure!(
                    !file.is_dir(),
                    "{} is a folder; pack it with `tar -C FOLDER -c .` first",
                    file.display()
                );
                let imported = if file.as_os_str() == "-" {
                    berm_images::import(stdin(), limit)
                } else {
                    File::open(&file).map_err(Into::into).and_then(|file| berm_images::import(file, limit))
                };
                let imported = imported.with_context(|| format!("cannot import {}", file.display()))?;
                (name, images::upload(&pool, &store, imported.path()).await?)
            }
            Self::List => {
                for image in images::list(&pool, Window::ALL).await?.items {
                    writeln!(stdout(), "{}\t{}\t{}", image.name, image.digest, image.bytes)?;
                }
                return Ok(());
            }
            Self::Delete { name } => return images::delete(&mut *pool.acquire().await?, &name).await,
        };
        images::record(&mut *pool.acquire().await?, &name, &digest).await?;
        Ok(writeln!(stdout(), "{digest}")?)
    }
}
