//! Makes sure that a database is used with its own store, and with the right copy of that store.

use anyhow::{Context, Result, bail, ensure};
use berm_storage::{Backend, Marker};
use sqlx::PgPool;

/// What the database has recorded of its store's [`Marker`].
struct Pairing {
    store_id: String,
    store_copy: Option<String>,
}

/// Opens the store, and checks that it is this database's. The first process to open it records the pairing.
pub async fn open(url: &str, pool: &PgPool) -> Result<Backend> {
    let store = Backend::from_url(url)?;
    if recorded(pool).await?.is_none() {
        let marker = store.claim(url).await?;
        sqlx::query!(
            "INSERT INTO installation (store_id, store_copy) VALUES ($1, $2) ON CONFLICT DO NOTHING",
            marker.id,
            marker.copy
        )
        .execute(pool)
        .await?;
    }
    let (marker, pairing) = require_same_installation(&store, url, pool).await?;
    ensure!(
        marker.copy == pairing.store_copy,
        "{url} is another copy of the store than this database uses; check BERM_STORE_URL, or change to it with `berm adopt-store`"
    );
    Ok(store)
}

/// Pairs the database with this copy of its store from now on.
pub async fn adopt(url: &str, pool: &PgPool) -> Result<()> {
    let (marker, _) = require_same_installation(&Backend::from_url(url)?, url, pool).await?;
    sqlx::query!("UPDATE installation SET store_copy = $1", marker.copy).execute(pool).await?;
    Ok(())
}

async fn recorded(pool: &PgPool) -> Result<Option<Pairing>> {
    Ok(sqlx::query_as!(Pairing, "SELECT store_id, store_copy FROM installation").fetch_optional(pool).await?)
}

async fn require_same_installation(store: &Backend, url: &str, pool: &PgPool) -> Result<(Marker, Pairing)> {
    let marker = store.marker().await.with_context(|| format!("cannot read the store {url}"))?;
    let detail = if marker.is_none() { ": it has no store.json" } else { "" };
    match (marker, recorded(pool).await?) {
        (Some(marker), Some(pairing)) if marker.id == pairing.store_id => Ok((marker, pairing)),
        _ => bail!("{url} is not the store that this database was set up with{detail}; check BERM_STORE_URL"),
    }
}
