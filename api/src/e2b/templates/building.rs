//! A template's build. An SDK creates it, uploads its files, starts it, and then polls its status.

use axum::Json;
use axum::http::StatusCode;
use berm_builds::template::{Template, TemplateStep};
use berm_core::builds::{self, StoredBuild, logs};
use berm_core::engine::idempotency::Receipt;
use berm_core::engine::sandboxes::Profile;
use berm_images::Reference;
use berm_types::builds::{BuildStatus, Registry};
use berm_types::environments::WantedResources;
use berm_types::failure::Failure;
use berm_types::id::{BuildId, JobId};
use berm_types::images::ImageName;
use serde::Deserialize;
use serde_json::{Value, json};
use sqlx::PgConnection;

use super::{image_name_of, new_image_name, require_image, tag_of};
use crate::builds::request::{BuildRequest, Instructions};
use crate::e2b::unsupported;
use crate::http::auth::Caller;
use crate::http::check::{self, Check, Checked};
use crate::http::idempotency::Mutation;
use crate::http::input::{Id, ItemId, Query};
use crate::http::reply::Result;
use crate::specs;

/// The image that a template without a base starts from in E2B.
const E2B_BASE_IMAGE: &str = "e2bdev/base";
pub const TAG_LIMIT: usize = 100;
const LOG_PAGE_LIMIT: i64 = 100;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct NewTemplate {
    name: Option<String>,
    /// What older SDKs call the name.
    alias: Option<String>,
    tags: Option<Vec<String>>,
    cpu_count: Option<i32>,
    #[serde(rename = "memoryMB")]
    memory_mib: Option<i32>,
    min_free_disk_mb: Option<i32>,
    max_cpu_count: Value,
    #[serde(rename = "maxMemoryMB")]
    max_memory_mib: Value,
    /// The token names the account.
    #[serde(rename = "teamID")]
    _team: Value,
}

impl Check for NewTemplate {
    fn check(&self) -> Checked {
        unsupported::field("maxCpuCount", &self.max_cpu_count)?;
        unsupported::field("maxMemoryMB", &self.max_memory_mib)?;
        check::within("cpuCount", self.cpu_count, 1..=32)?;
        check::within("memoryMB", self.memory_mib, 128..=262_144)?;
        check::within("minFreeDiskMb", self.min_free_disk_mb, 0..=1_000_000)?;
        check::within("tags", self.tags.as_ref().map(Vec::len), 0..=TAG_LIMIT)?;
        self.names().map(drop)
    }
}

impl NewTemplate {
    /// One for each tag. The name can have a tag of its own.
    fn names(&self) -> Result<Vec<ImageName>, Failure> {
        let given =
            self.name.as_ref().or(self.alias.as_ref()).ok_or(Failure::invalid("`name` is required."))?;
        let name = new_image_name(given)?;
        let tags = self.tags.as_deref().unwrap_or_default();
        let mut names = Vec::from_iter((given.contains(':') || tags.is_empty()).then(|| name.clone()));
        for tag in tags {
            let tagged = new_image_name(&format!("{}:{tag}", name.without_tag()))?;
            if !names.contains(&tagged) {
                names.push(tagged);
            }
        }
        Ok(names)
    }

    /// The steps get the usual disk, and `minFreeDiskMb` comes on top of that.
    fn resources(&self) -> WantedResources {
        let disk_mib = self.min_free_disk_mb.map(|free| Profile::Build.default_resources().disk_mib + free);
        WantedResources { cpus: self.cpu_count, memory_mib: self.memory_mib, disk_mib }
    }
}

pub async fn create(request: Mutation<NewTemplate>) -> Result<(StatusCode, Json<Value>)> {
    let Mutation { caller, body, .. } = &request;
    let account = caller.require_account_scope("builds templates")?;
    let id = BuildId::random();
    let record = async |db: &mut PgConnection| {
        let resources = specs::with_defaults(Profile::Build, body.resources());
        specs::choose_isolation(&caller.api, db, resources).await?;
        Ok(builds::create(db, account, &id, &body.names()?, resources).await?)
    };
    let receipt = request.record_once(Receipt::of(&id, None), record).await?;
    let StoredBuild { build, uuid, names, .. } =
        builds::get(&mut *caller.db().await?, account, &receipt.resource()?).await?;
    let template = build.name.without_tag();
    let view = json!({
        "templateID": template,
        "buildID": uuid,
        "public": false,
        "names": [template],
        "aliases": [template],
        "tags": Vec::from_iter(names.iter().map(tag_of)),
    });
    Ok((StatusCode::ACCEPTED, Json(view)))
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Definition {
    from_image: Option<String>,
    from_template: Option<String>,
    from_image_registry: Option<RegistryLogin>,
    steps: Option<Vec<TemplateStep>>,
    start_cmd: Option<String>,
    ready_cmd: Option<String>,
    force: Option<bool>,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "lowercase", rename_all_fields = "camelCase")]
enum RegistryLogin {
    Registry { username: String, password: String },
    Gcp { service_account_json: String },
    Aws {},
}

impl Check for Definition {
    fn check(&self) -> Checked {
        check::require(
            self.from_image.is_none() || self.from_template.is_none(),
            "fromImage",
            "excludes `fromTemplate`",
        )?;
        self.registry().map(drop)
    }
}

impl Definition {
    fn registry(&self) -> Result<Option<Registry>, Failure> {
        let (username, password) = match &self.from_image_registry {
            None => return Ok(None),
            Some(RegistryLogin::Registry { username, password }) => (username.as_str(), password),
            Some(RegistryLogin::Gcp { service_account_json }) => ("_json_key", service_account_json),
            Some(RegistryLogin::Aws {}) => {
                return Err(Failure::invalid(
                    "berm does not log in with AWS keys. Pass the user `AWS` and the output of `aws ecr get-login-password`.",
                ));
            }
        };
        let reference: Reference =
            self.from_image.as_deref().unwrap_or_default().parse().map_err(Failure::invalid)?;
        Ok(Some(Registry {
            host: reference.registry,
            username: Some(username.into()),
            password: Some(password.clone()),
            plain_http: None,
        }))
    }

    async fn base(&self, caller: &Caller) -> Result<String> {
        Ok(match (&self.from_template, self.from_image.as_deref().map(str::trim)) {
            (Some(template), _) => require_image(&mut *caller.db().await?, caller, template).await?.name,
            (None, Some(image)) if image.trim_end_matches(":latest") != E2B_BASE_IMAGE => image.into(),
            (None, _) => ImageName::DEFAULT.into(),
        })
    }
}

async fn find(caller: &Caller, template: &str, uuid: &str) -> Result<StoredBuild> {
    let account = caller.require_account_scope("builds templates")?;
    Ok(builds::find_by_uuid(&mut *caller.db().await?, account, &image_name_of(template), uuid).await?)
}

pub async fn start(
    Id(template): Id<String>,
    ItemId(uuid): ItemId,
    request: Mutation<Definition>,
) -> Result<StatusCode> {
    let Mutation { caller, body, .. } = &request;
    let build = find(caller, &template, &uuid).await?.build;
    let template = Template {
        base: body.base(caller).await?,
        inherits_config: body.from_template.is_some(),
        steps: body.steps.clone().unwrap_or_default(),
        start_command: body.start_cmd.clone(),
        ready_command: body.ready_cmd.clone(),
        skips_cache: body.force == Some(true),
    };
    let definition = BuildRequest {
        instructions: Instructions::Template(template),
        registries: Vec::from_iter(body.registry()?),
    };
    definition.recipe()?;
    let job = JobId::random();
    let record =
        async |db: &mut PgConnection| Ok(definition.submit(db, caller, &build.id, &build.name, &job).await?);
    request.record_once(Receipt::of(&build.id, Some(&job)), record).await?;
    caller.api.image_job_submitted.notify_one();
    Ok(StatusCode::ACCEPTED)
}

pub fn status_name(status: BuildStatus) -> &'static str {
    match status {
        BuildStatus::Waiting => "waiting",
        BuildStatus::Queued | BuildStatus::Running => "building",
        BuildStatus::Succeeded => "ready",
        BuildStatus::Failed | BuildStatus::Cancelled => "error",
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct StatusQuery {
    logs_offset: Option<u32>,
    limit: Option<u32>,
    /// Every line has the level `info`.
    level: Option<String>,
}

impl Check for StatusQuery {}

pub async fn status(
    caller: Caller,
    Id(template): Id<String>,
    ItemId(uuid): ItemId,
    Query(query): Query<StatusQuery>,
) -> Result<Json<Value>> {
    let StoredBuild { build, step, .. } = find(&caller, &template, &uuid).await?;
    let wants_info = !matches!(query.level.as_deref(), Some("warn" | "error"));
    let limit =
        if wants_info { query.limit.map_or(LOG_PAGE_LIMIT, i64::from).min(LOG_PAGE_LIMIT) } else { 0 };
    let lines = logs::read(&caller.api.pool, &build.id, query.logs_offset.unwrap_or(0).into(), limit).await?;
    let entry =
        |line: &logs::Line| json!({ "timestamp": line.created_at, "level": "info", "message": line.text });
    let mut view = json!({
        "templateID": build.name.without_tag(),
        "buildID": uuid,
        "status": status_name(build.status),
        "logs": Vec::from_iter(lines.iter().map(|line| &line.text)),
        "logEntries": Vec::from_iter(lines.iter().map(entry)),
    });
    if let Some(Failure { message, detail, .. }) = build.error {
        let message = format!("{message}\n{}", detail.unwrap_or_default());
        view["reason"] =
            json!({ "message": message.trim_end(), "step": step.unwrap_or("base".into()), "logEntries": [] });
    }
    Ok(Json(view))
}
