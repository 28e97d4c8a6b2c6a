use axum::Json;
use axum::response::Response;
use berm_core::apps::secrets;
use berm_core::workflows::submit;
use berm_types::apps::{Secret, SecretValue};
use berm_types::envelopes::{Deleted, Results};
use berm_types::id::AppId;
use utoipa_axum::routes;

use crate::http::auth::Caller;
use crate::http::check::{self, Check, Checked};
use crate::http::idempotency::Mutation;
use crate::http::input::{Id, ItemId, Paging, Query};
use crate::http::reply::{self, Result};
use crate::state::Routes;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(list_secrets)).routes(routes!(put_secret, delete_secret))
}

impl Check for SecretValue {
    fn check(&self) -> Checked {
        check::require((1..=64 << 10).contains(&self.value.len()), "value", "must have 1 byte to 64 KiB")
    }
}

fn check_name(name: &str) -> Checked {
    let well_formed = check::is_variable(name) && !name.contains(|c: char| c.is_ascii_lowercase());
    check::require(well_formed, "name", "must be 1 to 128 of `A-Z 0-9 _`, and not begin with a digit")
}

/// List Secrets, without their values
#[utoipa::path(get, path = "/api/apps/{id}/secrets", tag = "Apps", params(Paging), responses((status = 200, body = Results<Secret>)))]
async fn list_secrets(
    caller: Caller,
    Id(id): Id<AppId>,
    Query(paging): Query<Paging>,
) -> Result<Json<Results<Secret>>> {
    let sandbox = caller.sandbox(id.as_str()).await?;
    Ok(reply::results(secrets::list(&caller.api.pool, &sandbox.id, paging.window()).await?))
}

/// Create or replace a Secret
#[utoipa::path(put, path = "/api/apps/{id}/secrets/{name}", tag = "Apps", request_body = SecretValue, responses((status = 200, body = Secret)))]
async fn put_secret(
    Id(id): Id<AppId>,
    ItemId(name): ItemId,
    request: Mutation<SecretValue>,
) -> Result<Response> {
    check_name(&name)?;
    let caller = &request.caller;
    let value = &request.body.value;
    let receipt = request
        .change(id.as_str(), &name, async |db, sandbox| {
            secrets::put(db, &caller.api.key, sandbox, &name, value).await?;
            submit::reload_servers(db, sandbox).await
        })
        .await?;
    let read = async {
        let sandbox = caller.sandbox(id.as_str()).await?;
        Ok(Json(secrets::get(&mut *caller.db().await?, &sandbox.id, &name).await?))
    };
    Ok(request.respond(&receipt, read).await)
}

/// Delete a Secret
#[utoipa::path(delete, path = "/api/apps/{id}/secrets/{name}", tag = "Apps", responses((status = 200, body = Deleted)))]
async fn delete_secret(Id(id): Id<AppId>, ItemId(name): ItemId, request: Mutation) -> Result<Response> {
    check_name(&name)?;
    let receipt = request
        .change(id.as_str(), &name, async |db, sandbox| {
            secrets::delete(db, sandbox, &name).await?;
            submit::reload_servers(db, sandbox).await
        })
        .await?;
    Ok(request.respond(&receipt, async { Ok(Json(Deleted::of(&name))) }).await)
}
