//! The HTTP API. It keeps no state of its own: any process answers any request, and any retry.

mod apps;
mod console;
mod events;
mod files;
mod gateway;
mod http;
mod jobs;
mod mcp;
mod openapi;
mod router;
mod rpc;
mod service;
mod specs;
mod v1;

use std::sync::Arc;

use anyhow::Result;
use berm_core::db;
use berm_core::db::master_key::MasterKey;
use berm_core::engine::jobs::ENDED_CHANNEL;
use berm_core::engine::sandboxes::Isolation;
use berm_core::network::normal_domain;
use berm_core::rpc::ConnectionPool;
use berm_core::store::Store;
use clap::{Args, value_parser};
use sqlx::PgPool;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use url::Url;

use self::http::idempotency::Turns;
use self::jobs::waiting::Waiters;

#[derive(Debug, Clone, Args)]
#[group(id = "api")]
pub struct Settings {
    /// The API's address as clients see it. An App's URL takes its scheme and port [default: the listener's]
    #[arg(long, env = "BERM_PUBLIC_URL")]
    pub public_url: Option<Url>,

    /// An App's production is at `<slug>.<domain>`, and its preview at `<slug>.preview.<domain>`
    #[arg(long, env = "BERM_DOMAIN", default_value = "localhost", value_parser = domain)]
    pub domain: String,

    /// `microvm` or `container`, for new sandboxes [default: `microvm`, unless all workers run containers]
    #[arg(long, env = "BERM_ISOLATION")]
    pub isolation: Option<Isolation>,

    /// How long a request waits for its job to start, before it is answered with 504
    #[arg(long, env = "BERM_WAIT_SECONDS", default_value_t = 120, value_parser = value_parser!(u64).range(1..=3600))]
    pub wait_seconds: u64,

    /// A terminal with no input or output for this long is closed, and its Environment may pause
    #[arg(long, env = "BERM_TERMINAL_IDLE_SECONDS", default_value_t = 900, value_parser = value_parser!(u64).range(1..=604_800))]
    pub terminal_idle_seconds: u64,

    #[command(flatten)]
    pub images: berm_images::Limit,
}

impl Settings {
    fn wait(&self) -> std::time::Duration {
        std::time::Duration::from_secs(self.wait_seconds)
    }
}

struct Shared {
    pool: PgPool,
    store: Store,
    key: MasterKey,
    workers: Arc<ConnectionPool>,
    settings: Settings,
    public_url: Url,
    waiters: Waiters,
    turns: Turns,
    shutdown: CancellationToken,
}

type Api = Arc<Shared>;

fn domain(text: &str) -> Result<String, &'static str> {
    normal_domain(text)
        .filter(|domain| !domain.starts_with('*'))
        .ok_or("expected a domain, such as apps.example.com")
}

pub async fn run(
    pool: PgPool,
    store: Store,
    key: MasterKey,
    listener: TcpListener,
    settings: Settings,
    shutdown: CancellationToken,
) -> Result<()> {
    let address = listener.local_addr()?;
    let public_url = settings.public_url.clone().unwrap_or(format!("http://{address}").parse()?);
    let api = Arc::new(Shared {
        pool,
        store,
        workers: ConnectionPool::new(&key.rpc_key_pair()?)?,
        key,
        settings,
        public_url,
        waiters: Waiters::default(),
        turns: Turns::default(),
        shutdown: shutdown.clone(),
    });

    // Round the whole router, so that nothing meant for the API's replies is added to an App's.
    let router = axum::Router::new().fallback_service(router::router(api.clone())?);
    let router = router.layer(axum::middleware::from_fn_with_state(api.clone(), gateway::divert));
    tracing::info!(%address, "ready");
    tokio::select! {
        () = http::server::serve(listener, router, &shutdown) => {}
        () = db::listen(&api.pool, ENDED_CHANNEL, |job| api.waiters.wake(job)) => {}

    }
    Ok(())
}
