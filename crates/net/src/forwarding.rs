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

/// Starts an HTTP/1 client on `stream`. The returned sender works only while the returned future is polled.
pub async fn connect<B>(
    stream: impl Duplex + 'static,
) -> Result<(SendRequest<B>, impl Future<Output = ()> + Send + 'static)>
where
    B: Body<Data: Send, Error: Into<Box<dyn Error + Send + Sync>>> + Send + 'static,
{
    // A header whose original case is unknown gets the usual one, as in `Content-Type`. Simple servers expect that.
    let (sender, connection) = Builder::new()
        .preserve_header_case(true)
        .title_case_headers(true)
        .handshake(TokioIo::new(stream))
        .await?;
    Ok((sender, async {
        connection.with_upgrades().await.ok();
    }))
}

/// Sends `request` and returns its response. After an upgrade, such as to a WebSocket, also returns a future
/// that relays the connection's bytes.
pub async fn forward<B: Body + 'static>(
    sender: &mut SendRequest<B>,
    mut request: Request<B>,
) -> Result<(Response<Incoming>, Option<BoxFuture<'static, ()>>)> {
    let client = hyper::upgrade::on(&mut request);
    remove_hop_by_hop_headers(request.headers_mut());
    *request.version_mut() = Version::HTTP_11;
    let mut response = sender.send_request(request).await?;
    let is_upgrade = response.status() == StatusCode::SWITCHING_PROTOCOLS;
    if !is_upgrade {
        response.headers_mut().remove(UPGRADE);
    }
    remove_hop_by_hop_headers(response.headers_mut());
    if !is_upgrade {
        return Ok((response, None));
    }
    let server = hyper::upgrade::on(&mut response);
    let tunnel = async move {
        if let Ok((client, server)) = futures::future::try_join(client, server).await {
            relay(&mut TokioIo::new(client), &mut TokioIo::new(server)).await.ok();
        }
    };
    Ok((response, Some(Box::pin(tunnel))))
}

/// Keeps the headers that an upgrade needs.
fn remove_hop_by_hop_headers(headers: &mut HeaderMap) {
    for name in ["connection", "keep-alive", "proxy-connection"] {
        headers.remove(name);
    }
    if headers.contains_key(UPGRADE) {
        headers.insert(CONNECTION, HeaderValue::from_static("upgrade"));
    }
}
