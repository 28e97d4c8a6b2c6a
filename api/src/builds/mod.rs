//! The builder. It works through a recipe's stages and steps, and reuses each step's layer if the cache has it.
//!
//! Steps run in a sandbox, as jobs of a worker. This host never reads the files that they write.

mod bases;
pub mod request;
mod sources;
mod steps;
mod warm_start;

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use berm_builds::effects::{Effect, ImageState, Root};
use berm_builds::recipe::{Origin, Recipe, Stage};
use berm_core::builds::steps::Action;
use berm_core::builds::{self, progress};
use berm_core::engine::images::{BuiltImage, ResolvedImage};
use berm_core::engine::layers::Layer;
use berm_core::workflows::image_jobs::ImageJob;
use berm_types::failure::{Code, Failure};
use berm_types::id::{BuildId, JobId};
use berm_types::sandboxes::Resources;
use tokio::time::timeout;

use self::bases::Bases;
use self::request::BuildRequest;
use self::sources::Sources;
use self::steps::{Change, Start, Steps};
use crate::state::Api;

/// The files and the state of an image, at the end of a stage or in the middle of one.
#[derive(Clone)]
struct Image {
    layer: Layer,
    state: ImageState,
}

struct Builder<'a> {
    steps: Steps<'a>,
    bases: Bases<'a>,
    sources: Sources<'a>,
    /// By stage number.
    finished_stages: HashMap<usize, Image>,
    /// The step that a failure is blamed on.
    current: Option<Origin>,
}

/// Makes one attempt at a build.
pub async fn run(api: &Api, job: &ImageJob, id: &BuildId) -> Result<ResolvedImage> {
    let request: BuildRequest = api.key.unseal(job.id.as_str(), &job.work.sealed)?;
    let recipe = request.recipe()?;
    let attempt = progress::begin(&mut *api.pool.acquire().await?, id).await?;
    let resources = builds::get(&mut *api.pool.acquire().await?, &job.account, id).await?.build.resources;
    let limit_seconds = api.settings.build_seconds;
    let time_left = Duration::from_secs(limit_seconds).saturating_sub(attempt.earlier_time);

    let mut builder = Builder {
        steps: Steps::new(api, &job.account, attempt, resources, request.uses_cache()),
        bases: Bases { api, job, registries: &request.registries },
        sources: Sources::new(api, &job.account, request.context()),
        finished_stages: HashMap::new(),
        current: None,
    };
    let too_slow = || Failure::new(Code::TimedOut, format!("the build took over {limit_seconds} s")).into();
    let built = timeout(time_left, builder.build(&recipe)).await.unwrap_or_else(|_| Err(too_slow()));
    let Image { layer, state } =
        built.map_err(|error| match (error.downcast::<Failure>(), &builder.current) {
            (Ok(failure), Some(origin)) => origin.blame(failure).into(),
            (Ok(failure), None) => failure.into(),
            (Err(other), _) => other,
        })?;

    let resources = Resources { disk_mib: layer.disk_mib, ..resources };
    let built = BuiltImage { build: id.clone(), layer: layer.id, manifest: layer.manifest, resources };
    let image = ResolvedImage { digest: layer.image_digest, config: state.config, built: Some(built) };
    warm_start::add(api, &job.account, &image).await?;
    Ok(image)
}

/// The failure for a cause that lies in the build's own instructions or files.
fn failure(cause: impl std::fmt::Display) -> Failure {
    Failure::new(Code::BuildFailed, cause)
}

impl Builder<'_> {
    async fn build(&mut self, recipe: &Recipe) -> Result<Image> {
        self.steps.note_start(&recipe.warnings).await?;
        let mut last = None;
        for stage in &recipe.stages {
            let image = self.build_stage(stage).await?;
            self.finished_stages.insert(stage.number, image.clone());
            last = Some(image);
        }
        let mut image = last.context("the recipe has no stage")?;
        self.current = None;
        let no_shell = "The image has neither bash nor /bin/sh, so no command could run in it.";
        ensure!(image.layer.has_shell, failure(no_shell));
        // Variables are stored with each change to the files, but some may have been set since.
        if *image.layer.variables != image.state.variables {
            image.layer = self.change(&image, Action::KeepFiles).await?;
        }
        Ok(image)
    }

    async fn begin(&mut self, origin: &Origin) -> Result<()> {
        self.current = Some(origin.clone());
        self.steps.begin(origin).await
    }

    async fn build_stage(&mut self, stage: &Stage) -> Result<Image> {
        self.begin(&stage.origin).await?;
        let mut image = self.root(&stage.base).await?;
        ensure!(
            !image.state.config.has_build_triggers,
            failure("the image has `ONBUILD` instructions, which berm does not run")
        );
        self.steps.note_other_disk_size(&image.layer).await?;
        for step in &stage.steps {
            self.begin(&step.origin).await?;
            if step.skips_cache {
                self.steps.stop_using_cache();
            }
            for effect in step.apply(&mut image.state).map_err(failure)? {
                image.layer = self.carry_out(&image, effect).await?;
            }
        }
        Ok(image)
    }

    async fn root(&mut self, root: &Root) -> Result<Image> {
        match root {
            Root::Empty => self.bases.empty(&mut self.steps).await,
            Root::Image(name) => self.bases.named(&mut self.steps, name).await,
            Root::Stage(number) => {
                let Image { layer, state } =
                    self.finished_stages.get(number).context("a stage was not built")?;
                Ok(Image { layer: layer.clone(), state: state.inherited() })
            }
        }
    }

    /// Returns the image's next layer.
    async fn carry_out(&mut self, image: &Image, effect: Effect) -> Result<Layer> {
        let start = Start::Layer(&image.layer);
        let variables = &image.state.variables;
        match effect {
            Effect::Run(command) => self.change(image, Action::Run(command)).await,
            Effect::Try(command) => {
                // The command must succeed, but the image does not get what it wrote.
                self.change(image, Action::Run(command)).await?;
                Ok(image.layer.clone())
            }
            Effect::MakeFolder { path, owner } => {
                self.change(image, Action::MakeFolder { path, owner }).await
            }
            Effect::Add(addition) => {
                let action = Action::Unpack(addition.destination.clone());
                let packed = self.sources.pack(addition, image.layer.disk_mib).await?;
                let change = Change::new(&image.layer, action, variables, &packed.digest)?;
                if let Some(layer) = self.steps.reuse(&change.key).await? {
                    return Ok(layer);
                }
                let job = JobId::random();
                self.sources.store_as_upload(packed, &job).await?;
                self.steps.run(start, &job, change).await
            }
            Effect::CopyFrom { root, sources, destination } => {
                let from = self.root(&root).await?.layer;
                let change = Change::new(
                    &image.layer,
                    Action::Unpack(destination),
                    variables,
                    &(&from.key, &from.manifest, &sources),
                )?;
                if let Some(layer) = self.steps.reuse(&change.key).await? {
                    return Ok(layer);
                }
                let job = JobId::random();
                self.steps.pack(&from, sources, &job).await?;
                self.steps.run(start, &job, change).await
            }
        }
    }

    /// For an action that reads nothing from outside its sandbox.
    async fn change(&mut self, image: &Image, action: Action) -> Result<Layer> {
        let change = Change::without_input(&image.layer, action, &image.state.variables)?;
        match self.steps.reuse(&change.key).await? {
            Some(layer) => Ok(layer),
            None => self.steps.run(Start::Layer(&image.layer), &JobId::random(), change).await,
        }
    }
}
