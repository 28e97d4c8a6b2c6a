//! `berm template`.

use std::io::{Write, stdout};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use berm_core::apps::{self, templates};
use berm_core::db::page::Window;
use berm_repositories::template::{self, BUILT_IN};
use clap::Subcommand;

use crate::installation::Installation;

#[derive(Subcommand)]
pub enum Template {
    /// Add or replace a template. Existing Apps keep the content that they were created with
    Add {
        /// The template's id, which new Apps pass as their `template_id`
        #[arg(value_parser = parse_custom_id)]
        id: String,
        /// A folder or a tar archive. The archive may be uncompressed, or compressed with gzip, zstd or xz
        source: PathBuf,
        #[arg(long, default_value = "")]
        description: String,
    },
    /// Print each template's id and description
    List,
    /// Delete a template that you added
    Delete {
        #[arg(value_parser = parse_custom_id)]
        id: String,
    },
}

fn parse_custom_id(id: &str) -> Result<String> {
    ensure!(apps::is_slug(id), "an id is 1 to 63 of `a-z 0-9 -`, with no hyphen at either end");
    ensure!(BUILT_IN.iter().all(|built_in| built_in.id != id), "that template is built in");
    Ok(id.into())
}

impl Template {
    pub async fn run(self, installation: &Installation) -> Result<()> {
        let pool = installation.database().await?;
        match self {
            Self::Add { id, source, description } => {
                let archive = template::pack(&source, &id)
                    .with_context(|| format!("cannot make a template of {}", source.display()))?;
                templates::publish(&pool, &installation.store(&pool).await?, &id, &description, archive).await
            }
            Self::List => {
                for template in templates::list(&pool, Window::ALL).await?.items {
                    writeln!(stdout(), "{}\t{}", template.id, template.description)?;
                }
                Ok(())
            }
            Self::Delete { id } => templates::delete(&pool, &id).await,
        }
    }
}
