//! Reaching the ports of an Environment: links for HTTP, and tunnels for plain TCP. The gateway serves the
//! links.

use axum::extract::ws::rejection::WebSocketUpgradeRejection;
use axum::extract::ws::{Message, WebSocket, WebSocketUpgrade, close_code};
use axum::http::StatusCode;
use axum::response::Response;
use berm_core::environments::ports::PortLabel;
use berm_net::rpc::Connection;
use berm_protocol::link::{MAX_PAYLOAD_BYTES, MESSAGE_LIMIT};
use berm_types::envelopes::Data;
use berm_types::id::EnvironmentId;
use berm_types::ports::{NewPortLink, PortLink};
use chrono::{SubsecRound, TimeDelta, Utc};
use futures::{SinkExt, StreamExt};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;
use utoipa_axum::routes;

use crate::http::auth::Caller;
use crate::http::check::{self, Check, Checked};
use crate::http::idempotency::Mutation;
use crate::http::input::{Id, NoFields, Port, Query};
use crate::http::reply::{self, Result};
use crate::http::websocket::{self, Close, PING_EVERY};
use crate::rpc::Callee;
use crate::state::Routes;
use crate::{link_tokens, rpc};

const DEFAULT_LINK_SECONDS: i64 = 300;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(create_port_link)).routes(routes!(open_tunnel))
}

impl Check for NewPortLink {
    fn check(&self) -> Checked {
        check::within("expiresInSeconds", self.expires_in_seconds, 1..=604_800)
    }
}

/// Make a private link to an HTTP or WebSocket server in an Environment
#[utoipa::path(
    post, path = "/v1/environments/{id}/ports/{port}/links", tag = "Ports", request_body = NewPortLink,
    params(("port" = u16, Path, minimum = 1, maximum = 65535)),
    responses((status = 201, body = Data<PortLink>))
)]
async fn create_port_link(
    Id(id): Id<EnvironmentId>,
    Port(port): Port,
    request: Mutation<NewPortLink>,
) -> Result<Response> {
    let caller = &request.caller;
    // A link is signed and not stored, so only the key is recorded.
    let receipt = request.change(id.as_str(), &id, async |_, _| Ok(())).await?;
    let sandbox = caller.sandbox(id.as_str()).await?;
    let label = PortLabel::of(&mut *caller.db().await?, &sandbox, port).await?;

    let lifetime = TimeDelta::seconds(request.body.expires_in_seconds.unwrap_or(DEFAULT_LINK_SECONDS));
    let expires_at = (Utc::now() + lifetime).round_subsecs(0);
    let host = format!("{label}.{}", caller.api.settings.domain);
    let url = link_tokens::url(&caller.api, &label.to_string(), &caller.token.id, &host, expires_at);
    let created = (StatusCode::CREATED, reply::data(PortLink { url, expires_at }));
    Ok(request.respond(&receipt, async { Ok(created) }).await)
}

/// Open a TCP connection to a port of an Environment
///
/// Binary messages carry the bytes. An empty binary message ends the sender's direction.
#[utoipa::path(
    get, path = "/v1/environments/{id}/ports/{port}/tunnel", tag = "Ports",
    params(("port" = u16, Path, minimum = 1, maximum = 65535)),
    responses((status = 101, description = "A WebSocket."))
)]
async fn open_tunnel(
    caller: Caller,
    Id(id): Id<EnvironmentId>,
    Port(port): Port,
    _: Query<NoFields>,
    upgrade: Result<WebSocketUpgrade, WebSocketUpgradeRejection>,
) -> Result<Response> {
    let callee = Callee::of(&caller.sandbox(id.as_str()).await?);
    let upgrade = websocket::require(upgrade)?.max_message_size(MESSAGE_LIMIT).max_frame_size(MESSAGE_LIMIT);
    caller.action.record_repeated(&caller.api.pool).await?;
    let connection = rpc::connect_to_port(&caller.api, &callee, port).await?;
    Ok(upgrade.on_upgrade(async move |mut socket| {
        let close = tokio::select! {
            relayed = relay(&mut socket, connection) => match relayed {
                Ok(()) => Close::new(close_code::NORMAL, ""),
                Err(_) => Close::new(close_code::ERROR, "connection_reset"),
            },
            () = caller.revocation.revoked() => Close::new(close_code::POLICY, "token_revoked"),
            () = caller.api.shutdown.cancelled() => Close::new(close_code::AWAY, "api_shutdown"),
        };
        close.send(socket).await;
    }))
}

/// Copies both ways, until both directions have ended or either has failed.
async fn relay(socket: &mut WebSocket, connection: Connection) -> anyhow::Result<()> {
    let (mut to_client, mut from_client) = socket.split();
    let (mut from_guest, mut to_guest) = tokio::io::split(connection);
    let upload = async {
        while let Some(message) = from_client.next().await {
            match message? {
                Message::Binary(bytes) if bytes.is_empty() => return Ok(to_guest.shutdown().await?),
                Message::Binary(bytes) => {
                    to_guest.write_all(&bytes).await?;
                    to_guest.flush().await?;
                }
                _ => {}
            }
        }
        anyhow::bail!("the client has gone")
    };
    let download = async {
        loop {
            let mut piece = Vec::with_capacity(MAX_PAYLOAD_BYTES);
            let Ok(length) = timeout(PING_EVERY, from_guest.read_buf(&mut piece)).await else {
                to_client.send(Message::Ping(Default::default())).await?;
                continue;
            };
            let has_ended = length? == 0;
            to_client.send(Message::binary(piece)).await?;
            if has_ended {
                return anyhow::Ok(());
            }
        }
    };
    tokio::try_join!(upload, download)?;
    Ok(())
}
