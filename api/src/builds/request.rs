//! What a client has asked a build to do, and how that becomes a job.

use anyhow::{Result, ensure};
use berm_builds::recipe::Recipe;
use berm_builds::template::Template;
use berm_builds::{dockerfile, template};
use berm_core::accounts::{credit, limits};
use berm_core::builds::{self, scratch_files};
use berm_core::engine::sandboxes::Profile;
use berm_core::workflows::image_jobs::{self, ImageSource, ImageWork};
use berm_types::builds::Registry;
use berm_types::environments::Variables;
use berm_types::failure::{Code, Failure};
use berm_types::id::{BuildId, JobId};
use berm_types::images::ImageName;
use serde::{Deserialize, Serialize};
use sqlx::PgConnection;

use crate::http::auth::Caller;

/// This is sealed in the build's job, so a new field needs a default.
#[derive(Serialize, Deserialize)]
pub struct BuildRequest {
    pub instructions: Instructions,
    pub registries: Vec<Registry>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Instructions {
    Dockerfile {
        text: String,
        /// The SHA-256 of the context, which is also the name of its scratch file.
        context: Option<String>,
        arguments: Variables,
        target: Option<String>,
        uses_cache: bool,
    },
    Template(Template),
}

/// The name of the scratch file with the files of a template's step. berm cannot check the client's hash of
/// them, so the prefix keeps these files apart from contexts, whose hashes berm does check.
pub fn template_files_name(hash: &str) -> String {
    format!("template-{hash}")
}

impl BuildRequest {
    pub fn recipe(&self) -> Result<Recipe, Failure> {
        match &self.instructions {
            Instructions::Dockerfile { text, arguments, target, .. } => {
                dockerfile::parse(text, arguments, target.as_deref())
            }
            Instructions::Template(template) => template::parse(template),
        }
    }

    /// A template's steps say for themselves whether they use the cache.
    pub(super) fn uses_cache(&self) -> bool {
        !matches!(self.instructions, Instructions::Dockerfile { uses_cache: false, .. })
    }

    pub(super) fn context(&self) -> Option<&str> {
        match &self.instructions {
            Instructions::Dockerfile { context, .. } => context.as_deref(),
            Instructions::Template(_) => None,
        }
    }

    fn scratch_files(&self) -> Vec<String> {
        match &self.instructions {
            Instructions::Dockerfile { context, .. } => Vec::from_iter(context.clone()),
            Instructions::Template(template) => template
                .steps
                .iter()
                .filter_map(|step| step.files_hash.as_deref().map(template_files_name))
                .collect(),
        }
    }

    /// Gives a waiting build its job. Call [`Self::recipe`] first, outside the transaction, to refuse instructions
    /// that are not valid.
    pub async fn submit(
        &self,
        db: &mut PgConnection,
        caller: &Caller,
        build: &BuildId,
        name: &ImageName,
        job: &JobId,
    ) -> Result<()> {
        let account = &caller.scope().account_id;
        credit::require(db, account, Profile::Build).await?;
        let limits = limits::read(db, account).await?;
        limits::require_room_for_sandboxes(db, account, &limits, 1).await?;
        let work = ImageWork {
            name: name.clone(),
            source: ImageSource::Build { id: build.clone() },
            token: caller.token.id.clone(),
            is_operator: caller.token.operator,
            scratch_files: self.scratch_files(),
            sealed: caller.api.key.seal(job.as_str(), self)?,
        };
        image_jobs::submit(db, account, job, &work).await?;
        for name in &work.scratch_files {
            let missing = format!(
                "The files `{name:.100}` have not been uploaded, or have expired. Upload them first."
            );
            ensure!(
                scratch_files::take_into_use(db, account, name).await?.is_some(),
                Failure::invalid(missing)
            );
        }
        ensure!(
            builds::attach_job(db, build, job).await?,
            Failure::new(Code::InUse, "The build has already been started.")
        );
        Ok(())
    }
}
