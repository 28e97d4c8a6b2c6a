//! Master keys. A master key is kept in a file and never in the database. Its only use is to open the
//! [root key](super::root_key), so replacing it rewrites one row.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use chrono::{DateTime, Utc};
use sqlx::{PgConnection, PgPool};

use super::root_key::RootKey;

const HINT: &str = "set BERM_MASTER_KEY_FILE to a key that this database accepts";
const ASSOCIATED_DATA: &str = "the root key";
/// A key's id is this much of its fingerprint, in hex.
const ID_BYTES: usize = 8;

/// A master key seals values in the same way as the root key does.
pub struct MasterKey(pub(crate) RootKey);

/// A master key that the database accepts.
pub struct AcceptedKey {
    pub id: String,
    pub created_at: DateTime<Utc>,
}

impl MasterKey {
    pub fn read(path: &Path) -> Result<Self> {
        let text = fs::read_to_string(path)
            .with_context(|| format!("cannot read the master key {}", path.display()))?;
        let secret = hex::FromHex::from_hex(text.trim_start_matches('\u{feff}').trim())
            .map_err(|_| anyhow!("{} is not a master key, which is 64 hex digits", path.display()))?;
        Ok(Self(RootKey::from_secret(secret)))
    }

    pub fn read_or_create(path: &Path) -> Result<Self> {
        if !path.exists() {
            create(path).with_context(|| format!("cannot create the master key {}", path.display()))?;
        }
        Self::read(path)
    }

    pub fn id(&self) -> String {
        hex::encode(&self.fingerprint()[..ID_BYTES])
    }

    pub(crate) fn fingerprint(&self) -> [u8; 32] {
        self.0.derive("berm fingerprint 1")
    }

    /// Makes the database accept this key too.
    pub async fn add(&self, db: &mut PgConnection, root_key: &RootKey) -> Result<()> {
        sqlx::query!(
            "INSERT INTO master_keys (fingerprint, wrapped_root_key) VALUES ($1, $2) ON CONFLICT DO NOTHING",
            &self.fingerprint()[..],
            self.0.seal(ASSOCIATED_DATA, root_key)?
        )
        .execute(db)
        .await?;
        Ok(())
    }

    /// Makes the database refuse the key with the given id. This key must be another accepted key, so the
    /// operator always keeps one that works.
    pub async fn retire_other(&self, pool: &PgPool, id: &str) -> Result<()> {
        ensure!(
            id != self.id(),
            "{id} is the key that this command uses; name a newer key in BERM_MASTER_KEY_FILE"
        );
        let mut db = pool.begin().await?;
        lock(&mut db).await?;
        ensure!(
            list(&mut db).await?.iter().any(|key| key.id == self.id()),
            "the key that this command uses has been retired; {HINT}"
        );
        let deleted = sqlx::query!(
            "DELETE FROM master_keys WHERE encode(substr(fingerprint, 1, $2), 'hex') = $1",
            id,
            ID_BYTES as i32
        );
        let deleted = deleted.execute(&mut *db).await?.rows_affected();
        ensure!(deleted > 0, "there is no master key {id}; see `berm master-key list`");
        Ok(db.commit().await?)
    }
}

/// Opens the root key with the master key in the file at `path`.
pub async fn open_root_key(path: &Path, pool: &PgPool) -> Result<RootKey> {
    let mut db = pool.acquire().await?;
    ensure!(!list(&mut db).await?.is_empty(), "the database has no keys yet; run `berm migrate`");
    let key = MasterKey::read(path).map_err(|error| anyhow!("{error:#}; {HINT}"))?;
    let wrapped = sqlx::query_scalar!(
        "SELECT wrapped_root_key FROM master_keys WHERE fingerprint = $1",
        &key.fingerprint()[..]
    );
    let wrapped = wrapped.fetch_optional(&mut *db).await?.ok_or_else(|| not_accepted(path))?;
    key.0.unseal(ASSOCIATED_DATA, &wrapped)
}

pub(crate) fn not_accepted(path: &Path) -> anyhow::Error {
    anyhow!("{} is another master key, or one that was retired; {HINT}", path.display())
}

/// Oldest first.
pub async fn list(db: &mut PgConnection) -> Result<Vec<AcceptedKey>> {
    let query = sqlx::query_as!(
        AcceptedKey,
        r#"SELECT encode(substr(fingerprint, 1, $1), 'hex') AS "id!", created_at FROM master_keys ORDER BY created_at"#,
        ID_BYTES as i32
    );
    Ok(query.fetch_all(db).await?)
}

pub(crate) async fn lock(db: &mut PgConnection) -> Result<()> {
    sqlx::query!("LOCK master_keys IN EXCLUSIVE MODE").execute(db).await?;
    Ok(())
}

fn create(path: &Path) -> Result<()> {
    let folder = std::path::absolute(path)?.with_file_name("");
    let mut file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
    writeln!(file, "{}", hex::encode(rand::random::<[u8; 32]>()))?;
    file.sync_all()?;
    Ok(File::open(folder)?.sync_all()?)
}
