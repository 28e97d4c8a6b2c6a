//! Creating, reading, changing, starting, stopping and deleting Apps.

use axum::Json;
use axum::response::Response;
use berm_core::apps::{self, templates};
use berm_core::engine::idempotency::Receipt;
use berm_core::engine::sandboxes::{Profile, Spec};
use berm_core::workflows::account_checks::{self, Demand};
use berm_core::workflows::work::Work;
use berm_types::apps::{App, AppChanges, NewApp, Stage, Template};
use berm_types::envelopes::{Deleted, Results};
use berm_types::events::Reason;
use berm_types::failure::Failure;
use berm_types::id::AppId;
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
        .routes(routes!(create_app, list_apps))
        .routes(routes!(get_app, change_app, delete_app))
        .routes(routes!(list_templates))
        .routes(routes!(start_app))
        .routes(routes!(stop_app))
}

impl Check for NewApp {
    fn check(&self) -> Checked {
        check::name(&self.name)?;
        self.image.iter().try_for_each(|image| check::length("image", image, 1..=255))?;
        check_slug(&self.slug)
    }
}

impl Check for AppChanges {
    fn check(&self) -> Checked {
        self.name.as_deref().map_or(Ok(()), check::name)?;
        check_slug(&self.slug)
    }
}

fn check_slug(slug: &Option<String>) -> Checked {
    let rule = "must be 1 to 63 of `a-z 0-9 -`, with no hyphen at either end";
    check::require(slug.as_deref().is_none_or(apps::is_slug), "slug", rule)
}

/// The App's host name, or an empty string if the App does not exist. A deleted App is not an error here,
/// because its jobs can still be replayed. New jobs are refused later.
pub async fn host_of(caller: &Caller, id: &AppId, stage: Stage) -> Result<String> {
    match apps::get(&mut *caller.db().await?, caller.scope(), id).await {
        Err(error) if error.is::<Failure>() => Ok(String::new()),
        app => Ok(caller.api.host_of(&app?.slug, stage)),
    }
}

pub async fn read(caller: &Caller, id: &AppId) -> Result<Json<App>> {
    Ok(Json(caller.api.with_url(apps::get(&mut *caller.db().await?, caller.scope(), id).await?)))
}

/// Create an App, initially stopped
#[utoipa::path(post, path = "/api/apps", tag = "Apps", request_body = NewApp, responses((status = 200, body = App)))]
async fn create_app(request: Mutation<NewApp>) -> Result<Response> {
    let caller = &request.caller;
    let body = &request.body;
    let id = AppId::random();
    let account = caller.require_account_scope("makes Apps")?;
    let record = async |db: &mut PgConnection| {
        let template = body.template_id.as_deref().unwrap_or(templates::DEFAULT);
        let digest = templates::digest(db, template).await?;
        let digest =
            digest.ok_or(Failure::invalid("`template_id` names no template; see GET /api/templates."))?;
        let image = specs::find_image(db, account, body.image.as_deref()).await?;
        let spec = specs::choose(&caller.api, db, Profile::App, &image, Default::default()).await?;
        let app = apps::NewApp {
            id: &id,
            name: &body.name,
            slug: body.slug.as_deref(),
            template,
            is_reserved: &|slug| caller.api.is_reserved(slug),
        };
        let sandbox = apps::create(db, account, app, &Spec { template_digest: Some(digest), ..spec }).await?;
        Ok(account_checks::require(db, &sandbox, Demand::JUST_CREATED).await?)
    };
    let receipt = request.record_once(Receipt::of(&id, None), record).await?;
    Ok(request.respond(&receipt, read(caller, &receipt.resource()?)).await)
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct AppQuery {
    /// An exact name or slug. Several Apps can share a name.
    name: Option<String>,
    /// Text that the name or the slug has. Case does not matter.
    search: Option<String>,
    #[param(minimum = 1, maximum = 100, default = 50)]
    limit: Option<i64>,
    cursor: Option<String>,
}

impl AppQuery {
    fn paging(&self) -> Paging {
        Paging { limit: self.limit, cursor: self.cursor.clone() }
    }
}

impl Check for AppQuery {
    fn check(&self) -> Checked {
        self.paging().check()
    }
}

/// List Apps
#[utoipa::path(get, path = "/api/apps", tag = "Apps", params(AppQuery), responses((status = 200, body = Results<App>)))]
async fn list_apps(caller: Caller, Query(query): Query<AppQuery>) -> Result<Json<Results<App>>> {
    let filter = apps::Filter { name: query.name.as_deref(), search: query.search.as_deref() };
    let page = apps::list(&caller.api.pool, caller.scope(), filter, query.paging().window()).await?;
    Ok(reply::results(page.map(|app| caller.api.with_url(app))))
}

/// Read an App
#[utoipa::path(get, path = "/api/apps/{id}", tag = "Apps", responses((status = 200, body = App)))]
async fn get_app(caller: Caller, Id(id): Id<AppId>, _: Query<NoFields>) -> Result<Json<App>> {
    read(&caller, &id).await
}

/// Change an App's name or slug
#[utoipa::path(patch, path = "/api/apps/{id}", tag = "Apps", request_body = AppChanges, responses((status = 200, body = App)))]
async fn change_app(Id(id): Id<AppId>, request: Mutation<AppChanges>) -> Result<Response> {
    let AppChanges { name, slug } = &request.body;
    let receipt = request
        .change(id.as_str(), &id, async |db, _| {
            if let Some(slug) = slug
                && request.caller.api.is_reserved(slug)
            {
                return Err(apps::taken(slug).into());
            }
            apps::change(db, &id, name.as_deref(), slug.as_deref()).await
        })
        .await?;
    Ok(request.respond(&receipt, read(&request.caller, &id)).await)
}

/// List the templates that an App can start from
#[utoipa::path(get, path = "/api/templates", tag = "Apps", params(Paging), responses((status = 200, body = Results<Template>)))]
async fn list_templates(caller: Caller, Query(paging): Query<Paging>) -> Result<Json<Results<Template>>> {
    Ok(reply::results(templates::list(&caller.api.pool, paging.window()).await?))
}

/// Delete an App, in any state
#[utoipa::path(delete, path = "/api/apps/{id}", tag = "Apps", responses((status = 200, body = Deleted)))]
async fn delete_app(Id(id): Id<AppId>, request: Mutation) -> Result<Response> {
    request.submit(id.as_str(), Work::Delete).await
}

/// Start an App's sandbox
#[utoipa::path(post, path = "/api/apps/{id}/start", tag = "Apps", responses((status = 200, body = App)))]
async fn start_app(Id(id): Id<AppId>, request: Mutation) -> Result<Response> {
    request.submit(id.as_str(), Work::Start { reason: Reason::Request }).await
}

/// Commit, back up and stop an App's sandbox
#[utoipa::path(post, path = "/api/apps/{id}/stop", tag = "Apps", responses((status = 200, body = App)))]
async fn stop_app(Id(id): Id<AppId>, request: Mutation) -> Result<Response> {
    request.submit(id.as_str(), Work::Stop { reason: Reason::Request }).await
}
