//! A shell in an Environment, over a WebSocket.

use std::time::Duration;

use anyhow::{Context, bail};
use axum::extract::ws::rejection::WebSocketUpgradeRejection;
use axum::extract::ws::{CloseFrame, Message, WebSocket, WebSocketUpgrade, close_code};
use axum::response::Response;
use berm_core::engine::sandboxes;
use berm_protocol::agent::{Exit, Input, Reply, Size};
use berm_protocol::link::{Channel, MESSAGE_LIMIT};
use berm_protocol::rpc::Operation;
use berm_types::failure::Failure;
use berm_types::id::{EnvironmentId, SandboxId};
use futures::{SinkExt, StreamExt};
use serde::Deserialize;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use utoipa::IntoParams;
use utoipa_axum::routes;

use crate::http::auth::Caller;
use crate::http::body;
use crate::http::check::{self, Check, Checked};
use crate::http::input::{Id, Query};
use crate::http::reply::Result;
use crate::rpc;
use crate::state::Routes;

/// What a browser offers beside its token, so that there is a subprotocol to agree on.
const SUBPROTOCOL: &str = "berm.terminal";
const NOTE_EVERY: Duration = Duration::from_secs(1);
/// Keeps a proxy from cutting a quiet terminal. Most do after 60 s.
const PING_EVERY: Duration = Duration::from_secs(15);
const CLOSE_LIMIT: Duration = Duration::from_secs(30);

pub fn routes() -> Routes {
    Routes::new().routes(routes!(open_terminal))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct TerminalQuery {
    #[param(minimum = 1, maximum = 1000, default = 80)]
    cols: Option<u16>,
    #[param(minimum = 1, maximum = 1000, default = 24)]
    rows: Option<u16>,
    /// What to run in place of an interactive shell.
    command: Option<String>,
}

fn size(cols: Option<u16>, rows: Option<u16>) -> Result<Size, Failure> {
    check::within("cols", cols, 1..=1000).and(check::within("rows", rows, 1..=1000))?;
    Ok(Size { columns: cols.unwrap_or(80), rows: rows.unwrap_or(24) })
}

impl Check for TerminalQuery {
    fn check(&self) -> Checked {
        self.command.iter().try_for_each(|command| check::length("command", command, 1..=8192))
    }
}

/// A text message from the client.
#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
enum Control {
    Input { data: String },
    Resize { cols: u16, rows: u16 },
}

impl Check for Control {
    const TAKES_NUL: bool = true;
}

/// Open a terminal. Binary messages are its bytes, and text messages are JSON: `resize` and `input` from the client, `exit` from the server
#[utoipa::path(get, path = "/v1/environments/{id}/terminal", tag = "Environments", params(TerminalQuery), responses((status = 101, description = "A WebSocket.")))]
async fn open_terminal(
    caller: Caller,
    Id(id): Id<EnvironmentId>,
    Query(query): Query<TerminalQuery>,
    upgrade: Result<WebSocketUpgrade, WebSocketUpgradeRejection>,
) -> Result<Response> {
    let (sandbox, size) = (caller.sandbox(id.as_str()).await?.id, size(query.cols, query.rows)?);
    let upgrade = upgrade
        .map_err(|cause| Failure::invalid(format!("This route takes a WebSocket: {}.", cause.body_text())))?;
    let mut answers = rpc::visit(
        &caller,
        id.as_str(),
        Operation::Terminal { command: query.command.unwrap_or_default(), size },
    )
    .await?;
    if answers.next().await? != Reply::Ready {
        return Err(rpc::broken().into());
    }
    let upgrade = upgrade
        .protocols([SUBPROTOCOL])
        .max_message_size(MESSAGE_LIMIT / 2)
        .max_frame_size(MESSAGE_LIMIT / 2);
    Ok(upgrade.on_upgrade(async move |mut socket| {
        let (code, reason) = converse(&caller, &sandbox, &mut socket, Channel::new(answers.channel)).await;
        let closing = async {
            let reason = reason[..reason.floor_char_boundary(120)].into();
            socket.send(Message::Close(Some(CloseFrame { code, reason }))).await.ok();
            // Closing with input unread would reset the connection, and could lose the last output.
            while let Some(Ok(_)) = socket.next().await {}
        };
        timeout(CLOSE_LIMIT, closing).await.ok();
    }))
}

/// Returns the code and the reason to close with.
async fn converse(
    Caller { api, revocation, .. }: &Caller,
    sandbox: &SandboxId,
    socket: &mut WebSocket,
    terminal: Channel,
) -> (u16, String) {
    let ((mut screen, mut keyboard), (mut inputs, mut replies), used) =
        (socket.split(), terminal.halves(), Notify::new());
    let typing = async {
        while let Some(message) = keyboard.next().await {
            let input = match message? {
                Message::Binary(bytes) => Input::Data(bytes),
                Message::Text(text) => match body::parse(text.as_bytes())?.0 {
                    Control::Input { data } => Input::Data(data.into()),
                    Control::Resize { cols, rows } => Input::Resize(size(Some(cols), Some(rows))?),
                },
                _ => continue,
            };
            used.notify_one();
            inputs.send(input).await.ok();
        }
        anyhow::Ok(())
    };
    let printing = async {
        loop {
            let Ok(reply) = timeout(PING_EVERY, replies.next()).await else {
                screen.send(Message::Ping(Default::default())).await?;
                continue;
            };
            match reply.context("the sandbox ended")?? {
                Reply::Output(bytes) if bytes.is_empty() => {}
                Reply::Output(bytes) => screen.send(Message::Binary(bytes)).await?,
                Reply::Exit(Exit::Code(code, _)) => {
                    return Ok(screen
                        .send(Message::text(
                            serde_json::json!({ "type": "exit", "exitCode": code }).to_string(),
                        ))
                        .await?);
                }
                _ => bail!(rpc::broken()),
            }
            used.notify_one();
        }
    };
    let idle = Duration::from_secs(api.settings.terminal_idle_seconds);
    let keep_awake = async || sandboxes::keep_awake(&mut *api.pool.acquire().await?, sandbox, idle).await;
    let idling = async {
        loop {
            let noted = Instant::now();
            keep_awake().await.ok();
            sleep(NOTE_EVERY).await;
            if timeout_at(noted + idle, used.notified()).await.is_err() {
                return;
            }
        }
    };
    tokio::select! {
            typed = typing => typed.map_or_else(|error| (close_code::POLICY, error.to_string()), |()| (close_code::NORMAL, String::new())),
            printed = printing => printed.map_or((close_code::ERROR, "sandbox_ended".into()), |()| (close_code::NORMAL, "exited".into())),
            () = revocation.happened() => (close_code::POLICY, "token_revoked".into()),
    () = idling => (close_code::NORMAL, "idle".into()),
            () = api.shutdown.cancelled() => (close_code::AWAY, "api_shutdown".into()),
        }
}
