//! Managing webhooks requires a token for the whole account. [`crate::webhook_queue`] sends the events.

use std::time::Duration;

use axum::Json;
use axum::http::StatusCode;
use axum::response::Response;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use berm_core::accounts::{deliveries, webhooks};
use berm_core::engine::idempotency::Receipt;
use berm_net::address_guard::NoRoute;
use berm_net::guarded_post;
use berm_types::envelopes::{Data, Deleted, List};
use berm_types::events::is_event_pattern;
use berm_types::failure::Failure;
use berm_types::id::WebhookId;
use berm_types::webhooks::{Delivery, NewWebhook, Webhook};
use sqlx::PgConnection;
use utoipa_axum::routes;

use crate::http::auth::Caller;
use crate::http::check::{self, Check, Checked};
use crate::http::idempotency::Mutation;
use crate::http::input::{Id, NoFields, Paging, Query};
use crate::http::reply::{self, Result};
use crate::state::{Api, Routes};

const ACTION: &str = "manages webhooks";
const LOOKUP_LIMIT: Duration = Duration::from_secs(3);

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(create_webhook, list_webhooks))
        .routes(routes!(get_webhook, delete_webhook))
        .routes(routes!(list_deliveries))
}

impl Check for NewWebhook {
    fn check(&self) -> Checked {
        check::url("url", &self.url, &["https", "http"])?;
        let patterns = self.event_types.as_deref().unwrap_or_default();
        check::require(patterns.len() <= 100, "eventTypes", "must have at most 100 entries")?;
        match patterns.iter().find(|pattern| !is_event_pattern(pattern)) {
            Some(unknown) => Err(Failure::invalid(format!(
                "`eventTypes` has `{unknown:.100}`, which is no type such as `run.finished` or `environment.*`."
            ))),
            None => Ok(()),
        }
    }
}

/// This only saves the user some waiting. Each delivery passes the address guard again.
async fn refuse_private_address(api: &Api, url: &str) -> Result<()> {
    let route =
        tokio::time::timeout(LOOKUP_LIMIT, guarded_post::route(&api.address_guard, &url.parse()?)).await;
    match route {
        Ok(Err(refusal @ NoRoute::Private)) => {
            Err(Failure::invalid(format!("`url` cannot be used: {refusal}.")).into())
        }
        _ => Ok(()),
    }
}

async fn read(caller: &Caller, id: &WebhookId) -> Result<Webhook> {
    Ok(webhooks::get(&caller.api.pool, caller.require_account_scope(ACTION)?, id).await?)
}

/// Have the account's events sent to a URL
#[utoipa::path(post, path = "/v1/webhooks", tag = "Events", request_body = NewWebhook, responses((status = 201, body = Data<Webhook>)))]
async fn create_webhook(request: Mutation<NewWebhook>) -> Result<Response> {
    let Mutation { caller, body, .. } = &request;
    let api = &caller.api;
    caller.require_account_scope(ACTION)?;
    refuse_private_address(api, &body.url).await?;
    let id = WebhookId::random();
    let event_types = body.event_types.as_deref().unwrap_or_default();
    let record = async |db: &mut PgConnection| {
        Ok(webhooks::create(db, &api.key, &caller.token, &id, &body.url, event_types).await?)
    };
    let receipt = request.record_once(Receipt::of(&id, None), record).await?;
    let created = async {
        let webhook = read(caller, &receipt.resource()?).await?;
        let key = webhooks::signing_key(&api.pool, &api.key, &webhook.id).await?;
        let secret = Some(format!("whsec_{}", BASE64_STANDARD.encode(key)));
        Ok((StatusCode::CREATED, reply::data(Webhook { secret, ..webhook })))
    };
    Ok(request.respond(&receipt, created).await)
}

/// List webhooks, without their secrets
#[utoipa::path(get, path = "/v1/webhooks", tag = "Events", params(Paging), responses((status = 200, body = List<Webhook>)))]
async fn list_webhooks(caller: Caller, Query(paging): Query<Paging>) -> Result<Json<List<Webhook>>> {
    Ok(reply::list(
        webhooks::list(&caller.api.pool, caller.require_account_scope(ACTION)?, paging.window()).await?,
    ))
}

/// Read a webhook, without its secret
#[utoipa::path(get, path = "/v1/webhooks/{id}", tag = "Events", responses((status = 200, body = Data<Webhook>)))]
async fn get_webhook(
    caller: Caller,
    Id(id): Id<WebhookId>,
    _: Query<NoFields>,
) -> Result<Json<Data<Webhook>>> {
    read(&caller, &id).await.map(reply::data)
}

/// Delete a webhook, and drop its pending deliveries
#[utoipa::path(delete, path = "/v1/webhooks/{id}", tag = "Events", responses((status = 200, body = Data<Deleted>)))]
async fn delete_webhook(Id(id): Id<WebhookId>, request: Mutation) -> Result<Response> {
    let account = request.caller.require_account_scope(ACTION)?;
    let record = async |db: &mut PgConnection| Ok(webhooks::delete(db, account, &id).await?);
    let receipt = request.record_once(Receipt::of(&id, None), record).await?;
    Ok(request.respond_deleted(&receipt).await)
}

/// List a webhook's deliveries, each with its attempts
#[utoipa::path(get, path = "/v1/webhooks/{id}/deliveries", tag = "Events", params(Paging), responses((status = 200, body = List<Delivery>)))]
async fn list_deliveries(
    caller: Caller,
    Id(id): Id<WebhookId>,
    Query(paging): Query<Paging>,
) -> Result<Json<List<Delivery>>> {
    read(&caller, &id).await?;
    Ok(reply::list(deliveries::list(&caller.api.pool, &id, paging.window()).await?))
}
