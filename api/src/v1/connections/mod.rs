//! Egress credentials and MCP servers, which share their create, read, update and delete logic.

mod credentials;
mod mcp_servers;

use axum::Json;
use axum::http::StatusCode;
use axum::response::Response;
use berm_core::db::root_key::SecretValues;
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

    /// Merges the body into `old`, which supplies any omitted fields, and validates the result.
    fn complete(
        &self,
        old: Option<Definition<Self::Settings>>,
    ) -> Result<Definition<Self::Settings>, Failure>;
}

/// Returns the new value, or else the old. Fails if there is neither.
fn required<T: Clone>(field: &str, new: &Option<T>, old: Option<T>) -> Result<T, Failure> {
    new.clone().or(old).ok_or(Failure::invalid(format!("`{field}` is required.")))
}

fn check_size(field: &str, values: &SecretValues) -> Checked {
    check::require(
        values.len() <= 16 && check::total_bytes(values) <= 8 << 10,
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
    if S::IS_RULE {
        request.change_rules(environment.as_str(), id, record).await
    } else {
        request.change(environment.as_str(), id, record).await
    }
}

/// Updates the connection whose id is `existing`, or creates a connection if that is `None`.
async fn save<F: Form>(
    request: &Mutation<F>,
    environment: &EnvironmentId,
    existing: Option<String>,
) -> Result<Response> {
    let key = &request.caller.api.key;
    let id = existing.clone().unwrap_or_else(F::Settings::new_id);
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
    Ok(request.respond(&receipt, saved).await)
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
    Ok(request.respond_deleted(&receipt).await)
}

/// Defines the five routes of one kind of connection.
macro_rules! connection_routes {
    ($form:ident, $settings:ident, $collection_path:tt, $item_path:tt, $create:ident $list:ident $get:ident $change:ident $delete:ident) => {
        use axum::Json;
        use axum::response::Response;
        use berm_types::connections::Connection;
        use berm_types::id::EnvironmentId;
        use berm_types::envelopes::{Data, Deleted, List};
        use utoipa_axum::routes;

        use crate::http::auth::Caller;
        use crate::http::input::{Id, ItemId, NoFields, Paging, Query};
        use crate::http::idempotency::Mutation;
        use crate::http::reply::Result;
        use crate::state::Routes;

        impl crate::http::check::Check for $form {}

        pub fn routes() -> Routes {
            Routes::new().routes(routes!($create, $list)).routes(routes!($get, $change, $delete))
        }

        /// Create a connection
        #[utoipa::path(post, path = $collection_path, tag = "Environments", request_body = $form, responses((status = 201, body = Data<Connection<$settings>>)))]
        async fn $create(Id(id): Id<EnvironmentId>, request: Mutation<$form>) -> Result<Response> {
            super::save(&request, &id, None).await
        }

        /// List connections, without their secret values
        #[utoipa::path(get, path = $collection_path, tag = "Environments", params(Paging), responses((status = 200, body = List<Connection<$settings>>)))]
        async fn $list(caller: Caller, Id(id): Id<EnvironmentId>, Query(paging): Query<Paging>) -> Result<Json<List<Connection<$settings>>>> {
            super::list(&caller, &id, &paging).await
        }

        /// Read a connection, without its secret values
        #[utoipa::path(get, path = $item_path, tag = "Environments", responses((status = 200, body = Data<Connection<$settings>>)))]
        async fn $get(caller: Caller, Id(id): Id<EnvironmentId>, ItemId(item): ItemId, _: Query<NoFields>) -> Result<Json<Data<Connection<$settings>>>> {
            super::read(&caller, &id, &item).await
        }

        /// Change the given fields of a connection
        #[utoipa::path(patch, path = $item_path, tag = "Environments", request_body = $form, responses((status = 200, body = Data<Connection<$settings>>)))]
        async fn $change(Id(id): Id<EnvironmentId>, ItemId(item): ItemId, request: Mutation<$form>) -> Result<Response> {
            super::save(&request, &id, Some(item)).await
        }

        /// Delete a connection
        #[utoipa::path(delete, path = $item_path, tag = "Environments", responses((status = 200, body = Data<Deleted>)))]
        async fn $delete(Id(id): Id<EnvironmentId>, ItemId(item): ItemId, request: Mutation) -> Result<Response> {
            super::delete::<$settings>(&request, &id, item).await
        }
    };
}
use connection_routes;
