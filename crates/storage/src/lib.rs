//! The object store, and the paths of the objects in it. A write that returned is on stable storage.

mod backends;
pub mod images;
pub mod manifest;
mod marker;
mod objects;

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use berm_types::id::{AccountId, PackId, random_text};
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt};

pub use self::marker::Marker;
pub use self::objects::{Object, Writer};

#[derive(Clone)]
pub struct Store {
    backend: Arc<dyn ObjectStore>,
}

impl Store {
    /// Checks that the store works, by writing, reading and deleting an object.
    pub async fn check(&self) -> Result<()> {
        let path = Path::from(format!("check-{}", random_text(16)));
        let content = random_text(64);
        self.backend
            .put(&path, content.clone().into())
            .await
            .map_err(one_line_error)
            .context("it takes no writes")?;
        let read = self.backend.get(&path).await?.bytes().await?;
        self.backend.delete(&path).await?;
        ensure!(read == content, "it gave back other bytes than were written");
        Ok(())
    }
}

/// Flattens a store error. Its text already includes its causes, and may quote a server's multi-line reply.
fn one_line_error(error: object_store::Error) -> anyhow::Error {
    anyhow::anyhow!(error.to_string().replace('\n', " "))
}

/// Makes the error for a failed read of `what`. The cause is only logged, because it names the store's
/// paths and clients see the error.
pub(crate) fn read_error(what: String) -> impl FnOnce(object_store::Error) -> anyhow::Error {
    move |cause| {
        tracing::warn!("{what} cannot be read from the store: {cause}");
        anyhow::anyhow!("{what} cannot be read from the store")
    }
}

pub(crate) fn image_path(digest: &str) -> Path {
    format!("images/{digest}.erofs").into()
}

/// The prefix of all of an account's packs and manifests.
pub(crate) fn account_path(account: &AccountId) -> Path {
    format!("accounts/{account}").into()
}

pub(crate) fn pack_path(account: &AccountId, pack: &PackId) -> Path {
    format!("accounts/{account}/packs/{pack}").into()
}

pub(crate) fn manifest_path(account: &AccountId, name: &str) -> Path {
    format!("accounts/{account}/manifests/{name}.json").into()
}

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() }
}
