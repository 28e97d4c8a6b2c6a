//! Accepts the API's connections, and answers the calls on each.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use berm_core::db::root_key::RootKey;
use berm_core::environments::runs::streams::StreamFilter;
use berm_net::rpc::{Acceptor, next_call};
use berm_protocol::agent::processes::ProcessRequest;
use berm_protocol::agent::{Reply, Request};
use berm_protocol::link::{Channel, MAX_PAYLOAD_BYTES};
use berm_protocol::rpc::{Call, Operation};
use berm_types::processes::OutputStream;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::endpoints::Endpoints;
use super::{ConnectionAction, hung_up, send};
use crate::recorder::SpoolReader;

const HANDSHAKE_LIMIT: Duration = Duration::from_secs(10);
const ACCEPT_RETRY_AFTER: Duration = Duration::from_millis(100);

pub async fn serve(listener: TcpListener, acceptor: Acceptor, endpoints: Arc<Endpoints>, key: RootKey) {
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
    key: RootKey,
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
    key: &RootKey,
    call: Call,
    channel: &mut Channel,
) -> Result<ConnectionAction> {
    let find_guest = || endpoints.guest(&call.sandbox).context("the sandbox is not running here");
    let guest = find_guest();
    let disconnected = guest.as_ref().map(|guest| guest.disconnected.clone()).unwrap_or_default();
    let answering = async {
        let request = match call.operation {
            Operation::Files(query) => return guest?.query_files(query, channel).await,
            Operation::Connect => return guest?.connect_to_server(channel).await,
            Operation::ConnectToPort(port) => return guest?.connect_to_port(port, channel).await,
            Operation::Terminal { command, user, size } => {
                return guest?.open_terminal(command, user, size, channel).await;
            }
            Operation::ControlProcess(process) => {
                let guest = guest?;
                return guest.relay.control(&guest.agent, process, channel).await;
            }
            Operation::Git(mode) => {
                let replies = guest?.query_git(key, mode).await;
                // A stop kills Git. Its failure is then no answer, and the API has to ask again.
                find_guest()?;
                for reply in replies? {
                    send(channel, reply).await?;
                }
                return Ok(ConnectionAction::Reuse);
            }
            Operation::Output { run, stream, offset, follow } => {
                // The output is on the worker, and reading it must not keep the guest from pausing.
                drop(guest);
                let spool = endpoints.output(&call.sandbox, &run).context("the Run is not running here")?;
                return send_output(&spool, stream, offset, follow, channel).await;
            }
            Operation::ProcessOutput(request) => Request::Process(ProcessRequest::Output(request)),
            Operation::Attach(attach) => Request::Process(ProcessRequest::Attach(attach)),
            Operation::ListPrograms => Request::Process(ProcessRequest::ListPrograms),
            Operation::Inspect { user, inspection } => Request::Inspect { user, inspection },
        };
        let guest = guest?;
        guest.relay.read(&guest.agent, request, channel).await
    };
    disconnected.run_until_cancelled(answering).await.context("the sandbox was paused")?
}

/// With a `stream`, `offset` counts only that stream's bytes.
async fn send_output(
    spool: &SpoolReader,
    stream: Option<OutputStream>,
    offset: u64,
    follow: bool,
    channel: &mut Channel,
) -> Result<ConnectionAction> {
    let mut filter = stream.map(|stream| StreamFilter::new(stream, offset));
    let mut position = if filter.is_some() { 0 } else { offset };
    let mut progress = spool.progress.clone();
    loop {
        let end = progress.borrow_and_update().bytes;
        while position < end {
            let mut piece = spool.read(position..end.min(position + MAX_PAYLOAD_BYTES as u64))?;
            position += piece.len() as u64;
            if let Some(filter) = &mut filter {
                piece = filter.apply(&piece, &progress.borrow().stream_switches);
            }
            if !piece.is_empty() {
                send(channel, Reply::Output(piece.into())).await?;
            }
        }
        if !follow {
            break;
        }
        tokio::select! {
            changed = progress.changed() => if changed.is_err() { break },
            () = hung_up(channel) => return Ok(ConnectionAction::Close),
        }
    }
    send(channel, Reply::Done).await?;
    Ok(ConnectionAction::Reuse)
}
