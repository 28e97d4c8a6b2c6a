//! Seals the objects of format 1, which are not encrypted.
//!
//! A plain object gets a sealed copy, which readers prefer. The plain object is deleted once that copy is older
//! than the grace period. Until then, a database backup from before the copy can still be restored.

use anyhow::Result;
use berm_types::id::{AccountId, SandboxId};
use chrono::{DateTime, Utc};
use futures::TryStreamExt;

use crate::objects::{IMAGES, Object, SEALED_SUFFIX, TEMPLATES, UPLOADS, runs_folder};
use crate::store::Store;

impl Store {
    /// Seals the images and the templates. Returns how many plain objects are left, uploads included. An upload
    /// is not sealed, because it is deleted when its job ends.
    pub async fn seal_shared_objects(&self, grace_began: DateTime<Utc>) -> Result<usize> {
        let mut left = self.plain_names(UPLOADS).await?.len();
        for folder in [IMAGES, TEMPLATES] {
            left += self.seal_folder(None, folder, grace_began).await?;
        }
        Ok(left)
    }

    /// Seals the output and patches of a sandbox's Runs. Returns how many plain objects are left.
    pub async fn seal_runs(
        &self,
        account: &AccountId,
        sandbox: &SandboxId,
        grace_began: DateTime<Utc>,
    ) -> Result<usize> {
        self.seal_folder(Some(account), &runs_folder(sandbox), grace_began).await
    }

    async fn seal_folder(
        &self,
        owner: Option<&AccountId>,
        folder: &str,
        grace_began: DateTime<Utc>,
    ) -> Result<usize> {
        let mut left = 0;
        for name in self.plain_names(folder).await? {
            let object = Object::new(owner, folder, &name, format!("{folder}/{name}"));
            match self.find_sealed(&object).await? {
                Some(copy) if copy.stored_at < grace_began => self.delete_path(&object.plain_path()).await?,
                Some(_) => left += 1,
                None => {
                    self.put_stream(&object, self.read_plain(&object).await?).await?;
                    left += 1;
                }
            }
        }
        Ok(left)
    }

    async fn plain_names(&self, folder: &str) -> Result<Vec<String>> {
        let found: Vec<_> = self.list(folder).try_collect().await?;
        let names = found.iter().filter_map(|object| object.path.rsplit('/').next());
        Ok(names.filter(|name| !name.ends_with(SEALED_SUFFIX)).map(String::from).collect())
    }
}
