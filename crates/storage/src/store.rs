//! A backend together with what the database knows about its objects.

use std::collections::HashMap;
use std::fmt::Display;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use async_trait::async_trait;
use berm_types::id::AccountId;
use chrono::{DateTime, Utc};
use futures::TryStreamExt;
use futures::stream::BoxStream;
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt};

use crate::backend::Backend;
use crate::key::StoreKey;

/// How many keys, and how many locations of packs, a process remembers.
const CACHE_ENTRIES: usize = 10_000;

/// What the store needs from the database.
#[async_trait]
pub trait Catalog: Send + Sync {
    /// Creates the key if the account has none yet.
    async fn account_key(&self, account: &AccountId) -> Result<StoreKey>;

    /// The object that has replaced the pack at `original_path`, if any has.
    async fn find_repacked(&self, original_path: &str) -> Result<Option<RepackedPack>>;
}

/// An object that holds the blobs of an earlier pack that are still needed.
#[derive(Debug, Clone, PartialEq)]
pub struct RepackedPack {
    pub path: String,
    /// Where each blob began in the original pack, in ascending order.
    pub original_offsets: Vec<i32>,
    /// Where each blob ends in this object.
    pub blob_ends: Vec<i32>,
}

pub struct ListedObject {
    pub path: String,
    pub bytes: u64,
    pub stored_at: DateTime<Utc>,
}

#[derive(Clone)]
pub struct Store {
    pub(crate) backend: Arc<dyn ObjectStore>,
    /// Whether an object that is missing is also looked for in format 1. An object in that format is not
    /// authenticated, so a store that has none ignores them.
    pub(crate) has_plain_objects: bool,
    catalog: Arc<dyn Catalog>,
    shared_key: StoreKey,
    account_keys: Cache<StoreKey>,
    repacked: Cache<Arc<RepackedPack>>,
}

impl Store {
    pub fn new(
        backend: Backend,
        catalog: Arc<dyn Catalog>,
        shared_key: StoreKey,
        has_plain_objects: bool,
    ) -> Self {
        Self {
            backend: backend.0,
            has_plain_objects,
            catalog,
            shared_key,
            account_keys: Cache(Arc::default()),
            repacked: Cache(Arc::default()),
        }
    }

    /// The key of an account's objects, or with `None` that of the shared objects.
    pub async fn key(&self, owner: Option<&AccountId>) -> Result<StoreKey> {
        let Some(account) = owner else { return Ok(self.shared_key.clone()) };
        if let Some(key) = self.account_keys.get(account.as_str()) {
            return Ok(key);
        }
        let key = self.catalog.account_key(account).await?;
        self.account_keys.insert(account.as_str(), key.clone());
        Ok(key)
    }

    /// What [`Self::find_repacked`] last returned for the pack.
    pub(crate) fn cached_repacked(&self, original: &Path) -> Option<Arc<RepackedPack>> {
        self.repacked.get(original.as_ref())
    }

    pub(crate) async fn find_repacked(&self, original: &Path) -> Result<Option<Arc<RepackedPack>>> {
        let found = self.catalog.find_repacked(original.as_ref()).await?.map(Arc::new);
        if let Some(found) = &found {
            self.repacked.insert(original.as_ref(), found.clone());
        }
        Ok(found)
    }

    pub(crate) fn list(&self, folder: &str) -> BoxStream<'static, object_store::Result<ListedObject>> {
        Box::pin(self.backend.list(Some(&folder.into())).map_ok(|object| ListedObject {
            path: object.location.to_string(),
            bytes: object.size,
            stored_at: object.last_modified,
        }))
    }

    /// Succeeds if the object is already gone.
    pub async fn delete_listed(&self, object: &ListedObject) -> Result<()> {
        self.delete_path(&Path::parse(&object.path)?).await
    }

    pub(crate) async fn delete_path(&self, path: &Path) -> Result<()> {
        match self.backend.delete(path).await {
            Err(object_store::Error::NotFound { .. }) => Ok(()),
            deleted => Ok(deleted?),
        }
    }
}

/// An object is missing or damaged, so reading it again will not help.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct DataLost(pub(crate) String);

/// Like [`read_error`], but an object that does not exist counts as [`DataLost`].
pub(crate) fn backend_error(what: &str, cause: object_store::Error) -> anyhow::Error {
    let is_missing = matches!(cause, object_store::Error::NotFound { .. });
    let error = read_error(what, cause);
    if is_missing { DataLost(error.to_string()).into() } else { error }
}

/// The error for a failed read of `what`. The cause is only logged, because it names the store's paths and
/// clients see the error.
pub(crate) fn read_error(what: &str, cause: impl Display) -> anyhow::Error {
    tracing::warn!("{what} cannot be read from the store: {cause}");
    anyhow::anyhow!("{what} cannot be read from the store")
}

/// Forgets everything when it is full.
#[derive(Clone)]
struct Cache<T>(Arc<Mutex<HashMap<String, T>>>);

impl<T: Clone> Cache<T> {
    fn get(&self, name: &str) -> Option<T> {
        self.entries().get(name).cloned()
    }

    fn insert(&self, name: &str, value: T) {
        let mut entries = self.entries();
        if entries.len() >= CACHE_ENTRIES {
            entries.clear();
        }
        entries.insert(name.into(), value);
    }

    fn entries(&self) -> MutexGuard<'_, HashMap<String, T>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
pub(crate) mod testing {
    use super::*;

    /// Holds what the database would, for the tests of this crate's formats.
    #[derive(Default)]
    pub struct MemoryCatalog {
        pub repacked: Mutex<HashMap<String, RepackedPack>>,
    }

    #[async_trait]
    impl Catalog for MemoryCatalog {
        async fn account_key(&self, account: &AccountId) -> Result<StoreKey> {
            Ok(StoreKey::new(blake3::hash(account.as_str().as_bytes()).as_bytes()))
        }

        async fn find_repacked(&self, original_path: &str) -> Result<Option<RepackedPack>> {
            Ok(self.repacked.lock().unwrap().get(original_path).cloned())
        }
    }

    pub fn store_in(folder: &std::path::Path, catalog: Arc<MemoryCatalog>) -> Store {
        Store::new(Backend::in_folder(folder).unwrap(), catalog, StoreKey::new(&[0; 32]), true)
    }
}
