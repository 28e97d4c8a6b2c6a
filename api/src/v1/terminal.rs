//! A shell in an Environment, over a WebSocket.

use std::time::Duration;

use anyhow::{Context, bail};
use axum::extract::ws::rejection::WebSocketUpgradeRejection;
use axum::extract::ws::{Message, WebSocket, WebSocketUpgrade, close_code};
use axum::response::Response;
use berm_core::engine::sandboxes;
use berm_core::workflows::account_checks::{self, Demand};
use berm_protocol::agent::{Exit, Input, Reply, TerminalSize};
use berm_protocol::link::{Channel, MESSAGE_LIMIT};
use berm_protocol::rpc::Operation;
use berm_types::failure::{Code, Failure};
use berm_types::id::{EnvironmentId, SandboxId};
use berm_types::terminal::{ClientMessage, ServerMessage};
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
use crate::http::websocket::{self, Close, PING_EVERY};
use crate::rpc;
use crate::state::Routes;

/// A browser offers this subprotocol beside its token, so that the server has one to accept.
const SUBPROTOCOL: &str = "berm.terminal";
/// The shortest time between two updates of the sandbox's `awake_until`.
const KEEP_AWAKE_INTERVAL: Duration = Duration::from_secs(1);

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
    /// A command to run instead of an interactive shell.
    command: Option<String>,
    /// The name or id of the user to run as. The default is the Environment's `user`, or else root.
    user: Option<String>,
}

pub fn size(cols: Option<u16>, rows: Option<u16>) -> Result<TerminalSize, Failure> {
    check::within("cols", cols, 1..=1000).and(check::within("rows", rows, 1..=1000))?;
    Ok(TerminalSize { columns: cols.unwrap_or(80), rows: rows.unwrap_or(24) })
}

impl Check for TerminalQuery {
    fn check(&self) -> Checked {
        self.user.as_deref().map_or(Ok(()), check::user)?;
        self.command.iter().try_for_each(|command| check::length("command", command, 1..=8192))
    }
}

impl Check for ClientMessage {
    const ALLOWS_NUL: bool = true;
}

/// Open a terminal over a WebSocket
///
/// Binary messages carry the terminal's input and output. Text messages are JSON: the client sends `resize`,
/// `input` and `allow`, and the server sends `exit`.
#[utoipa::path(get, path = "/v1/environments/{id}/terminal", tag = "Environments", params(TerminalQuery), responses((status = 101, description = "A WebSocket.")))]
async fn open_terminal(
    caller: Caller,
    Id(id): Id<EnvironmentId>,
    Query(query): Query<TerminalQuery>,
    upgrade: Result<WebSocketUpgrade, WebSocketUpgradeRejection>,
) -> Result<Response> {
    let sandbox = caller.sandbox(id.as_str()).await?;
    let size = size(query.cols, query.rows)?;
    let upgrade = websocket::require(upgrade)?;
    account_checks::require(&mut *caller.db().await?, &sandbox, Demand::Write).await?;
    caller.action.record_alone(&caller.api.pool).await?;
    let mut replies = rpc::call_sandbox(
        &caller,
        id.as_str(),
        Operation::Terminal { command: query.command.unwrap_or_default(), user: query.user, size },
    )
    .await?;
    if replies.next_or(Code::ExecFailed, "The terminal was not opened").await? != Reply::Ready {
        return Err(rpc::protocol_violation().into());
    }
    let upgrade = upgrade
        .protocols([SUBPROTOCOL])
        .max_message_size(MESSAGE_LIMIT / 2)
        .max_frame_size(MESSAGE_LIMIT / 2);
    Ok(upgrade.on_upgrade(async move |mut socket| {
        let close = relay(&caller, &sandbox.id, &mut socket, Channel::new(replies.connection)).await;
        close.send(socket).await;
    }))
}

/// Relays between the WebSocket and the guest's terminal until either ends, the terminal is idle, the token
/// is revoked or the API shuts down.
async fn relay(
    Caller { api, revocation, .. }: &Caller,
    sandbox: &SandboxId,
    socket: &mut WebSocket,
    terminal: Channel,
) -> Close {
    let (mut to_client, mut from_client) = socket.split();
    let (mut inputs, mut replies) = terminal.halves();
    let activity = Notify::new();
    let forward_input = async {
        while let Some(message) = from_client.next().await {
            let input = match message? {
                Message::Binary(bytes) => Input::Data(bytes),
                Message::Text(text) => match body::parse(text.as_bytes())?.body {
                    ClientMessage::Input { data } => Input::Data(data.into()),
                    ClientMessage::Allow { total_bytes } => Input::AllowOutput(total_bytes),
                    ClientMessage::Resize { cols, rows } => Input::Resize(size(Some(cols), Some(rows))?),
                },
                _ => continue,
            };
            activity.notify_one();
            inputs.send(input).await.ok();
        }
        anyhow::Ok(())
    };
    let forward_output = async {
        loop {
            let Ok(reply) = timeout(PING_EVERY, replies.next()).await else {
                to_client.send(Message::Ping(Default::default())).await?;
                continue;
            };
            match reply.context("the sandbox ended")?? {
                Reply::Output(bytes) if bytes.is_empty() => {}
                Reply::Output(bytes) => to_client.send(Message::Binary(bytes)).await?,
                Reply::Exit(Exit::Code(code, _)) => {
                    let exit = serde_json::to_string(&ServerMessage::Exit { exit_code: code })?;
                    to_client.send(Message::text(exit)).await?;
                    return Ok(());
                }
                _ => bail!(rpc::protocol_violation()),
            }
            activity.notify_one();
        }
    };
    let idle = Duration::from_secs(api.settings.terminal_idle_seconds);
    let keep_awake = async || sandboxes::keep_awake(&mut *api.pool.acquire().await?, sandbox, idle).await;
    // The first update comes before the `select!`, which would cancel it if the command exits at once.
    let mut renewed_at = Instant::now();
    keep_awake().await.ok();
    let until_idle = async {
        loop {
            sleep(KEEP_AWAKE_INTERVAL).await;
            if timeout_at(renewed_at + idle, activity.notified()).await.is_err() {
                return;
            }
            renewed_at = Instant::now();
            keep_awake().await.ok();
        }
    };
    tokio::select! {
        result = forward_input => match result {
            Ok(()) => Close::new(close_code::NORMAL, ""),
            Err(error) => Close::new(close_code::POLICY, error.to_string()),
        },
        result = forward_output => match result {
            Ok(()) => Close::new(close_code::NORMAL, "exited"),
            Err(_) => Close::new(close_code::ERROR, "sandbox_ended"),
        },
        () = revocation.revoked() => Close::new(close_code::POLICY, "token_revoked"),
        () = until_idle => Close::new(close_code::NORMAL, "idle"),
        () = api.shutdown.cancelled() => Close::new(close_code::AWAY, "api_shutdown"),
    }
}
