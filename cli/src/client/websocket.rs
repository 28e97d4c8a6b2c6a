//! Opens a WebSocket to the API.

use anyhow::Result;
use reqwest::Method;
use reqwest::header::{CONNECTION, SEC_WEBSOCKET_KEY, SEC_WEBSOCKET_VERSION, UPGRADE};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::handshake::client::generate_key;
use tokio_tungstenite::tungstenite::protocol::Role;

use super::api::Api;

pub type Socket = WebSocketStream<reqwest::Upgraded>;

/// Never retries, because a retry could run a terminal's command twice.
pub async fn connect(api: &Api, path: &str) -> Result<Socket> {
    let request = api
        .request(Method::GET, path)
        .header(CONNECTION, "upgrade")
        .header(UPGRADE, "websocket")
        .header(SEC_WEBSOCKET_VERSION, 13)
        .header(SEC_WEBSOCKET_KEY, generate_key());
    let connection = api.send_once(request).await?.upgrade().await?;
    Ok(WebSocketStream::from_raw_socket(connection, Role::Client, None).await)
}
