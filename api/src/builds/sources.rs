//! Packs the files of a `COPY` or an `ADD`: from the uploaded files, from the Dockerfile itself, or from a URL.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, Write};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::{Context, Result, ensure};
use axum::http::Method;
use berm_builds::effects::{Addition, Source};
use berm_images::BuildContext;
use berm_net::address_guard::AddressGuard;
use berm_net::guarded_http::{GuardedClient, Schemes};
use berm_net::interrupt::{Interruptible, run_interruptible};
use berm_protocol::builds::packing::{self, Files, Link, Packer};
use berm_protocol::tarballs;
use berm_storage::Object;
use berm_types::id::{AccountId, JobId};
use sha2::{Digest, Sha256};
use tokio_util::io::ReaderStream;
use url::Url;

use super::failure;
use super::request::template_files_name;
use crate::scratch;
use crate::state::Api;

pub struct Sources<'a> {
    api: &'a Api,
    account: &'a AccountId,
    /// The name of the scratch file with the build's context.
    context_name: Option<&'a str>,
    /// The uploaded files that were last used, with the name of their scratch file.
    loaded: Option<(String, Arc<BuildContext>)>,
}

pub struct Packed {
    archive: File,
    /// Covers names, contents, modes and owners. As in Docker, a changed time does not make a step run again.
    pub digest: String,
}

impl<'a> Sources<'a> {
    pub fn new(api: &'a Api, account: &'a AccountId, context_name: Option<&'a str>) -> Self {
        Self { api, account, context_name, loaded: None }
    }

    pub async fn pack(&mut self, addition: Addition, disk_mib: i32) -> Result<Packed> {
        let name =
            addition.files_hash.as_deref().map(template_files_name).or(self.context_name.map(String::from));
        let files = match name {
            Some(name) => self.load(name).await?,
            None => Arc::new(BuildContext::empty()?),
        };
        let downloads = Downloads {
            guard: self.api.address_guard.clone(),
            limit_mib: self.api.settings.build_context_mib,
        };
        let max_bytes = u64::try_from(disk_mib)? << 20;
        let packing = run_interruptible(move |interrupt| {
            let mut packer = Packer::new(BufWriter::new(tempfile::tempfile()?), max_bytes);
            for source in &addition.sources {
                add(&mut packer, &files, source, &downloads, interrupt)?;
            }
            let mut archive = packer.finish()?.into_inner()?;
            Ok(Packed { digest: digest_without_times(&mut archive)?, archive })
        });
        Ok(packing.await.map_err(failure)?)
    }

    async fn load(&mut self, name: String) -> Result<Arc<BuildContext>> {
        if let Some((_, files)) = self.loaded.as_ref().filter(|(loaded, _)| *loaded == name) {
            return Ok(files.clone());
        }
        let source = scratch::download(self.api, self.account, &name).await?;
        let limit_mib = self.api.settings.build_context_mib;
        let reading = run_interruptible(move |interrupt| {
            BuildContext::read(Interruptible { source, interrupt }, limit_mib)
        });
        let files = Arc::new(reading.await.context("the uploaded files cannot be read").map_err(failure)?);
        self.loaded = Some((name, files.clone()));
        Ok(files)
    }

    pub async fn store_as_upload(&self, packed: Packed, job: &JobId) -> Result<()> {
        let pieces = ReaderStream::with_capacity(tokio::fs::File::from(packed.archive), 1 << 20);
        self.api.store.put_stream(&Object::upload(self.account, job), pieces).await
    }
}

fn add(
    packer: &mut Packer<impl Write>,
    files: &BuildContext,
    source: &Source,
    downloads: &Downloads,
    interrupt: &AtomicBool,
) -> Result<()> {
    match source {
        Source::Exact(path, link) => packer.add(files, &packing::clean_path(path.as_ref()), *link),
        Source::Pattern(pattern) | Source::PatternOrArchive(pattern) => {
            let unpacks = matches!(source, Source::PatternOrArchive(_));
            let found = packing::find(files, pattern);
            for path in found.map_err(|error| {
                anyhow::anyhow!("{error} in the build's context, or `.dockerignore` excludes it")
            })? {
                if unpacks && files.open(&path).is_ok_and(packing::is_archive) {
                    packer.add_archive(Interruptible { source: files.open(&path)?, interrupt })?;
                } else {
                    packer.add(files, &path, Link::Follow)?;
                }
            }
            Ok(())
        }
        Source::Inline { name, content } => {
            packer.add_file(file_name(name), 0o644, content.len() as u64, content.as_bytes())
        }
        Source::Url { url, sha256 } => {
            let url = Url::parse(url).context("its URL is not valid")?;
            let file = downloads.fetch(&url, sha256.as_deref(), interrupt).context("the download failed")?;
            let name = percent_encoding::percent_decode_str(url.path()).decode_utf8_lossy();
            packer.add_file(file_name(&name), 0o600, file.metadata()?.len(), file)
        }
    }
}

/// Docker's name for a file that has none is `__unnamed__`.
fn file_name(path: &str) -> &str {
    Path::new(path).file_name().and_then(|name| name.to_str()).unwrap_or("__unnamed__")
}

/// Downloads for `ADD`. They pass the address guard even for an operator, as a step's own requests do.
struct Downloads {
    guard: AddressGuard,
    limit_mib: u64,
}

impl Downloads {
    fn fetch(&self, url: &Url, sha256: Option<&str>, interrupt: &AtomicBool) -> Result<File> {
        let client = GuardedClient::new(Some(self.guard.clone()), Schemes::HttpAndHttps)?;
        let response = client.send(client.request(Method::GET, url.as_str()))?;
        ensure!(response.status().is_success(), "its server answered {}", response.status());
        let mut body = Interruptible { source: response, interrupt };
        let mut file = tempfile::tempfile()?;
        let mut hash = Sha256::new();
        let mut buffer = vec![0; 64 << 10];
        while let length @ 1.. = body.read(&mut buffer)? {
            hash.update(&buffer[..length]);
            file.write_all(&buffer[..length])?;
            ensure!(
                file.stream_position()? <= self.limit_mib << 20,
                "the file is over {} MiB",
                self.limit_mib
            );
        }
        let found = hex::encode(hash.finalize());
        ensure!(sha256.is_none_or(|wanted| wanted == found), "the file's checksum is sha256:{found}");
        file.rewind()?;
        Ok(file)
    }
}

/// Leaves the archive at its start.
fn digest_without_times(archive: &mut File) -> Result<String> {
    archive.rewind()?;
    let mut hash = blake3::Hasher::new();
    tarballs::each_entry(BufReader::with_capacity(128 << 10, &*archive), |path, entry| {
        let capabilities = packing::capabilities_of(entry)?;
        let header = entry.header();
        let numbers =
            (header.entry_type().as_byte(), header.mode()?, header.uid()?, header.gid()?, entry.size());
        serde_json::to_writer(&mut hash, &(path, entry.link_name_bytes(), numbers, capabilities))?;
        Ok(io::copy(entry, &mut hash).map(drop)?)
    })?;
    archive.rewind()?;
    Ok(hash.finalize().to_string())
}
