//! `store.json`, which says what installation a store belongs to, and copying a store.

use std::collections::HashSet;

use anyhow::{Context, Result, bail, ensure};
use berm_types::id::random_text;
use futures::{StreamExt, TryStreamExt, stream};
use object_store::buffered::BufWriter;
use object_store::path::Path;
use object_store::{ObjectStoreExt, PutMode};
use serde::{Deserialize, Serialize};
use tokio::io::AsyncWriteExt;

use crate::backend::{Backend, one_line_error};

/// The version of the layout of folders. Each object has the version of its own format.
const LAYOUT_VERSION: u32 = 1;
const COPIES_AT_ONCE: usize = 8;

/// The content of `store.json`.
#[derive(PartialEq, Serialize, Deserialize)]
pub struct Marker {
    version: u32,
    /// The same in all copies of one installation's store.
    pub id: String,
    /// Tells a copy from the original and from other copies.
    pub copy: Option<String>,
}

fn marker_path() -> Path {
    "store.json".into()
}

impl Backend {
    pub async fn marker(&self) -> Result<Option<Marker>> {
        let bytes = match self.0.get(&marker_path()).await {
            Err(object_store::Error::NotFound { .. }) => return Ok(None),
            other => other.map_err(one_line_error)?.bytes().await?,
        };
        let marker: Marker = serde_json::from_slice(&bytes).context("the store's store.json is damaged")?;
        ensure!(marker.version == LAYOUT_VERSION, "the store was written by a newer berm");
        Ok(Some(marker))
    }

    /// Claims the store for a new installation. `url` is only used in error messages.
    pub async fn claim(&self, url: &str) -> Result<Marker> {
        let marker = Marker { version: LAYOUT_VERSION, id: random_text(24), copy: None };
        let content = serde_json::to_vec(&marker)?.into();
        match self.0.put_opts(&marker_path(), content, PutMode::Create.into()).await {
            Ok(_) => {}
            Err(object_store::Error::AlreadyExists { .. }) => ensure!(
                self.0.list(Some(&"accounts".into())).try_next().await?.is_none(),
                "{url} has the checkpoints of another database; restore that one, or take an empty store"
            ),
            Err(error) => bail!("cannot write to the store {url}: {}", one_line_error(error)),
        }
        self.marker().await?.context("the store has lost its store.json")
    }

    /// Copies the objects that the store at `url` lacks, and returns how many that was. The marker goes last,
    /// so that no process mistakes a partial copy for the whole store.
    pub async fn copy_to(&self, url: &str) -> Result<usize> {
        let target = Self::from_url(url)?;
        let source_marker = self.marker().await?.context("the store has lost its store.json")?;
        let target_marker = target.marker().await.with_context(|| format!("cannot read the store {url}"))?;
        let target_marker = target_marker.unwrap_or(Marker {
            version: LAYOUT_VERSION,
            id: source_marker.id.clone(),
            copy: Some(random_text(24)),
        });
        ensure!(target_marker.id == source_marker.id, "{url} is the store of another installation");
        ensure!(target_marker != source_marker, "{url} is the store that is to be copied");

        let mut missing = self.paths_and_sizes().await?;
        let present =
            target.paths_and_sizes().await.with_context(|| format!("cannot list the store {url}"))?;
        missing.retain(|object| !present.contains(object) && object.0 != marker_path());
        let count = missing.len();
        let copies = stream::iter(missing).map(|(path, _)| self.copy_object(&target, path));
        copies.buffer_unordered(COPIES_AT_ONCE).try_collect::<()>().await?;

        target
            .0
            .put(&marker_path(), serde_json::to_vec(&target_marker)?.into())
            .await
            .map_err(one_line_error)?;
        Ok(count)
    }

    async fn paths_and_sizes(&self) -> Result<HashSet<(Path, u64)>> {
        self.0
            .list(None)
            .map_ok(|object| (object.location, object.size))
            .try_collect()
            .await
            .map_err(one_line_error)
    }

    async fn copy_object(&self, target: &Self, path: Path) -> Result<()> {
        let mut pieces = match self.0.get(&path).await {
            // The collector has deleted the object since the listing.
            Err(object_store::Error::NotFound { .. }) => return Ok(()),
            found => found?.into_stream(),
        };
        let mut writer = BufWriter::new(target.0.clone(), path).with_max_concurrency(2);
        while let Some(piece) = pieces.try_next().await? {
            writer.put(piece).await.context("write to the store")?;
        }
        writer.shutdown().await.context("write to the store")
    }
}
