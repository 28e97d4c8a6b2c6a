use axum::Json;
use axum::http::StatusCode;
use axum::response::Response;
use berm_core::environments::{self, Environment, Labels};
use berm_core::events::Reason;
use berm_core::id::{EnvironmentId, JobId};
use berm_core::jobs::{self, Work};
use berm_core::keys::Receipt;
use berm_core::sandboxes::{self, Profile, Resources};
use serde::Deserialize;
use sqlx::PgConnection;
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::{Deleted, Routes, specs};
use crate::auth::Caller;
use crate::check::{self, Check, Checked};
use crate::input::{Id, Nothing, Paging, Query};
use crate::mutation::{Mutation, Owner};
use crate::reply::{self, Data, List, Result};

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(create_environment, list_environments))
        .routes(routes!(get_environment, delete_environment))
        .routes(routes!(start_environment))
        .routes(routes!(stop_environment))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct NewEnvironment {
    #[schema(min_length = 1, max_length = 100)]
    name: String,
    /// The name of an image. The Environment keeps the image that the name means now.
    #[schema(default = "default")]
    image: Option<String>,
    resources: Option<WantedResources>,
    #[schema(value_type = Option<BTreeMap<String, String>>)]
    labels: Option<Labels>,
}

#[derive(Clone, Copy, Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct WantedResources {
    #[schema(minimum = 1, maximum = 32, default = 1)]
    cpus: Option<i32>,
    #[serde(rename = "memoryMiB")]
    #[schema(minimum = 128, maximum = 262_144, default = 2048)]
    memory_mib: Option<i32>,
    #[serde(rename = "diskMiB")]
    #[schema(minimum = 64, maximum = 1_048_576, default = 10_240)]
    disk_mib: Option<i32>,
}

impl Check for NewEnvironment {
    fn check(&self) -> Checked {
        let wanted = self.resources.unwrap_or_default();
        check::name(&self.name)?;
        self.image.iter().try_for_each(|image| check::length("image", image, 1..=255))?;
        check::within("resources.cpus", wanted.cpus, 1..=32)?;
        check::within("resources.memoryMiB", wanted.memory_mib, 128..=262_144)?;
        check::within("resources.diskMiB", wanted.disk_mib, 64..=1_048_576)?;
        self.labels.iter().try_for_each(check::labels)
    }
}

impl WantedResources {
    fn or(self, usual: Resources) -> Resources {
        Resources {
            cpus: self.cpus.unwrap_or(usual.cpus),
            memory_mib: self.memory_mib.unwrap_or(usual.memory_mib),
            disk_mib: self.disk_mib.unwrap_or(usual.disk_mib),
        }
    }
}

async fn read(caller: &Caller, id: &EnvironmentId) -> Result<Json<Data<Environment>>> {
    Ok(reply::data(environments::get(&mut *caller.db().await?, caller.account(), id).await?))
}

/// Create an Environment
#[utoipa::path(
    post, path = "/v1/environments", tag = "Environments", request_body = NewEnvironment,
    responses((status = 201, description = "It is `updating` until its initial checkpoint is ready.", body = Data<Environment>))
)]
async fn create_environment(request: Mutation<NewEnvironment>) -> Result<Response> {
    let (caller, body, id, job) = (&request.caller, &request.body, EnvironmentId::random(), JobId::random());
    let record = async |db: &mut PgConnection| {
        let resources = body.resources.unwrap_or_default().or(Profile::Environment.default_resources());
        let spec =
            specs::choose(&caller.api, db, Profile::Environment, body.image.as_deref(), resources).await?;
        let sandbox = sandboxes::create(db, caller.account(), id.as_str(), &spec, Reason::Request).await?;
        environments::create(db, &sandbox, &body.name, &body.labels.clone().unwrap_or_default(), None)
            .await?;
        jobs::submit(db, &sandbox, &job, &Work::Initialize).await?;
        Ok(())
    };
    let receipt = request.once(Receipt::of(&id, Some(&job)), record).await?;
    let created = async { Ok((StatusCode::CREATED, read(caller, &receipt.resource()?).await?)) };
    Ok(request.answer(&receipt, created).await)
}

/// List Environments
#[utoipa::path(
    get, path = "/v1/environments", tag = "Environments", params(Paging),
    responses((status = 200, body = List<Environment>))
)]
async fn list_environments(caller: Caller, Query(paging): Query<Paging>) -> Result<Json<List<Environment>>> {
    Ok(reply::list(environments::list(&caller.api.pool, caller.account(), paging.window()).await?))
}

/// Read an Environment
#[utoipa::path(get, path = "/v1/environments/{id}", tag = "Environments", responses((status = 200, body = Data<Environment>)))]
async fn get_environment(
    caller: Caller,
    Id(id): Id<EnvironmentId>,
    _: Query<Nothing>,
) -> Result<Json<Data<Environment>>> {
    read(&caller, &id).await
}

/// Delete an Environment and its Runs. Its forks are not harmed
#[utoipa::path(delete, path = "/v1/environments/{id}", tag = "Environments", responses((status = 200, body = Data<Deleted>)))]
async fn delete_environment(Id(id): Id<EnvironmentId>, request: Mutation) -> Result<Response> {
    request.submit(Owner::Environment(id), Work::Delete).await
}

/// Start an Environment's sandbox
#[utoipa::path(
    post, path = "/v1/environments/{id}/start", tag = "Environments",
    responses((status = 200, body = Data<Environment>))
)]
async fn start_environment(Id(id): Id<EnvironmentId>, request: Mutation) -> Result<Response> {
    request.submit(Owner::Environment(id), Work::Start { reason: Reason::Request }).await
}

/// End an Environment's processes, checkpoint it and stop its sandbox
#[utoipa::path(
    post, path = "/v1/environments/{id}/stop", tag = "Environments",
    responses((status = 200, body = Data<Environment>))
)]
async fn stop_environment(Id(id): Id<EnvironmentId>, request: Mutation) -> Result<Response> {
    request.submit(Owner::Environment(id), Work::Stop { reason: Reason::Request }).await
}
