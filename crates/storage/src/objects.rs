//! The store's objects other than images and checkpoints: templates, uploads, and the output of Runs.

use anyhow::{Context, Result};
use berm_types::id::{JobId, RunId, SandboxId, ScratchFileId};
use bytes::Bytes;
use chrono::{DateTime, Utc};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use object_store::buffered::BufWriter;
use object_store::path::Path;
use object_store::{GetOptions, GetRange, ObjectStoreExt};

use crate::{Store, read_error};

const UPLOADS: &str = "uploads";

/// The path of an object in the store.
pub struct Object(pub(crate) Path);

impl Object {
    pub fn template(digest: &str) -> Self {
        Self(format!("templates/{digest}.tar.zst").into())
    }

    /// The content that a job is to write. It is stored before the job is recorded, and kept until the job
    /// ends.
    pub fn upload(job: &JobId) -> Self {
        Self(format!("{UPLOADS}/{job}").into())
    }

    /// A build's context, or an archive to import.
    pub fn scratch(file: &ScratchFileId) -> Self {
        Self(format!("scratch/{file}").into())
    }

    /// A part of a Run's output or patch.
    pub fn of_run(sandbox: &SandboxId, run: &RunId, part: &str) -> Self {
        Self(format!("runs/{sandbox}/{run}.{part}").into())
    }
}

/// Writes an object in pieces. The object appears in the store only after [`Writer::finish`].
pub struct Writer(BufWriter);

impl Writer {
    pub async fn write(&mut self, piece: Bytes) -> Result<()> {
        self.0.put(piece).await.context("write to the store")
    }

    pub async fn finish(mut self) -> Result<()> {
        tokio::io::AsyncWriteExt::shutdown(&mut self.0).await.context("write to the store")
    }

    pub async fn abort(mut self) {
        self.0.abort().await.ok();
    }
}

impl Store {
    pub async fn put(&self, object: &Object, bytes: Vec<u8>) -> Result<()> {
        self.backend.put(&object.0, bytes.into()).await.map(drop).context("write to the store")
    }

    pub fn writer(&self, object: &Object) -> Writer {
        Writer(BufWriter::new(self.backend.clone(), object.0.clone()).with_max_concurrency(2))
    }

    /// `offset` must be 0, or within the object.
    pub async fn read(&self, object: &Object, offset: u64) -> Result<BoxStream<'static, Result<Bytes>>> {
        let options =
            GetOptions { range: (offset > 0).then_some(GetRange::Offset(offset)), ..GetOptions::default() };
        let found =
            self.backend.get_opts(&object.0, options).await.map_err(read_error(object.0.to_string()))?;
        Ok(found.into_stream().map_err(|error| read_error("an object".into())(error)).boxed())
    }

    pub async fn delete(&self, object: &Object) -> Result<()> {
        match self.backend.delete(&object.0).await {
            Err(object_store::Error::NotFound { .. }) => Ok(()),
            deleted => Ok(deleted?),
        }
    }

    /// Lists up to `limit` uploads: the job of each, and when it was stored.
    pub async fn uploads(&self, limit: usize) -> Result<Vec<(JobId, DateTime<Utc>)>> {
        let found: Vec<_> = self.backend.list(Some(&UPLOADS.into())).take(limit).try_collect().await?;
        let uploads = found.iter().filter_map(|object| {
            let job = object.location.filename()?.parse().ok()?;
            Some((job, object.last_modified))
        });
        Ok(uploads.collect())
    }

    pub async fn delete_runs(&self, sandbox: &SandboxId) -> Result<()> {
        let found: Vec<_> = self.backend.list(Some(&format!("runs/{sandbox}").into())).try_collect().await?;
        for object in found {
            self.delete(&Object(object.location)).await?;
        }
        Ok(())
    }
}
