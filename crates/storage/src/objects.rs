//! Whole objects in the store, beside images and checkpoints.

use anyhow::{Context, Result};
use berm_types::id::{JobId, RunId, SandboxId};
use bytes::Bytes;
use chrono::{DateTime, Utc};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use object_store::buffered::BufWriter;
use object_store::path::Path;
use object_store::{GetOptions, GetRange, ObjectStoreExt};

use crate::{Store, unreadable};

const UPLOADS: &str = "uploads";

pub struct Object(pub(crate) Path);

impl Object {
    pub fn template(digest: &str) -> Self {
        Self(format!("templates/{digest}.tar.zst").into())
    }

    /// The content that a job is to write. It is there before the job is, and until that has ended.
    pub fn upload(job: &JobId) -> Self {
        Self(format!("{UPLOADS}/{job}").into())
    }

    /// A part of a Run's output or patch.
    pub fn of_run(sandbox: &SandboxId, run: &RunId, part: &str) -> Self {
        Self(format!("runs/{sandbox}/{run}.{part}").into())
    }
}

/// An object that appears once it is finished.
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
        self.0.put(&object.0, bytes.into()).await.map(drop).context("write to the store")
    }

    pub fn writer(&self, object: &Object) -> Writer {
        Writer(BufWriter::new(self.0.clone(), object.0.clone()).with_max_concurrency(2))
    }

    /// `offset` must be 0, or within the object.
    pub async fn read(&self, object: &Object, offset: u64) -> Result<BoxStream<'static, Result<Bytes>>> {
        let options =
            GetOptions { range: (offset > 0).then_some(GetRange::Offset(offset)), ..GetOptions::default() };
        let found = self.0.get_opts(&object.0, options).await.map_err(unreadable(object.0.to_string()))?;
        Ok(found.into_stream().map_err(|error| unreadable("an object".into())(error)).boxed())
    }

    pub async fn delete(&self, object: &Object) -> Result<()> {
        match self.0.delete(&object.0).await {
            Err(object_store::Error::NotFound { .. }) => Ok(()),
            deleted => Ok(deleted?),
        }
    }

    /// Each upload's job, and when it was stored.
    pub async fn uploads(&self, most: usize) -> Result<Vec<(JobId, DateTime<Utc>)>> {
        let found: Vec<_> = self.0.list(Some(&UPLOADS.into())).take(most).try_collect().await?;
        Ok(found
            .iter()
            .filter_map(|it| Some((it.location.filename()?.parse().ok()?, it.last_modified)))
            .collect())
    }

    pub async fn delete_runs(&self, sandbox: &SandboxId) -> Result<()> {
        let found: Vec<_> = self.0.list(Some(&format!("runs/{sandbox}").into())).try_collect().await?;
        for object in found {
            self.delete(&Object(object.location)).await?;
        }
        Ok(())
    }
}
