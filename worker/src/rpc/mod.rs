//! Answers the API's calls: visits to a running guest, and a Run's live output.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result};
use berm_core::id::{RunId, SandboxId};
use berm_core::rpc::{Ask, Call, Calls};
use berm_protocol::agent::Reply;
use berm_protocol::link::{Channel, PIECE_BYTES};
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::host::Host;
use crate::recorder::Tail;
use crate::supervisor::GuestHandle;

const HANDSHAKE_LIMIT: Duration = Duration::from_secs(10);
/// A client that takes nothing for this long is dropped, so that it keeps no sandbox awake.
const SEND_LIMIT: Duration = Duration::from_secs(60);

#[derive(Default)]
struct Open {
    doors: HashMap<SandboxId, Arc<GuestHandle>>,
    outputs: HashMap<SandboxId, (RunId, Arc<Tail>)>,
}

#[derive(Default)]
pub struct Visits(Mutex<Open>);

/// Takes back what was offered, when it is dropped.
pub struct Offer<'a> {
    visits: &'a Visits,
    sandbox: &'a SandboxId,
    withdraw: fn(&mut Open, &SandboxId),
}

impl Drop for Offer<'_> {
    fn drop(&mut self) {
        (self.withdraw)(&mut self.visits.open(), self.sandbox);
    }
}

impl Visits {
    fn open(&self) -> MutexGuard<'_, Open> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn open_door(&self, sandbox: &SandboxId, door: impl FnOnce() -> GuestHandle) {
        self.open().doors.entry(sandbox.clone()).or_insert_with(|| door().into());
    }

    pub fn door(&self, sandbox: &SandboxId) -> Option<Arc<GuestHandle>> {
        self.open().doors.get(sandbox).cloned()
    }

    /// Closes the door when dropped, whoever is inside.
    pub fn doorstop<'a>(&'a self, sandbox: &'a SandboxId) -> Offer<'a> {
        Offer { visits: self, sandbox, withdraw: |open, sandbox| drop(open.doors.remove(sandbox)) }
    }

    /// Returns false, and leaves it open, if anyone is inside.
    pub fn close_door_if_empty(&self, sandbox: &SandboxId) -> bool {
        let mut open = self.open();
        let empty = open.doors.get(sandbox).is_none_or(|door| Arc::strong_count(door) == 1);
        if empty {
            open.doors.remove(sandbox);
        }
        empty
    }

    pub fn publish_output<'a>(&'a self, sandbox: &'a SandboxId, run: &RunId, tail: Tail) -> Offer<'a> {
        self.open().outputs.insert(sandbox.clone(), (run.clone(), Arc::new(tail)));
        Offer { visits: self, sandbox, withdraw: |open, sandbox| drop(open.outputs.remove(sandbox)) }
    }
}

pub async fn serve(host: Arc<Host>, calls: Calls, listener: TcpListener) {
    let mut visits = JoinSet::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        while visits.try_join_next().is_some() {}
        let (host, calls) = (host.clone(), calls.clone());
        visits.spawn(async move {
            let visit = async {
                let (call, mut channel) = timeout(HANDSHAKE_LIMIT, calls.take(stream)).await??;
                answer(&host, call, &mut channel).await
            };
            if let Err(error) = visit.await {
                tracing::debug!("a call was not answered: {error:#}");
            }
        });
    }
}

pub async fn send(channel: &mut Channel, reply: Reply) -> Result<()> {
    timeout(SEND_LIMIT, channel.send(&reply)).await?
}

async fn answer(host: &Host, Call { sandbox, ask }: Call, channel: &mut Channel) -> Result<()> {
    let door = || host.visits.door(&sandbox).context("the sandbox is not running here");
    match ask {
        Ask::Files(query) => door()?.files(query, channel).await,
        Ask::Connect => door()?.connect(channel).await,
        Ask::Terminal { command, size } => door()?.terminal(command, size, channel).await,
        Ask::Git(mode) => {
            let replies = door()?.git(&host.key, mode).await;
            // A stop kills Git, and the API then asks again.
            door()?;
            for reply in replies? {
                send(channel, reply).await?;
            }
            Ok(())
        }
        Ask::Output { run, offset, follow } => {
            let found = host.visits.open().outputs.get(&sandbox).filter(|(live, _)| *live == run).cloned();
            output(&found.context("the Run is not running here")?.1, offset, follow, channel).await
        }
    }
}

async fn output(tail: &Tail, mut offset: u64, follow: bool, channel: &mut Channel) -> Result<()> {
    let mut progress = tail.progress.clone();
    loop {
        let end = progress.borrow_and_update().bytes;
        while offset < end {
            let piece = tail.read(offset..end.min(offset + PIECE_BYTES as u64))?;
            offset += piece.len() as u64;
            send(channel, Reply::Output(piece.into())).await?;
        }
        tokio::select! {
            changed = progress.changed(), if follow => if changed.is_err() { break },
            // The caller says nothing more, so this is its hanging up.
            _ = channel.receive::<()>(), if follow => return Ok(()),
            else => break,
        }
    }
    send(channel, Reply::Done).await
}
