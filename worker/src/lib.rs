//! The worker: it holds sandboxes, and runs their jobs.
//!
//! A message from Postgres reaches the [`registry`], which wakes the sandbox's [`supervisor`]. That starts a
//! [`guest`] through one of the [`drivers`], and gives each job to its handler in [`jobs`].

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
use berm_core::db::master_key::MasterKey;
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

/// How long a worker that is asked to end may spend on saving, once its commands have ended.
pub const SAVE_LIMIT: Duration = Duration::from_secs(300);

/// Works until `shutdown`, then stops or hibernates every sandbox. As root, the process must have
/// called [`sys::mounts::make_private`].
pub async fn run(
    pool: PgPool,
    store: Store,
    key: MasterKey,
    folder: &Path,
    settings: Settings,
    shutdown: CancellationToken,
) -> Result<()> {
    // Each connection of a guest takes descriptors.
    let most = rustix::process::getrlimit(Resource::Nofile).maximum;
    rustix::process::setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?;
    // A counter that began at 1 would show no increase.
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
    registry.drop_stale_volumes().await?;
    host.register(listener.local_addr()?).await?;

    let draining = async {
        host.shutdown.cancelled().await;
        tracing::info!("saving sandboxes");
        host.announce(WorkerStatus::Draining).await.ok();
        tokio::time::timeout(host.settings.drain() + SAVE_LIMIT, registry.drained()).await.is_ok()
    };
    let background = async {
        let calls = rpc::serve(listener, acceptor, host.rpc.clone(), host.key.clone());
        tokio::join!(calls, heartbeat::renew_lease(&host), registry.listen(), registry.poll())
    };
    // In tasks of their own, because they block.
    let tending = host.clone();
    let tending = AbortOnDropHandle::new(tokio::spawn(async move { tending.tend_disk().await }));
    let sparing = host.clone();
    let sparing = tokio::spawn(async move { warm_up::keep_warm(&sparing).await });
    let saved = tokio::select! {
        saved = draining => Ok(saved),
        _ = background => Ok(false),
        error = tending => Err(error?),
    };
    registry.abort().await;
    sparing.abort();
    sparing.await.ok();
    host.spares.end_all();
    registry.drop_stale_volumes().await.ok();
    if !saved? || host.volumes.any_in_use()? {
        bail!(
            "some sandboxes could not be saved; their volumes stay in {} for the next start",
            folder.display()
        );
    }
    host.announce(WorkerStatus::Drained).await
}
