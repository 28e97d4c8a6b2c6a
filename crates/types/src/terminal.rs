//! The text messages on a terminal's WebSocket. Its input and output travel as binary messages.

use serde::{Deserialize, Serialize};

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", rename_all_fields = "camelCase", deny_unknown_fields)]
pub enum ClientMessage {
    Input {
        data: String,
    },
    Resize {
        cols: u16,
        rows: u16,
    },
    /// Holds the output back once this many bytes have been sent since the terminal was opened.
    Allow {
        total_bytes: u64,
    },
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", rename_all_fields = "camelCase")]
pub enum ServerMessage {
    /// The last message before the server closes the WebSocket.
    Exit { exit_code: u8 },
}
