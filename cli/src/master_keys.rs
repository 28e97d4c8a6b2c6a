//! `berm master-key`, which rotates the master key.

use std::io::{Write, stdout};
use std::path::PathBuf;

use anyhow::Result;
use berm_core::db::master_key::{self, MasterKey};
use clap::Subcommand;

use crate::installation::Installation;

#[derive(Subcommand)]
pub enum Command {
    /// Accept the key in FILE beside the present keys, and print its id. Creates the file if there is none
    Add { file: PathBuf },
    /// Print the id of each accepted key, and when it was added. `current` marks the key that this command used
    List,
    /// Stop accepting a key. Running processes go on, but none starts with that key again
    Retire { id: String },
}

impl Command {
    pub async fn run(self, installation: &Installation) -> Result<()> {
        let pool = installation.database().await?;
        let root_key = installation.root_key(&pool).await?;
        let current = MasterKey::read(&installation.master_key_path())?;
        match self {
            Self::Add { file } => {
                let key = MasterKey::read_or_create(&file)?;
                key.add(&mut *pool.acquire().await?, &root_key).await?;
                writeln!(stdout(), "{}", key.id())?;
            }
            Self::List => {
                for key in master_key::list(&mut *pool.acquire().await?).await? {
                    let mark = if key.id == current.id() { "\tcurrent" } else { "" };
                    writeln!(stdout(), "{}\t{}{mark}", key.id, key.created_at.format("%FT%TZ"))?;
                }
            }
            Self::Retire { id } => current.retire_other(&pool, &id.trim().to_lowercase()).await?,
        }
        Ok(())
    }
}
