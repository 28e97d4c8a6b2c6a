//! The object store, and where things are in it. A write that returned is on stable storage.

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

pub use self::objects::{Object, Writer};

pub use self::marker::Marker;

#[derive(Clone)]
pub struct Store(pub(crate) Arc<dyn ObjectStore>);

impl Store {
    /// Writes, reads and deletes an object.
    pub async fn check(&self) -> Result<()> {
        let (path, content) = (Path::from(format!("check-{}", random_text(16))), random_text(64));
        self.0.put(&path, content.clone().into()).await.map_err(in_one_line).context("it takes no writes")?;
        let read = self.0.get(&path).await?.bytes().await?;
        self.0.delete(&path).await?;
        ensure!(read == content, "it gave back other bytes than were written");
        Ok(())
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

pub(crate) fn image_path(digest: &str) -> Path {
    format!("images/{digest}.erofs").into()
}

/// Above all of an account's packs and manifests.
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
