use axum::Json;
use axum::response::Response;
use berm_core::apps::{self, App, BLANK_TEMPLATE};
use berm_core::events::Reason;
use berm_core::id::AppId;
use berm_core::jobs::Work;
use berm_core::keys::Receipt;
use berm_core::sandboxes::Profile;
use serde::Deserialize;
use sqlx::PgConnection;
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::{Deleted, Routes, specs};
use crate::auth::Caller;
use crate::check::{self, Check, Checked};
use crate::input::{Id, Nothing, Paging, Query};
use crate::mutation::{Mutation, Owner};
use crate::reply::{self, Result, Results};

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(create_app, list_apps))
        .routes(routes!(get_app, delete_app))
        .routes(routes!(start_app))
        .routes(routes!(stop_app))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct NewApp {
    #[schema(min_length = 1, max_length = 100)]
    name: String,
    /// A label of a host name. Without one, a free slug is made from the name.
    slug: Option<String>,
    /// `blank`, an empty Git repository.
    template_id: Option<String>,
}

impl Check for NewApp {
    fn check(&self) -> Checked {
        check::name(&self.name)?;
        let rule = "must be 1 to 63 of `a-z 0-9 -`, with no hyphen at either end";
        check::require(self.slug.as_deref().is_none_or(apps::is_slug), "slug", rule)?;
        let known = self.template_id.as_deref().is_none_or(|template| template == BLANK_TEMPLATE);
        check::require(known, "template_id", format!("must be `{BLANK_TEMPLATE}`"))
    }
}

fn with_url(caller: &Caller, app: App) -> App {
    App { url: caller.api.app_url(&app.slug), ..app }
}

async fn read(caller: &Caller, id: &AppId) -> Result<Json<App>> {
    Ok(Json(with_url(caller, apps::get(&mut *caller.db().await?, caller.account(), id).await?)))
}

/// Create an App, stopped
#[utoipa::path(post, path = "/api/apps", tag = "Apps", request_body = NewApp, responses((status = 200, body = App)))]
async fn create_app(request: Mutation<NewApp>) -> Result<Response> {
    let (caller, body, id) = (&request.caller, &request.body, AppId::random());
    let record = async |db: &mut PgConnection| {
        let spec =
            specs::choose(&caller.api, db, Profile::App, None, Profile::App.default_resources()).await?;
        let app = apps::NewApp { id: &id, name: &body.name, slug: body.slug.as_deref() };
        Ok(apps::create(db, caller.account(), app, &spec).await?)
    };
    let receipt = request.once(Receipt::of(&id, None), record).await?;
    Ok(request.answer(&receipt, read(caller, &receipt.resource()?)).await)
}

/// List Apps
#[utoipa::path(get, path = "/api/apps", tag = "Apps", params(Paging), responses((status = 200, body = Results<App>)))]
async fn list_apps(caller: Caller, Query(paging): Query<Paging>) -> Result<Json<Results<App>>> {
    let page = apps::list(&caller.api.pool, caller.account(), paging.window()).await?;
    Ok(reply::results(page.map(|app| with_url(&caller, app))))
}

/// Read an App
#[utoipa::path(get, path = "/api/apps/{id}", tag = "Apps", responses((status = 200, body = App)))]
async fn get_app(caller: Caller, Id(id): Id<AppId>, _: Query<Nothing>) -> Result<Json<App>> {
    read(&caller, &id).await
}

/// Delete an App, in any state
#[utoipa::path(delete, path = "/api/apps/{id}", tag = "Apps", responses((status = 200, body = Deleted)))]
async fn delete_app(Id(id): Id<AppId>, request: Mutation) -> Result<Response> {
    request.submit(Owner::App(id), Work::Delete).await
}

/// Start an App's sandbox
#[utoipa::path(post, path = "/api/apps/{id}/start", tag = "Apps", responses((status = 200, body = App)))]
async fn start_app(Id(id): Id<AppId>, request: Mutation) -> Result<Response> {
    request.submit(Owner::App(id), Work::Start { reason: Reason::Request }).await
}

/// Commit, back up and stop an App's sandbox
#[utoipa::path(post, path = "/api/apps/{id}/stop", tag = "Apps", responses((status = 200, body = App)))]
async fn stop_app(Id(id): Id<AppId>, request: Mutation) -> Result<Response> {
    request.submit(Owner::App(id), Work::Stop { reason: Reason::Request }).await
}
