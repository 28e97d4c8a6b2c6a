//! Gives a template a warm start. A short-lived E2B sandbox runs the template's start command until it is ready,
//! and is then saved with its memory. If this process dies, that sandbox is killed at its deadline.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use berm_core::builds::{logs, warm_starts};
use berm_core::engine::checkpoints;
use berm_core::engine::images::{BuiltImage, ResolvedImage};
use berm_core::engine::sandboxes::{self, Profile, Sandbox, Spec};
use berm_core::environments;
use berm_core::environments::e2b::deadlines::Timeout;
use berm_core::environments::e2b::{self, OnTimeout, Settings};
use berm_core::workflows::account_checks::{self, Demand};
use berm_core::workflows::e2b::queue_start_command;
use berm_core::workflows::outcome::Outcome;
use berm_core::workflows::submit;
use berm_core::workflows::work::Work;
use berm_types::environments::{Labels, Variables, WantedResources};
use berm_types::events::Reason;
use berm_types::failure::Failure;
use berm_types::id::{AccountId, BuildId, EnvironmentId, JobId};
use berm_types::sandboxes::Isolation;
use sqlx::PgConnection;

use crate::specs::{self, NamedImage};
use crate::state::Api;

const LIFETIME_SECONDS: i32 = 900;

/// Does nothing for an image without a ready command, or for containers. A failure only goes to the build's log,
/// because the image also works without a warm start.
pub async fn add(api: &Api, account: &AccountId, image: &ResolvedImage) -> Result<()> {
    let Some(BuiltImage { build, resources, .. }) = &image.built else { return Ok(()) };
    if image.config.ready_command.is_none() {
        return Ok(());
    }
    let named = NamedImage { name: build.to_string(), image: image.clone() };
    let wanted = WantedResources {
        cpus: Some(resources.cpus),
        memory_mib: Some(resources.memory_mib),
        disk_mib: None,
    };
    let spec =
        specs::choose(api, &mut *api.pool.acquire().await?, Profile::Environment, &named, wanted).await;
    let saved = match spec {
        Ok(spec) if spec.isolation != Isolation::Microvm => return Ok(()),
        Ok(spec) => start_and_save(api, account, &spec, image, build).await,
        Err(error) => Err(error),
    };
    let note = match saved {
        Ok(()) => "Saved the memory of a sandbox whose start command is ready.".into(),
        Err(error) => {
            let cause: Failure = error.downcast()?;
            format!("Each sandbox will run the start command itself, because none could be saved: {cause}")
        }
    };
    logs::note(&mut *api.pool.acquire().await?, build, &note).await
}

async fn start_and_save(
    api: &Api,
    account: &AccountId,
    spec: &Spec,
    image: &ResolvedImage,
    build: &BuildId,
) -> Result<()> {
    let mut db = api.pool.begin().await?;
    let sandbox = create_sandbox(&mut db, api, account, spec, image).await?;
    let start_job = queue_start_command(&mut db, &api.key, &sandbox.id, &image.config).await?;
    let checkpoint_job = JobId::random();
    let placed = sandboxes::reread(&mut db, &sandbox.id).await?;
    submit::submit(&mut db, &placed, &checkpoint_job, &Work::Checkpoint { name: None, memory: true }).await?;
    db.commit().await?;

    let saving = async {
        if let Some(job) = &start_job {
            wait_for(api, account, job).await?;
        }
        match wait_for(api, account, &checkpoint_job).await? {
            Some(Outcome::Checkpoint(checkpoint)) => Ok(checkpoint.id),
            _ => bail!("a checkpoint job has made no checkpoint"),
        }
    };
    let saved = saving.await;

    let mut db = api.pool.begin().await?;
    let locked = sandboxes::lock(&mut db, &sandbox.id).await?.context(Failure::not_found("sandbox"))?;
    if let Ok(id) = &saved {
        let checkpoint = checkpoints::source(&mut db, &locked.id, id.as_str()).await?;
        warm_starts::create(&mut db, build, &checkpoint).await?;
    }
    submit::submit_internal(&mut db, &locked, &Work::Delete).await?;
    db.commit().await?;
    saved.map(drop)
}

async fn create_sandbox(
    db: &mut PgConnection,
    api: &Api,
    account: &AccountId,
    spec: &Spec,
    image: &ResolvedImage,
) -> Result<Sandbox> {
    let id = EnvironmentId::random();
    let sandbox = sandboxes::create(db, account, id.as_str(), spec, Reason::Request).await?;
    environments::create(db, &sandbox, id.as_str(), &Labels::new(), &e2b::setup(&image.config), None).await?;
    account_checks::require(db, &sandbox, Demand::JUST_CREATED).await?;
    // Every copy would otherwise report the ids of this sandbox.
    let without_ids = ["E2B_SANDBOX_ID", "E2B_TEMPLATE_ID"].map(|name| (name.into(), String::new()));
    let settings = Settings {
        template_id: spec.image_name.clone(),
        metadata: Default::default(),
        env: Variables::from(without_ids),
        header_rules: Default::default(),
        timeout: Timeout { seconds: LIFETIME_SECONDS, start_seconds: 0 },
        on_timeout: OnTimeout::Kill,
        auto_resume: false,
        retention_seconds: None,
        is_public: false,
        host_mask: None,
    };
    let job = JobId::random();
    e2b::create(db, &api.key, &sandbox, &job, &settings).await?;
    submit::submit(db, &sandbox, &job, &Work::Initialize).await?;
    Ok(sandbox)
}

async fn wait_for(api: &Api, account: &AccountId, job: &JobId) -> Result<Option<Outcome>> {
    super::steps::outcome_of(api, account, job, Duration::from_secs(2 * LIFETIME_SECONDS as u64)).await
}
