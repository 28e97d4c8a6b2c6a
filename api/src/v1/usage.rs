use axum::Json;
use berm_core::accounts::usage::{self, Selection};
use berm_core::accounts::{credit, limits};
use berm_core::engine::usage_samples;
use berm_types::accounts::{Balance, LimitsReport, Usage, UsageGrouping, UsageTotal};
use berm_types::envelopes::{Data, List};
use berm_types::environments::UsageSample;
use berm_types::id::{EnvironmentId, ProjectId};
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::routes;

use crate::http::auth::Caller;
use crate::http::check::{Check, Checked};
use crate::http::input::{Id, Moment, NoFields, Paging, Query, check_period};
use crate::http::reply::{self, Result};
use crate::state::Routes;

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(list_usage))
        .routes(routes!(get_metrics))
        .routes(routes!(list_usage_totals))
        .routes(routes!(get_balance))
        .routes(routes!(get_limits))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
#[into_params(parameter_in = Query)]
struct TotalsQuery {
    /// Count the hours that begin at or after this time. A date means its start in UTC.
    #[param(value_type = Option<String>)]
    from: Option<Moment>,
    /// Count the hours that begin before this time.
    #[param(value_type = Option<String>)]
    to: Option<Moment>,
    /// The default is `account`.
    #[param(inline)]
    group_by: Option<UsageGrouping>,
    /// Count only this Project, which may have been deleted.
    project_id: Option<ProjectId>,
    /// Count every account. This needs an operator's token.
    all_accounts: Option<bool>,
    #[param(minimum = 1, maximum = 100, default = 50)]
    limit: Option<i64>,
    cursor: Option<String>,
}

impl TotalsQuery {
    fn paging(&self) -> Paging {
        Paging { limit: self.limit, cursor: self.cursor.clone() }
    }
}

impl Check for TotalsQuery {
    fn check(&self) -> Checked {
        check_period(self.from, self.to)?;
        self.paging().check()
    }
}

/// Add up the usage of Environments, Apps and builds, deleted ones included
#[utoipa::path(get, path = "/v1/usage", tag = "Accounts", params(TotalsQuery), responses((status = 200, body = List<UsageTotal>)))]
async fn list_usage_totals(
    caller: Caller,
    Query(query): Query<TotalsQuery>,
) -> Result<Json<List<UsageTotal>>> {
    // A Project's token sees only that Project.
    let own_project = caller.scope().narrowed_to::<ProjectId>();
    if own_project.is_none() || query.project_id.as_ref().is_some_and(|id| Some(id) != own_project.as_ref()) {
        caller.require_account_scope("sees its usage")?;
    }
    let is_for_all = query.all_accounts == Some(true);
    if is_for_all {
        caller.require_operator("sees the usage of all accounts")?;
    }
    let selection = Selection {
        account: (!is_for_all).then_some(&caller.scope().account_id),
        project: own_project.as_ref().or(query.project_id.as_ref()).map(ProjectId::as_str),
        from: query.from.map(Into::into),
        to: query.to.map(Into::into),
        grouping: query.group_by.unwrap_or(UsageGrouping::Account),
    };
    Ok(reply::list(usage::totals(&caller.api.pool, selection, query.paging().window()).await?))
}

/// Read the account's limits, and what counts against them
#[utoipa::path(get, path = "/v1/limits", tag = "Accounts", responses((status = 200, body = Data<LimitsReport>)))]
async fn get_limits(caller: Caller, _: Query<NoFields>) -> Result<Json<Data<LimitsReport>>> {
    let account = caller.require_account_scope("sees its limits")?;
    Ok(reply::data(limits::report(&mut *caller.db().await?, account).await?))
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
    Ok(reply::data(credit::balance(&mut *caller.db().await?, account).await?))
}

/// Read an Environment's use of CPU, memory and disk in the last hour
///
/// berm takes a sample every 5 s while the Environment runs. The newest comes first.
#[utoipa::path(
    get, path = "/v1/environments/{id}/metrics", tag = "Environments", responses((status = 200, body = Data<Vec<UsageSample>>))
)]
async fn get_metrics(
    caller: Caller,
    Id(id): Id<EnvironmentId>,
    _: Query<NoFields>,
) -> Result<Json<Data<Vec<UsageSample>>>> {
    let sandbox = caller.sandbox(id.as_str()).await?;
    let mut samples = usage_samples::between(&caller.api.pool, &sandbox.id, 0, i64::MAX).await?;
    samples.reverse();
    Ok(reply::data(samples))
}
