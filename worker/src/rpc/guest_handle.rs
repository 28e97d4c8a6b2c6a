//! What the API's calls may do in a running guest.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use berm_core::apps::secrets;
use berm_core::db::root_key::RootKey;
use berm_core::engine::sandboxes::{self, State};
use berm_core::environments;
use berm_protocol::agent::{Exec, Reply, Request, SERVER_PORT, TerminalSize};
use berm_protocol::files::{Query, RefusalKind};
use berm_protocol::link::{Channel, INBOUND_LIMIT, MAX_PAYLOAD_BYTES, TERMINAL_LIMIT, relay};
use berm_types::apps::GitMode;
use berm_types::failure::{Code, Failure};
use bytes::Bytes;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::relay::Relay;
use super::{ConnectionAction, refuse_too_many_connections, send};
use crate::agent::{Agent, NotListening};
use crate::fenced_db::FencedDb;
use crate::guest::Guest;
use crate::guest::git::Git;
use crate::guest::processes::KnownProcesses;
use crate::guest::save_state::SaveTracker;
use crate::idle_timeout;

/// Concurrent file reads and Git queries per guest. Further ones wait.
const READERS_AT_ONCE: usize = 16;
/// How long a connection waits for a free slot, and for a running server to listen.
const CONNECT_LIMIT: Duration = Duration::from_secs(5);
const CONNECT_RETRY_EVERY: Duration = Duration::from_millis(50);

/// A connection that carries nothing for this long is closed. A port's client may be a person's `psql`.
const SERVER_IDLE_LIMIT: Duration = Duration::from_secs(600);
const PORT_IDLE_LIMIT: Duration = Duration::from_secs(3600);
/// A reset would destroy a response that the API has not read yet, so it is delayed this long.
const RESET_AFTER: Duration = Duration::from_secs(1);

pub struct GuestHandle {
    pub(super) agent: Arc<Agent>,
    pub(super) relay: Relay,
    /// Ends the calls that are under way.
    pub(super) disconnected: CancellationToken,
    processes: KnownProcesses,
    saves: SaveTracker,
    db: FencedDb,
    /// The id of the App, deployment or Environment.
    owner_id: String,
    readers: Semaphore,
    connections: Semaphore,
    terminals: Semaphore,
}

impl GuestHandle {
    pub fn new(guest: &Guest, db: FencedDb, owner_id: &str) -> Self {
        Self {
            agent: guest.agent.clone(),
            relay: Relay::default(),
            disconnected: CancellationToken::new(),
            processes: guest.processes.clone(),
            saves: guest.saves.clone(),
            db,
            owner_id: owner_id.into(),
            readers: Semaphore::new(READERS_AT_ONCE),
            connections: Semaphore::new(INBOUND_LIMIT),
            terminals: Semaphore::new(TERMINAL_LIMIT),
        }
    }

    /// Whether the App's server has a connection open.
    pub fn has_connections(&self) -> bool {
        self.connections.available_permits() < INBOUND_LIMIT
    }

    pub(super) async fn query_files(&self, query: Query, caller: &mut Channel) -> Result<ConnectionAction> {
        let _slot = self.readers.acquire().await?;
        let mut replies = self.agent.open(Request::Query(query)).await?;
        loop {
            let reply = self.agent.next_reply(&mut replies).await?;
            let is_last = !matches!(reply, Reply::File(_) | Reply::ListedFile(_) | Reply::Output(_));
            send(caller, reply).await?;
            if is_last {
                return Ok(ConnectionAction::Reuse);
            }
        }
    }

    /// The replies are Git's output, and then a count of 1 if that was cut or 0 if not.
    pub(super) async fn query_git(&self, key: &RootKey, mode: GitMode) -> Result<Vec<Reply>> {
        let _slot = self.readers.acquire().await?;
        let secrets = secrets::values(&mut *self.db.pool.acquire().await?, key, &self.owner_id).await?;
        let git = Git { agent: &self.agent, secrets };
        match git.run(mode.into(), "", None, Code::GitFailed).await {
            Ok(printed) => {
                let pieces = printed.text.as_bytes().chunks(MAX_PAYLOAD_BYTES);
                let output = pieces.map(|piece| Reply::Output(Bytes::copy_from_slice(piece)));
                Ok(output.chain([Reply::Count(printed.cut.into())]).collect())
            }
            Err(error) => {
                let message = error.downcast::<Failure>()?.message;
                Ok(vec![Reply::Refused(RefusalKind::GitFailed.because(message))])
            }
        }
    }

    pub(super) async fn connect_to_server(&self, caller: &mut Channel) -> Result<ConnectionAction> {
        let deadline = Instant::now() + CONNECT_LIMIT;
        // A dev server that runs without listening may be restarting itself.
        let may_yet_listen = |refusal: &NotListening| refusal.server_is_running && Instant::now() < deadline;
        self.connect(SERVER_PORT, may_yet_listen, SERVER_IDLE_LIMIT, caller).await
    }

    pub(super) async fn connect_to_port(&self, port: u16, caller: &mut Channel) -> Result<ConnectionAction> {
        let may_yet_listen = |_: &NotListening| self.processes.is_service_starting();
        self.connect(port, may_yet_listen, PORT_IDLE_LIMIT, caller).await
    }

    /// Relays between the caller and a port of the guest. Tries a closed port again while `may_yet_listen`.
    async fn connect(
        &self,
        port: u16,
        may_yet_listen: impl Fn(&NotListening) -> bool,
        idle_limit: Duration,
        caller: &mut Channel,
    ) -> Result<ConnectionAction> {
        let Ok(slot) = timeout(CONNECT_LIMIT, self.connections.acquire()).await else {
            return refuse_too_many_connections(
                caller,
                format!("The sandbox has {INBOUND_LIMIT} connections open."),
            )
            .await;
        };
        let mut server = loop {
            match self.agent.connect(port).await? {
                Ok(server) => break server,
                Err(refusal) if may_yet_listen(&refusal) => sleep(CONNECT_RETRY_EVERY).await,
                Err(NotListening { server_is_running: running }) => {
                    send(caller, Reply::Server { running, output: Bytes::new() }).await?;
                    return Ok(ConnectionAction::Close);
                }
            }
        };
        send(caller, Reply::Ready).await?;

        let (mut caller, timed_out) = idle_timeout::watch(caller, idle_limit);
        let relayed = tokio::select! {
            relayed = relay(&mut caller, &mut server) => relayed,
            () = timed_out => return Ok(ConnectionAction::Close),
        };
        if relayed.is_ok() {
            return Ok(ConnectionAction::Reuse);
        }
        drop((slot, server));
        sleep(RESET_AFTER).await;
        Ok(ConnectionAction::Close)
    }

    pub(super) async fn open_terminal(
        &self,
        script: String,
        user: Option<String>,
        size: TerminalSize,
        caller: &mut Channel,
    ) -> Result<ConnectionAction> {
        let Ok(_slot) = self.terminals.try_acquire() else {
            return refuse_too_many_connections(
                caller,
                format!("The Environment has {TERMINAL_LIMIT} terminals open."),
            )
            .await;
        };
        let _writer = self.saves.writer();
        let setup = fenced!(self.db, |db, sandbox| {
            ensure!(sandbox.state == State::Running, "the sandbox is stopping");
            sandboxes::mark_unsaved(db, sandbox).await?;
            environments::setup(db, sandbox).await?
        })?;

        let env = setup.defaults.env.into_iter().collect();
        let exec = Exec { script, env, user: user.or(setup.defaults.user), ..Exec::default() };
        let mut terminal = self.agent.terminal(exec, size).await?;
        let first_reply = self.agent.next_reply(&mut terminal).await?;
        let is_open = first_reply == Reply::Ready;
        send(caller, first_reply).await?;
        if is_open {
            relay(caller, &mut terminal).await?;
        }
        Ok(ConnectionAction::Close)
    }
}
