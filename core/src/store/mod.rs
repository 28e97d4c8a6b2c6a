//! The object store, and where things are in it. A write that returned is on stable storage.

mod objects;

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt, PutMode};
use serde::{Deserialize, Serialize};
use sqlx::PgPool;
use url::Url;

pub use self::objects::{Object, Writer};
use crate::id::{AccountId, PackId, random_text};

const LAYOUT_VERSION: u32 = 1;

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
        let folder = match Url::parse(url) {
            Ok(parsed) if parsed.scheme() == "file" => parsed.to_file_path().ok(),
            _ => None,
        };
        let Some(folder) = folder else {
            bail!("the store URL must look like file:///absolute/folder, not {url}")
        };
        let store = Self::in_folder(&folder).with_context(|| format!("cannot open the store {url}"))?;

        let select =
            || sqlx::query_scalar::<_, String>("SELECT store_id FROM installation").fetch_optional(pool);
        if select().await?.is_none() {
            let marker = Marker { version: LAYOUT_VERSION, id: random_text(24) };
            let (path, bytes) = (marker_path(), serde_json::to_vec(&marker)?);
            match store.0.put_opts(&path, bytes.into(), PutMode::Create.into()).await {
                Ok(_) | Err(object_store::Error::AlreadyExists { .. }) => {}
                Err(error) => bail!("cannot write to the store {url}: {error}"),
            }
            sqlx::query("INSERT INTO installation (store_id) VALUES ($1) ON CONFLICT DO NOTHING")
                .bind(store.id().await?)
                .execute(pool)
                .await?;
        }
        ensure!(
            store.id().await? == select().await?,
            "{url} is not the store that this database was set up with; check BERM_STORE_URL"
        );
        Ok(store)
    }

    pub(crate) fn in_folder(folder: &std::path::Path) -> Result<Self> {
        use std::os::unix::fs::DirBuilderExt;
        std::fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        Ok(Self(Arc::new(LocalFileSystem::new_with_prefix(folder)?.with_fsync(true))))
    }

    /// Writes, reads and deletes an object.
    pub async fn check(&self) -> Result<()> {
        let (path, content) = (Path::from(format!("check-{}", random_text(16))), random_text(64));
        self.0.put(&path, content.clone().into()).await.context("it takes no writes")?;
        let read = self.0.get(&path).await?.bytes().await?;
        self.0.delete(&path).await?;
        ensure!(read == content, "it gave back other bytes than were written");
        Ok(())
    }

    async fn id(&self) -> Result<Option<String>> {
        let bytes = match self.0.get(&marker_path()).await {
            Err(object_store::Error::NotFound { .. }) => return Ok(None),
            other => other?.bytes().await?,
        };
        let marker: Marker = serde_json::from_slice(&bytes).context("the store's store.json is damaged")?;
        ensure!(marker.version == LAYOUT_VERSION, "the store was written by a newer berm");
        Ok(Some(marker.id))
    }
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

pub(crate) fn pack_path(account: &AccountId, pack: &PackId) -> Path {
    format!("accounts/{account}/packs/{pack}").into()
}

pub(crate) fn manifest_path(account: &AccountId, name: &str) -> Path {
    format!("accounts/{account}/manifests/{name}.json").into()
}
