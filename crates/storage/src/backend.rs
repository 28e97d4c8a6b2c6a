//! The local folder or the S3 bucket that holds a store.

use std::os::unix::fs::DirBuilderExt;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use berm_types::id::random_text;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{ClientConfigKey, ObjectStore, ObjectStoreExt, RetryConfig};
use url::Url;

/// The objects as they are stored. A [`crate::Store`] adds the keys that open them.
#[derive(Clone)]
pub struct Backend(pub(crate) Arc<dyn ObjectStore>);

/// Flattens a store error. Its text already includes its causes, and may quote a server's multi-line reply.
pub(crate) fn one_line_error(error: object_store::Error) -> anyhow::Error {
    anyhow::anyhow!(error.to_string().replace('\n', " "))
}

impl Backend {
    /// Checks that the store works, by writing, reading and deleting an object.
    pub async fn check(&self) -> Result<()> {
        let path = Path::from(format!("check-{}", random_text(16)));
        let content = random_text(64);
        self.0
            .put(&path, content.clone().into())
            .await
            .map_err(one_line_error)
            .context("it takes no writes")?;
        let read = self.0.get(&path).await?.bytes().await?;
        self.0.delete(&path).await?;
        ensure!(read == content, "it gave back other bytes than were written");
        Ok(())
    }

    /// Opens the store at `url`. Does not check which installation the store belongs to.
    pub fn from_url(url: &str) -> Result<Self> {
        let store = match &Url::parse(url.trim()) {
            Ok(parsed)
                if parsed.scheme() == "file"
                    && let Ok(folder) = parsed.to_file_path() =>
            {
                Self::in_folder(&folder)
            }
            Ok(parsed)
                if parsed.scheme() == "s3"
                    && let Some(bucket) = parsed.host_str() =>
            {
                Self::in_bucket(bucket, parsed.path())
            }
            _ => {
                bail!("the store URL must look like file:///absolute/folder or s3://bucket/prefix, not {url}")
            }
        };
        store.with_context(|| format!("cannot open the store {url}"))
    }

    pub(crate) fn in_folder(folder: &std::path::Path) -> Result<Self> {
        std::fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        Ok(Self(Arc::new(LocalFileSystem::new_with_prefix(folder)?.with_fsync(true))))
    }

    /// The endpoint, region and credentials are in the usual `AWS_*` variables.
    fn in_bucket(bucket: &str, prefix: &str) -> Result<Self> {
        let client = |key| AmazonS3ConfigKey::Client(key);
        let bucket = AmazonS3Builder::from_env()
            .with_bucket_name(bucket)
            // TLS is still used unless the endpoint begins with `http://`.
            .with_allow_http(true)
            // Objects are deleted one at a time, and some services, such as Google's, lack the bulk request.
            .with_disable_bulk_delete(true)
            // An image may take long to transfer, so the total timeout is long and the read timeout short.
            .with_config(client(ClientConfigKey::Timeout), "30m")
            .with_config(client(ClientConfigKey::ReadTimeout), "60s")
            .with_retry(RetryConfig {
                max_retries: 5,
                retry_timeout: Duration::from_secs(120),
                ..Default::default()
            })
            .build()?;
        Ok(Self(Arc::new(PrefixStore::new(bucket, Path::from_url_path(prefix)?))))
    }
}
