use axum::Json;
use berm_core::accounts::audit::{self, Filter};
use berm_types::audit::AuditEntry;
use berm_types::envelopes::List;
use berm_types::id::TokenId;
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::routes;

use crate::http::auth::Caller;
use crate::http::check::{Check, Checked};
use crate::http::input::{Moment, Paging, Query, check_period};
use crate::http::reply::{self, Result};
use crate::state::Routes;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(list_audit_entries))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
#[into_params(parameter_in = Query)]
struct AuditQuery {
    /// List the entries at or after this time. A date means its start in UTC.
    #[param(value_type = Option<String>)]
    from: Option<Moment>,
    /// List the entries before this time.
    #[param(value_type = Option<String>)]
    to: Option<Moment>,
    token_id: Option<TokenId>,
    /// List the entries whose `targetId` or `resourceId` is this.
    resource_id: Option<String>,
    #[param(minimum = 1, maximum = 100, default = 50)]
    limit: Option<i64>,
    cursor: Option<String>,
}

impl AuditQuery {
    fn paging(&self) -> Paging {
        Paging { limit: self.limit, cursor: self.cursor.clone() }
    }
}

impl Check for AuditQuery {
    fn check(&self) -> Checked {
        check_period(self.from, self.to)?;
        self.paging().check()
    }
}

/// List the account's mutations and terminals, each with its token
#[utoipa::path(get, path = "/v1/audit", tag = "Accounts", params(AuditQuery), responses((status = 200, body = List<AuditEntry>)))]
async fn list_audit_entries(
    caller: Caller,
    Query(query): Query<AuditQuery>,
) -> Result<Json<List<AuditEntry>>> {
    let account = caller.require_account_scope("reads the audit log")?;
    let filter = Filter {
        from: query.from.map(Into::into),
        to: query.to.map(Into::into),
        token: query.token_id.as_ref(),
        resource: query.resource_id.as_deref(),
    };
    Ok(reply::list(audit::list(&caller.api.pool, account, filter, query.paging().window()).await?))
}
