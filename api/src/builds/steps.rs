//! Finds a step's layer in the cache, or has the build's sandbox make it.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use berm_builds::recipe::Origin;
use berm_core::accounts::limits;
use berm_core::builds::progress::Attempt;
use berm_core::builds::steps::{Action, Step};
use berm_core::builds::{self, logs};
use berm_core::engine::layers::{self, Layer};
use berm_core::engine::sandboxes::{self, Profile, Sandbox, Spec};
use berm_core::engine::scope::Scope;
use berm_core::workflows::outcome::Outcome;
use berm_core::workflows::work::Work;
use berm_core::workflows::{deletion, submit};
use berm_types::environments::Variables;
use berm_types::events::Reason;
use berm_types::id::{AccountId, JobId, LayerId, SandboxId};
use berm_types::sandboxes::Resources;
use serde::Serialize;
use sqlx::PgConnection;

use crate::jobs::waiting;
use crate::specs;
use crate::state::Api;

/// Part of every step's cache key. Raise it when the same step would make different files.
const KEY_VERSION: u32 = 1;

/// The files that a step starts from.
#[derive(Clone, Copy)]
pub enum Start<'a> {
    /// The digest of a pulled or imported image.
    Image(&'a str),
    Layer(&'a Layer),
}

/// A step that makes a layer.
pub struct Change {
    pub key: String,
    action: Action,
    variables: Option<Variables>,
}

impl Change {
    /// `input` identifies what the action reads from outside its sandbox.
    pub fn new(
        parent: &Layer,
        action: Action,
        variables: &Variables,
        input: &impl Serialize,
    ) -> Result<Self> {
        let key = key_of(&(&parent.key, &parent.manifest, &action, variables, input))?;
        Ok(Self { key, action, variables: Some(variables.clone()) })
    }

    /// For an action that reads nothing from outside its sandbox.
    pub fn without_input(parent: &Layer, action: Action, variables: &Variables) -> Result<Self> {
        Self::new(parent, action, variables, &())
    }

    /// The first step on a pulled or imported image. It changes nothing, and reads the image's variables.
    pub fn first(image_id: &str, disk_mib: i32) -> Result<Self> {
        Ok(Self { key: key_of(&(image_id, disk_mib))?, action: Action::KeepFiles, variables: None })
    }
}

fn key_of(inputs: &impl Serialize) -> Result<String> {
    Ok(blake3::hash(&serde_json::to_vec(&(KEY_VERSION, inputs))?).to_string())
}

/// Whether a step may reuse a layer of an earlier build.
#[derive(Clone, Copy, PartialEq)]
enum Cache {
    Use,
    Skip,
}

pub struct Steps<'a> {
    api: &'a Api,
    account: &'a AccountId,
    attempt: Attempt,
    pub resources: Resources,
    cache: Cache,
    sandbox: Option<SandboxId>,
    /// The layer that the sandbox's files equal.
    sandbox_layer: Option<LayerId>,
}

impl<'a> Steps<'a> {
    pub fn new(
        api: &'a Api,
        account: &'a AccountId,
        attempt: Attempt,
        resources: Resources,
        uses_cache: bool,
    ) -> Self {
        let sandbox = attempt.earlier_sandbox.clone();
        let cache = if uses_cache { Cache::Use } else { Cache::Skip };
        Self { api, account, attempt, resources, cache, sandbox, sandbox_layer: None }
    }

    pub fn stop_using_cache(&mut self) {
        self.cache = Cache::Skip;
    }

    pub async fn note(&self, text: &str) -> Result<()> {
        logs::note(&mut *self.api.pool.acquire().await?, &self.attempt.build, text).await
    }

    /// Logs the warnings, or on a later attempt that the build goes on.
    pub async fn note_start(&self, warnings: &[String]) -> Result<()> {
        if !self.attempt.is_first() {
            return self.note("The build was interrupted, and goes on. No step runs twice.").await;
        }
        for warning in warnings {
            self.note(warning).await?;
        }
        Ok(())
    }

    pub async fn note_other_disk_size(&self, base: &Layer) -> Result<()> {
        if base.disk_mib == self.resources.disk_mib {
            return Ok(());
        }
        self.note(&format!("The disk keeps the {} MiB that the base image was built with.", base.disk_mib))
            .await
    }

    pub async fn begin(&self, origin: &Origin) -> Result<()> {
        let mut db = self.api.pool.begin().await?;
        self.attempt.begin_step(&mut db, &origin.position.id()).await?;
        logs::note(&mut db, &self.attempt.build, &format!("==> {origin}")).await?;
        Ok(db.commit().await?)
    }

    /// The step's layer, if it is cached or an earlier attempt has started the step.
    pub async fn reuse(&self, key: &str) -> Result<Option<Layer>> {
        let layer = self.find(key, self.cache).await?;
        if layer.is_some() {
            self.note("Cached.").await?;
        }
        Ok(layer)
    }

    /// Like [`Self::reuse`], for [`Change::first`], which always gives the same layer.
    pub async fn reuse_first(&self, key: &str) -> Result<Option<Layer>> {
        self.find(key, Cache::Use).await
    }

    async fn find(&self, key: &str, cache: Cache) -> Result<Option<Layer>> {
        if let Some(earlier) = &self.attempt.earlier_step
            && earlier.cache_key == key
        {
            return self.wait_for_layer(&earlier.job).await.map(Some);
        }
        let mut db = self.api.pool.acquire().await?;
        match self.attempt.find_layer(&mut db, key, cache == Cache::Use).await? {
            Some(id) => layers::take_into_use(&mut db, &id).await,
            None => Ok(None),
        }
    }

    pub async fn run(&mut self, start: Start<'_>, job: &JobId, change: Change) -> Result<Layer> {
        let Change { key, action, variables } = change;
        let build = self.attempt.build.clone();
        // The builder ends a slow build itself. The step's timeout matters only if no API process is left.
        let timeout_seconds = self.api.settings.build_seconds;
        let step = Step::Change { build, key: key.clone(), action, variables, timeout_seconds };
        self.submit(start, job, step, Some(&key)).await?;
        let layer = self.wait_for_layer(job).await?;
        self.sandbox_layer = Some(layer.id.clone());
        Ok(layer)
    }

    /// Stores files of `from` as the upload of the job `upload`.
    pub async fn pack(&mut self, from: &Layer, sources: Vec<String>, upload: &JobId) -> Result<()> {
        let job = JobId::random();
        self.submit(Start::Layer(from), &job, Step::Pack { sources, upload: upload.clone() }, None).await?;
        self.wait_for(&job).await.map(drop)
    }

    async fn submit(&mut self, start: Start<'_>, job: &JobId, step: Step, key: Option<&str>) -> Result<()> {
        let mut db = self.api.pool.begin().await?;
        let sandbox = self.sandbox_with(&mut db, start).await?;
        self.attempt.record_job(&mut db, &sandbox.id, job, key).await?;
        submit::submit(&mut db, &sandbox, job, &Work::BuildStep { step: step.into() }).await?;
        db.commit().await?;
        self.sandbox = Some(sandbox.id);
        self.sandbox_layer = None;
        Ok(())
    }

    /// Returns the build's sandbox, locked. A sandbox with other files is replaced, so that a build holds the
    /// memory of only one.
    async fn sandbox_with(&self, db: &mut PgConnection, start: Start<'_>) -> Result<Sandbox> {
        if let Some(id) = &self.sandbox
            && let Some(current) = sandboxes::lock(db, id).await?
        {
            if matches!(start, Start::Layer(layer) if self.sandbox_layer.as_ref() == Some(&layer.id)) {
                return Ok(current);
            }
            deletion::delete_sandbox(db, &current).await?;
        }
        let (image_digest, image_manifest, disk_mib) = match start {
            Start::Image(digest) => (digest.to_owned(), None, self.resources.disk_mib),
            Start::Layer(layer) => (layer.image_digest.clone(), Some(layer.manifest.clone()), layer.disk_mib),
        };
        let resources = Resources { disk_mib, ..self.resources };
        let limits = limits::read(db, self.account).await?;
        limits::require_fit(&limits, resources)?;
        limits::require_room_for_sandboxes(db, self.account, &limits, 1).await?;
        let spec = Spec {
            project_id: None,
            app_id: None,
            template_digest: None,
            profile: Profile::Build,
            isolation: specs::choose_isolation(self.api, db, resources).await?,
            image_name: self.attempt.build.to_string(),
            image_digest,
            image_manifest,
            workspace: None,
            resources,
        };
        sandboxes::create(
            db,
            self.account,
            &builds::new_sandbox_owner(&self.attempt.build),
            &spec,
            Reason::Request,
        )
        .await
    }

    async fn wait_for_layer(&self, job: &JobId) -> Result<Layer> {
        let Some(Outcome::Layer(id)) = self.wait_for(job).await? else { bail!("a step has made no layer") };
        layers::take_into_use(&mut *self.api.pool.acquire().await?, &id).await?.context("a new layer is gone")
    }

    async fn wait_for(&self, job: &JobId) -> Result<Option<Outcome>> {
        let limit = 2 * Duration::from_secs(self.api.settings.build_seconds);
        outcome_of(self.api, self.account, job, limit).await
    }
}

/// Waits for one of a build's jobs, which must end well within `limit`.
pub async fn outcome_of(
    api: &Api,
    account: &AccountId,
    job: &JobId,
    limit: Duration,
) -> Result<Option<Outcome>> {
    let report = waiting::until_ended_in_scope(api, &Scope::of(account), job, limit).await?;
    match (report.finished_at, report.error) {
        // This process is shutting down, and another takes the build over.
        (None, _) => std::future::pending().await,
        (_, Some(failure)) => bail!(failure),
        (_, None) => Ok(report.outcome),
    }
}
