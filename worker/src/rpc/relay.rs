//! The API's calls that go on to the guest's agent unchanged: those about processes, and those that inspect
//! the filesystem. The API checks the replies.

use std::time::Duration;

use anyhow::{Result, ensure};
use berm_protocol::agent::processes::{Control, PROCESS_LIMIT, Selector};
use berm_protocol::agent::{Reply, Request};
use berm_protocol::link::Channel;
use bytes::Bytes;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::{ConnectionAction, SEND_LIMIT, hung_up, refuse_too_many_connections, send};
use crate::agent::Agent;

/// Concurrent readers of output, files and file events, per guest.
const READER_LIMIT: usize = PROCESS_LIMIT + 64;
/// Concurrent writes of input per guest, and as many other controls. Further ones wait.
const CONTROLS_AT_ONCE: usize = 32;
/// While the agent is quiet, empty output shows the API that the worker is still there.
const HEARTBEAT_EVERY: Duration = Duration::from_secs(15);

pub struct Relay {
    readers: Semaphore,
    /// Input can wait for a long time, and must not hold up the signal that would end the wait.
    inputs: Semaphore,
    other_controls: Semaphore,
}

impl Default for Relay {
    fn default() -> Self {
        Self {
            readers: Semaphore::new(READER_LIMIT),
            inputs: Semaphore::new(CONTROLS_AT_ONCE),
            other_controls: Semaphore::new(CONTROLS_AT_ONCE),
        }
    }
}

impl Relay {
    /// Sends a request that only reads, and passes its replies on.
    pub(super) async fn read(
        &self,
        agent: &Agent,
        request: Request,
        caller: &mut Channel,
    ) -> Result<ConnectionAction> {
        let Ok(_slot) = self.readers.try_acquire() else {
            let message = format!("The Environment's processes and files have {READER_LIMIT} readers.");
            return refuse_too_many_connections(caller, message).await;
        };
        let mut replies = agent.open(request).await?;
        let mut reply = tokio::select! {
            first = agent.next_reply(&mut replies) => first?,
            () = hung_up(caller) => return Ok(ConnectionAction::Close),
        };
        loop {
            let is_last = matches!(reply, Reply::Done | Reply::Refused(_) | Reply::Failed(_));
            send(caller, reply).await?;
            if is_last {
                return Ok(ConnectionAction::Reuse);
            }
            reply = tokio::select! {
                next = timeout(HEARTBEAT_EVERY, replies.receive()) => next.unwrap_or(Ok(Reply::Output(Bytes::new())))?,
                () = hung_up(caller) => return Ok(ConnectionAction::Close),
            };
        }
    }

    pub(super) async fn control(
        &self,
        agent: &Agent,
        process: Selector,
        caller: &mut Channel,
    ) -> Result<ConnectionAction> {
        send(caller, Reply::Ready).await?;
        let control = timeout(SEND_LIMIT, caller.receive()).await??;
        let slots = match control {
            Control::Input(_) | Control::CloseInput => &self.inputs,
            Control::Resize(_) | Control::Signal(_) => &self.other_controls,
        };
        let _slot = slots.acquire().await?;
        let reply = agent.control_process(process, control).await?;
        ensure!(
            matches!(reply, Reply::Done | Reply::Refused(_) | Reply::Failed(_)),
            "the guest broke the protocol"
        );
        send(caller, reply).await?;
        Ok(ConnectionAction::Reuse)
    }
}
