//! Locates and opens an installation's state: its database, its object store and its master key.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use berm_core::apps::templates;
use berm_core::db::root_key::RootKey;
use berm_core::db::{self, catalog, master_key, store_pairing};
use berm_core::workflows::key_setup;
use berm_repositories::template::BUILT_IN;
use berm_storage::{Backend, Store};
use berm_worker::sys::files;
use clap::{Args, value_parser};
use sqlx::PgPool;
use url::Url;

#[derive(Debug, Clone, Args)]
pub struct Installation {
    /// The data folder of `berm dev`. Other commands use the database and the store in this folder, unless
    /// you pass --database-url and --store-url
    #[arg(long, env = "BERM_DATA_DIR", global = true, default_value_os_t = default_data_dir())]
    pub data_dir: PathBuf,

    /// The Postgres database, as postgres://user:password@host/database
    #[arg(long, env = "BERM_DATABASE_URL", global = true, hide_env_values = true)]
    pub database_url: Option<String>,

    /// Replace a Postgres connection that has been silent for this long. A shorter timeout recovers from a
    /// failover sooner, but any statement that takes longer than the timeout fails
    #[arg(long, env = "BERM_DATABASE_TIMEOUT_SECONDS", global = true, default_value_t = 15, value_parser = value_parser!(u64).range(3..=3600))]
    pub database_timeout_seconds: u64,

    /// The store for images and checkpoints: s3://bucket/prefix or file:///folder. All processes must use the
    /// same store
    #[arg(long, env = "BERM_STORE_URL", global = true)]
    pub store_url: Option<String>,

    /// The file with a master key, which protects Secrets, the store and calls to workers. Every role needs
    /// a key that the database accepts [default: `master.key` in the data folder]
    #[arg(long, env = "BERM_MASTER_KEY_FILE", global = true)]
    pub master_key_file: Option<PathBuf>,
}

pub fn default_data_dir() -> PathBuf {
    files::default_folder("/var/lib", "XDG_DATA_HOME", ".local/share")
}

impl Installation {
    /// The file in which `berm dev` writes the URL of its private Postgres.
    pub fn database_url_file(&self) -> PathBuf {
        self.data_dir.join("database-url")
    }

    /// Connects to the database without checking its schema version.
    pub async fn connect(&self) -> Result<PgPool> {
        let url =
            self.database_url.clone().or_else(|| std::fs::read_to_string(self.database_url_file()).ok());
        let missing = || format!("set BERM_DATABASE_URL, or run `berm dev` in {}", self.data_dir.display());
        let url = url.with_context(missing).context("no database was named")?;
        db::connect(url.trim(), Duration::from_secs(self.database_timeout_seconds)).await
    }

    /// Connects to the database, and fails unless it is migrated to this version.
    pub async fn database(&self) -> Result<PgPool> {
        let pool = self.connect().await?;
        db::require_migrated(&pool).await?;
        Ok(pool)
    }

    /// Sets up the database, the store and the master key, or brings them up to this version.
    pub async fn migrate(&self, pool: &PgPool) -> Result<Store> {
        db::migrate(pool).await?;
        key_setup::create_root_key(&self.master_key_path(), pool).await?;
        let store = self.store(pool).await?;
        for template in &BUILT_IN {
            templates::publish(pool, &store, template.id, template.description, template.pack()?).await?;
        }
        Ok(store)
    }

    pub fn master_key_path(&self) -> PathBuf {
        self.master_key_file.clone().unwrap_or_else(|| self.data_dir.join("master.key"))
    }

    pub async fn root_key(&self, pool: &PgPool) -> Result<RootKey> {
        master_key::open_root_key(&self.master_key_path(), pool).await
    }

    pub async fn store(&self, pool: &PgPool) -> Result<Store> {
        let root_key = self.root_key(pool).await?;
        catalog::open_store(self.backend(pool).await?, pool, &root_key).await
    }

    /// The store's objects as they are stored. This needs no key.
    pub async fn backend(&self, pool: &PgPool) -> Result<Backend> {
        store_pairing::open(&self.store_url()?, pool).await
    }

    pub fn store_url(&self) -> Result<String> {
        let default_url = Url::from_file_path(std::path::absolute(self.data_dir.join("store"))?);
        let default_url = default_url.map_err(|()| anyhow!("the data folder has no file URL"))?;
        Ok(self.store_url.clone().unwrap_or(default_url.into()))
    }
}
