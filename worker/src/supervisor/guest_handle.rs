//! What visitors may do in a running guest. None of it is a job, or waits for one.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use berm_core::apps::secrets;
use berm_core::db::master_key::MasterKey;
use berm_core::engine::sandboxes::{self, State};
use berm_core::failure::{Code, Failure};
use berm_core::rpc::GitMode;
use berm_protocol::agent::{Exec, Reply, Role, Size};
use berm_protocol::files::{Query, Refusal};
use berm_protocol::link::{Channel, INBOUND_LIMIT, PIECE_BYTES, TERMINAL_LIMIT, relay};
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, timeout};

use super::Supervisor;
use super::activity::Activity;
use super::fenced_db::FencedDb;
use super::git::Git;
use super::guest::Guest;
use crate::agent::Agent;
use crate::idle_timeout;
use crate::rpc::send;

/// More wait their turn.
const READERS_AT_ONCE: usize = 16;
/// How long a connection waits for a place, and for a server that runs to listen.
const CONNECT_LIMIT: Duration = Duration::from_secs(5);
/// A connection that carries nothing for this long is closed.
const SILENCE_LIMIT: Duration = Duration::from_secs(600);

/// A reset would cost the API an answer that it has not read yet, so it comes this late.
const RESET_AFTER: Duration = Duration::from_secs(1);

pub struct GuestHandle {
    agent: Arc<Agent>,
    activity: Arc<Activity>,
    fenced_db: FencedDb,
    owner: String,
    readers: Semaphore,
    connections: Semaphore,
    terminals: Semaphore,
}

impl Supervisor<'_> {
    pub(super) fn open_door(&self, guest: &Guest) {
        self.host.visits.open_door(&self.sandbox.id, || GuestHandle {
            agent: guest.agent.clone(),
            activity: guest.activity.clone(),
            fenced_db: self.fenced_db.clone(),
            owner: self.sandbox.owner_id.clone(),
            readers: Semaphore::new(READERS_AT_ONCE),
            connections: Semaphore::new(INBOUND_LIMIT),
            terminals: Semaphore::new(TERMINAL_LIMIT),
        });
    }
}

impl GuestHandle {
    pub async fn files(&self, query: Query, visitor: &mut Channel) -> Result<()> {
        let (_turn, mut answers) = (self.readers.acquire().await?, self.agent.query(query).await?);
        loop {
            let reply = self.agent.next(&mut answers).await?;
            let goes_on = matches!(reply, Reply::File(_) | Reply::Found(_) | Reply::Output(_));
            send(visitor, reply).await?;
            if !goes_on {
                return Ok(());
            }
        }
    }

    pub async fn git(&self, key: &MasterKey, mode: GitMode) -> Result<Vec<Reply>> {
        let _turn = self.readers.acquire().await?;
        let secrets = secrets::values(&mut *self.fenced_db.pool.acquire().await?, key, &self.owner).await?;
        Ok(match (Git { agent: &self.agent, secrets }).run(mode.into(), "", None, Code::GitFailed).await {
            Ok(printed) => {
                let pieces = printed
                    .text
                    .as_bytes()
                    .chunks(PIECE_BYTES)
                    .map(|piece| Reply::Output(piece.to_vec().into()));
                pieces.chain([Reply::Count(printed.cut.into())]).collect()
            }
            Err(error) => {
                vec![Reply::Refused(Refusal::GitFailed.because(error.downcast::<Failure>()?.message))]
            }
        })
    }

    pub async fn connect(&self, visitor: &mut Channel) -> Result<()> {
        let deadline = Instant::now() + CONNECT_LIMIT;
        let Ok(place) = timeout(CONNECT_LIMIT, self.connections.acquire()).await else {
            return send(
                visitor,
                Reply::Refused(
                    Refusal::Crowded.because(format!("The App has {INBOUND_LIMIT} connections open.")),
                ),
            )
            .await;
        };
        let mut server = loop {
            match self.agent.connect().await? {
                Ok(server) => break server,
                // A dev server may be restarting itself.
                Err(true) if Instant::now() < deadline => sleep(CONNECT_LIMIT / 100).await,
                Err(running) => {
                    return send(visitor, Reply::Server { running, output: Default::default() }).await;
                }
            }
        };
        send(visitor, Reply::Ready).await?;
        let (mut visitor, silence) = idle_timeout::watch(visitor, SILENCE_LIMIT);
        tokio::select! {
            relayed = relay(&mut visitor, &mut server) => if relayed.is_err() {
                drop((place, server));
                sleep(RESET_AFTER).await;
            },
            () = silence => {}
        }
        Ok(())
    }

    pub fn has_connections(&self) -> bool {
        self.connections.available_permits() < INBOUND_LIMIT
    }

    pub async fn terminal(&self, script: String, size: Size, visitor: &mut Channel) -> Result<()> {
        let Ok(_place) = self.terminals.try_acquire() else {
            return send(
                visitor,
                Reply::Refused(
                    Refusal::Crowded.because(format!("The Environment has {TERMINAL_LIMIT} terminals open.")),
                ),
            )
            .await;
        };
        let _busy = self.activity.busy();
        fenced!(self.fenced_db, |db, sandbox| {
            ensure!(sandbox.state == State::Running, "the sandbox is stopping");
            sandboxes::mark_unsaved(db, sandbox).await?
        })?;
        let mut terminal =
            self.agent.terminal(Exec { script, role: Role::Terminal, ..Exec::default() }, size).await?;
        let first = self.agent.next(&mut terminal).await?;
        let opened = first == Reply::Ready;
        send(visitor, first).await?;
        if opened {
            relay(visitor, &mut terminal).await?;
        }
        Ok(())
    }
}
