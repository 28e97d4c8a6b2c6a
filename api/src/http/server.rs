//! The accept loop. It replaces axum's, which has no timeout for reading request headers.

use std::time::Duration;

use axum::extract::ConnectInfo;
use axum::serve::Listener;
use axum::{Extension, Router};
use berm_net::keep_alive;
use hyper::server::conn::http1::Builder;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tower_layer::Layer;

/// This timeout also closes idle connections, so it exceeds the 600 s for which clients and load balancers
/// may keep them. Otherwise they could send a request on a connection that is closing.
const HEADER_READ_TIMEOUT: Duration = Duration::from_secs(620);
/// How long requests in flight may take to finish at shutdown.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(5);

pub async fn serve(mut listener: TcpListener, router: Router, shutdown: &CancellationToken) {
    let connections = TaskTracker::new();
    while let Some((stream, peer)) = shutdown.run_until_cancelled(Listener::accept(&mut listener)).await {
        stream.set_nodelay(true).ok();
        keep_alive(&stream).ok();
        let service = TowerToHyperService::new(Extension(ConnectInfo(peer)).layer(router.clone()));
        let mut builder = Builder::new();
        builder.timer(TokioTimer::new()).header_read_timeout(HEADER_READ_TIMEOUT);
        let mut connection =
            Box::pin(builder.serve_connection(TokioIo::new(stream), service).with_upgrades());
        let shutdown = shutdown.clone();
        connections.spawn(async move {
            if shutdown.run_until_cancelled(&mut connection).await.is_none() {
                connection.as_mut().graceful_shutdown();
                connection.await.ok();
            }
        });
    }
    drop(listener);
    connections.close();
    tokio::time::timeout(SHUTDOWN_GRACE, connections.wait()).await.ok();
}
