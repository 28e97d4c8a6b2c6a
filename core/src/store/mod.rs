//! The object store, and where things are in it. A write that returned is on stable storage.

mod backends;
mod objects;

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt, PutMode};
use serde::{Deserialize, Serialize};
use sqlx::PgPool;

pub use self::objects::{Object, Writer};
use crate::id::{AccountId, PackId, random_text};

const LAYOUT_VERSION: u32 = 1;
const COPIES_AT_ONCE: usize = 8;

#[derive(Clone)]
pub struct Store(pub(crate) Arc<dyn ObjectStore>);

/// The content of `store.json`.
#[derive(Serialize, Deserialize)]
struct Marker {
    version: u32,
    id: String,
}

impl Store {
    /// Opens the store and checks that it is the one this database goes with. The first process
    /// to open one records the pairing.
    pub async fn open(url: &str, pool: &PgPool) -> Result<Self> {
        let store = Self::at(url)?;
        let select =
            || sqlx::query_scalar::<_, String>("SELECT store_id FROM installation").fetch_optional(pool);
        if select().await?.is_none() {
            let marker = Marker { version: LAYOUT_VERSION, id: random_text(24) };
            let (path, bytes) = (marker_path(), serde_json::to_vec(&marker)?);
            match store.0.put_opts(&path, bytes.into(), PutMode::Create.into()).await {
                Ok(_) | Err(object_store::Error::AlreadyExists { .. }) => {}
                Err(error) => bail!("cannot write to the store {url}: {}", in_one_line(error)),
            }
            sqlx::query("INSERT INTO installation (store_id) VALUES ($1) ON CONFLICT DO NOTHING")
                .bind(store.id().await?)
                .execute(pool)
                .await?;
        }
        ensure!(
            store.id().await.with_context(|| format!("cannot read the store {url}"))? == select().await?,
            "{url} is not the store that this database was set up with; check BERM_STORE_URL"
        );
        Ok(store)
    }

    /// Copies what `target` lacks, and returns how many objects that was. The marker goes last, so
    /// that no process takes a part of the store for the whole.
    pub async fn copy_to(&self, url: &str) -> Result<usize> {
        let target = Self::at(url)?;
        let theirs = target.id().await.with_context(|| format!("cannot read the store {url}"))?;
        ensure!(theirs.is_none() || theirs == self.id().await?, "{url} is the store of another installation");
        let list = async |store: &Self| {
            store.0.list(None).map_ok(|it| (it.location, it.size)).try_collect::<HashSet<_>>().await
        };
        let (mut missing, present) = (list(self).await?, list(&target).await?);
        missing.retain(|object| !present.contains(object) && object.0 != marker_path());
        let copy = async |path: Path| {
            let mut pieces = match self.0.get(&path).await {
                // It was garbage.
                Err(object_store::Error::NotFound { .. }) => return Ok(()),
                found => found?.into_stream(),
            };
            let mut writer = target.writer(&Object(path));
            while let Some(piece) = pieces.try_next().await? {
                writer.write(piece).await?;
            }
            writer.finish().await
        };
        let count = missing.len();
        stream::iter(missing)
            .map(|(path, _)| copy(path))
            .buffer_unordered(COPIES_AT_ONCE)
            .try_collect::<()>()
            .await?;
        copy(marker_path()).await.map(|()| count)
    }

    /// Writes, reads and deletes an object.
    pub async fn check(&self) -> Result<()> {
        let (path, content) = (Path::from(format!("check-{}", random_text(16))), random_text(64));
        self.0.put(&path, content.clone().into()).await.map_err(in_one_line).context("it takes no writes")?;
        let read = self.0.get(&path).await?.bytes().await?;
        self.0.delete(&path).await?;
        ensure!(read == content, "it gave back other bytes than were written");
        Ok(())
    }

    async fn id(&self) -> Result<Option<String>> {
        let bytes = match self.0.get(&marker_path()).await {
            Err(object_store::Error::NotFound { .. }) => return Ok(None),
            other => other.map_err(in_one_line)?.bytes().await?,
        };
        let marker: Marker = serde_json::from_slice(&bytes).context("the store's store.json is damaged")?;
        ensure!(marker.version == LAYOUT_VERSION, "the store was written by a newer berm");
        Ok(Some(marker.id))
    }
}

/// Its text has its causes already, and may quote a server's reply.
fn in_one_line(error: object_store::Error) -> anyhow::Error {
    anyhow::anyhow!(error.to_string().replace('\n', " "))
}

/// The cause goes to the log alone, because it names the store's paths and clients see the error.
pub(crate) fn unreadable(what: String) -> impl FnOnce(object_store::Error) -> anyhow::Error {
    move |cause| {
        tracing::warn!("{what} cannot be read from the store: {cause}");
        anyhow::anyhow!("{what} cannot be read from the store")
    }
}

fn marker_path() -> Path {
    "store.json".into()
}

pub(crate) fn image_path(digest: &str) -> Path {
    format!("images/{digest}.erofs").into()
}

/// Above all of an account's packs and manifests.
pub(crate) fn shelf_path(account: &AccountId) -> Path {
    format!("accounts/{account}").into()
}

pub(crate) fn pack_path(account: &AccountId, pack: &PackId) -> Path {
    format!("accounts/{account}/packs/{pack}").into()
}

pub(crate) fn manifest_path(account: &AccountId, name: &str) -> Path {
    format!("accounts/{account}/manifests/{name}.json").into()
}
