use axum::Json;
use axum::http::StatusCode;
use axum::response::Response;
use berm_core::accounts::projects;
use berm_core::engine::idempotency::Receipt;
use berm_types::accounts::{Project, ProjectName};
use berm_types::envelopes::{Data, Deleted, List};
use berm_types::id::ProjectId;
use sqlx::PgConnection;
use utoipa_axum::routes;

use crate::http::auth::Caller;
use crate::http::check::{self, Check, Checked};
use crate::http::idempotency::Mutation;
use crate::http::input::{Id, NoFields, Paging, Query};
use crate::http::reply::{self, Result};
use crate::state::Routes;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(create_project, list_projects)).routes(routes!(
        get_project,
        rename_project,
        delete_project
    ))
}

impl Check for ProjectName {
    fn check(&self) -> Checked {
        check::name(&self.name)
    }
}

async fn read(caller: &Caller, id: &ProjectId) -> Result<Json<Data<Project>>> {
    Ok(reply::data(projects::get(&mut *caller.db().await?, caller.scope(), id).await?))
}

/// Create a Project
#[utoipa::path(post, path = "/v1/projects", tag = "Accounts", request_body = ProjectName, responses((status = 201, body = Data<Project>)))]
async fn create_project(request: Mutation<ProjectName>) -> Result<Response> {
    let caller = &request.caller;
    let id = ProjectId::random();
    caller.require_account_scope("makes Projects")?;
    let record = async |db: &mut PgConnection| {
        Ok(projects::create(db, caller.scope(), &id, &request.body.name).await?)
    };
    let receipt = request.record_once(Receipt::of(&id, None), record).await?;
    Ok(request
        .respond(&receipt, async { Ok((StatusCode::CREATED, read(caller, &receipt.resource()?).await?)) })
        .await)
}

/// List Projects
#[utoipa::path(get, path = "/v1/projects", tag = "Accounts", params(Paging), responses((status = 200, body = List<Project>)))]
async fn list_projects(caller: Caller, Query(paging): Query<Paging>) -> Result<Json<List<Project>>> {
    Ok(reply::list(projects::list(&caller.api.pool, caller.scope(), paging.window()).await?))
}

/// Read a Project
#[utoipa::path(get, path = "/v1/projects/{id}", tag = "Accounts", responses((status = 200, body = Data<Project>)))]
async fn get_project(
    caller: Caller,
    Id(id): Id<ProjectId>,
    _: Query<NoFields>,
) -> Result<Json<Data<Project>>> {
    read(&caller, &id).await
}

/// Rename a Project
#[utoipa::path(patch, path = "/v1/projects/{id}", tag = "Accounts", request_body = ProjectName, responses((status = 200, body = Data<Project>)))]
async fn rename_project(Id(id): Id<ProjectId>, request: Mutation<ProjectName>) -> Result<Response> {
    let record = async |db: &mut PgConnection| {
        Ok(projects::rename(db, request.caller.scope(), &id, &request.body.name).await?)
    };
    let receipt = request.record_once(Receipt::of(&id, None), record).await?;
    Ok(request.respond(&receipt, read(&request.caller, &id)).await)
}

/// Delete a Project and its tokens. The Project must have no Environments
#[utoipa::path(delete, path = "/v1/projects/{id}", tag = "Accounts", responses((status = 200, body = Data<Deleted>)))]
async fn delete_project(Id(id): Id<ProjectId>, request: Mutation) -> Result<Response> {
    request.caller.require_account_scope("deletes Projects")?;
    let record = async |db: &mut PgConnection| Ok(projects::delete(db, request.caller.scope(), &id).await?);
    let receipt = request.record_once(Receipt::of(&id, None), record).await?;
    Ok(request.respond_deleted(&receipt).await)
}
