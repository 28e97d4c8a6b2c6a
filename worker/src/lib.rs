//! The worker: it holds sandboxes, and runs their jobs.
//!
//! A message from Postgres reaches the [`registry`], which wakes the sandbox's [`supervisor`]. The supervisor
//! starts a [`guest`] through one of the [`drivers`], and gives each job to its handler in [`jobs`].

// First, so that the other modules have its `fenced!` macro.
#[macro_use]
mod fenced_db;

mod agent;
mod checkpoint;
mod disk;
pub mod drivers;
mod egress;
mod errors;
mod guest;
mod heartbeat;
mod host;
mod idle_timeout;
mod jobs;
mod launch;
mod lease;
mod recorder;
mod registry;
mod rpc;
mod settings;
mod supervisor;
pub mod sys;
mod warm_up;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use berm_core::db::root_key::RootKey;
use berm_net::rpc::Acceptor;
use berm_storage::Store;
use berm_types::workers::WorkerStatus;
use rustix::process::{Resource, Rlimit};
use sqlx::PgPool;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

pub use self::disk::cache::Cache;
pub use self::disk::check_cloning;
use self::host::Host;
use self::registry::Registry;
pub use self::settings::{DriverName, Settings};

/// How long a worker that is shutting down may spend saving sandboxes, once their commands have ended.
pub const SAVE_LIMIT: Duration = Duration::from_secs(300);

/// Works until `shutdown`, then stops or hibernates every sandbox. As root, the process must have
/// called [`sys::mounts::make_private`].
pub async fn run(
    pool: PgPool,
    store: Store,
    key: RootKey,
    folder: &Path,
    settings: Settings,
    shutdown: CancellationToken,
) -> Result<()> {
    // Each connection of a guest takes descriptors.
    let hard_limit = rustix::process::getrlimit(Resource::Nofile).maximum;
    rustix::process::setrlimit(Resource::Nofile, Rlimit { current: hard_limit, maximum: hard_limit })?;
    // Export each counter at 0: a counter that first appears at 1 shows no increase.
    for fault in ["start_failures", "checkpoint_failures", "lease_lapses"] {
        metrics::counter!(format!("berm_{fault}_total")).increment(0);
    }
    berm_core::workflows::recovery::register_metrics();
    let acceptor = Acceptor::new(&key.rpc_key_pair()?)?;
    let address = settings.worker_listen;
    let listener = tokio::net::TcpListener::bind(address).await;
    let listener = listener
        .with_context(|| format!("cannot listen on {address} (choose another with --worker-listen)"))?;
    let host = Arc::new(Host::open(pool, store, key, folder, settings, shutdown).await?);
    let registry = Registry::new(host.clone());
    registry.remove_stale_volumes().await?;
    host.register(listener.local_addr()?).await?;

    let draining = async {
        host.shutdown.cancelled().await;
        tracing::info!("saving sandboxes");
        host.announce(WorkerStatus::Draining).await.ok();
        tokio::time::timeout(host.settings.drain() + SAVE_LIMIT, registry.drain()).await.is_ok()
    };
    let background = async {
        let rpc_server = rpc::serve(listener, acceptor, host.rpc.clone(), host.key.clone());
        tokio::join!(rpc_server, heartbeat::renew_lease(&host), registry.listen(), registry.poll())
    };
    // Disk maintenance and warm-up block, so each gets its own task.
    let disk_maintenance = AbortOnDropHandle::new(tokio::spawn({
        let host = host.clone();
        async move { host.maintain_disk().await }
    }));
    let warm_up = tokio::spawn({
        let host = host.clone();
        async move { warm_up::keep_warm(&host).await }
    });
    let saved = tokio::select! {
        saved = draining => Ok(saved),
        _ = background => Ok(false),
        error = disk_maintenance => Err(error?),
    };
    registry.abort().await;
    warm_up.abort();
    warm_up.await.ok();
    host.spares.end_all();
    registry.remove_stale_volumes().await.ok();
    if !saved? || !host.volumes.list()?.is_empty() {
        bail!(
            "some sandboxes could not be saved; their volumes stay in {} for the next start",
            folder.display()
        );
    }
    host.announce(WorkerStatus::Drained).await
}
