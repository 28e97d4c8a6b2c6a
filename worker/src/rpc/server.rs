//! Accepts the API's connections, and answers the calls on each.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use berm_core::db::master_key::MasterKey;
use berm_net::rpc::{Acceptor, next_call};
use berm_protocol::agent::Reply;
use berm_protocol::link::{Channel, MAX_PAYLOAD_BYTES};
use berm_protocol::rpc::{Call, Operation};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::endpoints::Endpoints;
use super::{ConnectionAction, send};
use crate::recorder::SpoolReader;

const HANDSHAKE_LIMIT: Duration = Duration::from_secs(10);
const ACCEPT_RETRY_AFTER: Duration = Duration::from_millis(100);

pub async fn serve(listener: TcpListener, acceptor: Acceptor, endpoints: Arc<Endpoints>, key: MasterKey) {
    let mut connections = JoinSet::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(ACCEPT_RETRY_AFTER).await;
            continue;
        };
        while connections.try_join_next().is_some() {}
        let serving = serve_connection(stream, acceptor.clone(), endpoints.clone(), key.clone());
        connections.spawn(async move {
            if let Err(error) = serving.await {
                tracing::debug!("a connection from the API has ended: {error:#}");
            }
        });
    }
}

async fn serve_connection(
    stream: TcpStream,
    acceptor: Acceptor,
    endpoints: Arc<Endpoints>,
    key: MasterKey,
) -> Result<()> {
    let mut channel = timeout(HANDSHAKE_LIMIT, acceptor.accept(stream)).await??;
    metrics::counter!("berm_rpc_connections_total").increment(1);
    loop {
        let call = next_call(&mut channel).await?;
        if answer(&endpoints, &key, call, &mut channel).await? == ConnectionAction::Close {
            return Ok(());
        }
        timeout(super::SEND_LIMIT, channel.finish_exchange()).await??;
    }
}

/// After an error the connection is closed without a last reply, and the API looks for the sandbox again.
async fn answer(
    endpoints: &Endpoints,
    key: &MasterKey,
    call: Call,
    channel: &mut Channel,
) -> Result<ConnectionAction> {
    let guest = || endpoints.guest(&call.sandbox).context("the sandbox is not running here");
    match call.operation {
        Operation::Files(query) => guest()?.query_files(query, channel).await,
        Operation::Connect => guest()?.connect_to_server(channel).await,
        Operation::ConnectToPort(port) => guest()?.connect_to_port(port, channel).await,
        Operation::Terminal { command, user, size } => {
            guest()?.open_terminal(command, user, size, channel).await
        }
        Operation::ProcessOutput(request) => {
            let guest = guest()?;
            guest.process_calls.send_output(&guest.agent, request, channel).await
        }
        Operation::ControlProcess { id } => {
            let guest = guest()?;
            guest.process_calls.control(&guest.agent, id, channel).await
        }
        Operation::Git(mode) => {
            let replies = guest()?.query_git(key, mode).await;
            // A stop kills Git. Its failure is then no answer, and the API has to ask again.
            guest()?;
            for reply in replies? {
                send(channel, reply).await?;
            }
            Ok(ConnectionAction::Reuse)
        }
        Operation::Output { run, offset, follow } => {
            let spool = endpoints.output(&call.sandbox, &run).context("the Run is not running here")?;
            send_output(&spool, offset, follow, channel).await
        }
    }
}

async fn send_output(
    spool: &SpoolReader,
    mut offset: u64,
    follow: bool,
    channel: &mut Channel,
) -> Result<ConnectionAction> {
    let mut progress = spool.progress.clone();
    loop {
        let end = progress.borrow_and_update().bytes;
        while offset < end {
            let piece = spool.read(offset..end.min(offset + MAX_PAYLOAD_BYTES as u64))?;
            offset += piece.len() as u64;
            send(channel, Reply::Output(piece.into())).await?;
        }
        if !follow {
            break;
        }
        tokio::select! {
            changed = progress.changed() => if changed.is_err() { break },
            // The API sends nothing during this call, so whatever arrives means that it has hung up.
            _ = channel.receive::<()>() => return Ok(ConnectionAction::Close),
        }
    }
    send(channel, Reply::Done).await?;
    Ok(ConnectionAction::Reuse)
}
