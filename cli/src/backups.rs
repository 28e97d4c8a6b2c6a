//! `berm verify`, `copy-store`, `adopt-store` and `after-restore`.

use std::io::{Write, stdout};

use anyhow::{Result, ensure};
use berm_core::db::{self, store_pairing};
use berm_core::engine::verification;
use berm_core::workflows::recovery;
use clap::Args;

use crate::installation::Installation;

pub async fn verify(installation: &Installation) -> Result<()> {
    let pool = installation.database().await?;
    let store = installation.store(&pool).await?;
    let mut damaged = 0;
    let checked = verification::verify(&pool, &store, |checkpoint, fault| {
        damaged += 1;
        Ok(writeln!(stdout(), "{}\t{}\t{fault}", checkpoint.owner_id, checkpoint.id)?)
    });
    let checked = checked.await?;
    ensure!(damaged == 0, "{damaged} of {checked} checkpoints cannot be restored");
    Ok(writeln!(stdout(), "All {checked} checkpoints can be restored.")?)
}

#[derive(Args)]
pub struct CopyStore {
    /// The new store: s3://bucket/prefix or file:///folder
    target: String,
    #[command(flatten)]
    installation: Installation,
}

impl CopyStore {
    pub async fn run(self) -> Result<()> {
        let pool = self.installation.database().await?;
        let copied = self.installation.backend(&pool).await?.copy_to(&self.target).await?;
        Ok(writeln!(stdout(), "Copied {copied} objects.")?)
    }
}

pub async fn adopt_store(installation: &Installation) -> Result<()> {
    let pool = installation.connect().await?;
    db::require_unused(&pool).await?;
    store_pairing::adopt(&installation.store_url()?, &pool).await
}

pub async fn after_restore(installation: &Installation) -> Result<()> {
    let count = recovery::after_restore(&installation.database().await?).await?;
    Ok(writeln!(stdout(), "{count} sandboxes go on from their checkpoints.")?)
}
