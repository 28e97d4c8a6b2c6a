use axum::Json;
use berm_core::accounts::usage;
use berm_types::accounts::{Balance, Usage};
use berm_types::envelopes::{Data, List};
use berm_types::id::EnvironmentId;
use utoipa_axum::routes;

use crate::http::auth::Caller;
use crate::http::input::{Id, NoFields, Paging, Query};
use crate::http::reply::{self, Result};
use crate::state::Routes;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(list_usage)).routes(routes!(get_balance))
}

/// List an Environment's usage per hour
#[utoipa::path(get, path = "/v1/environments/{id}/usage", tag = "Accounts", params(Paging), responses((status = 200, body = List<Usage>)))]
async fn list_usage(
    caller: Caller,
    Id(id): Id<EnvironmentId>,
    Query(paging): Query<Paging>,
) -> Result<Json<List<Usage>>> {
    let sandbox = caller.sandbox(id.as_str()).await?;
    Ok(reply::list(usage::list(&caller.api.pool, &sandbox.id, paging.window()).await?))
}

/// Read the account's credit and prices
#[utoipa::path(get, path = "/v1/balance", tag = "Accounts", responses((status = 200, body = Data<Balance>)))]
async fn get_balance(caller: Caller, _: Query<NoFields>) -> Result<Json<Data<Balance>>> {
    let account = caller.require_account_scope("sees its balance")?;
    Ok(reply::data(usage::balance(&mut *caller.db().await?, account).await?))
}
