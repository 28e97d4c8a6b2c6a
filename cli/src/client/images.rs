//! Pulling, importing, listing and deleting images.

use std::fs::File;
use std::io::{self, Write, stdin, stdout};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use berm_images::Limit;
use berm_types::envelopes::Data;
use berm_types::images::{Image, ImageName, Pull};
use clap::{Args, Subcommand};

use super::printing::with_spinner;
use super::reply::{Untyped, WithJson};
use super::{Client, copying, jobs};

#[derive(Subcommand)]
pub enum Command {
    /// Pull an image from a registry, and print its digest
    Pull {
        #[command(flatten)]
        options: PullOptions,
        #[command(flatten)]
        limit: Limit,
    },
    /// Import an OCI archive, the output of `docker save` or a root tarball, and print its digest
    Import {
        /// The name that new sandboxes use to select the image
        name: ImageName,
        /// The archive, or `-` for standard input. May be uncompressed, or compressed with gzip, zstd, xz or bzip2
        file: PathBuf,
        #[command(flatten)]
        limit: Limit,
    },
    /// Print each image's name, digest and size in bytes
    #[command(visible_alias = "ls")]
    List,
    /// Delete an image's name. Existing sandboxes keep the image
    Delete { name: ImageName },
}

#[derive(Args)]
pub struct PullOptions {
    /// The name that new sandboxes use to select the image
    name: ImageName,
    /// The image to pull, written as for `docker pull`, such as `python:3.13-slim`
    reference: String,
    #[command(flatten)]
    login: RegistryLogin,
}

#[derive(Args)]
pub struct RegistryLogin {
    /// The user name for the registry
    #[arg(long, env = "BERM_REGISTRY_USERNAME", requires = "password")]
    pub username: Option<String>,
    /// The password for the registry
    #[arg(long, env = "BERM_REGISTRY_PASSWORD", requires = "username", hide_env_values = true)]
    pub password: Option<String>,
    /// Reach the registry by HTTP without TLS. A registry on a loopback address is always reached without TLS
    #[arg(long)]
    pub plain_http: bool,
}

impl PullOptions {
    pub fn into_request(self) -> Pull {
        let RegistryLogin { username, password, plain_http } = self.login;
        Pull { name: self.name, reference: self.reference, username, password, plain_http: Some(plain_http) }
    }
}

/// Returns `None` for standard input.
pub fn open_archive(file: &Path) -> Result<Option<File>> {
    ensure!(!file.is_dir(), "{} is a folder; pack it with `tar -C FOLDER -c .` first", file.display());
    let open = || File::open(file).with_context(|| format!("cannot import {}", file.display()));
    (file.as_os_str() != "-").then(open).transpose()
}

pub fn print_list<'a>(images: impl IntoIterator<Item = &'a Image>) -> Result<()> {
    for image in images {
        writeln!(stdout(), "{}\t{}\t{}", image.name, image.digest, image.bytes)?;
    }
    Ok(())
}

impl Command {
    pub async fn run(self, Client { api, printer }: &Client) -> Result<()> {
        let image: WithJson<Image> = match self {
            Self::Pull { options, .. } => {
                jobs::run_as_job::<Data<_>>(api, "Pulling", "/v1/images", &options.into_request()).await?.data
            }
            Self::Import { name, file, .. } => {
                copying::upload(api, &format!("/v1/images/{name}"), seekable_archive(&file)?).await?
            }
            Self::List => {
                let images: Vec<WithJson<Image>> = api.list("/v1/images", usize::MAX).await?;
                return printer.json_or(&images, || print_list(images.iter().map(|image| &**image)));
            }
            Self::Delete { name } => {
                let deleted =
                    with_spinner("Deleting", api.delete::<Untyped>(&format!("/v1/images/{name}"))).await?;
                return printer.json_or(&deleted, || Ok(()));
            }
        };
        printer.summary(&image, &image.digest)
    }
}

/// An upload may have to be repeated, so a pipe is first copied to a temporary file.
fn seekable_archive(file: &Path) -> Result<File> {
    let mut copy = tempfile::tempfile()?;
    match open_archive(file)? {
        Some(archive) if archive.metadata()?.is_file() => return Ok(archive),
        Some(mut pipe) => io::copy(&mut pipe, &mut copy)?,
        None => io::copy(&mut stdin(), &mut copy)?,
    };
    Ok(copy)
}
