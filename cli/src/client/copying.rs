//! Copies files into and out of a sandbox. Both directions use an archive, which keeps modes and links. A
//! new or changed file gets the current time, so that build tools see it as newer than their earlier output.

use std::fs::File;
use std::io::{Seek, Write, stdout};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use berm_types::files::Imported;
use futures::TryStreamExt;
use indicatif::ProgressBar;
use reqwest::header::{ACCEPT, CONTENT_LENGTH, CONTENT_TYPE};
use reqwest::{Body, Method, RequestBuilder};
use serde::de::DeserializeOwned;
use tokio_util::io::ReaderStream;

use super::api::{Api, url_encode, with_query};
use super::packing::{self, FileFilter};
use super::printing::progress_bar;
use super::reply::{Untyped, WithJson};
use super::sandboxes::Kind;
use super::unpacking::EntryKind;
use super::{Client, unpacking};

const CHUNK_BYTES: usize = 256 << 10;

/// A path in a sandbox.
pub struct RemotePath {
    /// Relative to the working folder or to the root, and empty for that folder itself.
    path: PathBuf,
    is_from_root: bool,
    /// Whether the user's spelling can only mean a folder.
    is_folder: bool,
}

impl RemotePath {
    /// Asks the API for the working folder, if the path is absolute and the sandbox may have its own.
    pub async fn resolve(api: &Api, kind: &Kind, sandbox_path: &str, given: &str) -> Result<Self> {
        if !kind.takes_absolute_paths || !given.starts_with('/') {
            return Self::parse(kind, kind.working_folder, given);
        }
        let sandbox: Untyped = api.get(sandbox_path).await?;
        Self::parse(kind, sandbox["workspace"].as_str().unwrap_or(kind.working_folder), given)
    }

    fn parse(kind: &Kind, working_folder: &str, given: &str) -> Result<Self> {
        let path = Path::new(given).strip_prefix(working_folder).unwrap_or(given.as_ref());
        let is_from_root = path.is_absolute();
        ensure!(
            kind.takes_absolute_paths || !is_from_root,
            "{given:?} is not inside {}; only a command reaches other files",
            kind.working_folder
        );
        ensure!(path.iter().all(|name| name != ".."), "{given:?} has `..`; give the path without it");
        let path: PathBuf = path.iter().filter(|name| *name != "." && *name != "/").collect();
        let is_folder = given.ends_with('/') || path.as_os_str().is_empty();
        Ok(Self { path, is_from_root, is_folder })
    }

    /// The query parameter that tells the API where the path starts.
    fn absolute(&self) -> (&'static str, Option<&'static str>) {
        ("absolute", self.is_from_root.then_some("true"))
    }

    /// Whether the sandbox has a folder at this path. A failed request counts as no.
    async fn is_existing_folder(&self, api: &Api, sandbox_path: &str) -> bool {
        let listing =
            with_query(&format!("{sandbox_path}/files"), [("path", self.path.to_str()), self.absolute()]);
        api.list::<Untyped>(&listing, 1).await.is_ok()
    }
}

/// Like `cp`, puts a file inside `remote` if `remote` is an existing folder.
pub async fn push(
    Client { api, printer }: &Client,
    kind: &Kind,
    sandbox_path: &str,
    local: &Path,
    remote: RemotePath,
    filter: &FileFilter,
) -> Result<()> {
    let route = with_query(&format!("{sandbox_path}/archive"), [("touch", Some("true")), remote.absolute()]);
    let destination = match local.file_name() {
        Some(name)
            if !local.is_dir()
                && (remote.is_folder || remote.is_existing_folder(api, sandbox_path).await) =>
        {
            remote.path.join(name)
        }
        _ => remote.path,
    };
    let archive = packing::pack_files(kind, local, &destination, filter)?;
    let imported: WithJson<Imported> = upload(api, &route, archive).await?;
    printer.confirm(&imported, &format!("Files copied: {}.", imported.files))
}

/// `path` is the archive route of a sandbox, with any query.
pub async fn upload<T: DeserializeOwned>(api: &Api, path: &str, archive: File) -> Result<T> {
    let key = api.next_key();
    upload_with(api, archive, || api.request_with_key(Method::PUT, path, &key)).await
}

/// Sends the archive as the body of `request`, with retries.
pub async fn upload_with<T: DeserializeOwned>(
    api: &Api,
    mut archive: File,
    request: impl Fn() -> RequestBuilder,
) -> Result<T> {
    let length = archive.metadata()?.len();
    let bar = progress_bar("{spinner} {msg} {wide_bar} {bytes}/{total_bytes}", "Copying", length);
    let attempt = async || {
        archive.rewind()?;
        bar.reset();
        let weak_bar = bar.downgrade();
        let file = tokio::fs::File::from(archive.try_clone()?);
        let chunks = ReaderStream::with_capacity(file, CHUNK_BYTES).inspect_ok(move |chunk| {
            if let Some(bar) = weak_bar.upgrade() {
                bar.inc(chunk.len() as u64);
            }
        });
        let request = request()
            .header(CONTENT_TYPE, "application/octet-stream")
            .header(CONTENT_LENGTH, length)
            .body(Body::wrap_stream(chunks));
        Ok(api.send_once(request).await?.json().await?)
    };
    api.decode_reply(api.with_retries(attempt).await?)
}

/// Downloads into a temporary file. Each attempt gets a new file, so a retry leaves no partial data.
pub async fn download(api: &Api, path: &str, bar: &ProgressBar) -> Result<File> {
    api.with_retries(async || {
        let request = api.request(Method::GET, path).header(ACCEPT, "application/octet-stream");
        let mut response = api.send_once(request).await?;
        let mut file = tempfile::tempfile()?;
        bar.reset();
        while let Some(chunk) = response.chunk().await? {
            file.write_all(&chunk)?;
            bar.inc(chunk.len() as u64);
        }
        file.rewind()?;
        Ok(file)
    })
    .await
}

pub async fn pull(
    Client { api, printer }: &Client,
    sandbox_path: &str,
    remote: &RemotePath,
    local: Option<PathBuf>,
) -> Result<()> {
    let bar = progress_bar("{spinner} {msg}: {bytes}", "Copying", 0);
    let path = remote.path.to_string_lossy();
    if local.as_deref() == Some("-".as_ref()) {
        ensure!(!remote.is_folder, "only a file can be printed");
        let route = with_query(&format!("{sandbox_path}/files/{}", url_encode(&path)), [remote.absolute()]);
        let mut file = download(api, &route, &bar).await?;
        bar.finish_and_clear();
        std::io::copy(&mut file, &mut stdout())?;
        return Ok(());
    }
    let route = with_query(&format!("{sandbox_path}/archive"), [("path", Some(&*path)), remote.absolute()]);
    let archive = download(api, &route, &bar).await?;
    let name = remote.path.file_name().unwrap_or(".".as_ref());
    let means_folder = |path: &Path| path.is_dir() || path.to_string_lossy().ends_with('/');
    let destination = |kind| match &local {
        Some(local) if kind == EntryKind::File && means_folder(local) => local.join(name),
        Some(local) => local.clone(),
        None => name.into(),
    };
    let files = unpacking::unpack(archive, &remote.path, destination)?;
    bar.finish_and_clear();
    printer.confirm(&Imported { files }, &format!("Files copied: {files}."))
}
