//! `berm shell`.

use std::io::{IsTerminal, Write, stdin, stdout};
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use clap::Args;
use futures::{SinkExt, StreamExt};
use reqwest::Method;
use reqwest::header::{CONNECTION, SEC_WEBSOCKET_KEY, SEC_WEBSOCKET_VERSION, UPGRADE};
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};
use serde_json::{Value, json};
use tokio::signal::unix::{SignalKind, signal};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::handshake::client::generate_key;
use tokio_tungstenite::tungstenite::protocol::{Message, Role};
use tokio_util::io::ReaderStream;

use super::api::{Api, with_query};
use super::printing::working;
use super::sandboxes::{ENVIRONMENT, Target};
use super::{Client, runs};
use crate::on_signal;

type Socket = WebSocketStream<reqwest::Upgraded>;

/// The first ends an unfinished line, and the second the input.
const END_OF_INPUT: &[u8] = b"\x04\x04";

#[derive(Args)]
pub struct Command {
    #[command(flatten)]
    target: Target,
    /// What to run in place of an interactive shell
    #[arg(trailing_var_arg = true)]
    command: Vec<String>,
}

/// Every key goes to the guest, Ctrl-C too, until this is dropped.
struct RawMode(Termios);

impl RawMode {
    fn enter() -> Result<Self> {
        let (before, mut raw) = tcgetattr(stdin()).map(|mode| (mode.clone(), mode))?;
        raw.make_raw();
        tcsetattr(stdin(), OptionalActions::Drain, &raw)?;
        Ok(Self(before))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        tcsetattr(stdin(), OptionalActions::Drain, &self.0).ok();
    }
}

/// Columns and rows.
fn size() -> [u16; 2] {
    let size = tcgetwinsize(stdin()).ok().filter(|size| size.ws_col > 0 && size.ws_row > 0);
    size.map_or([80, 24], |size| [size.ws_col.min(1000), size.ws_row.min(1000)])
}

/// It is not retried, because that could run its command twice.
async fn connect(api: &Api, path: &str) -> Result<Socket> {
    let request = api.request(Method::GET, path).header(CONNECTION, "upgrade").header(UPGRADE, "websocket");
    let response =
        api.send(request.header(SEC_WEBSOCKET_VERSION, 13).header(SEC_WEBSOCKET_KEY, generate_key())).await?;
    Ok(WebSocketStream::from_raw_socket(response.upgrade().await?, Role::Client, None).await)
}

async fn converse(socket: Socket) -> Result<ExitCode> {
    let ((mut keyboard, mut screen), mut resizes) = (socket.split(), signal(SignalKind::window_change())?);
    let end = futures::stream::once(async { Ok(END_OF_INPUT.into()) });
    let mut keys = std::pin::pin!(ReaderStream::new(tokio::io::stdin()).chain(end).fuse());
    let typing = async {
        loop {
            let message = tokio::select! {
                Some(Ok(bytes)) = keys.next() => Message::Binary(bytes),
                _ = resizes.recv() => {
                    let [cols, rows] = size();
                    Message::text(json!({ "type": "resize", "cols": cols, "rows": rows }).to_string())
                }
            };
            // The other half tells why.
            keyboard.send(message).await.ok();
        }
    };
    let printing = async {
        loop {
            match screen.next().await.transpose().ok().flatten().context("the connection was lost")? {
                Message::Binary(bytes) => stdout().write_all(&bytes).and_then(|()| stdout().flush())?,
                Message::Text(exit) => {
                    let code = serde_json::from_str::<Value>(&exit)?["exitCode"].as_u64();
                    return Ok(u8::try_from(code.context("it has no exit code")?)?.into());
                }
                Message::Close(frame) => {
                    bail!("the terminal was closed: {}", frame.map(|frame| frame.reason).unwrap_or_default())
                }
                _ => {}
            }
        }
    };
    tokio::select! {
        () = typing => bail!("the input ended"),
        code = printing => code,
    }
}

impl Command {
    pub async fn run(self, Client { api, .. }: &Client) -> Result<ExitCode> {
        let ([cols, rows], command) = (size().map(|count| count.to_string()), runs::joined(&self.command)?);
        let path = ENVIRONMENT.path(api, &self.target.name).await? + "/terminal";
        let path = with_query(
            &path,
            [("cols", &cols), ("rows", &rows), ("command", &command)]
                .map(|(name, value)| (name, Some(&**value))),
        );
        let socket = working("Starting", connect(api, &path)).await?;
        let (signalled, _raw) = (on_signal()?, stdin().is_terminal().then(RawMode::enter).transpose()?);
        signalled.run_until_cancelled(converse(socket)).await.unwrap_or(Ok(runs::CANCELLED.into()))
    }
}
