use axum::Json;
use axum::http::StatusCode;
use axum::response::Response;
use berm_core::engine::idempotency::Receipt;
use berm_core::engine::sandboxes::{self, Sandbox, Spec};
use berm_core::environments::{self, Defaults, Filter, Setup, lifetime, presets, repositories};
use berm_core::workflows::account_checks::{self, Demand};
use berm_core::workflows::submit;
use berm_core::workflows::work::Work;
use berm_net::domains::normalize_domains;
use berm_types::envelopes::{Data, Deleted, List};
use berm_types::environments::{
    Checkout, Environment, GitCredentials, NetworkPolicy, NewEnvironment, Repository,
};
use berm_types::events::Reason;
use berm_types::id::{EnvironmentId, JobId, ProjectId};
use serde::Deserialize;
use sqlx::PgConnection;
use utoipa::IntoParams;
use utoipa_axum::routes;

use crate::http::auth::Caller;
use crate::http::check::{self, Check, Checked};
use crate::http::idempotency::Mutation;
use crate::http::input::{Id, NoFields, Paging, Query};
use crate::http::reply::{self, Result};
use crate::specs;
use crate::state::Routes;

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(create_environment, list_environments))
        .routes(routes!(get_environment, delete_environment))
        .routes(routes!(start_environment))
        .routes(routes!(stop_environment))
}

impl Check for NewEnvironment {
    fn check(&self) -> Checked {
        check::name(&self.name)?;
        self.image.iter().try_for_each(|image| check::length("image", image, 1..=255))?;
        self.resources.iter().try_for_each(Check::check)?;
        self.repository.iter().try_for_each(Check::check)?;
        self.network_policy.iter().try_for_each(Check::check)?;
        self.harness.iter().try_for_each(Check::check)?;
        self.env.iter().try_for_each(|env| check::variables("env", env))?;
        self.user.as_deref().map_or(Ok(()), check::user)?;
        check_lifetime(self.ttl_seconds)?;
        self.labels.iter().try_for_each(check::labels)
    }
}

pub fn check_lifetime(seconds: Option<i64>) -> Checked {
    check::within("ttlSeconds", seconds, 1..=315_360_000)
}

impl Check for Repository {
    fn check(&self) -> Checked {
        check::url("repository.url", &self.url, &["https"])?;
        check::require(
            !self.url.contains(['?', '#', '\\', '"']),
            "repository.url",
            "must have no query, fragment, backslash or quote",
        )?;
        self.reference.iter().try_for_each(|name| check::line("repository.ref", name, 255))?;
        check::within("repository.depth", self.depth, 1..=1_000_000)?;
        self.credentials.iter().try_for_each(Check::check)?;
        let Some(commit) = &self.commit else { return Ok(()) };
        let field = "repository.commit";
        let is_id = (7..=40).contains(&commit.len()) && commit.bytes().all(|byte| byte.is_ascii_hexdigit());
        check::require(is_id, field, "must be 7 to 40 hex digits. For a branch or a tag, use `ref`")?;
        check::require(self.reference.is_none(), field, "excludes `ref`")?;
        check::require(
            self.depth.is_none() || commit.len() == 40,
            field,
            "must have all 40 digits if there is a `depth`",
        )
    }
}

impl Check for GitCredentials {
    fn check(&self) -> Checked {
        self.username
            .iter()
            .try_for_each(|name| check::line("repository.credentials.username", name, 256))?;
        check::line("repository.credentials.password", &self.password, 4096)
    }
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
#[into_params(parameter_in = Query)]
struct EnvironmentQuery {
    /// An exact name. Several Environments can share a name.
    name: Option<String>,
    /// Text that the name has, or a label written as `key=value`. Case does not matter.
    search: Option<String>,
    /// A label, as `key=value`. If you repeat the parameter, an Environment must have all the labels.
    #[serde(default)]
    #[param(required = false)]
    label: Vec<String>,
    forked_from: Option<EnvironmentId>,
    project_id: Option<ProjectId>,
    #[param(minimum = 1, maximum = 100, default = 50)]
    limit: Option<i64>,
    cursor: Option<String>,
}

impl EnvironmentQuery {
    fn paging(&self) -> Paging {
        Paging { limit: self.limit, cursor: self.cursor.clone() }
    }
}

impl Check for EnvironmentQuery {
    fn check(&self) -> Checked {
        let well_formed = self.label.len() <= 32 && self.label.iter().all(|label| label.contains('='));
        check::require(well_formed, "label", "must be `key=value`, at most 32 times")?;
        self.paging().check()
    }
}

pub fn normalized(policy: &NetworkPolicy) -> NetworkPolicy {
    NetworkPolicy { mode: policy.mode, domain_exceptions: normalize_domains(&policy.domain_exceptions) }
}

pub async fn read(caller: &Caller, id: &EnvironmentId) -> Result<Json<Data<Environment>>> {
    Ok(reply::data(environments::get(&mut *caller.db().await?, caller.scope(), id).await?))
}

/// Create an Environment
#[utoipa::path(
    post, path = "/v1/environments", tag = "Environments", request_body = NewEnvironment,
    responses((status = 201, description = "The Environment is `updating` until its initial checkpoint is ready.", body = Data<Environment>))
)]
async fn create_environment(request: Mutation<NewEnvironment>) -> Result<Response> {
    let caller = &request.caller;
    let id = EnvironmentId::random();
    let job = JobId::random();
    let record = async |db: &mut PgConnection| {
        let sandbox = record_environment(db, caller, &id, &request.body).await?;
        submit::submit(db, &sandbox, &job, &Work::Initialize).await?;
        Ok(())
    };
    let receipt = request.record_once(Receipt::of(&id, Some(&job)), record).await?;
    let created = async { Ok((StatusCode::CREATED, read(caller, &receipt.resource()?).await?)) };
    Ok(request.respond(&receipt, created).await)
}

async fn record_environment(
    db: &mut PgConnection,
    caller: &Caller,
    id: &EnvironmentId,
    body: &NewEnvironment,
) -> Result<Sandbox> {
    let account = &caller.scope().account_id;
    let preset = body.harness.as_ref().and_then(|harness| harness.preset);
    let image_name = body.image.clone().or(preset.map(|preset| preset.to_string()));
    let image = specs::find_image(db, account, image_name.as_deref()).await?;
    let resources = body.resources.unwrap_or_default();
    let spec = specs::choose_for_environment(caller, db, body.project_id.as_ref(), &image, resources).await?;

    let image_config = image.image.config;
    let image_defaults =
        if body.use_image_defaults == Some(true) { image_config.clone() } else { Default::default() };
    // A patch of the whole system would be useless.
    let spec = Spec { workspace: image_defaults.workdir.filter(|folder| folder != "/"), ..spec };
    let sandbox = sandboxes::create(db, account, id.as_str(), &spec, Reason::Request).await?;
    account_checks::require(db, &sandbox, Demand::JUST_CREATED).await?;
    let setup = Setup {
        address_rules: Default::default(),
        network_policy: body.network_policy.as_ref().map(normalized).unwrap_or_default(),
        harness: body.harness.clone(),
        repository: body.repository.as_ref().map(Checkout::from),
        defaults: Defaults {
            env: body.env.clone().unwrap_or_default(),
            user: body.user.clone().or(image_defaults.user).or(preset.map(|_| presets::DEFAULT_USER.into())),
        },
        image_config,
    };
    environments::create(db, &sandbox, &body.name, &body.labels.clone().unwrap_or_default(), &setup, None)
        .await?;
    if let Some(login) = body.repository.as_ref().and_then(|repository| repository.credentials.as_ref()) {
        repositories::store_login(db, &caller.api.key, &sandbox, login).await?;
    }
    if body.ttl_seconds.is_some() {
        lifetime::set(db, &sandbox, body.ttl_seconds).await?;
    }
    Ok(sandbox)
}

/// List Environments
#[utoipa::path(
    get, path = "/v1/environments", tag = "Environments", params(EnvironmentQuery),
    responses((status = 200, body = List<Environment>))
)]
async fn list_environments(
    caller: Caller,
    Query(query): Query<EnvironmentQuery>,
) -> Result<Json<List<Environment>>> {
    let labels = query
        .label
        .iter()
        .filter_map(|label| label.split_once('='))
        .map(|(key, value)| serde_json::json!({ key: value }));
    let filter = Filter {
        name: query.name.as_deref(),
        search: query.search.as_deref(),
        labels: labels.collect(),
        forked_from: query.forked_from.as_ref(),
        project: query.project_id.as_ref(),
    };
    Ok(reply::list(
        environments::list(&caller.api.pool, caller.scope(), filter, query.paging().window()).await?,
    ))
}

/// Read an Environment
#[utoipa::path(get, path = "/v1/environments/{id}", tag = "Environments", responses((status = 200, body = Data<Environment>)))]
async fn get_environment(
    caller: Caller,
    Id(id): Id<EnvironmentId>,
    _: Query<NoFields>,
) -> Result<Json<Data<Environment>>> {
    read(&caller, &id).await
}

/// Delete an Environment and its Runs. Its forks are unaffected
#[utoipa::path(delete, path = "/v1/environments/{id}", tag = "Environments", responses((status = 200, body = Data<Deleted>)))]
async fn delete_environment(Id(id): Id<EnvironmentId>, request: Mutation) -> Result<Response> {
    request.submit(id.as_str(), Work::Delete).await
}

/// Start an Environment's sandbox
#[utoipa::path(
    post, path = "/v1/environments/{id}/start", tag = "Environments",
    responses((status = 200, body = Data<Environment>))
)]
async fn start_environment(Id(id): Id<EnvironmentId>, request: Mutation) -> Result<Response> {
    request.submit(id.as_str(), Work::Start { reason: Reason::Request }).await
}

/// End an Environment's processes, checkpoint it and stop its sandbox
#[utoipa::path(
    post, path = "/v1/environments/{id}/stop", tag = "Environments",
    responses((status = 200, body = Data<Environment>))
)]
async fn stop_environment(Id(id): Id<EnvironmentId>, request: Mutation) -> Result<Response> {
    request.submit(id.as_str(), Work::Stop { reason: Reason::Request }).await
}
