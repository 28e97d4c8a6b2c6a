//! Passing an HTTP request on: from a visitor to an App's server, or from a guest to an origin.

use std::error::Error;

use anyhow::Result;
use berm_protocol::link::{Duplex, relay};
use futures::future::BoxFuture;
use hyper::body::{Body, Incoming};
use hyper::client::conn::http1::{Builder, SendRequest};
use hyper::header::{CONNECTION, HeaderValue, UPGRADE};
use hyper::{HeaderMap, Request, Response, StatusCode, Version};
use hyper_util::rt::TokioIo;

/// Requests go through the first result for as long as the second is driven.
pub async fn connect<B>(
    stream: impl Duplex + 'static,
) -> Result<(SendRequest<B>, impl Future<Output = ()> + Send + 'static)>
where
    B: Body<Data: Send, Error: Into<Box<dyn Error + Send + Sync>>> + Send + 'static,
{
    let (sender, connection) =
        Builder::new().preserve_header_case(true).handshake(TokioIo::new(stream)).await?;
    Ok((sender, async { drop(connection.with_upgrades().await) }))
}

/// After an upgrade, such as to a WebSocket, the second result carries the connection's bytes.
pub async fn forward<B: Body + 'static>(
    sender: &mut SendRequest<B>,
    mut request: Request<B>,
) -> Result<(Response<Incoming>, Option<BoxFuture<'static, ()>>)> {
    let client = hyper::upgrade::on(&mut request);
    keep_end_to_end(request.headers_mut());
    *request.version_mut() = Version::HTTP_11;
    let mut response = sender.send_request(request).await?;
    if response.status() != StatusCode::SWITCHING_PROTOCOLS {
        response.headers_mut().remove(UPGRADE);
    }
    keep_end_to_end(response.headers_mut());
    let server =
        (response.status() == StatusCode::SWITCHING_PROTOCOLS).then(|| hyper::upgrade::on(&mut response));
    let tunnel = async move |server: hyper::upgrade::OnUpgrade| {
        if let Ok((client, server)) = futures::future::try_join(client, server).await {
            relay(&mut TokioIo::new(client), &mut TokioIo::new(server)).await.ok();
        }
    };
    Ok((response, server.map(|server| Box::pin(tunnel(server)) as _)))
}

fn keep_end_to_end(headers: &mut HeaderMap) {
    for name in ["connection", "keep-alive", "proxy-connection"] {
        headers.remove(name);
    }
    if headers.contains_key(UPGRADE) {
        headers.insert(CONNECTION, HeaderValue::from_static("upgrade"));
    }
}
