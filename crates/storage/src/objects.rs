//! The names of the store's objects, and reading and writing them. Packs are in [`crate::manifest`].

use anyhow::Result;
use berm_types::id::{AccountId, JobId, RunId, SandboxId, ScratchFileId};
use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{Stream, StreamExt, TryStreamExt};
use object_store::ObjectStoreExt;
use object_store::path::Path;

use crate::key::StoreKey;
use crate::segments::{self, Writer};
use crate::store::{ListedObject, Store, backend_error, read_error};

pub(crate) const SEALED_SUFFIX: &str = ".sealed";
pub(crate) const IMAGES: &str = "images";
pub(crate) const TEMPLATES: &str = "templates";
pub(crate) const UPLOADS: &str = "uploads";
const SCRATCH: &str = "scratch";

pub struct Object {
    folder: String,
    name: String,
    /// Whose key seals the object. `None` for an object that all accounts share.
    owner: Option<AccountId>,
    /// Names the object in errors.
    description: String,
}

impl Object {
    pub(crate) fn new(owner: Option<&AccountId>, folder: &str, name: &str, description: String) -> Self {
        Self { folder: folder.into(), name: name.into(), owner: owner.cloned(), description }
    }

    pub(crate) fn image(digest: &str) -> Self {
        Self::new(None, IMAGES, &format!("{digest}.erofs"), format!("the image {digest}"))
    }

    pub fn template(digest: &str) -> Self {
        Self::new(None, TEMPLATES, &format!("{digest}.tar.zst"), format!("the template {digest}"))
    }

    pub(crate) fn manifest(account: &AccountId, name: &str) -> Self {
        let folder = format!("accounts/{account}/manifests");
        Self::new(Some(account), &folder, &format!("{name}.json"), format!("the manifest {name}"))
    }

    /// The content that a job is to write. It is stored before the job is recorded, and kept until the job
    /// ends.
    pub fn upload(account: &AccountId, job: &JobId) -> Self {
        Self::new(Some(account), UPLOADS, job.as_str(), format!("the upload of {job}"))
    }

    /// A build's context, or an archive to import.
    pub fn scratch(account: &AccountId, file: &ScratchFileId) -> Self {
        Self::new(Some(account), SCRATCH, file.as_str(), format!("the upload {file}"))
    }

    /// A part of a Run's output or patch.
    pub fn of_run(account: &AccountId, sandbox: &SandboxId, run: &RunId, part: &str) -> Self {
        Self::new(
            Some(account),
            &runs_folder(sandbox),
            &format!("{run}.{part}"),
            format!("a record of {run}"),
        )
    }

    /// Whether the object lives only as long as a job or a build needs it.
    fn is_temporary(&self) -> bool {
        [UPLOADS, SCRATCH].contains(&self.folder.as_str())
    }

    /// Where format 1 has the object.
    pub(crate) fn plain_path(&self) -> Path {
        format!("{}/{}", self.folder, self.name).into()
    }

    /// A temporary object is named by a random id, by which the scheduler finds it. Any other name is hidden,
    /// because it may be a hash of the content. A hidden name also depends on the key, so a database that was
    /// restored from before the key existed never finds an object that it cannot open.
    pub(crate) fn sealed_path(&self, key: &StoreKey) -> Path {
        let name = if self.is_temporary() { self.name.clone() } else { key.hide_name(&self.name) };
        format!("{}/{name}{SEALED_SUFFIX}", self.folder).into()
    }
}

pub(crate) fn runs_folder(sandbox: &SandboxId) -> String {
    format!("runs/{sandbox}")
}

/// A job's upload that was found in the store.
pub struct Upload {
    pub job: JobId,
    pub object: ListedObject,
}

impl Store {
    pub async fn put(&self, object: &Object, bytes: Vec<u8>) -> Result<()> {
        self.put_stream(object, futures::stream::iter([anyhow::Ok(bytes.into())])).await
    }

    pub async fn put_stream<E>(
        &self,
        object: &Object,
        pieces: impl Stream<Item = Result<Bytes, E>>,
    ) -> Result<()>
    where
        anyhow::Error: From<E>,
    {
        let mut pieces = std::pin::pin!(pieces.map_err(anyhow::Error::from));
        let mut writer = self.writer(object).await?;
        while let Some(piece) = pieces.try_next().await? {
            writer.write(piece).await?;
        }
        writer.finish().await.map(drop)
    }

    pub async fn writer(&self, object: &Object) -> Result<Writer> {
        let key = self.key(object.owner.as_ref()).await?;
        let path = object.sealed_path(&key);
        // For a temporary object, speed matters more than size.
        let zstd_level = if object.is_temporary() { -7 } else { 1 };
        Ok(Writer::new(self, key, path, zstd_level))
    }

    /// The content from `offset` on.
    pub async fn read(&self, object: &Object, offset: u64) -> Result<BoxStream<'static, Result<Bytes>>> {
        let key = self.key(object.owner.as_ref()).await?;
        let path = object.sealed_path(&key);
        let pieces = match self.backend.get(&path).await {
            Ok(found) => segments::read(key, path, found.into_stream(), object.description.clone()),
            Err(object_store::Error::NotFound { .. }) if self.has_plain_objects => {
                self.read_plain(object).await?
            }
            Err(error) => return Err(backend_error(&object.description, error)),
        };
        Ok(segments::skip(pieces, offset))
    }

    pub(crate) async fn read_plain(&self, object: &Object) -> Result<BoxStream<'static, Result<Bytes>>> {
        let what = object.description.clone();
        let found =
            self.backend.get(&object.plain_path()).await.map_err(|error| backend_error(&what, error))?;
        Ok(found.into_stream().map_err(move |error| read_error(&what, error)).boxed())
    }

    /// Returns `None` if the store has no sealed form of the object.
    pub(crate) async fn find_sealed(&self, object: &Object) -> Result<Option<ListedObject>> {
        let path = object.sealed_path(&self.key(object.owner.as_ref()).await?);
        match self.backend.head(&path).await {
            Ok(found) => Ok(Some(ListedObject {
                path: path.into(),
                bytes: found.size,
                stored_at: found.last_modified,
            })),
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    pub async fn delete(&self, object: &Object) -> Result<()> {
        if self.has_plain_objects {
            self.delete_path(&object.plain_path()).await?;
        }
        self.delete_path(&object.sealed_path(&self.key(object.owner.as_ref()).await?)).await
    }

    /// Lists up to `limit` uploads.
    pub async fn uploads(&self, limit: usize) -> Result<Vec<Upload>> {
        let found: Vec<_> = self.list(UPLOADS).take(limit).try_collect().await?;
        let uploads = found.into_iter().filter_map(|object| {
            let name = object.path.rsplit('/').next()?;
            Some(Upload { job: name.trim_end_matches(SEALED_SUFFIX).parse().ok()?, object })
        });
        Ok(uploads.collect())
    }

    pub async fn delete_runs(&self, sandbox: &SandboxId) -> Result<()> {
        let found: Vec<_> = self.list(&runs_folder(sandbox)).try_collect().await?;
        for object in found {
            self.delete_listed(&object).await?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use proptest::prelude::*;

    use super::*;
    use crate::store::testing::store_in;

    async fn read_all(store: &Store, object: &Object, offset: u64) -> Result<Vec<u8>> {
        Ok(store.read(object, offset).await?.try_collect::<Vec<_>>().await?.concat())
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 24, ..crate::seeded() })]

        #[test]
        fn an_object_reads_back_from_any_offset_and_damage_is_an_error(
            segments in 0..4usize,
            rest in prop::sample::select(&[0, 1, 70_000][..]),
            piece_bytes in 50_000..400_000usize,
            place: prop::sample::Index,
        ) {
            tokio::runtime::Runtime::new().unwrap().block_on(async {
                let folder = tempfile::tempdir().unwrap();
                let store = store_in(folder.path(), Default::default());
                let object = Object::template("digest");
                let mut content = b"readable ".repeat(100_000);
                content.truncate((segments << 18) + rest);
                let mut writer = store.writer(&object).await.unwrap();
                for piece in content.chunks(piece_bytes) {
                    writer.write(piece.to_vec().into()).await.unwrap();
                }
                let stored_bytes = writer.finish().await.unwrap();
                let offset = place.index(content.len() + 1);
                assert!(read_all(&store, &object, offset as u64).await.unwrap() == content[offset..]);

                let file = folder.path().join(store.find_sealed(&object).await.unwrap().unwrap().path);
                let mut stored = fs::read(&file).unwrap();
                assert!(stored.len() as u64 == stored_bytes && stored_bytes < 1000);
                assert!(!String::from_utf8_lossy(&stored).contains("readable"));
                fs::write(&file, &stored[..place.index(stored.len())]).unwrap();
                assert!(read_all(&store, &object, 0).await.is_err());
                *place.get_mut(&mut stored) ^= 1;
                fs::write(&file, stored).unwrap();
                assert!(read_all(&store, &object, 0).await.is_err());
            });
        }
    }

    #[tokio::test]
    async fn an_object_does_not_open_under_another_name_or_for_another_account() {
        let folder = tempfile::tempdir().unwrap();
        let store = store_in(folder.path(), Default::default());
        let (account, job, other_job) = (AccountId::random(), JobId::random(), JobId::random());
        store.put(&Object::upload(&account, &job), b"content".into()).await.unwrap();
        let file = |job: &JobId| folder.path().join(format!("uploads/{job}.sealed"));
        fs::copy(file(&job), file(&other_job)).unwrap();
        for object in [Object::upload(&account, &other_job), Object::upload(&AccountId::random(), &job)] {
            assert!(read_all(&store, &object, 0).await.unwrap_err().to_string().contains("is damaged"));
        }
    }
}
