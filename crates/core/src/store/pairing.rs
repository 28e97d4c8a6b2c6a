//! Which store, and which copy of it, a database goes with.

use std::collections::HashSet;

use anyhow::{Context, Result, bail, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use object_store::path::Path;
use object_store::{ObjectStoreExt, PutMode};
use serde::{Deserialize, Serialize};
use sqlx::PgPool;

use super::{Object, Store, in_one_line};
use crate::id::random_text;

const LAYOUT_VERSION: u32 = 1;
const COPIES_AT_ONCE: usize = 8;

/// The content of `store.json`.
#[derive(PartialEq, Serialize, Deserialize)]
struct Marker {
    version: u32,
    id: String,
    /// Tells a copy from the original and from other copies.
    copy: Option<String>,
}

impl Marker {
    async fn recorded(pool: &PgPool) -> Result<Option<Self>> {
        let row =
            sqlx::query_as("SELECT store_id, store_copy FROM installation").fetch_optional(pool).await?;
        Ok(row.map(|(id, copy)| Self { version: LAYOUT_VERSION, id, copy }))
    }
}

fn marker_path() -> Path {
    "store.json".into()
}

impl Store {
    /// Opens the store and checks that it is the one this database goes with. The first process
    /// to open one records the pairing.
    pub async fn open(url: &str, pool: &PgPool) -> Result<Self> {
        let store = Self::at(url)?;
        if Marker::recorded(pool).await?.is_none() {
            let marker = Marker { version: LAYOUT_VERSION, id: random_text(24), copy: None };
            match store
                .0
                .put_opts(&marker_path(), serde_json::to_vec(&marker)?.into(), PutMode::Create.into())
                .await
            {
                Ok(_) => {}
                Err(object_store::Error::AlreadyExists { .. }) => ensure!(
                    store.0.list(Some(&"accounts".into())).try_next().await?.is_none(),
                    "{url} has the checkpoints of another database; restore that one, or take an empty store"
                ),
                Err(error) => bail!("cannot write to the store {url}: {}", in_one_line(error)),
            }
            let marker = store.marker().await?.context("the store has lost its store.json")?;
            sqlx::query(
                "INSERT INTO installation (store_id, store_copy) VALUES ($1, $2) ON CONFLICT DO NOTHING",
            )
            .bind(marker.id)
            .bind(marker.copy)
            .execute(pool)
            .await?;
        }
        let [found, recorded] = store.markers(url, pool).await?;
        ensure!(
            found == recorded,
            "{url} is another copy of the store than this database uses; check BERM_STORE_URL, or change to it with `berm adopt-store`"
        );
        Ok(store)
    }

    /// Pairs the database with this copy of its store, in place of the last.
    pub async fn adopt(url: &str, pool: &PgPool) -> Result<()> {
        let [found, _] = Self::at(url)?.markers(url, pool).await?;
        sqlx::query("UPDATE installation SET store_copy = $1").bind(found.copy).execute(pool).await?;
        Ok(())
    }

    /// The store's and the database's, if they are of one installation.
    async fn markers(&self, url: &str, pool: &PgPool) -> Result<[Marker; 2]> {
        match (
            self.marker().await.with_context(|| format!("cannot read the store {url}"))?,
            Marker::recorded(pool).await?,
        ) {
            (Some(found), Some(recorded)) if found.id == recorded.id => Ok([found, recorded]),
            (found, _) => bail!(
                "{url} is not the store that this database was set up with{}; check BERM_STORE_URL",
                if found.is_none() { ": it has no store.json" } else { "" }
            ),
        }
    }

    /// Copies what `target` lacks, and returns how many objects that was. The marker goes last, so
    /// that no process takes a part of the store for the whole.
    pub async fn copy_to(&self, url: &str) -> Result<usize> {
        let (target, ours) =
            (Self::at(url)?, self.marker().await?.context("the store has lost its store.json")?);
        let marker = target.marker().await.with_context(|| format!("cannot read the store {url}"))?;
        let marker = marker.unwrap_or(Marker {
            version: LAYOUT_VERSION,
            id: ours.id.clone(),
            copy: Some(random_text(24)),
        });
        ensure!(marker.id == ours.id, "{url} is the store of another installation");
        ensure!(marker != ours, "{url} is the store that is to be copied");
        let list = async |store: &Self| {
            store
                .0
                .list(None)
                .map_ok(|it| (it.location, it.size))
                .try_collect::<HashSet<_>>()
                .await
                .map_err(in_one_line)
        };
        let (mut missing, present) =
            (list(self).await?, list(&target).await.with_context(|| format!("cannot list the store {url}"))?);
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
        target.0.put(&marker_path(), serde_json::to_vec(&marker)?.into()).await.map_err(in_one_line)?;
        Ok(count)
    }

    async fn marker(&self) -> Result<Option<Marker>> {
        let bytes = match self.0.get(&marker_path()).await {
            Err(object_store::Error::NotFound { .. }) => return Ok(None),
            other => other.map_err(in_one_line)?.bytes().await?,
        };
        let marker: Marker = serde_json::from_slice(&bytes).context("the store's store.json is damaged")?;
        ensure!(marker.version == LAYOUT_VERSION, "the store was written by a newer berm");
        Ok(Some(marker))
    }
}
