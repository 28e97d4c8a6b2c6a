//! Creates a sandbox, from an image or from a snapshot.

use anyhow::Context;
use axum::Json;
use axum::http::StatusCode;
use berm_core::builds::warm_starts;
use berm_core::engine::checkpoints;
use berm_core::engine::idempotency::Receipt;
use berm_core::engine::images::ResolvedImage;
use berm_core::engine::sandboxes::{self, Sandbox};
use berm_core::environments::e2b::snapshots::{self, Snapshot};
use berm_core::environments::e2b::{self, E2bSandbox, Metadata, OnTimeout, Settings};
use berm_core::environments::forks::{self, Fork};
use berm_core::environments::processes::StartCommand;
use berm_core::environments::{self, memory_checkpoints};
use berm_core::workflows::account_checks::{self, Demand};
use berm_core::workflows::e2b::queue_start_command;
use berm_core::workflows::work::Work;
use berm_types::environments::{Labels, Variables, WantedResources};
use berm_types::events::Reason;
use berm_types::failure::{Code, Failure};
use berm_types::id::{EnvironmentId, JobId};
use berm_types::images::ImageConfig;
use berm_types::sandboxes::Isolation;
use serde::Deserialize;
use serde_json::Value;
use sqlx::PgConnection;

use super::forks::find_snapshot;
use super::network::Network;
use super::{lifecycle, processes, starting, templates, unsupported};
use crate::http::auth::Caller;
use crate::http::check::{self, Check, Checked};
use crate::http::idempotency::Mutation;
use crate::http::reply::{Error, Result};
use crate::jobs::admission::{self, Client};
use crate::jobs::waiting;
use crate::specs;

/// The template that stands for the default image.
pub const BASE_TEMPLATE: &str = "base";
const METADATA_BYTES_LIMIT: usize = 32 << 10;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct NewSandbox {
    #[serde(rename = "templateID")]
    template: Option<String>,
    timeout: Option<i64>,
    metadata: Option<Metadata>,
    env_vars: Option<Variables>,
    cpu_count: Option<i32>,
    #[serde(rename = "memoryMB")]
    memory_mib: Option<i32>,
    auto_pause: Option<bool>,
    auto_pause_memory: Option<bool>,
    auto_resume: Option<AutoResume>,
    paused_retention_seconds: Option<i64>,
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    network: Option<Network>,
    /// Every sandbox needs its access token, whatever this says.
    #[serde(rename = "secure")]
    _secure: Option<bool>,
    mcp: Value,
    iam: Value,
    volume_mounts: Value,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct AutoResume {
    enabled: bool,
}

impl Check for NewSandbox {
    fn check(&self) -> Checked {
        // For `mcp`, the SDKs also choose this template.
        if !self.mcp.is_null() || self.template() == "mcp-gateway" {
            return Err(Failure::invalid("Failed to start MCP gateway: berm has none."));
        }
        unsupported::field("iam", &self.iam)?;
        unsupported::field("volumeMounts", &self.volume_mounts)?;
        check::length("templateID", self.template(), 1..=255)?;
        check::within("cpuCount", self.cpu_count, 1..=32)?;
        check::within("memoryMB", self.memory_mib, 128..=262_144)?;
        check::require(
            !self.auto_resumes() || self.auto_pause == Some(true),
            "autoResume",
            "needs `autoPause`",
        )?;
        lifecycle::check_timeout(self.timeout)?;
        lifecycle::check_retention(self.paused_retention_seconds)?;
        let metadata_bytes = self.metadata.as_ref().map_or(0, check::total_bytes);
        check::require(metadata_bytes <= METADATA_BYTES_LIMIT, "metadata", "must take at most 32 KiB")?;
        self.env_vars.iter().try_for_each(|env| processes::check_variables("envVars", env))?;
        self.network.iter().try_for_each(Check::check)
    }
}

impl NewSandbox {
    fn template(&self) -> &str {
        self.template.as_deref().unwrap_or(BASE_TEMPLATE)
    }

    fn auto_resumes(&self) -> bool {
        self.auto_resume.as_ref().is_some_and(|auto_resume| auto_resume.enabled)
    }

    fn on_timeout(&self) -> OnTimeout {
        match (self.auto_pause, self.auto_pause_memory) {
            (Some(true), Some(false)) => OnTimeout::Stop,
            (Some(true), _) => OnTimeout::Pause,
            _ => OnTimeout::Kill,
        }
    }

    /// The entries of the metadata that are valid labels, so that the client and the console can filter by them.
    fn labels(&self) -> Labels {
        let entries = self.metadata.clone().unwrap_or_default().into_iter();
        entries
            .filter(|entry| check::labels(&Labels::from([entry.clone()])).is_ok())
            .take(check::LABEL_LIMIT)
            .collect()
    }
}

/// Responds once the sandbox is running.
pub async fn create(request: Mutation<NewSandbox>) -> Result<(StatusCode, Json<Value>)> {
    let caller = &request.caller;
    let snapshot = find_snapshot(caller, request.body.template()).await?;
    let job = JobId::random();
    let id = EnvironmentId::random();
    let record =
        async |db: &mut PgConnection| record_sandbox(db, caller, &request.body, snapshot, &id, &job).await;
    let receipt = Receipt { job_id: Some(job.clone()), resource_id: Some(id.to_string()) };
    let receipt = request.record_once(receipt, record).await?;
    let job = receipt.job_id.context("the key has no job")?;

    let started = waiting::until_succeeded(&caller.api, caller.scope(), &job, Default::default()).await;
    let Some(sandbox) = e2b::made_by(&mut *caller.db().await?, &job).await?.pop() else {
        started?;
        return Err(
            Failure::new(Code::NotFound, "The sandbox was created, but has been killed since.").into()
        );
    };
    let starting = async {
        started?;
        until_start_command_is_ready(caller, &sandbox).await?;
        starting::wait_and_issue_tokens(caller, &sandbox).await
    };
    match starting.await.map_err(Error::into_failure) {
        Ok(view) => Ok((StatusCode::CREATED, Json(view))),
        Err(failure) => Err(starting::delete_unstarted(&request, &sandbox, failure).await.into()),
    }
}

async fn record_sandbox(
    db: &mut PgConnection,
    caller: &Caller,
    body: &NewSandbox,
    snapshot: Option<Snapshot>,
    id: &EnvironmentId,
    job: &JobId,
) -> Result<()> {
    let Draft { sandbox, mut env, first_work, cold_image } = match snapshot {
        Some(snapshot) => draft_from_snapshot(db, caller, body, snapshot, id).await?,
        None => draft_from_image(db, caller, body, id).await?,
    };
    account_checks::require(db, &sandbox, Demand::JUST_CREATED).await?;
    env.extend(body.env_vars.clone().unwrap_or_default());
    processes::check_variables("envVars", &env)?;

    let network = body.network.clone().unwrap_or_default();
    let egress = network.egress(body.allow_internet_access)?;
    environments::replace_network_policy(db, &sandbox, &egress.policy, &egress.addresses).await?;
    let settings = Settings {
        template_id: body.template().into(),
        metadata: body.metadata.clone().unwrap_or_default(),
        env,
        header_rules: egress.header_rules,
        timeout: starting::timeout(&caller.api, body.timeout)?,
        on_timeout: body.on_timeout(),
        auto_resume: body.auto_resumes(),
        retention_seconds: body.paused_retention_seconds,
        is_public: network.is_public(&caller.api)?,
        host_mask: network.mask_request_host,
    };
    e2b::create(db, &caller.api.key, &sandbox, job, &settings).await?;
    admission::submit(db, &sandbox, job, &first_work, Client::Waits).await?;
    if let Some(image_config) = cold_image {
        queue_start_command(db, &caller.api.key, &sandbox.id, &image_config).await?;
    }
    Ok(())
}

async fn until_start_command_is_ready(caller: &Caller, sandbox: &E2bSandbox) -> Result<()> {
    if let Some(job) = e2b::start_command_job(&mut *caller.db().await?, sandbox).await? {
        waiting::until_succeeded(&caller.api, caller.scope(), &job, StartCommand::READY_LIMIT).await?;
    }
    Ok(())
}

/// A new Environment that is about to become an E2B sandbox.
struct Draft {
    sandbox: Sandbox,
    /// The variables that it inherits.
    env: Variables,
    first_work: Work,
    /// The image whose start command is yet to run. A snapshot or a warm start brings its services along.
    cold_image: Option<ImageConfig>,
}

async fn draft_from_image(
    db: &mut PgConnection,
    caller: &Caller,
    body: &NewSandbox,
    id: &EnvironmentId,
) -> Result<Draft> {
    let image = templates::require_image(db, caller, body.template()).await?;
    let built_with = image.image.built.as_ref().map(|built| built.resources);
    let resources = WantedResources {
        cpus: body.cpu_count.or(built_with.map(|resources| resources.cpus)),
        memory_mib: body.memory_mib.or(built_with.map(|resources| resources.memory_mib)),
        disk_mib: None,
    };
    let spec = specs::choose_for_environment(caller, db, None, &image, resources).await?;
    let account = &caller.scope().account_id;
    let sandbox = sandboxes::create(db, account, id.as_str(), &spec, Reason::Request).await?;
    let ResolvedImage { config, built, .. } = image.image;
    environments::create(db, &sandbox, id.as_str(), &body.labels(), &e2b::setup(&config), None).await?;

    // A start command that is running already could not get the sandbox's own variables.
    let has_variables = body.env_vars.as_ref().is_some_and(|variables| !variables.is_empty());
    let fits_warm_start =
        spec.isolation == Isolation::Microvm && built_with == Some(spec.resources) && !has_variables;
    if let Some(built) = built.filter(|_| fits_warm_start)
        && let Some(warm) = warm_starts::find(db, &built.build).await?
    {
        let sandbox =
            memory_checkpoints::initialize_as_copy(db, &sandbox, &warm.manifest, &warm.memory).await?;
        let first_work = Work::Start { reason: Reason::Request };
        return Ok(Draft { sandbox, env: Variables::new(), first_work, cold_image: None });
    }
    Ok(Draft { sandbox, env: Variables::new(), first_work: Work::Initialize, cold_image: Some(config) })
}

async fn draft_from_snapshot(
    db: &mut PgConnection,
    caller: &Caller,
    body: &NewSandbox,
    snapshot: Snapshot,
    id: &EnvironmentId,
) -> Result<Draft> {
    let source = sandboxes::find_and_lock(db, caller.scope(), snapshot.environment_id.as_str()).await?;
    lifecycle::check_same_size(source.spec.resources, body.cpu_count, body.memory_mib)?;
    let start = checkpoints::source(db, &source.id, snapshot.checkpoint_id.as_str()).await?;
    let fork = Fork {
        name: id.to_string(),
        child: id.clone(),
        labels: body.labels(),
        snapshot_id: Some(snapshot.checkpoint_id.into()),
        memory: start.memory.is_some(),
        e2b: None,
    };
    Ok(Draft {
        sandbox: forks::create_child(db, &source, &fork, &start).await?,
        env: snapshots::variables(db, &caller.api.key, &source).await?,
        first_work: Work::Start { reason: Reason::Request },
        cold_image: None,
    })
}
