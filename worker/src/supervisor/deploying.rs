//! The two parts of a deployment: exporting a commit from the App, and building it in a new sandbox.

use std::time::Instant;

use anyhow::Result;
use berm_core::apps::commits;
use berm_core::apps::deployments::{self, Deploy};
use berm_core::engine::checkpoints::CheckpointKind;
use berm_core::engine::jobs::Job;
use berm_core::failure::Code;
use berm_core::store::Object;
use berm_protocol::agent::Exec;
use berm_protocol::files::Edit;

use super::Supervisor;
use super::activity::Busy;
use super::guest::Guest;
use super::serving::BUILD_LIMIT;
use crate::recorder::store_file;

const COMMIT_MESSAGE: &str = "Save changes before deploying";

impl Supervisor<'_> {
    pub(super) async fn export(
        &self,
        guest: &Guest,
        job: &Job,
        deploy: &Deploy,
        busy: Option<Busy<'_>>,
    ) -> Result<()> {
        drop(busy);
        let commit = match &deploy.commit_id {
            Some(id) => {
                fenced!(self.fenced_db, |db, sandbox| commits::get(db, &sandbox.owner_id, id).await?)?
            }
            None => self.commit_and_back_up(guest, COMMIT_MESSAGE, &deploy.created_by).await?,
        };
        let git = self.git(guest).await?;
        let exporting = || git.run_into_file("archive", &commit.commit_sha, self.host.volumes.scratch_file());
        let archive = self.with_commit(guest, &git, &commit, Code::GitFailed, exporting).await?;
        store_file(&self.host.store, &Object::upload(&job.id), archive).await?;
        fenced!(self.fenced_db, |db, sandbox| deployments::hand_over(db, sandbox, job, deploy, &commit)
            .await?)
    }

    /// The built files are saved before the server has run, and before it gets traffic.
    pub(super) async fn build(&self, guest: &Guest, job: &Job, deploy: &Deploy) -> Result<()> {
        let building = async {
            self.upload(guest, job, Edit::Import { replace: true, touch: false }).await?;
            let (recipe, began) = (self.recipe(guest).await?, Instant::now());
            for (name, script) in [("install", &recipe.install), ("build", &recipe.build)] {
                if let Some(script) = script.clone() {
                    self.step(
                        guest,
                        job,
                        name,
                        Exec { script, ..Exec::default() },
                        BUILD_LIMIT.saturating_sub(began.elapsed()),
                    )
                    .await?;
                }
            }
            guest.agent.end_processes().await?;
            self.save_now(guest, CheckpointKind::Auto).await?;
            self.start_server(guest, job, &recipe, &deploy.host).await
        };
        self.explained(guest, Code::BuildFailed, building).await?;
        fenced!(self.fenced_db, |db, sandbox| deployments::publish(db, sandbox, job).await?)
    }
}
