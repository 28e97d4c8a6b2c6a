//! Takes connections. axum's own loop would wait for a request's head for ever.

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

/// It also ends a connection that is idle, so it is longer than clients and load balancers keep one: up to
/// 600 s. Otherwise they could send a request into a connection that is just closing.
const HEAD_LIMIT: Duration = Duration::from_secs(620);
/// For the requests that are under way at a shutdown.
const FINISH_LIMIT: Duration = Duration::from_secs(5);

pub async fn serve(mut listener: TcpListener, router: Router, shutdown: &CancellationToken) {
    let connections = TaskTracker::new();
    while let Some((stream, peer)) = shutdown.run_until_cancelled(Listener::accept(&mut listener)).await {
        stream.set_nodelay(true).ok();
        keep_alive(&stream).ok();
        let service = TowerToHyperService::new(Extension(ConnectInfo(peer)).layer(router.clone()));
        let mut builder = Builder::new();
        builder.timer(TokioTimer::new()).header_read_timeout(HEAD_LIMIT);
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
    tokio::time::timeout(FINISH_LIMIT, connections.wait()).await.ok();
}
