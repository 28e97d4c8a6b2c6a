//! What the routes that take a WebSocket share.

use std::time::Duration;

use axum::extract::ws::rejection::WebSocketUpgradeRejection;
use axum::extract::ws::{CloseFrame, Message, WebSocket, WebSocketUpgrade};
use berm_types::failure::Failure;
use futures::StreamExt;
use tokio::time::timeout;

/// Pings keep proxies from closing a quiet connection, which most do after 60 s.
pub const PING_EVERY: Duration = Duration::from_secs(15);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(30);
/// A close frame has room for 123 bytes.
const REASON_BYTES: usize = 120;

pub fn require(
    upgrade: Result<WebSocketUpgrade, WebSocketUpgradeRejection>,
) -> Result<WebSocketUpgrade, Failure> {
    upgrade.map_err(|cause| Failure::invalid(format!("This route takes a WebSocket: {}.", cause.body_text())))
}

/// How to close a WebSocket.
pub struct Close {
    code: u16,
    reason: String,
}

impl Close {
    pub fn new(code: u16, reason: impl Into<String>) -> Self {
        Self { code, reason: reason.into() }
    }

    pub async fn send(self, mut socket: WebSocket) {
        let reason = self.reason[..self.reason.floor_char_boundary(REASON_BYTES)].into();
        let closing = async {
            socket.send(Message::Close(Some(CloseFrame { code: self.code, reason }))).await.ok();
            // Closing with input unread would reset the connection, and could lose the last output.
            while let Some(Ok(_)) = socket.next().await {}
        };
        timeout(CLOSE_TIMEOUT, closing).await.ok();
    }
}
