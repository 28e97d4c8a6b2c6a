//! Egress credentials and MCP servers, which are created, read, changed and deleted alike.

mod credentials;
mod mcp_servers;

use axum::Json;
use axum::http::{HeaderName, HeaderValue, StatusCode};
use axum::response::Response;
use berm_core::db::master_key::SecretValues;
use berm_core::engine::idempotency::Receipt;
use berm_core::engine::sandboxes::Sandbox;
use berm_core::environments::connections::{self, Definition, Settings};
use berm_types::connections::Connection;
use berm_types::envelopes::{Data, List};
use berm_types::failure::Failure;
use berm_types::id::EnvironmentId;
use sqlx::PgConnection;

use crate::http::auth::Caller;
use crate::http::check::{self, Checked};
use crate::http::idempotency::Mutation;
use crate::http::input::Paging;
use crate::http::reply::{self, Result};
use crate::state::Routes;

pub fn routes() -> Routes {
    credentials::routes().merge(mcp_servers::routes())
}

/// The body of a POST or a PATCH.
trait Form: Sync {
    type Settings: Settings;

    /// Takes what the body leaves out from `old`, and checks the outcome.
    fn complete(
        &self,
        old: Option<Definition<Self::Settings>>,
    ) -> Result<Definition<Self::Settings>, Failure>;
}

fn required<T: Clone>(field: &str, new: &Option<T>, old: Option<T>) -> Result<T, Failure> {
    new.clone().or(old).ok_or(Failure::invalid(format!("`{field}` is required.")))
}

/// Headers that say where a request goes, or how it is framed, are the proxy's alone.
fn check_headers(field: &str, headers: &SecretValues) -> Checked {
    let own = [
        "host",
        "connection",
        "content-length",
        "transfer-encoding",
        "upgrade",
        "te",
        "trailer",
        "keep-alive",
    ];
    let mut seen = std::collections::HashSet::new();
    headers.iter().try_for_each(|(name, value)| {
        let field = format!("{field}.{name}");
        let name = HeaderName::try_from(name)
            .ok()
            .filter(|name| !own.contains(&name.as_str()) && seen.insert(name.clone()));
        check::require(
            name.is_some(),
            &field,
            "is no header's name, is given twice, or is one that cannot be set",
        )?;
        check::require(
            HeaderValue::try_from(value).is_ok(),
            &field,
            "must not hold a line break or a control character",
        )
    })
}

fn check_size(field: &str, values: &SecretValues) -> Checked {
    let bytes: usize = values.iter().map(|(name, value)| name.len() + value.len()).sum();
    check::require(
        values.len() <= 16 && bytes <= 8 << 10,
        field,
        "must have at most 16 entries, and take at most 8 KiB",
    )
}

async fn read<S: Settings>(
    caller: &Caller,
    environment: &EnvironmentId,
    id: &str,
) -> Result<Json<Data<Connection<S>>>> {
    caller.sandbox(environment.as_str()).await?;
    Ok(reply::data(connections::get(&mut *caller.db().await?, environment, id).await?))
}

async fn list<S: Settings>(
    caller: &Caller,
    environment: &EnvironmentId,
    paging: &Paging,
) -> Result<Json<List<Connection<S>>>> {
    caller.sandbox(environment.as_str()).await?;
    Ok(reply::list(connections::list(&mut *caller.db().await?, environment, paging.window()).await?))
}

async fn change<S: Settings, T>(
    request: &Mutation<T>,
    environment: &EnvironmentId,
    id: &String,
    record: impl AsyncFnOnce(&mut PgConnection, &Sandbox) -> anyhow::Result<()>,
) -> Result<Receipt> {
    match S::IS_RULE {
        true => request.change_rules(environment.as_str(), id, record).await,
        false => request.change(environment.as_str(), id, record).await,
    }
}

/// Changes the `existing` one, or creates one.
async fn save<F: Form>(
    request: &Mutation<F>,
    environment: &EnvironmentId,
    existing: Option<String>,
) -> Result<Response> {
    let (key, id) = (&request.caller.api.key, existing.clone().unwrap_or_else(F::Settings::new_id));
    let record = async |db: &mut PgConnection, _: &_| {
        let old = match existing {
            Some(_) => Some(connections::definition(db, key, environment, &id).await?),
            None => None,
        };
        let definition = request.body.complete(old)?;
        check::name(&definition.name)?;
        connections::put(db, key, environment, &id, &definition).await
    };
    let receipt = change::<F::Settings, _>(request, environment, &id, record).await?;
    let status = if existing.is_some() { StatusCode::OK } else { StatusCode::CREATED };
    let saved = async {
        Ok((status, read::<F::Settings>(&request.caller, environment, receipt.resource_id()).await?))
    };
    Ok(request.answer(&receipt, saved).await)
}

async fn delete<S: Settings>(
    request: &Mutation,
    environment: &EnvironmentId,
    id: String,
) -> Result<Response> {
    let receipt = change::<S, _>(request, environment, &id, async |db, _| {
        connections::delete::<S>(db, environment, &id).await
    })
    .await?;
    Ok(request.deleted(&receipt).await)
}

/// The five routes of one kind.
macro_rules! connection_routes {
    ($form:ident, $settings:ident, $all:tt, $one:tt, $create:ident $list:ident $get:ident $change:ident $delete:ident) => {
        use axum::Json;
        use axum::response::Response;
        use berm_types::connections::Connection;
        use berm_types::id::EnvironmentId;
        use berm_types::envelopes::{Data, Deleted, List};
        use utoipa_axum::routes;

        use crate::http::auth::Caller;
        use crate::http::input::{Id, Item, Nothing, Paging, Query};
        use crate::http::idempotency::Mutation;
        use crate::http::reply::Result;
        use crate::state::Routes;

        impl crate::http::check::Check for $form {}

        pub fn routes() -> Routes {
            Routes::new().routes(routes!($create, $list)).routes(routes!($get, $change, $delete))
        }

        /// Create one
        #[utoipa::path(post, path = $all, tag = "Environments", request_body = $form, responses((status = 201, body = Data<Connection<$settings>>)))]
        async fn $create(Id(id): Id<EnvironmentId>, request: Mutation<$form>) -> Result<Response> {
            super::save(&request, &id, None).await
        }

        /// List them, without their secret values
        #[utoipa::path(get, path = $all, tag = "Environments", params(Paging), responses((status = 200, body = List<Connection<$settings>>)))]
        async fn $list(caller: Caller, Id(id): Id<EnvironmentId>, Query(paging): Query<Paging>) -> Result<Json<List<Connection<$settings>>>> {
            super::list(&caller, &id, &paging).await
        }

        /// Read one, without its secret values
        #[utoipa::path(get, path = $one, tag = "Environments", responses((status = 200, body = Data<Connection<$settings>>)))]
        async fn $get(caller: Caller, Id(id): Id<EnvironmentId>, Item(item): Item, _: Query<Nothing>) -> Result<Json<Data<Connection<$settings>>>> {
            super::read(&caller, &id, &item).await
        }

        /// Change the fields that are given
        #[utoipa::path(patch, path = $one, tag = "Environments", request_body = $form, responses((status = 200, body = Data<Connection<$settings>>)))]
        async fn $change(Id(id): Id<EnvironmentId>, Item(item): Item, request: Mutation<$form>) -> Result<Response> {
            super::save(&request, &id, Some(item)).await
        }

        /// Delete one
        #[utoipa::path(delete, path = $one, tag = "Environments", responses((status = 200, body = Data<Deleted>)))]
        async fn $delete(Id(id): Id<EnvironmentId>, Item(item): Item, request: Mutation) -> Result<Response> {
            super::delete::<$settings>(&request, &id, item).await
        }
    };
}
use connection_routes;
