//! The HTTP API. It is stateless: any process can serve any request or retry.

mod apps;
mod backoff;
mod batch_queue;
mod builds;
mod console;
mod e2b;
mod edit_turns;
mod events;
mod fairness;
mod files;
mod gateway;
mod http;
mod image_files;
mod image_queue;
mod jobs;
mod link_tokens;
mod mcp;
mod openapi;
mod router;
mod rpc;
mod scratch;
mod service;
mod settings;
mod specs;
mod state;
mod task_queue;
mod v1;
mod waiters;
mod webhook_queue;
mod webhook_slots;

use std::sync::Arc;

use anyhow::Result;
use berm_core::db;
use berm_core::db::root_key::RootKey;
use berm_core::engine::jobs::FINISHED_CHANNEL;
use berm_net::address_guard::AddressGuard;
use berm_net::guarded_post::GuardedPoster;
use berm_net::rpc::ConnectionPool;
use berm_storage::Store;
use sqlx::PgPool;
use tokio::net::TcpListener;
use tokio::sync::{Notify, Semaphore};
use tokio_util::sync::CancellationToken;

pub use self::settings::Settings;
use self::state::ApiState;
pub use self::v1::batches::checks::{check_recipe, check_task};
use self::waiters::Waiters;
use self::webhook_slots::WebhookSlots;

/// Serves requests, runs image jobs and batches, and delivers webhooks until `shutdown` is cancelled.
pub async fn run(
    pool: PgPool,
    store: Store,
    key: RootKey,
    listener: TcpListener,
    settings: Settings,
    address_guard: AddressGuard,
    shutdown: CancellationToken,
) -> Result<()> {
    let address = listener.local_addr()?;
    let public_url = settings.public_url.clone().unwrap_or(format!("http://{address}").parse()?);
    for outcome in ["delivered", "failed"] {
        metrics::counter!("berm_webhook_attempts_total", "outcome" => outcome).increment(0);
    }
    let api = Arc::new(ApiState {
        pool,
        store,
        workers: ConnectionPool::new(&key.rpc_key_pair()?)?,
        key,
        settings,
        public_url,
        waiters: Waiters::default(),
        edit_turns: Default::default(),
        fairness: Default::default(),
        webhook_client: GuardedPoster::new(address_guard.clone()),
        webhook_slots: WebhookSlots::new(),
        delivery_ended: Notify::new(),
        address_guard,
        image_job_submitted: Notify::new(),
        batch_round_queued: Notify::new(),
        batch_steps: Semaphore::new(batch_queue::STEPS_AT_ONCE),
        image_conversions: Semaphore::new(image_files::CONVERSIONS_AT_ONCE),
        signature_searches: Semaphore::new(e2b::signatures::SEARCHES_AT_ONCE),
        shutdown: shutdown.clone(),
    });

    // The gateway wraps the whole router, so that the API's middleware never touches an App's responses.
    let router = axum::Router::new().fallback_service(router::router(api.clone())?);
    let router = router.layer(axum::middleware::from_fn_with_state(api.clone(), gateway::route_by_host));
    tracing::info!(%address, "ready");
    tokio::select! {
        () = http::server::serve(listener, router, &shutdown) => {}
        () = task_queue::run_all(&api, &[image_queue::QUEUE, batch_queue::QUEUE, webhook_queue::QUEUE]) => {}
        () = db::listen(&api.pool, FINISHED_CHANNEL, |job| api.waiters.wake(job)) => {}
    }
    Ok(())
}
