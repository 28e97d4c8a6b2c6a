//! Copying files in and out. Both go by archive, which keeps modes and links. A file that is new or
//! changed gets the present time, so that a build sees it as newer than what was built before.

use std::fs::File;
use std::io::{Seek, Write, stdout};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use futures::TryStreamExt;
use indicatif::ProgressBar;
use reqwest::header::{ACCEPT, CONTENT_LENGTH, CONTENT_TYPE};
use reqwest::{Body, Method};
use serde_json::{Value, json};
use tokio_util::io::ReaderStream;

use super::api::{Api, encode, unwrapped, with_query};
use super::packing::{self, Choice};
use super::printing::progress;
use super::sandboxes::Kind;
use super::{Client, text, unpacking};

const PIECE_BYTES: usize = 256 << 10;

/// A path below the working folder, which is itself empty.
pub struct Remote {
    path: PathBuf,
    is_folder: bool,
}

pub fn relative(kind: &Kind, given: &str) -> Result<Remote> {
    let path = Path::new(given).strip_prefix(kind.folder).unwrap_or(given.as_ref());
    ensure!(
        path.is_relative() && path.iter().all(|name| name != ".."),
        "{given:?} is not inside {}; only a command reaches other files",
        kind.folder
    );
    let path: PathBuf = path.iter().filter(|name| *name != ".").collect();
    Ok(Remote { is_folder: given.ends_with('/') || path.as_os_str().is_empty(), path })
}

/// As `cp` does, it puts a file into a folder that is there.
pub async fn push(
    Client { api, printer }: &Client,
    kind: &Kind,
    sandbox: &str,
    local: &Path,
    remote: Remote,
    choice: &Choice,
) -> Result<()> {
    let holds_files = async || {
        let below =
            api.list(&with_query(&format!("{sandbox}/files"), [("path", remote.path.to_str())]), 1).await;
        below.is_ok_and(|files| files.iter().any(|file| Path::new(text(&file["path"])) != remote.path))
    };
    let name = match local.file_name() {
        Some(name) if !local.is_dir() && (remote.is_folder || holds_files().await) => remote.path.join(name),
        _ => remote.path,
    };
    let imported =
        upload(api, &format!("{sandbox}/archive?touch=true"), packing::files(kind, local, &name, choice)?)
            .await?;
    printer.done(&imported, &format!("Files copied: {}.", imported["files"]))
}

/// `path` is that of the archive route, with any query.
pub async fn upload(api: &Api, path: &str, mut archive: File) -> Result<Value> {
    let (key, bytes) = (api.next_key(), archive.metadata()?.len());
    let bar = progress("{spinner} {msg} {wide_bar} {bytes}/{total_bytes}", "Copying", bytes);
    let send = async || {
        archive.rewind()?;
        bar.reset();
        let (bar, pieces) = (
            bar.downgrade(),
            ReaderStream::with_capacity(tokio::fs::File::from(archive.try_clone()?), PIECE_BYTES),
        );
        let body = Body::wrap_stream(
            pieces.inspect_ok(move |piece| bar.upgrade().iter().for_each(|bar| bar.inc(piece.len() as u64))),
        );
        let request = api.mutation(Method::PUT, path, &key).header(CONTENT_TYPE, "application/zstd");
        Ok(api.send(request.header(CONTENT_LENGTH, bytes).body(body)).await?.json().await?)
    };
    api.retrying(send).await.map(unwrapped)
}

/// Into a file of its own, so that a retry starts afresh.
pub async fn download(api: &Api, path: &str, bar: &ProgressBar) -> Result<File> {
    api.retrying(async || {
        let mut response =
            api.send(api.request(Method::GET, path).header(ACCEPT, "application/octet-stream")).await?;
        let mut file = tempfile::tempfile()?;
        bar.reset();
        while let Some(piece) = response.chunk().await? {
            file.write_all(&piece)?;
            bar.inc(piece.len() as u64);
        }
        file.rewind()?;
        Ok(file)
    })
    .await
}

pub async fn pull(
    Client { api, printer }: &Client,
    sandbox: &str,
    remote: &Remote,
    local: Option<PathBuf>,
) -> Result<()> {
    let bar = progress("{spinner} {msg}: {bytes}", "Copying", 0);
    let (name, path) =
        (remote.path.file_name().unwrap_or(".".as_ref()), encode(&remote.path.to_string_lossy()));
    if local.as_deref() == Some("-".as_ref()) {
        ensure!(!remote.is_folder, "only a file can be printed");
        let mut file = download(api, &format!("{sandbox}/files/{path}"), &bar).await?;
        bar.finish_and_clear();
        return Ok(std::io::copy(&mut file, &mut stdout()).map(drop)?);
    }
    let archive = download(api, &format!("{sandbox}/archive?path={path}"), &bar).await?;
    let files = unpacking::unpack(archive, &remote.path, |is_folder| match local.clone() {
        Some(local) if !is_folder && (local.is_dir() || local.to_string_lossy().ends_with('/')) => {
            local.join(name)
        }
        Some(local) => local,
        None => name.into(),
    })?;
    bar.finish_and_clear();
    printer.done(&json!({ "files": files }), &format!("Files copied: {files}."))
}
